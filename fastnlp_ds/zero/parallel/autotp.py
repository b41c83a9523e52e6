"""The exchanges of DeepSpeed's AutoTP, around a computation that a group of ranks shares out.

Every rank of the group has the same loss, and ZeRO averages over all ranks. So between the way in and the way out,
where each rank has only its share of the gradient, that is multiplied by the size of the group. Any weight that is used
there, sliced or whole, then gets the right mean without an exchange of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.module_inject import layers

from fastnlp_ds.nn.exchange import Peers


def scaling_gradient(tensor: Any, factor: float) -> torch.Tensor:
    """The tensor, whose gradient will be multiplied."""
    if tensor.requires_grad:
        tensor.register_hook(functools.partial(_scaled, factor))
    return tensor  # type: ignore[no-any-return]


def _scaled(factor: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if torch.is_grad_enabled():
        raise RuntimeError("A split model has no second derivative, which create_graph=True asks for. Use ZeRO alone.")
    # AutoTP reduces a gradient in place, so it must be contiguous and nobody else's.
    return None if gradient is None else (gradient * factor).contiguous()


def enter(whole: torch.Tensor, peers: Peers) -> torch.Tensor:
    """A tensor that all ranks have, for each to use in its own way."""
    return scaling_gradient(layers.ColumnParallel.apply(peers.group, whole), 1 / peers.size)


def enter_in_columns(whole: torch.Tensor, peers: Peers, sizes: Sequence[int]) -> torch.Tensor:
    """This rank's part of the last dimension of a tensor that all have."""
    own = layers.ScatterToTensorParallelRegion.apply(peers.group, whole, sizes, peers.rank)
    return scaling_gradient(own, 1 / peers.size)


def leave_as_sum(own: torch.Tensor, peers: Peers) -> torch.Tensor:
    """The sum of the ranks' tensors. It overwrites this rank's."""
    return layers.RowParallel.apply(peers.group, scaling_gradient(own, peers.size), False)  # type: ignore[no-any-return]


def leave_as_columns(own: torch.Tensor, peers: Peers, sizes: Sequence[int]) -> torch.Tensor:
    """The ranks' tensors, joined along their last dimension."""
    own = scaling_gradient(own, peers.size)
    return layers.GatherFromTensorParallelRegion.apply(peers.group, own, sizes)  # type: ignore[no-any-return]
