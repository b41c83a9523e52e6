"""What a module is set to at one call. A step may switch a mode, an adapter or a weight before the call's replay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds.authorship import HOOKS, global_hooks, hooks_of, is_users, is_users_hook, package_of
from fastnlp_ds.hf.models import is_transformers
from fastnlp_ds.training.trial.snapshot import NOT_STATE
from fastnlp_ds.zero.attributes import is_module_mark

_MOST_ENTRIES = 256  # a longer dict is a vocabulary or the like


class Settings:
    """The attributes of a module and of all within it, with the entries of the dicts and configs among those."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        tables = {id(table): table for inner in self._modules for table in _tables_of(inner)}
        self._tables = list(tables.values())
        self._names = [_names_in(table) for table in self._tables]
        self._values = self._present()

    def _present(self) -> list[dict[Any, Any]]:
        """It reads past stage 3's dicts of parameters, which would gather them."""
        pairs = zip(self._tables, self._names, strict=True)
        return [{name: dict.__getitem__(table, name) for name in names if name in table} for table, names in pairs]

    def _change(self, old: list[dict[Any, Any]], new: list[dict[Any, Any]]) -> None:
        for table, before, own in zip(self._tables, old, new, strict=True):
            for name in [name for name, value in own.items() if before.get(name, before) is not value]:
                table[name] = own[name]

    @contextmanager
    def as_they_were(self, *, keeps_changes: bool) -> Iterator[None]:
        """Give them their noted values for a block. A hook that the user has added since is not called."""
        present = self._present()
        self._change(present, self._values)
        with ExitStack() as stack:
            for table in [getattr(inner, name) for inner in self._modules[1:] for name in HOOKS]:
                if added := [key for key, hook in table.items() if is_users_hook(hook)]:
                    stack.callback(table.update, {key: table.pop(key) for key in added})
            if not keeps_changes:
                stack.callback(lambda: self._change(self._present(), present))
            yield


def has_hooks_within(module: nn.Module) -> bool:
    """Whether a hook would show the chunks to code outside: the user's, or the Transformers model's that holds it."""
    modules = list(module.modules())
    hooks = [hook for inner in modules[1:] for hook in hooks_of(inner)]
    hooks += [hook for hook in global_hooks() if package_of(hook) != "torch"]  # whose profilers only count
    is_captured = not any(map(is_transformers, modules)) and any(package_of(hook) == "transformers" for hook in hooks)
    return is_captured or any(map(is_users_hook, hooks))


def switches_of(module: nn.Module) -> str:
    """The plain values by which the user's code within a module may branch, such as a flag or a count of steps."""
    own = [inner for inner in module.modules() if is_users(type(inner))]
    tables = [table for inner in own for table in _tables_of(inner)]
    values = [dict.__getitem__(table, name) for table in tables for name in _names_in(table)]
    counts = [(id(value), value._version) for value in values if type(value) is torch.Tensor and not value.ndim]
    return repr([counts, *(value for value in values if isinstance(value, bool | int | float | str | None))])


def _names_in(table: dict[Any, Any]) -> list[Any]:
    return [name for name in table if name not in NOT_STATE and not is_module_mark(str(name))]


def _tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    values = [vars(module)[name] for name in _names_in(vars(module))]
    objects = [value for value in values if not (isinstance(value, torch.Tensor) or callable(value))]
    inner = [value if isinstance(value, dict) else getattr(value, "__dict__", None) for value in objects]
    small = [table for table in (module._parameters, *inner) if isinstance(table, dict) and len(table) <= _MOST_ENTRIES]
    return [vars(module), *small]
