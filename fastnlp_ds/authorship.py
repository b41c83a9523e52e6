"""Telling whose code something is: the user's, a library's or this package's."""

import functools
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

OURS = "fastnlp_ds"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")  # a module's tables of them
hook_tables = operator.attrgetter(*HOOKS)


def package_of(code: Any) -> str:
    """The top-level package that defines a class or a function, or the class of any other object."""
    if isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_users(code: Any) -> bool:
    """Whether a class, a function or an object's class comes from neither Python nor an installed package."""
    owner = code if isinstance(code, type | types.FunctionType) else type(code)
    return _is_users_module(str(owner.__module__))


def is_called_by_user() -> bool:
    """Whether the function that asks was called by such code."""
    return _is_users_module(str(sys._getframe(2).f_globals.get("__name__")))


@functools.cache
def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    is_installed = "-packages" in str(getattr(sys.modules.get(name), "__file__", ""))
    return name == "__main__" or not (
        is_installed or package in (OURS, "fastNLP") or package in sys.stdlib_module_names
    )


def is_users_callback(hook: Any) -> bool:
    """Whether a Trainer's hook is the user's code, and not that of one of fastNLP's callbacks or ours."""
    from fastNLP.core.callbacks.callback import _CallbackWrapper

    callback = getattr(hook, "__self__", None)
    return isinstance(callback, _CallbackWrapper) or package_of(type(callback)) not in ("fastNLP", OURS)


def is_users_hook(hook: Any) -> bool:
    """Whether a module's or a tensor's hook comes from none of the libraries whose hooks are known to be safe."""
    return package_of(hook) not in (OURS, "deepspeed", "transformers", "peft")


def modules_of(root: Any) -> list[Any]:
    """What `root.modules()` gives, level by level. It makes no names, and so is quick enough for every batch."""
    found = [root]
    seen = {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def hooks_of(module: Any) -> list[Any]:
    """A module's hooks, forward and backward."""
    return [hook for name in HOOKS for hook in getattr(module, name).values()]


def global_hook_tables() -> list[dict[int, Any]]:
    """The tables of the hooks that torch calls for every module."""
    from torch.nn.modules import module

    return [getattr(module, f"_global{name}") for name in HOOKS]


def global_hooks() -> list[Any]:
    """The hooks in those."""
    return [hook for table in global_hook_tables() for hook in table.values()]


def users_hooks(modules: Iterable[Any]) -> list[Any]:
    """The modules' forward hooks that are the user's."""
    return [
        h for m in modules for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values()) if is_users_hook(h)
    ]
