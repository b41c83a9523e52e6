"""Telling whose code something is: the user's, a library's or this package's."""

import functools
from collections.abc import Iterable
from typing import Any

OURS = "fastnlp_ds"


def package_of(code: Any) -> str:
    """The top-level package that defines a class or a function, or the class of any other object."""
    if isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_users_callback(hook: Any) -> bool:
    """Whether a Trainer's hook is the user's code, and not that of one of fastNLP's callbacks or ours."""
    from fastNLP.core.callbacks.callback import _CallbackWrapper

    callback = getattr(hook, "__self__", None)
    return isinstance(callback, _CallbackWrapper) or package_of(type(callback)) not in ("fastNLP", OURS)


def is_users_hook(hook: Any) -> bool:
    """Whether a module's or a tensor's hook comes from none of the libraries whose hooks are known to be safe."""
    return package_of(hook) not in (OURS, "deepspeed", "transformers", "peft")


def have_users_hook(modules: Iterable[Any]) -> bool:
    """Whether any has a forward hook of the user's."""
    return any(is_users_hook(h) for m in modules for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values()))
