"""Evaluation in which ranks may have different numbers of batches, or none."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.memory import measure
from fastnlp_ds.config.presets import max_live_numel
from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.data.streams import streams
from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.evaluation.padding import UnpaddedEvaluation
from fastnlp_ds.tensors import moved
from fastnlp_ds.training.forward_pass import forward_pass
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.forward import Call

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for activations


def running_statistics(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that training updates from each rank's own batches."""
    modules = [(name, module) for name, module in model.named_modules() if getattr(module, "track_running_stats", 0)]
    return {name: buffer for path, module in modules for name, buffer in module.named_buffers(path, recurse=False)}


def _warn_of_drifting_buffers(runtime: Runtime) -> None:
    state = runtime.model.state_dict(keep_vars=True) if runtime.mesh.size > 1 and runtime.step else {}
    sums = {name: repr(b.float().sum().item()) for name, b in runtime.model.named_buffers() if name in state}
    first, *others = (sums and consistency.compare("an evaluation", sums).differing) or [sums]
    if drifted := [name for name in first if any(other[name] != first[name] for other in others)]:
        messages.warn_once(
            f"The ranks hold different values of {messages.some(drifted)}, as each updates them from its own batches. "
            f"One process would compute other values. To match it, all_reduce what you put into these buffers."
        )


def check_streams(loader: Any) -> None:
    """Raise if the ranks have split a stream, and read different samples from it. Collective."""
    if streams.ways_of(loader) > 1:
        read = collectives.gather(loader.reader.digests)
        if any(len(set(digests)) > 1 for digests in zip(*read, strict=False)):
            raise ValueError(loaders.STREAMS_DIFFER)


def weights_fit(runtime: Runtime) -> bool:
    """Whether this rank has room for all the weights during an evaluation."""
    limit = runtime.config["zero_optimization"].get("stage3_max_live_parameters")
    placement = runtime.job.placement
    if limit not in (None, max_live_numel(placement.accelerator)) and limit < measure(runtime.model).numel:
        return False  # the user has set a limit
    free_bytes = placement.accelerator.free_bytes(len(placement.devices))
    num_bytes = sum(shape_of(p).numel() * p.element_size() for p in runtime.model.parameters())
    return num_bytes <= _SHARE_OF_FREE_MEMORY * free_bytes


class Evaluation:
    """One `Evaluator.run`. Ranks keep step only around spread layers, or if stage 3's weights do not fit a device."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._keep_step = False
        self._unpadded: UnpaddedEvaluation | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Prepare the model for a block of forward passes. Collective."""
        runtime = self._runtime
        with ExitStack() as stack:
            stack.enter_context(runtime.access.paused("an evaluation"))
            stack.enter_context(torch.no_grad())
            runtime.budget.begin_evaluation()
            # Training then draws the same numbers however often it is evaluated, which a resumed run relies on.
            stack.enter_context(randomness.preserved(runtime.device))
            if not collectives.alone():
                for buffer in running_statistics(runtime.model).values():
                    dist.broadcast(buffer, src=0)
                _warn_of_drifting_buffers(runtime)
            if not runtime.sharding.is_whole:
                self._gather_or_keep_step(stack)
            if not self._keep_step and runtime.unpadding.stacks and not runtime.layers:
                self._unpadded = UnpaddedEvaluation(runtime)
                stack.enter_context(runtime.unpadding.intercepting(self._unpadded.run_stack))
            if runtime.layers.order and not self._keep_step:
                stack.enter_context(runtime.layers.order.serving())
            yield

    def _gather_or_keep_step(self, stack: ExitStack) -> None:
        runtime = self._runtime
        if collectives.alone() and runtime.mesh.size > 1:
            raise RuntimeError("At ZeRO stage 3 no rank can evaluate alone. Run the Evaluator on every rank.")
        if collectives.maximum([not weights_fit(runtime)]) == [0]:
            stack.enter_context(runtime.sharding.gathered(None))
            return
        self._keep_step = True
        stack.callback(runtime.sharding.release_weights)
        stack.enter_context(runtime.sharding.evaluating())
        if runtime.zero.lockstep:
            stack.enter_context(runtime.zero.lockstep.evaluating())

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `call(batch)`, and return its outputs in fp32."""
        precision = self._runtime.precision
        if self._keep_step:
            self._next_round(batch, busy=True)
            return precision.cast_outputs(forward_pass(self._runtime, call, batch))
        if self._unpadded:
            call = functools.partial(self._unpadded.forward, call)
        run = self._runtime.prepared(call)
        return precision.cast_outputs(self._runtime.cutter.forward(run, call, batch, with_all_ranks=False))

    def wait_for_others(self, call: Call) -> None:
        """Wait for the other ranks' batches. If they keep step, run a busy rank's meanwhile, unseen by any metric."""
        self._runtime.layers.end_pass()
        while self._keep_step and (borrowed := self._next_round(None, busy=False)):
            forward_pass(self._runtime, call, moved(borrowed[0], self._runtime.device))

    def _next_round(self, batch: Any, *, busy: bool) -> list[Any]:
        rank = self._runtime.mesh.rank
        source, any_idle = collectives.maximum([rank if busy else -1, not busy])
        return (
            [collectives.share(moved(batch, CPU) if rank == source else None, source)]
            if source >= 0 and any_idle
            else []
        )
