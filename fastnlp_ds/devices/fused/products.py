"""Adding a product of matrices to a sum in fp32, without a temporary of the sum's size."""

import functools
from dataclasses import dataclass

import torch

from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven
from fastnlp_ds.devices.kernels import has_kernel

_NUM_BLOCKS = 8


@functools.cache
def is_offered(device: torch.device) -> bool:
    """Whether the device adds products of 16-bit matrices to fp32. In torch 2.9, CUDA wants a sum of 16 bits."""
    if device.type == "cuda":
        return bool(torch.__version__ >= "2.10")
    return ascend.chip_of(device) is not None and has_kernel("addmm.dtype_out", device)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total += left @ right`. A card multiplies 16-bit matrices straight into it, and otherwise it goes by blocks."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif is_offered(total.device) and is_proven(WideProduct(device=total.device, dtype=left.dtype)):
        _add_widely(total, left, right)
    else:
        for rows, own in zip(total.chunk(_NUM_BLOCKS), left.chunk(_NUM_BLOCKS), strict=True):
            rows.add_(own @ right)


def _add_widely(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@dataclass(frozen=True, kw_only=True)
class WideProduct(Kernel):
    """torch's `addmm` of 16-bit matrices, in place in fp32."""

    has_gradient = False

    def describe(self) -> str:
        return f"torch.addmm into fp32 ({self.dtype})"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(61, 16), (7, 61), (7, 16)]

    def fused(self, *inputs: torch.Tensor) -> torch.Tensor:
        total = inputs[0].float()
        _add_widely(total, inputs[1].T, inputs[2])
        return total

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0] + inputs[1].T @ inputs[2]
