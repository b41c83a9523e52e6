"""All the fused kernels of a card, for a report that compares each with the plain way."""

import torch

from fastnlp_ds.devices.fused import ascend, gate, norm, permutation, rotary
from fastnlp_ds.devices.fused.proof import Kernel, fault_of


def kernels_for(device: torch.device) -> list[Kernel]:
    """Each kernel that the device has, in each type, at the sizes of a usual model."""
    dtypes = ascend.DTYPES
    kernels: list[Kernel] = []
    if norm.is_offered(device):
        kernels += [norm.RmsNorm(device=device, dtype=dtype, size=4096) for dtype in dtypes]
    if rotary.is_offered(device):
        kernels += [rotary.Rotary(device=device, dtype=dtype, size=128, has_one_table=True) for dtype in dtypes]
    if gate.is_offered(device):
        kernels += [gate.Gate(device=device, dtype=dtype, halves_last=True) for dtype in dtypes]
    if permutation.is_offered(device):
        kernels += [permutation.Permutation(device=device, dtype=dtype) for dtype in dtypes]
    return kernels


def compare_all(device: torch.device) -> tuple[list[str], bool]:
    """A line for each kernel, and whether all agree with the plain way."""
    faults = {kernel: fault_of(kernel) for kernel in kernels_for(device)}
    lines = [
        f"{kernel.describe()} {fault}: FAILED, so the plain way is taken" if fault else f"{kernel.describe()}: ok"
        for kernel, fault in faults.items()
    ]
    return lines or [f"none on {device}"], not any(faults.values())
