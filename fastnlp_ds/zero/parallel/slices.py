"""The slices of weights that ranks hold under tensor parallelism, or of stacked experts.

To ZeRO a slice is an expert's weight: it is reduced and sharded among the ranks that hold the same slice, while the
other weights are sharded over all ranks. Both kinds of gradient are divided by the number of all ranks.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import nn

from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.layout import Layout, layout_of
from fastnlp_ds.zero.optimizer.block_state import Sliceable


def register_groups(peers: Peers, replicas: Peers) -> str:
    """Tell DeepSpeed of a row of ranks and the column that crosses it, and return its name for them."""
    name = f"ep_size_{peers.size}"
    groups._EXPERT_PARALLEL_GROUP[name] = peers.group
    groups._EXPERT_DATA_PARALLEL_GROUP[name] = replicas.group
    return name


def slice_of(parameter: torch.Tensor) -> "SliceLayout | None":
    """A parameter's layout, if it is cut into slices."""
    layout = layout_of(parameter)
    return layout if isinstance(layout, SliceLayout) else None


class SliceLayout(Layout):
    """The layout of a weight that `peers` cut along `dim`. It is the parameter's once `cut` has been called."""

    is_common = False
    is_split = True
    option = "tensor_parallel"

    def __init__(self, parameter: nn.Parameter, dim: int, peers: Peers, replicas: Peers) -> None:
        super().__init__(parameter, peers, replicas)
        self.dim = dim
        self._shape = shape_of(parameter)
        size, rest = divmod(self._shape[dim], peers.size)
        self.sizes = tuple(size + (rank < rest) for rank in range(peers.size))  # each rank's length along `dim`
        self.bounds = sum(self.sizes[: peers.rank]), sum(self.sizes[: peers.rank + 1])  # of this rank's part

    def cut(self, whole: torch.Tensor, *, shards_weights: bool) -> None:
        """Leave the parameter this rank's part of `whole`, and tell DeepSpeed which ranks have the same."""
        self.parameter.data = self.own(whole).clone(memory_format=torch.contiguous_format)
        self.group_name = register_groups(self.peers, self.replicas)
        self.attach()
        marks = vars(self.parameter)
        marks.update(ds_shape=self.parameter.shape, ds_optim_param=True)  # the last keeps it from being broadcast
        if shards_weights:
            marks.update(
                ds_zero_placement_family="autoep_expert",
                ds_zero_partition_group_name=self.group_name,
                ds_zero_partition_process_group=self.replicas.group,
            )
        else:
            marks.update(allreduce=False, group_name=self.group_name)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.dim, self.bounds[0], self.sizes[self.peers.rank])

    def stand_in(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of other values, which a layer can use in place of the parameter."""
        own = self.own(whole.detach())
        vars(own)["ds_layout"] = self
        return own

    def own_source(self, source: Sliceable) -> Sliceable:
        return _SliceSource(source, self) if source.shape == self.shape else source

    def join(self, own: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        parts = []
        own = own.to(self.zero.device)
        for rank, size in enumerate(self.sizes):
            shape = (*self.shape[: self.dim], size, *self.shape[self.dim + 1 :])
            parts.append(own.contiguous() if rank == self.peers.rank else own.new_empty(shape))
            dist.broadcast(parts[-1], group=self.peers.group, group_src=rank)
        yield self.parameter, torch.cat(parts, self.dim)

    def saved_place(self) -> dict[str, Any] | None:
        place = super().saved_place()
        if place is None:
            return None
        if self.dim == 1:
            return place | {"columns": list(self.bounds)}
        first = self.bounds[0] * math.prod(self.shape[1:])
        return {key: first + value for key, value in place.items()}


class _SliceSource:
    """A Sliceable of this rank's part of another that is whole."""

    def __init__(self, whole: Sliceable, part: SliceLayout) -> None:
        self._whole = whole
        self._part = part
        self.shape = tuple(shape_of(part.parameter))

    def read(self, start: int, stop: int) -> torch.Tensor:
        part = self._part
        low, high = part.bounds
        if part.dim == 0:
            first = low * math.prod(part.shape[1:])
            return self._whole.read(first + start, first + stop)
        width = high - low
        top = start // width
        bottom = -(-stop // width)
        rows = self._whole.read(top * part.shape[1], bottom * part.shape[1]).view(bottom - top, part.shape[1])
        return rows[:, low:high].reshape(-1)[start - top * width : stop - top * width]
