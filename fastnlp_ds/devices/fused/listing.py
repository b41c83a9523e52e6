"""All the fused kernels of a card, for a report that compares each with the plain way."""

import functools

import torch

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.fused import ascend, attention, gate, grouped, norm, permutation, products, rotary
from fastnlp_ds.devices.fused.attention import CAUSAL, WHOLE, Band, PackedAttention
from fastnlp_ds.devices.fused.proof import Kernel, fault_of


def kernels_for(device: torch.device) -> list[Kernel]:
    """Each kernel that the device has, in each type, at the sizes of a usual model."""
    dtypes = ascend.DTYPES
    kernels: list[Kernel] = []
    for dtype in (torch.bfloat16, torch.float16):
        if attention.has_packed_attention(device, dtype):
            decoder = functools.partial(
                PackedAttention, device=device, dtype=dtype, head_size=128, has_fewer_key_heads=True
            )
            encoder = functools.partial(PackedAttention, device=device, dtype=dtype, head_size=64, has_dropout=True)
            kernels += [decoder(band=CAUSAL), decoder(band=Band(2, 0))]
            kernels += [encoder(band=WHOLE), encoder(band=Band(2, 1)), encoder(band=WHOLE, is_crossing=True)]
        if products.is_offered(device):
            kernels.append(products.WideProduct(device=device, dtype=dtype))
    if norm.is_offered(device):
        kernels += [norm.RmsNorm(device=device, dtype=dtype, size=4096) for dtype in dtypes]
    if rotary.is_offered(device):
        kernels += [rotary.Rotary(device=device, dtype=dtype, size=128, has_one_table=True) for dtype in dtypes]
    if gate.is_offered(device):
        kernels += [gate.Gate(device=device, dtype=dtype, halves_last=True) for dtype in dtypes]
    if permutation.is_offered(device):
        kernels += [permutation.Permutation(device=device, dtype=dtype) for dtype in dtypes]
    for dtype in dtypes:
        if device.type != CPU and grouped.is_offered(device, dtype):
            kernels.append(grouped.GroupedProduct(device=device, dtype=dtype, transposes=True))
    return kernels


def compare_all(device: torch.device) -> tuple[list[str], bool]:
    """A line for each kernel, and whether all agree with the plain way."""
    faults = {kernel: fault_of(kernel) for kernel in kernels_for(device)}
    lines = [
        f"{kernel.describe()} {fault}: FAILED, so the plain way is taken" if fault else f"{kernel.describe()}: ok"
        for kernel, fault in faults.items()
    ]
    return lines or [f"none on {device}"], not any(faults.values())
