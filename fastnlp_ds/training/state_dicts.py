"""Hooks that make `state_dict` and `load_state_dict` of the user's optimizers deal in whole tensors, or say why not."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from fastnlp_ds.zero.optimizer.guards import guard_methods
from fastnlp_ds.zero.optimizer.traits import settings
from fastnlp_ds.zero.state import saved_state

_FIX = "Use trainer.save_checkpoint and trainer.load_checkpoint, which take all of it."


def install(runtime: Any) -> tuple[list[Callable[[], Any]], list[Callable[[], Any]]]:
    """Hook and guard the runtime's optimizers. Returns the functions that undo the one, and the other."""
    handles = []
    for optimizer in (each for each in runtime.optimizer or () if hasattr(each, "_optimizer_state_dict_pre_hooks")):
        load = _Load(runtime)
        handles += [
            optimizer.register_state_dict_post_hook(functools.partial(_make_whole, runtime)),
            optimizer.register_load_state_dict_pre_hook(load.before),
            optimizer.register_load_state_dict_post_hook(load.after),
        ]
    removers: list[Callable[[], Any]] = []
    for optimizer in () if runtime.zero.sharding.replicated else runtime.optimizer or ():
        removers += guard_methods(optimizer, lambda: runtime.step.updating)
    return [handle.remove for handle in handles], removers


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, int]:
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    return {p: n for group, numbers in pairs for p, n in zip(group["params"], numbers["params"], strict=True)}


def _make_whole(runtime: Any, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Gathering from other ranks is no option, since a script often calls this on rank 0 alone."""
    numbers, layers = _numbered(optimizer, saved), runtime.layers
    spread = not numbers.keys().isdisjoint([*layers.tables, *layers.experts.sets, *runtime.zero.sharding.slices])
    if spread or (runtime.mesh.size > 1 and not runtime.zero.sharding.replicated):
        raise RuntimeError(f"optimizer.state_dict() would hold only this rank's part of the state. {_FIX}")
    if not runtime.zero.sharding.replicated:
        whole = runtime.zero.state.whole_optimizer_state()
        saved["state"] |= {numbers[p]: state for p, state in whole.items() if p in numbers and state}


class _Load:
    """Leaves torch the settings alone. It would round the state to the weights' precision, and replace the groups."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        if any(p in self._runtime.layers.tables for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(f"optimizer.load_state_dict() cannot reach the state of a ShardedEmbedding. {_FIX}")
        if self._runtime.step is None:
            raise RuntimeError("This optimizer's Trainer has gone. Call trainer.driver.close() before you drop it.")
        self._saved, self._groups = saved, optimizer.param_groups
        return saved | {"state": {}}

    def after(self, optimizer: Optimizer) -> None:
        saved, self._saved = self._saved, {}
        for group, loaded in zip(self._groups, optimizer.param_groups, strict=True):
            group.update(settings(loaded))
        optimizer.param_groups, sharding, self._groups = self._groups, self._runtime.zero.sharding, []
        states = {p: saved["state"].get(number, {}) for p, number in _numbered(optimizer, saved).items()}
        shared: dict[Any, Any] = {key: value for key, value in saved["state"].items() if isinstance(key, str)}
        optimizer.state.update(shared)
        optimizer.state.update({p: state for p, state in states.items() if state and not sharding.trains_any([p])})
        self._runtime.zero.state.write_optimizer_state(optimizer, saved_state(states))
