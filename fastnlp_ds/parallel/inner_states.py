"""Noticing what would look at the states inside a model's layers, of which a split leaves each rank a part."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fastnlp_ds.authorship import is_users_hook


def asks_for(name: str, config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a Transformers model, or else its config, switches an option on."""
    return bool(getattr(config, name, False) if kwargs.get(name) is None else kwargs[name])


def have_users_hook(modules: Iterable[nn.Module]) -> bool:
    """Whether any has a forward hook of the user's."""
    return any(is_users_hook(h) for m in modules for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values()))
