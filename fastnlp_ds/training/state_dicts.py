"""Hooks that make `state_dict` and `load_state_dict` of the user's optimizers deal in whole tensors, or say why not."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.guards import guard_methods
from fastnlp_ds.zero.optimizer.traits import settings
from fastnlp_ds.zero.state import saved_state

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_FIX = "Use trainer.save_checkpoint and trainer.load_checkpoint, which take all of it."


def hook_optimizers(runtime: "Runtime") -> list[Callable[[], Any]]:
    """Hook the runtime's optimizers, and return the functions that undo that."""
    handles = []
    for optimizer in runtime.optimizer or ():
        if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
            load = _Load(runtime)
            handles += [
                optimizer.register_state_dict_post_hook(functools.partial(_make_whole, runtime)),
                optimizer.register_load_state_dict_pre_hook(load.before),
                optimizer.register_load_state_dict_post_hook(load.after),
            ]
    return [handle.remove for handle in handles]


def guard_optimizers(runtime: "Runtime") -> list[Callable[[], Any]]:
    """Guard their further methods if their state is sharded, and return the functions that undo that."""
    if runtime.sharding.replicated:
        return []
    return [undo for each in runtime.optimizer or () for undo in guard_methods(each, lambda: runtime.is_updating)]


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, int]:
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    return {p: n for group, numbers in pairs for p, n in zip(group["params"], numbers["params"], strict=True)}


def _make_whole(runtime: "Runtime", optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Gathering from other ranks is no option, since a script often calls this on rank 0 alone."""
    numbers = _numbered(optimizer, saved)
    spread = not all(layout_of(parameter).is_common for parameter in numbers)
    if spread or (runtime.mesh.size > 1 and not runtime.sharding.replicated):
        raise RuntimeError(f"optimizer.state_dict() would hold only this rank's part of the state. {_FIX}")
    if not runtime.sharding.replicated:
        whole = runtime.state.whole_optimizer_state()
        saved["state"] |= {numbers[p]: state for p, state in whole.items() if p in numbers and state}


class _Load:
    """Leaves torch the settings alone. It would round the state to the weights' precision, and replace the groups."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        if not all(layout_of(p).is_in_engine for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(f"optimizer.load_state_dict() cannot reach the state of a ShardedEmbedding. {_FIX}")
        if self._runtime.step is None:
            raise RuntimeError("This optimizer's Trainer has gone. Call trainer.driver.close() before you drop it.")
        self._saved = saved
        self._groups = optimizer.param_groups
        return saved | {"state": {}}

    def after(self, optimizer: Optimizer) -> None:
        saved = self._saved
        self._saved = {}
        for group, loaded in zip(self._groups, optimizer.param_groups, strict=True):
            group.update(settings(loaded))
        optimizer.param_groups = self._groups
        sharding = self._runtime.sharding
        self._groups = []
        states = {p: saved["state"].get(number, {}) for p, number in _numbered(optimizer, saved).items()}
        shared: dict[Any, Any] = {key: value for key, value in saved["state"].items() if isinstance(key, str)}
        optimizer.state.update(shared)
        optimizer.state.update({p: state for p, state in states.items() if state and not sharding.trains_any([p])})
        self._runtime.state.write_optimizer_state(optimizer, saved_state(states))
