"""Patches to DeepSpeed 0.20 that speed up CPU ranks, where a step is mostly copies and page faults.

gloo's reduce-scatter is an all-reduce of a copy, and its all-gather goes through two more copies. Sending each slice
straight to the rank that owns it moves half the bytes, in place. Every rank adds in rank order, so results repeat.
"""

import itertools
from collections import deque
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage3

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.malloc import keep_freed_memory
from fastnlp_ds.zero.sharding import FlatSharding, Sharding
from fastnlp_ds.zero.stage3.sharding import ParameterSharding

_CHUNK_NUMEL = 2**20  # small enough to be added while it is still in the cache
_CHUNKS_AHEAD = 2
_SMALL_NUMEL = 2**18  # below this a copy costs less than an exchange of its own


def tune_process() -> None:
    """Replace DeepSpeed's all-gather and reduce-scatter."""
    backend = deepspeed.comm.comm.cdb
    backend.all_gather_function = _all_gather
    stage3.reduce_scatter_coalesced = _reduce_scatter


def tune_engine(sharding: Sharding) -> None:
    """Replace an engine's own reduction and gathering, and have malloc keep the memory that each step needs."""
    if isinstance(sharding, FlatSharding):
        _tune_stage_1_or_2(sharding.zero)
    elif isinstance(sharding, ParameterSharding):
        _tune_stage_3(sharding.zero, sharding.hooks.get_param_coordinator())
    keep_freed_memory()


def _tune_stage_1_or_2(zero: Any) -> None:
    original = zero.allreduce_and_scatter
    build = zero._build_compact_grad_partition_buffer

    def reduce(bucket: list[Any], dtype: torch.dtype, *, divide: bool, process_group: Any, **kwargs: Any) -> None:
        if divide or any(len(owners) > 1 or part.dtype != dtype for owners, part, _ in bucket):
            original(bucket, dtype, divide=divide, process_group=process_group, **kwargs)
            return
        runs: list[tuple[int, list[torch.Tensor]]] = []
        for (owner,), part, _ in bucket:  # experts' slices lie between the others, and go to other groups
            if runs and runs[-1][0] == owner and _follows(runs[-1][1][-1], part):
                runs[-1][1].append(part)
            else:
                runs.append((owner, [part]))
        _sum_at_owners([(owner, _joined(parts)) for owner, parts in runs], process_group)
        for _, part, accumulated in bucket:
            if accumulated is not None:
                accumulated.add_(part)

    built: dict[int, Any] = {}

    def zeroed(index: int) -> Any:
        if index in built:
            built[index].flat_partition.zero_()
        return built[index] if index in built else built.setdefault(index, build(index))

    set_up_buckets = zero.setup_buckets
    buffers: dict[tuple[torch.dtype, int], torch.Tensor] = {}

    def keeping_buckets() -> None:
        """glibc seldom finds an aligned block in the gap that one of the same size has left, so the heap would grow."""
        if zero.ready_for_gradients:
            return
        with overrides.attribute(zero, "reduce_bucket_size", 0 if buffers else zero.reduce_bucket_size):
            set_up_buckets()
        for dtype, bucket in zero.ipg_buckets.items():
            bucket.buffer[:] = [buffers.setdefault((dtype, at), new) for at, new in enumerate(bucket.buffer)]

    zero.setup_buckets = keeping_buckets
    zero.allreduce_and_scatter = reduce
    if zero.gradient_accumulation_dtype == torch.float32:  # in 16 bits, a forward pass has that memory
        zero._build_compact_grad_partition_buffer = zeroed
    if zero.dtype == torch.float32 and zero.contiguous_gradients and not zero.cpu_offload:
        # DeepSpeed keeps this buffer for 16-bit models that accumulate in fp32. It saves two copies of the gradients.
        zero._use_compact_grad_partition_buffer = lambda index: True


def _tune_stage_3(zero: Any, coordinator: Any) -> None:
    name = "_PartitionedParameterCoordinator__all_gather_params_"
    together = getattr(coordinator, name)

    def gather(parameters: list[Any], *args: Any, **kwargs: Any) -> None:
        """A parameter that is gathered alone arrives in place. Several arrive in a buffer, and are copied out."""
        together([parameter for parameter in parameters if parameter.ds_numel < _SMALL_NUMEL], *args, **kwargs)
        for parameter in sorted(parameters, key=lambda parameter: parameter.ds_id):
            if parameter.ds_numel >= _SMALL_NUMEL:
                together([parameter], *args, **kwargs)

    setattr(coordinator, name, gather)
    zero.flatten = _joined  # the step flattens gradients that already lie side by side


def _follows(first: torch.Tensor, second: torch.Tensor) -> bool:
    same_memory = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return same_memory and second.storage_offset() == first.storage_offset() + first.numel()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if all(tensor.is_contiguous() for tensor in tensors) and all(map(_follows, tensors, tensors[1:])):
        return tensors[0].as_strided([sum(tensor.numel() for tensor in tensors)], [1])
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _sum_at_owners(parts: list[tuple[int, torch.Tensor]], group: Any) -> None:
    rank = dist.get_rank(group)
    size = dist.get_world_size(group)
    # Unlike a collective, a send or receive does not follow a timeout that was set after the group was made.
    timeout = (group or dist.group.WORLD)._get_backend(torch.device(CPU)).options._timeout  # type: ignore[union-attr]
    parts = [(owner, chunk) for owner, part in parts if part.numel() for chunk in part.split(_CHUNK_NUMEL)]
    sends: list[Any] = [dist.isend(part, group=group, group_dst=owner) for owner, part in parts if owner != rank]
    arriving: deque[tuple[Any, torch.Tensor, torch.Tensor]] = deque()

    def add_until(num_left: int) -> None:
        while len(arriving) > num_left:
            work, part, received = arriving.popleft()
            work.wait(timeout)
            part.add_(received)

    for (owner, part), peer in itertools.product(parts, range(size)):
        if owner == rank != peer:
            received = torch.empty_like(part)
            arriving.append((dist.irecv(received, group=group, group_src=peer), part, received))
            add_until(_CHUNKS_AHEAD)
    add_until(0)
    for send in sends:
        send.wait(timeout)


def _reduce_scatter(tensors: list[torch.Tensor], group: Any = None) -> list[torch.Tensor]:
    """This rank's slice of each tensor's mean. Large ones are sent from where they lie, and small ones as one."""
    rank = dist.get_rank(group)
    size = dist.get_world_size(group)
    small = [tensor for tensor in tensors if tensor.numel() < _SMALL_NUMEL]
    packed = torch.cat([tensor.reshape(-1) for tensor in small]) if small else torch.empty(0)
    pending = [dist.all_reduce(packed, group=group, async_op=True)] if small else []
    unpacked = iter(packed.split([tensor.numel() for tensor in small]))
    parts: list[tuple[int, torch.Tensor]] = []
    own = []
    for tensor in tensors:
        count = -(-tensor.numel() // size)
        is_small = tensor.numel() < _SMALL_NUMEL
        flat = next(unpacked) if is_small else tensor.detach().reshape(-1)
        slices = [flat[owner * count : (owner + 1) * count] for owner in range(size)]
        if not is_small:
            slices[rank] = slices[rank].clone()  # autograd may have given another parameter the same memory
            parts += enumerate(slices)
        own.append(slices[rank])
    _sum_at_owners(parts, group)
    _Works(pending).wait()
    return [part.div_(size) for part in own]


def _all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
    parts = output_tensor.data.view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)].copy_(input_tensor.data.view(-1))  # which costs nothing if it is there already
    works = _Works(
        [dist.broadcast(part, group=group, async_op=True, group_src=rank) for rank, part in enumerate(parts)]
    )
    return works if async_op else works.wait()


class _Works:
    """Several collectives under way, to be waited for as one."""

    def __init__(self, works: list[Any]) -> None:
        self._works = works

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()
