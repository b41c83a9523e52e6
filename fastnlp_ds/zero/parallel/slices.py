"""The slices of weights that ranks hold under tensor parallelism.

To ZeRO a slice is an expert's weight: it is reduced and sharded among the ranks that hold the same slice, while the
other weights are sharded over all ranks. Both kinds of gradient are divided by the number of all ranks.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.zero.parallel.experts import group_name, register_groups


@dataclass(frozen=True, eq=False)
class TensorSlice:
    """This rank's part of a weight of `shape`, which `peers` have cut along `dim`. `replicas` have the same part."""

    shape: torch.Size
    dim: int
    peers: Peers
    replicas: Peers

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each rank's length along `dim`."""
        size, rest = divmod(self.shape[self.dim], self.peers.size)
        return tuple(size + (rank < rest) for rank in range(self.peers.size))

    @property
    def bounds(self) -> tuple[int, int]:
        """Where this rank's part begins and ends along `dim`."""
        low, high, *_ = [0, *itertools.accumulate(self.sizes)][self.peers.rank :]
        return low, high

    @property
    def own_shape(self) -> torch.Size:
        """The shape of this rank's part."""
        return self._shape_at(self.peers.rank)

    @property
    def group_name(self) -> str:
        """DeepSpeed's name for the two process groups."""
        return group_name(self.peers)

    def _shape_at(self, rank: int) -> torch.Size:
        return torch.Size([*self.shape[: self.dim], self.sizes[rank], *self.shape[self.dim + 1 :]])

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of this rank's part of a whole tensor."""
        return whole.narrow(self.dim, self.bounds[0], self.sizes[self.peers.rank])

    def gathered(self, own: torch.Tensor) -> torch.Tensor:
        """The whole tensor from the peers' parts. Collective."""
        parts = [own.new_empty(self._shape_at(rank)) for rank in range(self.peers.size)]
        parts[self.peers.rank] = own.contiguous()
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=self.peers.group, group_src=rank)
        return torch.cat(parts, self.dim)

    def cut(self, parameter: nn.Parameter, whole: torch.Tensor, *, shards_weights: bool) -> None:
        """Leave a parameter this rank's part of `whole`, and tell DeepSpeed which ranks have the same."""
        parameter.data = self.own(whole).clone(memory_format=torch.contiguous_format)
        register_groups(self.peers, self.replicas)
        vars(parameter).update(ds_slice=self, ds_optim_param=True)  # the last keeps the engine from broadcasting it
        if shards_weights:
            vars(parameter).update(
                ds_zero_placement_family="autoep_expert",
                ds_zero_partition_group_name=self.group_name,
                ds_zero_partition_process_group=self.replicas.group,
            )
        else:
            vars(parameter).update(allreduce=False, group_name=self.group_name)


Slices = Mapping[nn.Parameter, TensorSlice]
