"""Evaluation in which ranks may have different numbers of batches, or none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import messages
from ..accelerator import HOST
from ..config.memory import measure
from ..config.presets import max_live_numel
from ..data import randomness
from . import collectives, precision
from .engine import Runtime
from .partitions import ParameterPartitions
from .wrapper import Call

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for activations


def running_statistics(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that training updates from each rank's own batches."""
    modules = [(name, module) for name, module in model.named_modules() if getattr(module, "track_running_stats", 0)]
    return {name: buffer for path, module in modules for name, buffer in module.named_buffers(path, recurse=False)}


def _warn_of_drifting_buffers(runtime: Runtime) -> None:
    state = runtime.model.state_dict(keep_vars=True) if runtime.world.size > 1 and runtime.stepper else {}
    sums = {name: repr(b.float().sum().item()) for name, b in runtime.model.named_buffers() if name in state}
    first, *others = collectives.gather(sums) if sums else [sums]
    if drifted := [name for name in first if any(other[name] != first[name] for other in others)]:
        messages.warn_once(
            f"The ranks hold different values of {messages.some(drifted)}, as each updates them from its own batches. "
            f"One process would compute other values. To match it, all_reduce what you put into these buffers."
        )


class Evaluation:
    """One `Evaluator.run`. Ranks keep step only around spread layers, or if stage 3's weights do not fit a device."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._keep_step = False

    @contextmanager
    def running(self) -> Iterator[None]:
        runtime = self._runtime
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # Training then draws the same numbers however often it is evaluated, which a resumed run relies on.
            stack.enter_context(randomness.preserved(runtime.world.device))
            if not collectives.alone():
                for buffer in running_statistics(runtime.model).values():
                    dist.broadcast(buffer, src=0)
                _warn_of_drifting_buffers(runtime)
            if isinstance(runtime.partitions, ParameterPartitions):
                self._prepare_stage_3(stack, runtime.partitions)
            if runtime.layers.roll_call and not self._keep_step:
                stack.enter_context(runtime.layers.roll_call.serving())
            yield

    def _prepare_stage_3(self, stack: ExitStack, partitions: ParameterPartitions) -> None:
        runtime = self._runtime
        if collectives.alone() and runtime.world.size > 1:
            raise RuntimeError("At ZeRO stage 3 no rank can evaluate alone. Run the Evaluator on every rank.")
        if collectives.maximum([not self._fits()], runtime.world.device) == [0]:
            stack.enter_context(runtime.state.gathered())
            return
        self._keep_step = True
        stack.callback(partitions.hooks.partition_all_parameters)
        if runtime.lockstep:
            stack.enter_context(runtime.lockstep.evaluating())

    def _fits(self) -> bool:
        runtime = self._runtime
        limit = runtime.config["zero_optimization"].get("stage3_max_live_parameters")
        placement = runtime.world.placement
        if limit not in (None, max_live_numel(placement.accelerator)) and limit < measure(runtime.model).numel:
            return False  # the user has set a limit
        free_bytes = placement.accelerator.free_bytes(len(placement.devices))
        return runtime.state.num_bytes() <= _SHARE_OF_FREE_MEMORY * free_bytes

    def forward(self, call: Call, batch: Any) -> Any:
        if self._keep_step:
            self._next_round(batch, busy=True)
            return precision.cast_up(self._runtime.forward(call, batch))
        return precision.cast_up(call(precision.cast_down(batch, self._runtime.dtype)))

    def finish_pass(self, call: Call) -> None:
        """A rank that has run out of batches runs a busy rank's, unseen by any metric, until all have run out."""
        device, roll_call = self._runtime.world.device, self._runtime.layers.roll_call
        if roll_call:
            roll_call.end()
        while self._keep_step and (borrowed := self._next_round(None, busy=False)):
            self._runtime.forward(call, precision.map_tensors(borrowed[0], lambda tensor: tensor.to(device)))

    def _next_round(self, batch: Any, *, busy: bool) -> list[Any]:
        world = self._runtime.world
        lender, any_idle = collectives.maximum([world.rank if busy else -1, not busy], world.device)
        if lender < 0 or not any_idle:
            return []
        lent = precision.map_tensors(batch, lambda tensor: tensor.to(HOST)) if world.rank == lender else None
        return [collectives.share(lent, source=lender)]
