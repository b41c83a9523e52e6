"""Dropping this rank's gradients of one backward pass, even if they are NaN, when only the card knows whether to.

`is_kept` is a boolean on the card. Many gradients are zeroed at once and in place, before they meet any others.
"""

from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed import get_accelerator

from fastnlp_ds import overrides
from fastnlp_ds.devices import foreach
from fastnlp_ds.tensors import is_aliased, raw

_WAITING_NUMEL = 2**25  # how many elements of a pass's gradients may wait beside the earlier ones


def unshared_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """A parameter's gradient, to be changed in place. Autograd may have given another the same memory."""
    gradient = parameter.grad
    assert gradient is not None
    if is_aliased(gradient):
        gradient = parameter.grad = gradient.clone()
    return gradient


class SetAside:
    """Stages 0 and 1, for one pass: takes the earlier gradients off the parameters, and adds the new ones itself."""

    def __init__(self, parameters: Iterable[torch.Tensor], is_kept: torch.Tensor) -> None:
        self._is_kept = is_kept
        self._earlier = {p: unshared_gradient(p) for p in parameters if p.grad is not None}
        self._waiting: dict[Any, None] = {}
        self._waiting_numel = 0
        for parameter in self._earlier:
            parameter.grad = None

    def note(self, parameter: torch.Tensor) -> None:
        """Note that one of the parameters has got a gradient."""
        if parameter.grad is not None:
            self._waiting[parameter] = None
            self._waiting_numel += parameter.grad.numel() if parameter in self._earlier else 0
        if self._waiting_numel > _WAITING_NUMEL:
            self._add_waiting()

    @torch.no_grad()
    def _add_waiting(self) -> None:
        foreach.zero_unless([parameter.grad for parameter in self._waiting], self._is_kept)
        if known := [parameter for parameter in self._waiting if parameter in self._earlier]:
            torch._foreach_add_([self._earlier[p] for p in known], [p.grad for p in known])
        for parameter in known:
            parameter.grad = None
        self._waiting = {}
        self._waiting_numel = 0

    def end(self) -> None:
        """Give the parameters the sums."""
        self._add_waiting()
        for parameter, gradient in self._earlier.items():
            parameter.grad = gradient


def in_buckets_of_stage_2(zero: Any, parameters: Container[Any], is_kept: torch.Tensor) -> AbstractContextManager[None]:
    """A pass that does so before each bucket is reduced."""
    original = zero.reduce_ipg_grads

    def reduce(comm_dtype: torch.dtype | None = None) -> None:
        for bucket in zero.ipg_buckets.values() if comm_dtype is None else [zero.ipg_buckets[comm_dtype]]:
            owners = (zero.bit16_groups[group][place] for group, place, _ in bucket.params)
            foreach.zero_unless([g for p, g in zip(owners, bucket.grads, strict=True) if p in parameters], is_kept)
            zero._record_bucket_producer(bucket)  # or the stream that reduces would not wait for that
        original(comm_dtype)

    return overrides.own_attribute(zero, "reduce_ipg_grads", reduce)


def in_buckets_of_stage_3(zero: Any, parameters: Container[Any], is_kept: torch.Tensor) -> AbstractContextManager[None]:
    """The same."""
    name = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
    original = getattr(zero, name)

    def reduce(dtype: torch.dtype) -> None:
        with get_accelerator().stream(zero.reduce_and_partition_stream), raw():
            foreach.zero_unless([p.grad for p in zero.ipg_buckets[dtype].params if p in parameters], is_kept)
        original(dtype)

    return overrides.own_attribute(zero, name, reduce)
