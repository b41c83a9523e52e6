"""Changing what one Trainer calls of its callbacks."""

import functools
from collections.abc import Callable
from typing import Any


def listed(callbacks: Any) -> list[Any]:
    """A Trainer's argument `callbacks` as a list."""
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def replace_hook(trainer: Any, callback: Any, event: str, function: Callable[..., None]) -> None:
    """Have this Trainer call `function` in place of the callback's method for an event."""
    functions = trainer.callback_manager.callback_fns[event]
    function = functools.wraps(getattr(callback, event))(functools.partial(function))
    function.__self__ = callback  # type: ignore[attr-defined]
    functions[:] = [function if getattr(old, "__self__", None) is callback else old for old in functions]
