"""Multiplying each group of rows by its own matrix, as experts do, in one kernel."""

import functools
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven
from fastnlp_ds.devices.kernels import without_waiting
from fastnlp_ds.tensors import raw

ALIGNMENT = 8  # elements. torch's kernel wants rows of a multiple of 16 bytes
_MOST_GROUPS = 1024  # on an NPU, and one fewer on a GPU
_MOST_COLUMNS = 2**16 - 1  # on an NPU
_TRIAL_COUNTS = (5, 0, 17, 1)


class Groups:
    """How many consecutive rows each matrix gets. The host knows that, so nothing waits for a card."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        self.counts = counts
        self._device = device

    @functools.cached_property
    def sizes(self) -> torch.Tensor:
        """The counts, on the device."""
        return without_waiting(self.counts, self._device, torch.int64)

    @functools.cached_property
    def ends(self) -> torch.Tensor:
        """Where each group ends."""
        return without_waiting(list(accumulate(self.counts)), self._device, torch.int32)

    @functools.cached_property
    def empty(self) -> torch.Tensor:
        """The numbers of those that have no row."""
        return without_waiting([at for at, count in enumerate(self.counts) if not count], self._device, torch.int64)

    def repeated(self, values: torch.Tensor) -> torch.Tensor:
        """For each row, its group's entry of `values`."""
        return values.repeat_interleave(self.sizes, 0, output_size=sum(self.counts))


@functools.cache
def is_offered(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has a kernel. On other GPUs and for other types, torch loops, and waits for the card."""
    if device.type == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    if device.type == CPU:
        return dtype in ascend.DTYPES
    return ascend.chip_of(device) is not None and dtype in ascend.DTYPES


def product(rows: torch.Tensor, weights: torch.Tensor, groups: Groups, *, transposes: bool) -> torch.Tensor:
    """`rows[group] @ weights[group]` for all groups. Even with no row, the weights get a gradient of zeros.

    :param transposes: whether the matrices are [outputs, inputs], as that of a linear layer.
    """
    with raw():
        fits = len(rows) > 0 and 1 < len(weights) < _MOST_GROUPS and weights.is_contiguous()
        fits = fits and all(size % ALIGNMENT == 0 and size <= _MOST_COLUMNS for size in weights.shape[1:])
        fits = fits and is_offered(rows.device, rows.dtype)
    fused = fits and is_proven(GroupedProduct(device=rows.device, dtype=rows.dtype, transposes=transposes))
    with raw():
        return _Product.apply(rows.contiguous(), weights, groups, transposes, fused)  # type: ignore[no-untyped-call,no-any-return]


class _Product(torch.autograd.Function):
    """It keeps a parameter itself for backward. A view or a checkpoint would keep what ZeRO stage 3 frees."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weights: torch.Tensor, groups: Groups, transposes: bool, fused: bool
    ) -> torch.Tensor:
        ctx.parameter = weights if isinstance(weights, nn.Parameter) else None
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights if ctx.parameter is None else None)
        ctx.settings = groups, transposes, fused
        return _by_rows(rows, weights.mT if transposes else weights, groups, fused=fused)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        groups, transposes, fused = ctx.settings
        fused = fused and not torch.is_grad_enabled()  # or a second derivative is wanted
        to_rows = to_weights = None
        rows, weights = ctx.saved_tensors
        weights = weights if ctx.parameter is None else ctx.parameter
        with raw():
            gradient = gradient.contiguous()
            if ctx.needs_input_grad[0]:
                to_rows = _by_rows(gradient, weights if transposes else weights.mT, groups, fused=fused)
            if ctx.needs_input_grad[1]:
                left, right = (gradient, rows) if transposes else (rows, gradient)
                to_weights = _over_rows(left, right, groups, fused=fused)
        return to_rows, to_weights, None, None, None


def _by_rows(rows: torch.Tensor, matrices: torch.Tensor, groups: Groups, *, fused: bool) -> torch.Tensor:
    """Each group of rows times its matrix."""
    if fused and rows.device.type == "npu":
        return _on_ascend(rows, matrices, groups, split_item=2, group_type=0)
    if fused and matrices.data_ptr() % 16 == 0:  # a weight may lie anywhere in ZeRO's flat buffer
        return torch._grouped_mm(rows, matrices, offs=groups.ends)
    if fused and rows.device.type != CPU:
        return torch._grouped_mm(rows, matrices.clone(), offs=groups.ends)
    pairs = zip(rows.split(groups.counts), matrices, strict=True)
    return torch.cat([own @ matrix for own, matrix in pairs if len(own)] or [rows @ matrices[0]])


def _over_rows(left: torch.Tensor, right: torch.Tensor, groups: Groups, *, fused: bool) -> torch.Tensor:
    """For each group, `left[group].T @ right[group]`."""
    if not fused:
        pairs = zip(left.split(groups.counts), right.split(groups.counts), strict=True)
        return torch.stack([one.T @ other for one, other in pairs])
    if left.device.type == "npu":
        sums = _on_ascend(left.T, right, groups, split_item=3, group_type=2)
    else:
        sums = torch._grouped_mm(left.T, right, offs=groups.ends)
    return sums if all(groups.counts) else sums.index_fill_(0, groups.empty, 0)  # which a kernel may leave unwritten


def _on_ascend(left: torch.Tensor, right: torch.Tensor, groups: Groups, **how: int) -> torch.Tensor:
    call = ascend.operator("npu_grouped_matmul")
    return call([left], [right], group_list=groups.sizes, group_list_type=1, **how)[0]  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class GroupedProduct(Kernel):
    """The product and its two gradients, with an empty group."""

    transposes: bool

    def describe(self) -> str:
        return f"{'npu_grouped_matmul' if self.device.type == 'npu' else 'torch._grouped_mm'} ({self.dtype})"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(sum(_TRIAL_COUNTS), 32), (len(_TRIAL_COUNTS), *((48, 32) if self.transposes else (32, 48)))]

    def fused(self, *inputs: torch.Tensor) -> torch.Tensor:
        return _Product.apply(*inputs, Groups([*_TRIAL_COUNTS], self.device), self.transposes, True)  # type: ignore[no-untyped-call,no-any-return]

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        rows, weights = inputs
        pairs = zip(rows.split(_TRIAL_COUNTS), weights.mT if self.transposes else weights, strict=True)
        return torch.cat([own @ matrix for own, matrix in pairs])
