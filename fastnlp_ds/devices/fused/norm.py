"""RMSNorm in one kernel: Ascend's, or torch's own on CUDA."""

import functools
from dataclasses import dataclass

import torch

from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven

_TRIAL_EPSILON = 0.25  # so large that it shows in 16 bits


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Kernel):
    """The norm over a last dimension of this `size`."""

    size: int

    def describe(self) -> str:
        name = "npu_rms_norm" if self.device.type == "npu" else "rms_norm"
        return f"{name} ({self.dtype}, size {self.size})"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(2, 5, self.size), (self.size,)]

    def fused(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, weight = inputs
        return _call(x, weight, _TRIAL_EPSILON)

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, weight = inputs
        return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + _TRIAL_EPSILON)


def is_offered(device: torch.device) -> bool:
    """Whether the device has this kernel."""
    return device.type == "cuda" or ascend.chip_of(device) is not None


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor | None:
    """The weighted norm over the last dimension, in the wider of the two types. None asks for the plain way."""
    if not (2 <= x.dim() <= 8 and x.numel() and weight.shape == x.shape[-1:]):
        return None
    dtype = x.dtype
    if weight.dtype != dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    if not _is_usable(x.device, dtype, x.shape[-1]):
        return None
    return _call(x.to(dtype), weight.to(dtype), epsilon).to(dtype)  # CUDA's autocast gives fp32


@functools.cache
def _is_usable(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    return is_offered(device) and dtype in ascend.DTYPES and is_proven(RmsNorm(device=device, dtype=dtype, size=size))


def _call(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    if x.device.type == "npu":
        return ascend.operator("npu_rms_norm")(x, weight, epsilon)[0]  # type: ignore[no-any-return]
    return torch.rms_norm(x, weight.shape, weight, epsilon)
