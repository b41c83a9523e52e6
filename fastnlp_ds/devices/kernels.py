"""What a device can compute and exchange, and how to reach it without waiting."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import CPU, detect

_MOST_PINNED_BYTES = 2**26


def has_kernel(operator: str, device: torch.device) -> bool:
    """Whether the device has a kernel of its own for an ATen operator. An NPU runs any other on the CPU."""
    key = "PrivateUse1" if device.type == "npu" else device.type.upper()
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key))
    except RuntimeError:  # torch has no such operator
        return False


def has_sparse_tensors(device: torch.device) -> bool:
    """Whether torch can make sparse tensors on this device."""
    return device.type != "npu"


def device_for(backend: str, tensor: torch.Tensor) -> torch.device:
    """Where a backend can exchange a tensor. NCCL and HCCL take none from the host, so it is the current card."""
    if tensor.device.type != CPU or (found := detect()).on_cpu or backend != found.backend:
        return tensor.device
    return found.device(torch.get_device_module(found.kind).current_device())


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A batch's tensor in memory from which a card copies without a wait, unless it is too large to keep so much."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.requires_grad
    if not is_plain or tensor.device.type != CPU or tensor.is_nested or not 0 < tensor.nbytes <= _MOST_PINNED_BYTES:
        return tensor
    return tensor.pin_memory() if tensor.is_contiguous() else tensor.clone().pin_memory()


def without_waiting(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor of numbers on a device. `torch.tensor` would wait until a card has done all its work."""
    return sent(torch.tensor(values, dtype=dtype, device=CPU), device)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of the host's on a device, by a copy that the host does not wait for."""
    return tensor if device.type == CPU else tensor.contiguous().pin_memory().to(device, non_blocking=True)


def upload(indices: Sequence[np.ndarray[Any, Any]], device: torch.device) -> list[torch.Tensor]:
    """Several lists of indices on a device, in one such copy."""
    joined = sent(torch.from_numpy(np.concatenate([each.ravel() for each in indices]).astype(np.int64)), device)
    stops = list(accumulate(each.size for each in indices))
    return [joined[stop - each.size : stop] for each, stop in zip(indices, stops, strict=True)]
