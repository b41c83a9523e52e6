"""Changing an attribute or an environment variable for the length of a block, and a module's forward for longer."""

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


class Forward:
    """Takes the place of a module's forward as it is made. It is no closure, so that copies can leave it out."""

    def __init__(self, module: Any) -> None:
        self.module, self.__wrapped__ = module, module.forward
        vars(module)["forward"] = self


def remove_forwards(attributes: dict[str, Any]) -> None:
    """Take each `Forward` out of a module's attributes, or out of a copy of them."""
    while isinstance(wrapper := attributes.get("forward"), Forward):
        attributes["forward"] = own = wrapper.__wrapped__
        if getattr(own, "__func__", None) is type(wrapper.module).forward:
            del attributes["forward"]
