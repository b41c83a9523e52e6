"""Changing an attribute or an environment variable for the length of a block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute that `owner` itself holds."""
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def own_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an instance an attribute, such as a method in place of its class's."""
    before = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set one environment variable. Others that are set in the block outlast it."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
