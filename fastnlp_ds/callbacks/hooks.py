"""Changing what one Trainer calls of its callbacks."""

import functools
from collections.abc import Callable
from typing import Any

from fastNLP.core.callbacks.callback import _CallbackWrapper


def listed(callbacks: Any) -> list[Any]:
    """A Trainer's argument `callbacks` as a list."""
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def is_users(hook: Any) -> bool:
    """Whether a hook is the user's code, and not that of one of fastNLP's callbacks or ours."""
    owner = getattr(hook, "__self__", None)
    return isinstance(owner, _CallbackWrapper) or not type(owner).__module__.startswith(("fastNLP.", "fastnlp_ds."))


def replace_hook(trainer: Any, callback: Any, event: str, function: Callable[..., None]) -> None:
    """Have this Trainer call `function` in place of the callback's method for an event."""
    functions = trainer.callback_manager.callback_fns[event]
    function = functools.wraps(getattr(callback, event))(functools.partial(function))
    function.__self__ = callback  # type: ignore[attr-defined]
    functions[:] = [function if getattr(old, "__self__", None) is callback else old for old in functions]
