"""Stages 1 and 2 copy each gradient into the bucket by itself, work out its owners, and copy it out again.

Gradients that arrive together mostly lie side by side in their group. So a bucket in that order is filled by one
operator, and has one slice for each owner. DeepSpeed's own method still reduces those.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import get_accelerator
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.tensors import is_aliased
from fastnlp_ds.zero.layout import layout_of


def fill_buckets_at_once(zero: Any) -> int:
    """Take over the buckets, unless the engine offloads, has weights of two types, or is set to reduce otherwise.

    Returns the number of elements that a bucket now takes.
    """
    is_usual = zero.contiguous_gradients and zero.reduce_scatter and zero.use_multi_rank_bucket_allreduce
    is_mean = zero.gradient_average and zero.sequence_parallel_size == 1
    is_one_type = len(zero.ipg_buckets) == 1 and all(p.dtype == zero.dtype for g in zero.bit16_groups for p in g)
    if is_usual and is_mean and is_one_type and not (zero.cpu_offload or zero.use_grad_accum_attribute):
        return _Buckets(zero).capacity
    return int(zero.reduce_bucket_size)


@dataclass
class _Slice:
    """Neighbouring elements of a bucket that one rank owns. They begin at `place` in its part of a parameter group."""

    group: int
    owner: int
    place: int
    numel: int


class _Buckets:
    """Keeps gradients in DeepSpeed's list until they fill a bucket. They take the place of its second buffer."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        ((self._dtype, self._bucket),) = zero.ipg_buckets.items()
        self._entries: dict[nn.Parameter, tuple[int, int, int]] = {}  # as the bucket lists a parameter
        self._offsets: dict[int, int] = {}  # in the group, by DeepSpeed's number
        for group, parameters in enumerate(zero.bit16_groups):
            self._entries |= {p: (group, place, zero.get_param_id(p)) for place, p in enumerate(parameters)}
            numbers = map(zero.get_param_id, zero.round_robin_bit16_groups[group])
            self._offsets.update(zip(numbers, zero.round_robin_bit16_offsets[group], strict=True))
        layouts = map(layout_of, self._entries)
        self._held_alone = {
            each.parameter for each in layouts if each.is_exchanged and each.replicas.size == 1 and each.group_name
        }
        self._has_streams = not get_accelerator().is_synchronized_device()
        self._last_stream: Any = None  # that has used the buffer
        # A CPU rank has no second buffer, so its waiting gradients take half of the one, which stays untouched.
        self.capacity: int = zero.reduce_bucket_size // (1 if self._has_streams else 2)
        self._set_up = zero.setup_buckets
        zero.setup_buckets = self._set_up_one_buffer
        zero.reduce_independent_p_g_buckets_and_remove_grads = self._add
        zero.reduce_ipg_grads = self._reduce
        zero._use_compact_grad_partition_buffer = lambda group: True

    def _set_up_one_buffer(self) -> None:
        if not self._zero.ready_for_gradients:
            with overrides.attribute(self._zero, "overlap_comm", False):
                self._set_up()

    def _add(self, parameter: nn.Parameter, _group: int) -> None:
        gradient = parameter.grad
        if gradient is None or not (numel := gradient.numel()):
            return
        if parameter in self._held_alone:
            self._add_to_partition(parameter, gradient)
            return
        bucket = self._bucket
        if bucket.elements + numel > self.capacity:
            self._zero.reduce_ipg_grads(self._dtype)
        parameter.grad = None
        bucket.elements += numel
        bucket.grads.append(gradient)
        bucket.params.append(self._entries[parameter])

    def _add_to_partition(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        """One pass over the gradient of an expert that no other rank holds. Through a bucket it would take three."""
        group, _, number = self._entries[parameter]
        total = self._zero._get_compact_grad_partition_buffer(group).flat_partition
        share = 1 / dist.get_world_size(self._zero.dp_process_group)
        total.narrow(0, self._offsets[number], gradient.numel()).add_(gradient.reshape(-1), alpha=share)
        parameter.grad = None

    def _reduce(self, comm_dtype: torch.dtype | None = None) -> None:
        zero = self._zero
        bucket = self._bucket
        if not bucket.params:
            return
        accelerator = get_accelerator()
        is_beside = zero.overlap_comm and self._has_streams
        if self._has_streams:  # the last bucket must have left the buffer
            current = accelerator.current_stream()
            if self._last_stream is not None:
                current.wait_stream(self._last_stream)
            self._last_stream = zero.reduction_stream if is_beside else current
        places = [(group, self._offsets[number]) for group, _, number in bucket.params]
        order = sorted(range(len(places)), key=places.__getitem__)
        slices = self._slices([(*places[at], bucket.grads[at].numel()) for at in order])
        flat = self._joined([bucket.grads[at] for at in order])
        bucket.clear()

        by_ranks: dict[Any, list[tuple[frozenset[int], torch.Tensor, torch.Tensor | None]]] = {}
        for each, values in zip(slices, flat.split([each.numel for each in slices]), strict=True):
            ranks = zero.real_dp_process_group[each.group]
            total = None
            if each.owner == dist.get_rank(ranks):
                total = zero._get_compact_grad_partition_buffer(each.group).flat_partition
                total = total[each.place : each.place + each.numel]
            by_ranks.setdefault(ranks, []).append((frozenset([each.owner]), values, total))
        if is_beside:
            zero.reduction_stream.wait_stream(accelerator.current_stream())
            flat.record_stream(zero.reduction_stream)
        # DeepSpeed would join the slices in a copy. Experts' go to other ranks, and still need that.
        flatten = (lambda _: flat) if len(by_ranks) == 1 else zero.flatten
        stream = zero.reduction_stream if is_beside else None
        with accelerator.stream(stream), overrides.attribute(zero, "flatten", flatten):
            flat.div_(dist.get_world_size(zero.dp_process_group))
            for ranks, parts in by_ranks.items():
                zero.allreduce_and_scatter(
                    parts, self._dtype, numel_per_bucket=flat.numel(), divide=False, process_group=ranks
                )

    def _joined(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """One that no bucket can hold is reduced where it lies, unless autograd has given another that memory."""
        buffer = self._bucket.buffer[0]
        if self._bucket.elements > self.capacity:
            (gradient,) = gradients
            return (gradient.clone() if is_aliased(gradient) else gradient).reshape(-1)
        return torch.cat([gradient.reshape(-1) for gradient in gradients], out=buffer[: self._bucket.elements])

    def _slices(self, gradients: list[tuple[int, int, int]]) -> list[_Slice]:
        """Those of gradients that are given by their group, their offset in it and their size."""
        slices: list[_Slice] = []
        for group, offset, numel in gradients:
            size = int(self._zero.partition_size[group])
            stop = offset + numel
            while offset < stop:
                owner, place = divmod(offset, size)
                count = min(stop - offset, size - place)
                last = slices[-1] if slices else None
                if last and (last.group, last.owner, last.place + last.numel) == (group, owner, place):
                    last.numel += count
                else:
                    slices.append(_Slice(group, owner, place, count))
                offset += count
        return slices
