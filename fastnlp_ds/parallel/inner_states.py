"""Noticing what would look at the states inside a model's layers, of which a split leaves each rank a part."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_KNOWN_HOOKS = ("deepspeed.", "fastnlp_ds.", "transformers.", "peft.")


def asks_for(name: str, config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a Transformers model, or else its config, switches an option on."""
    return bool(getattr(config, name, False) if kwargs.get(name) is None else kwargs[name])


def is_users(hook: Callable[..., Any]) -> bool:
    """Whether a hook comes from none of the libraries whose hooks are known to be safe."""
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_KNOWN_HOOKS)


def have_users_hook(modules: Iterable[nn.Module]) -> bool:
    """Whether any has a forward hook of the user's."""
    return any(is_users(h) for m in modules for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values()))
