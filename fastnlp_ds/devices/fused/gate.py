"""SwiGLU in one kernel of Ascend's."""

import functools
from dataclasses import dataclass

import torch

from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven


@dataclass(frozen=True, kw_only=True)
class Gate(Kernel):
    """silu(first half) * second half, along the last dimension or along an earlier one."""

    halves_last: bool

    def describe(self) -> str:
        return f"npu_swiglu ({self.dtype}, {'the last' if self.halves_last else 'an earlier'} dimension)"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(2, 6, 88)]

    def fused(self, *inputs: torch.Tensor) -> torch.Tensor:
        return swiglu(inputs[0], -1 if self.halves_last else 1)

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        gate, up = inputs[0].chunk(2, -1 if self.halves_last else 1)
        return torch.nn.functional.silu(gate) * up


def is_offered(device: torch.device) -> bool:
    """Whether the device has this kernel."""
    return ascend.chip_of(device) == "A2"


def can_swiglu(x: torch.Tensor, dim: int) -> bool:
    """Whether the kernel may get a tensor like this."""
    if not (is_offered(x.device) and x.dtype in ascend.DTYPES and x.dim() <= 8 and x.numel() > 0):
        return False
    if dim in (-1, x.dim() - 1):  # a branch, since the compiler may hold `dim` as a symbol
        return bool(_passes(x.device, x.dtype, True))
    return bool(_passes(x.device, x.dtype, False))


def swiglu(x: torch.Tensor, dim: int) -> torch.Tensor:
    """silu(first half) * second half along `dim`, by the kernel."""
    return ascend.operator("npu_swiglu")(x.contiguous(), dim)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _passes(device: torch.device, dtype: torch.dtype, halves_last: bool) -> bool:
    """A constant to the compiler, so that the proof does not break its graph."""
    return _is_usable(device, dtype, halves_last)


@functools.cache
def _is_usable(device: torch.device, dtype: torch.dtype, halves_last: bool) -> bool:
    return is_proven(Gate(device=device, dtype=dtype, halves_last=halves_last))
