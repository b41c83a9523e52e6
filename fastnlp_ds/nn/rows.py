"""A table of which rank r of N holds rows r, r + N and so on: filling it and gathering it, a chunk at a time."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.kernels import device_for
from fastnlp_ds.nn.exchange import Peers

RowSource = Callable[[int, int], torch.Tensor]
"""Rows `low` up to `high` of the whole table. They are asked for in order, in the same chunks at any world size."""

_CHUNK_NUMEL = 2**20


def fill(own: torch.Tensor, total: int, peers: Peers, read: RowSource) -> None:
    """Copy this rank's rows of a table of `total` rows into `own`."""
    step = max(1, _CHUNK_NUMEL // own.shape[1])
    for low in range(0, total, step):
        first = (peers.rank - low) % peers.size
        mine = read(low, min(low + step, total)).detach()[first :: peers.size]
        own.detach()[(low + first) // peers.size :][: len(mine)].copy_(mine.contiguous())


def gather(own: torch.Tensor, total: int, peers: Peers, *, keep: bool = True) -> torch.Tensor:
    """The whole table on the host. A rank that does not `keep` it takes part, and gets an empty one."""
    width = own.shape[1]
    whole = torch.empty(total if keep else 0, width, dtype=own.dtype, device=CPU)
    step = max(1, _CHUNK_NUMEL // width // peers.size)
    device = device_for(dist.get_backend(peers.group), own) if peers.size > 1 else own.device
    for first in range(0, -(-total // peers.size), step):
        parts = own.new_zeros((peers.size, step, width), device=device)
        mine = own.detach()[first : first + step]
        parts[peers.rank, : len(mine)].copy_(mine)
        if peers.size > 1:
            dist.all_gather(list(parts), parts[peers.rank].clone(), group=peers.group)
        target = whole[first * peers.size :][: step * peers.size]
        target.copy_(parts.transpose(0, 1).reshape(-1, width)[: len(target)])
    return whole


def merged(ids: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id once and in order, with the sum of its values in fp32 or more."""
    unique, places = ids.unique(return_inverse=True)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return unique, values.new_zeros((len(unique), values.shape[1])).index_add_(0, places, values)
