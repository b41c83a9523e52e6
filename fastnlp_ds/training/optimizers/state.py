"""Making `optimizer.state`, `state_dict` and `load_state_dict` deal in whole tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds import messages
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.calls import Part
from fastnlp_ds.tensors import map_tensors
from fastnlp_ds.training.full_tensors.sources import Kind, key_of, runtime_of
from fastnlp_ds.zero.optimizer.state_view import States, StateView, views_of
from fastnlp_ds.zero.optimizer.traits import settings, wrapped_by
from fastnlp_ds.zero.optimizer.user_optimizer import FUSED_BY_US, move_state

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime


def show_whole(runtime: "Runtime") -> list[Callable[[], Any]]:
    """Give the runtime's optimizers views of their state, and hooks. Returns the functions that remove the hooks."""
    handles = []
    inner = runtime.zero.inner
    for optimizer in inner.replicated if inner and runtime.mesh.size > 1 else ():
        if not (hasattr(optimizer, "mixes_parameters") or wrapped_by(optimizer)):
            messages.info(
                f"{type(optimizer).__name__} may mix its parameters, so every rank holds all its state. If it updates "
                f"each by itself, set `optimizer.mixes_parameters = False` to spread that."
            )
    for optimizer in inner.spread if inner else ():
        StateView(optimizer, _Source(runtime))
    for outer in runtime.optimizer or ():
        for optimizer in (outer, *wrapped_by(outer)):
            if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
                load = _Load()
                handles += [
                    optimizer.register_state_dict_post_hook(_hide_fusing),
                    optimizer.register_load_state_dict_pre_hook(load.before),
                    optimizer.register_load_state_dict_post_hook(load.after),
                ]
    return [handle.remove for handle in handles]


@contextmanager
def as_user_code(runtime: "Runtime", call: str) -> Iterator[None]:
    """A block with whole tensors, wherever the script is. Outside a callback all ranks enter it, or rank 0 alone."""
    access = runtime.access
    if access.in_user_code:
        yield
        return
    meeting = runtime.calls.entered(call, runtime, lambda: Part(_serve, runtime))
    with meeting, access.meeting_afterwards(), access.user_code(runtime):
        yield


def _serve(runtime: "Runtime") -> None:
    with runtime.access.meeting_afterwards(), runtime.access.user_code(runtime):
        pass


@dataclass(frozen=True)
class _Source:
    runtime: "Runtime"

    def is_spread(self, parameter: torch.Tensor) -> bool:
        return runtime_of(parameter) is self.runtime and self.runtime.sharding.trains_any([parameter])

    def reading(self) -> AbstractContextManager[None]:
        return as_user_code(self.runtime, "a read of optimizer.state")

    def fetch(self, optimizer: Optimizer, parameter: nn.Parameter | None) -> States:
        first = next(each for group in optimizer.param_groups for each in group["params"])
        key = key_of(Kind.STATES, first) if parameter is None else key_of(Kind.STATE, parameter)
        return self.runtime.access.optimizer_states(key)


def _hide_fusing(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"] if FUSED_BY_US in vars(optimizer) else ():
        group["fused"] = None


class _Load:
    """Leaves torch the settings alone. It would round the state to the weights' precision, and replace the groups."""

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self._saved = saved
        self._groups = optimizer.param_groups
        return saved | {"state": {}}

    def after(self, optimizer: Optimizer) -> None:
        saved = vars(self).pop("_saved")
        groups = vars(self).pop("_groups")
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            is_left_to_us = FUSED_BY_US in vars(optimizer) and not (loaded.get("fused") or loaded.get("foreach"))
            group.update(settings(loaded) | ({"fused": True, "foreach": None} if is_left_to_us else {}))
        optimizer.param_groups = groups
        pairs = zip(groups, saved["param_groups"], strict=True)
        parameters = {n: p for own, other in pairs for n, p in zip(other["params"], own["params"], strict=True)}
        state = {parameters.get(key, key): map_tensors(value, _widened) for key, value in saved["state"].items()}
        state = {key: dict(value) if torch.is_tensor(key) else value for key, value in state.items()}
        optimizer.__setstate__({"state": defaultdict(dict, state)})
        if not views_of([optimizer]):
            move_state(optimizer)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, in the type of the masters."""
    return tensor.to(CPU, torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
