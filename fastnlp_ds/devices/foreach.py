"""Work on many tensors in a few operators. One for each tensor would cost a card's host more than the card."""

from collections.abc import Iterable

import torch

from fastnlp_ds.devices.accelerator import CPU

_FP16 = torch.finfo(torch.float16)
_EXACT_IN_FP16 = {2.0**-power for power in range(25)}  # as the inverse of a loss scale is


def _alike(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Those that have elements, by device and type, as torch's fast kernels need them."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(groups.values())


def squared_norms(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Numbers in fp32 that add up to the tensors' squared 2-norm: one for each device and type."""
    squares = []
    for group in _alike(tensors):
        norms = torch._foreach_norm(group, 2, dtype=torch.float32)
        if norms[0].dtype != torch.float32:  # a kernel has ignored the type, so that its norms may have overflowed
            norms = tuple(torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in group)
        squares.append(torch.stack(norms).square().sum())
    return squares


def multiply(tensors: Iterable[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Multiply in place. A factor on a card is read by the host if some of the tensors are there."""
    for group in _alike(tensors):
        if isinstance(factor, torch.Tensor) and factor.device == group[0].device:
            torch._foreach_mul_(group, factor.to(group[0].dtype))
        else:
            _multiply_by_number(group, factor.item() if isinstance(factor, torch.Tensor) else factor)


def _multiply_by_number(group: list[torch.Tensor], factor: float) -> None:
    """Some kernels for lists round the number to the tensors' type first, and fp16 makes 0 of a small one."""
    first = group[0]
    if first.device.type == CPU and first.dtype in (torch.float16, torch.bfloat16):
        torch._foreach_mul_(group, torch.tensor(factor, dtype=torch.float32, device=CPU))
    elif first.dtype == torch.float16 and not (_FP16.tiny <= factor <= _FP16.max or factor in _EXACT_IN_FP16):
        for tensor in group:
            tensor.mul_(factor)
    else:
        torch._foreach_mul_(group, factor)


def zero_unless(tensors: Iterable[torch.Tensor], is_kept: torch.Tensor) -> None:
    """Set them to zero unless a boolean on their device is true. As integers, since 0 times NaN is NaN."""
    multiply([tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32) for tensor in tensors], is_kept)
