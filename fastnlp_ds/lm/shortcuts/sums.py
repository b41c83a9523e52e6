"""Summing a head's gradients over its chunks in place, where autograd would make one for each chunk."""

from typing import Any

import torch
from torch import nn

from fastnlp_ds.devices.fused.products import add_product


class Sum:
    """The `total` of a weight's gradients. It is in fp32 if it `has_many_terms`."""

    def __init__(self, *, has_many_terms: bool) -> None:
        self.total: torch.Tensor | None = None
        self._has_many_terms = has_many_terms

    def add(self, more: torch.Tensor) -> None:
        """Add a gradient."""
        self.total = more if self.total is None else _wide(self.total).add_(more)

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """Add the gradient `left @ right`."""
        if self.total is None and (left.itemsize > 2 or not self._has_many_terms):
            self.total = left @ right
            return
        shape = len(left), right.shape[1]
        self.total = left.new_zeros(shape, dtype=torch.float32) if self.total is None else _wide(self.total)
        with torch.autocast(left.device.type, enabled=False):
            add_product(self.total, left, right)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class SummingLinear:
    """A linear layer's forward that casts its weight once, and adds that weight's gradient to a `Sum`."""

    def __init__(self, weight: torch.Tensor, bias: Any, total: Sum | None, autocast: torch.dtype | None) -> None:
        self._weight = weight
        self._bias = bias
        self._total = total
        self._autocast = autocast
        self._cast: torch.Tensor | None = None  # peft keeps a layer that it never runs

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        if self._cast is None:
            self._cast = self._weight.detach().to(self._autocast or self._weight.dtype)
        states = states.to(self._autocast or states.dtype)
        bias = None if self._bias is None else self._bias.to(self._cast.dtype)
        return _Linear.apply(states, self._weight, bias, self._cast, self._total)  # type: ignore[no-untyped-call,no-any-return]


class _Linear(torch.autograd.Function):
    """It takes the weight itself so that backward reaches it, and gives that no gradient."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, _: Any, bias: Any, cast: torch.Tensor, total: Any) -> torch.Tensor:
        ctx.save_for_backward(states, cast)
        ctx.total = total
        return nn.functional.linear(states, cast, bias).data  # no view, so that it may be changed in place

    @staticmethod
    def backward(ctx: Any, slope: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, cast = ctx.saved_tensors
        rows = slope.flatten(0, -2)
        if ctx.total:
            ctx.total.add_product(rows.T, states.flatten(0, -2))
        needs = ctx.needs_input_grad
        return slope @ cast if needs[0] else None, None, rows.sum(0) if needs[2] else None, None, None
