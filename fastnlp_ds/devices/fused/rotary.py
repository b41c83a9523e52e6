"""The rotary embedding that pairs a head's two halves, in one kernel of Ascend's."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven

_Pair = tuple[torch.Tensor, torch.Tensor]
_MOST_ROWS = _MOST_HEADS = 999
_LARGEST_HEAD = 894


@dataclass(frozen=True, kw_only=True)
class Rotary(Kernel):
    """The rotation of heads of this `size`, by a table of angles for each row or by one for all."""

    size: int
    has_one_table: bool

    def describe(self) -> str:
        tables = "one table" if self.has_one_table else "a table a row"
        return f"npu_rotary_mul ({self.dtype}, head size {self.size}, {tables})"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(2, 4, 5, self.size), (2, 1, 5, self.size)]

    def fused(self, *inputs: torch.Tensor) -> _Pair:
        query, key = inputs
        cos, sin = (table.to(self.device) for table in self._tables())
        return _call(query, key, cos, sin)

    def plain(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        cos, sin = (table.float()[:, None] for table in self._tables())
        half = self.size // 2
        return [x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in inputs]

    def _tables(self) -> _Pair:
        rows = 1 if self.has_one_table else 2
        angles = torch.arange(rows * 5 * self.size, device="cpu").view(rows, 5, self.size)
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)


def is_offered(device: torch.device) -> bool:
    """Whether the device has this kernel. With torch_npu's `jit_compile`, one with narrower limits would run."""
    return ascend.chip_of(device) is not None and bool(vars(torch)["npu"].is_jit_compile_false())


def rotate(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> _Pair | None:
    """Rotate states of [rows, heads, tokens, size], in the widest of the types. None asks for the plain way.

    `cos` and `sin` are [rows or 1, tokens, size]. The caller knows that their values lie between -1 and 1.
    """
    if query.dim() != 4 or key.dim() != 4 or cos.requires_grad or sin.requires_grad:
        return None
    rows, heads, tokens, size = query.shape
    key_heads = key.shape[1]
    shape = cos.shape
    if not (
        0 < rows <= _MOST_ROWS
        and 0 < key_heads <= heads <= _MOST_HEADS
        and tokens
        and key.shape == (rows, key_heads, tokens, size)
        and shape in ((1, tokens, size), (rows, tokens, size))
        and (sin.shape, sin.dtype, key.dtype) == (shape, cos.dtype, query.dtype)
    ):
        return None
    dtype = query.dtype
    if cos.dtype != dtype:
        dtype = torch.promote_types(dtype, cos.dtype)
    device = query.device
    if not (is_offered(device) and _is_usable(device, dtype, size, shape[0] == 1)):
        return None
    return _call(query.to(dtype), key.to(dtype), cos.to(dtype), sin.to(dtype))


@functools.cache
def _is_usable(device: torch.device, dtype: torch.dtype, size: int, has_one_table: bool) -> bool:
    fits = dtype in ascend.DTYPES and 0 < size <= _LARGEST_HEAD and size % 2 == 0
    return fits and is_proven(Rotary(device=device, dtype=dtype, size=size, has_one_table=has_one_table))


def _call(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> _Pair:
    """The kernel gets the tokens before the heads. That is how the states lie in memory, so nothing is copied."""
    given = query.transpose(1, 2), key.transpose(1, 2), cos.unsqueeze(2), sin.unsqueeze(2)
    query, key = _Rotate.apply(*given)  # type: ignore[no-untyped-call]
    return query.transpose(1, 2), key.transpose(1, 2)


class _Rotate(torch.autograd.Function):
    """Backward rotates the gradients back. The operator's own derivative would keep the queries and the keys."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> _Pair:
        ctx.save_for_backward(cos, sin)
        call = ascend.operator("npu_rotary_mul")
        outputs = call(query, cos, sin), call(key, cos, sin)
        ctx.mark_non_differentiable(*(outputs[at] for at in (0, 1) if not ctx.needs_input_grad[at]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        back = -sin.roll(sin.shape[-1] // 2, -1)
        call = ascend.operator("npu_rotary_mul")
        return *(call(gradients[at], cos, back) if ctx.needs_input_grad[at] else None for at in (0, 1)), None, None
