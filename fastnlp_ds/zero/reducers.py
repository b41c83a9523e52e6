"""Running backward passes and averaging their gradients over the ranks, in the way that each stage needs."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.devices import foreach
from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero import zeroing
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.parallel import slice_buckets
from fastnlp_ds.zero.parameters import is_slice, on_plain_tensors
from fastnlp_ds.zero.patches import (
    frozen_gradients,
    missing_gradients,
    offloaded_gradients,
    shared_gradients,
    unscaled_loss,
)
from fastnlp_ds.zero.patches.gradient_order import FixedOrder, Gate
from fastnlp_ds.zero.patches.speed import blocking_fetch, bucket_filling, copying_back, draining, needless_passes
from fastnlp_ds.zero.patches.stage3 import early_release, leaf_gradients, reuse_scan, rnn_order, second_gradient
from fastnlp_ds.zero.sharding import Sharding


class Reducer:
    """Accumulates gradients on each rank, and averages them when they are needed: stage 0.

    The engine runs with `managed_gradient_accumulation` off, so it accumulates until it is told to step.
    """

    DROPS_FROZEN = "allreduce_gradients"  # the method of the engine, or at a higher stage of its optimizer, that does
    NEEDS_RAW: tuple[str, ...] = ()  # the methods of DeepSpeed's optimizer that touch parameters outside its step
    during_backward = False

    def __init__(self, sharding: Sharding, model: nn.Module, gate: Gate | None) -> None:
        self._sharding = sharding
        self._engine = sharding.engine
        self._zero = sharding.zero
        self._model = model
        self._gate = gate
        self._reduced = False
        self._zeroable = dict.fromkeys(p for p in sharding.pieces if not layout_of(p).has_peers_gradients)
        self._set_aside: zeroing.SetAside | None = None
        self._backward = self._engine.backward  # DeepSpeed's, and not the one that a callback later finds there
        self.arrivals: Counter[torch.Tensor] = Counter()  # how many gradients each parameter got since the last step
        self.reached: set[torch.Tensor] = set()  # the same parameters, but a pass that was discarded counts too
        self.handles = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in sharding.pieces
        ]
        owner, seen = (self._engine, sharding.parameters) if sharding.replicated else (self._zero, sharding.pieces)
        frozen_gradients.reduce_those_trained(owner, self.DROPS_FROZEN, {p: p in sharding.pieces for p in seen})
        self._set_up()
        if sharding.shards_weights or any(map(is_slice, sharding.pieces)):
            for name in self.NEEDS_RAW:
                setattr(self._zero, name, on_plain_tensors(getattr(self._zero, name)))

    def _set_up(self) -> None:
        copying_back.copy_back_at_once(self._engine)

    @property
    def pending(self) -> bool:
        """Whether gradients are waiting for a step."""
        return bool(self.arrivals) or self._engine._unmanaged_backward_count > 0

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.arrivals[parameter] += 1
        self.reached.add(parameter)
        if self._reduced:
            self._reopen()
        if self._set_aside and parameter in self._zeroable:
            self._set_aside.note(parameter)

    def _reopen(self) -> None:
        """Allow another backward pass after a reduction. Experts and slices would be divided twice: scale them back."""
        if self._reduced and self._sharding.replicated:
            for parameter in self._sharding.parameters:
                layout = layout_of(parameter)
                if layout.group_name and layout.holder is parameter and parameter.grad is not None:
                    parameter.grad.mul_(layout.peers.size)
        self._reduced = False

    def set_reached(self, parameters: Iterable[torch.Tensor]) -> None:
        """Say which parameters count as having got a gradient, after an edit or a pass that is not to count."""
        self.reached = set(parameters)

    def backward(self, loss: torch.Tensor, loss_scale: float, *, retain_graph: bool = False) -> None:
        """Add a loss's gradients to those since the last step."""
        if isinstance(self._zero, ZeROOptimizer):
            # The engine only does this when the loss came straight out of its own forward.
            self._zero.set_gradient_accumulation_boundary(False)
        if loss_scale != 1 and not unscaled_loss.engine_scales_loss(self._engine):
            loss = loss * loss_scale
        self._reopen()
        with self._sharding.running("backward", again=retain_graph):
            self._run_backward(functools.partial(self._backward, loss, retain_graph, scale_wrt_gas=False))

    def _run_backward(self, run: Callable[[], Any]) -> None:
        run()
        if self._gate:
            self._gate.end()

    def _fill_missing(self) -> None:
        for parameter in self._sharding.pieces:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def check(self) -> None:
        """Raise if this rank's gradients cannot be completed. No other rank takes part."""

    @on_raw
    def finish(self) -> None:
        """Complete the averaging, so that the sharding's gradients can be read. Collective."""
        if self._sharding.replicated:
            self._fill_missing()
            if self._engine.world_size == 1:  # DeepSpeed would still copy each gradient twice
                return
        if not self._reduced:
            with overrides.attribute(self._engine, "_running_engine_step", True):
                self._engine.allreduce_gradients(self._engine.zero_reduce_bucket_size())
            self._reduced = True

    def scale(self, factor: float | torch.Tensor) -> None:
        """Multiply what has accumulated. Once any of it has been reduced, all ranks must give the same factor."""
        foreach.multiply([zeroing.unshared_gradient(p) for p in self._sharding.pieces if p.grad is not None], factor)

    def _scale_shard(self, factor: float | torch.Tensor) -> None:
        self.finish()
        foreach.multiply(self._sharding.gradients(), factor)
        self._sharding.gradients_changed()

    def zeroing_unless(self, is_kept: torch.Tensor) -> AbstractContextManager[Any]:
        """A pass whose gradients on this rank are 0 unless a boolean on the card is true.

        It leaves out those of experts and tables, which hold the other ranks' gradients too.
        """
        self._reopen()
        stack = ExitStack()
        set_aside = zeroing.SetAside(self._zeroable, is_kept)
        stack.callback(set_aside.end)
        stack.enter_context(overrides.attribute(self, "_set_aside", set_aside))
        return stack

    def expect_late(self, parameters: set[nn.Parameter]) -> None:
        """Note the parameters that some rank's backward passes missed."""

    def holding_while(self, is_held: Callable[[], bool]) -> AbstractContextManager[None]:
        """A pass that reduces nothing while this is true. A rank that did could miss the others at another exchange."""
        return nullcontext()

    def reset(self) -> None:
        """Start the next step's count, once the gradients are stepped or discarded."""
        self.arrivals.clear()
        self._engine._unmanaged_backward_count = 0
        self._reduced = False


class FlatReducer(Reducer):
    """Accumulates like stage 0, and averages into each rank's flat shard: stage 1."""

    DROPS_FROZEN = "_finalize_cpu_offload_gradient_accumulation"
    NEEDS_RAW = (
        "process_gradients",
        "overlapping_partition_gradients_reduce_epilogue",
        "reduce_gradients",
        "_get_compact_grad_partition_buffer",
    )

    def _set_up(self) -> None:
        shared_gradients.copy_shared_gradients(self._zero)
        capacity = bucket_filling.fill_buckets_at_once(self._zero)
        slice_buckets.end_buckets_alike(self._zero, capacity)
        needless_passes.skip_them(self._engine)
        missing_gradients.fill_before_reducing(self._zero, self._fill_missing)
        self._in_shard = False

    def finish(self) -> None:
        super().finish()
        self._in_shard = True

    def scale(self, factor: float | torch.Tensor) -> None:
        if self._in_shard:
            self._scale_shard(factor)
        else:
            super().scale(factor)

    def reset(self) -> None:
        super().reset()
        self._in_shard = False


class _DuringBackward(Reducer):
    """Averages within each backward pass, which cannot be undone halfway."""

    during_backward = True
    _interrupted = False

    def scale(self, factor: float | torch.Tensor) -> None:
        self._scale_shard(factor)

    def _run_backward(self, run: Callable[[], Any]) -> None:
        self.check()
        self._interrupted = True
        run()
        self._interrupted = False

    def finish(self) -> None:
        self.check()

    def check(self) -> None:
        if self._interrupted:
            raise RuntimeError(
                f"A backward pass ended in an error, and ZeRO stage {self._engine.zero_optimization_stage()} cannot "
                f"undo the half that it had reduced. Restart from a checkpoint. To catch such errors and go on, use "
                f"'deepspeed_stage_1'."
            )


class OrderedReducer(_DuringBackward):
    """Averages during backward, in an order that all ranks share: stage 2."""

    DROPS_FROZEN = FlatReducer.DROPS_FROZEN
    NEEDS_RAW = FlatReducer.NEEDS_RAW

    def _set_up(self) -> None:
        shared_gradients.copy_shared_gradients(self._zero)
        if self._zero.cpu_offload:
            offloaded_gradients.offload_gradients_once(self._zero)
        capacity = bucket_filling.fill_buckets_at_once(self._zero)
        slice_buckets.end_buckets_alike(self._zero, capacity)
        needless_passes.skip_them(self._engine)
        draining.order_streams_at_stage_2(self._zero)
        self._order = FixedOrder(self._zero, self._gate)

    def zeroing_unless(self, is_kept: torch.Tensor) -> AbstractContextManager[Any]:
        return zeroing.in_buckets_of_stage_2(self._zero, self._zeroable, is_kept)

    def expect_late(self, parameters: set[nn.Parameter]) -> None:
        self._order.postpone(parameters)

    def holding_while(self, is_held: Callable[[], bool]) -> AbstractContextManager[None]:
        return overrides.attribute(self._order, "is_held", is_held)


class LockstepReducer(_DuringBackward):
    """Averages during backward, which `Lockstep` holds to the same path on all ranks: stage 3."""

    DROPS_FROZEN = "independent_gradient_partition_epilogue"
    NEEDS_RAW = ("reduce_ready_partitions_and_remove_grads", DROPS_FROZEN)

    def _set_up(self) -> None:
        early_release.keep_for_backward(self._zero.parameter_offload.get_param_coordinator())
        reuse_scan.index_reuses(self._zero.parameter_offload.get_param_coordinator())
        draining.order_streams_at_stage_3(self._zero)
        blocking_fetch.fetch_without_waiting(self._zero)
        leaf_gradients.reduce_leaves_last(self._zero)
        rnn_order.reduce_rnns_in_order(self._zero, self._model)
        self.handles += second_gradient.reduce_before_second_gradient(self._zero, self._sharding.pieces)

    def zeroing_unless(self, is_kept: torch.Tensor) -> AbstractContextManager[Any]:
        return zeroing.in_buckets_of_stage_3(self._zero, self._zeroable, is_kept)

    def _run_backward(self, run: Callable[[], Any]) -> None:
        super()._run_backward(run)
        if late := {p for held in self._zero.leaf_parameters.values() for p in held if p.grad is not None}:
            self._interrupted = True
            raise RuntimeError(
                f"{messages.some(name for name, p in self._model.named_parameters() if p in late)} got a gradient from "
                f"outside its leaf module or its MoE layer, which ZeRO stage 3 would miss. Untie it, make a module "
                f"that holds all its uses the leaf, or use 'deepspeed_stage_2'."
            )
