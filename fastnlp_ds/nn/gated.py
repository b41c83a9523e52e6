"""SwiGLU: the activation, and the feed-forward block around it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.fused import gate as kernel

_HOST_CHUNK_NUMEL = 2**16  # so that the fp32 copies stay in the cache
_CARD_CHUNK_NUMEL = 2**24


def swiglu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """silu(first half) * second half along `dim`, computed in fp32 and rounded once. Backward keeps only `x`."""
    if not x.is_floating_point():
        raise TypeError(f"swiglu needs a floating-point tensor, not {x.dtype}.")
    if x.size(dim) % 2:
        raise ValueError(f"swiglu halves dimension {dim}, whose size {x.size(dim)} is odd (shape {tuple(x.shape)}).")
    if kernel.can_swiglu(x, dim):
        return kernel.swiglu(x, dim)
    if torch.compiler.is_compiling():  # the compiler fuses this by itself
        return _formula(x, dim)
    return _SwiGLU.apply(x, dim % x.dim())  # type: ignore[no-any-return]


def _formula(x: torch.Tensor, dim: int) -> torch.Tensor:
    gate, up = x.to(torch.promote_types(x.dtype, torch.float32)).tensor_split(2, dim)
    return (functional.silu(gate) * up).to(x.dtype)


class _SwiGLU(torch.autograd.Function):
    """The activation in chunks, keeping only its input for backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.dim = dim
        wide = torch.promote_types(x.dtype, torch.float32)
        out = x.new_empty((*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]))
        for gate, up, result in _chunks(*_halves(x, dim), _rows(out, dim)):
            torch.mul(functional.silu(gate.to(wide)), up.to(wide), out=result)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (x,) = ctx.saved_tensors
        dim = ctx.dim
        if torch.is_grad_enabled():  # a second derivative is wanted
            return torch.autograd.grad(_formula(x, dim), x, gradient, create_graph=True)[0], None
        out = x.new_empty(x.shape)
        wide = torch.promote_types(x.dtype, torch.float32)
        for gate, up, to_gate, to_up, given in _chunks(*_halves(x, dim), *_halves(out, dim), _rows(gradient, dim)):
            gate = gate.to(wide)
            given = given.to(wide)
            torch.mul(functional.silu(gate), given, out=to_up)
            to_gate.copy_(torch.ops.aten.silu_backward(given * up.to(wide), gate))
        return out, None


def _rows(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:dim]), math.prod(tensor.shape[dim:]))


def _halves(tensor: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    return _rows(tensor, dim).tensor_split(2, 1)


def _chunks(*matrices: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    numel = _HOST_CHUNK_NUMEL if matrices[0].device.type == CPU else _CARD_CHUNK_NUMEL
    height, width = matrices[0].shape
    num_rows = max(1, numel // max(width, 1))
    for row, column in itertools.product(range(0, height, num_rows), range(0, width, numel)):
        yield [matrix[row : row + num_rows, column : column + numel] for matrix in matrices]


class SwiGLU(nn.Module):
    """The feed-forward block `down(swiglu(gate_up(x)))`. The first half of `gate_up`'s outputs is the gate."""

    def __init__(self, hidden_size: int, intermediate_size: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = nn.Linear(hidden_size, 2 * intermediate_size, bias)
        self.down = nn.Linear(intermediate_size, hidden_size, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(swiglu(self.gate_up(x)))  # type: ignore[no-any-return]
