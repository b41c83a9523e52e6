"""Attention over rows that lie end to end, in one call: torch's flash kernel on CUDA, and npu_fusion_attention."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven
from fastnlp_ds.devices.kernels import without_waiting

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_NO_LIMIT = 2**31 - 1  # of a window on Ascend
_DROPOUT_OF_PROOF = 0.25


@dataclass(frozen=True)
class Band:
    """How many tokens `before` it and `after` it a token attends to. None stands for all of its row."""

    before: int | None = None
    after: int | None = None

    def within(self, longest: int) -> "Band":
        """The same, without the limits that no row reaches."""
        return Band(*(None if reach and reach >= longest - 1 else reach for reach in (self.before, self.after)))


WHOLE = Band()
CAUSAL = Band(after=0)


class Lengths:
    """The numbers of tokens of rows that lie end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.ends = list(itertools.accumulate(lengths))
        self.longest = max(lengths)
        self._device = device

    @functools.cached_property
    def bounds(self) -> torch.Tensor:
        """0 and the `ends`, where flash attention wants them. On Ascend it reads them in each layer, on the host."""
        device = torch.device(CPU) if self._device.type == "npu" else self._device
        return without_waiting([0, *self.ends], device, torch.int32)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a call of attention has besides its states. The keys are of other tokens if their `Lengths` are others."""

    queries: Lengths
    keys: Lengths
    band: Band
    scale: float
    dropout: float


def has_packed_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a device has such a kernel for states of this type."""
    if dtype not in _HALF_DTYPES:
        return False
    if device.type == "npu":
        return ascend.chip_of(device) is not None
    return device.type == "cuda" and _most_cuda_head_size(device) > 0 and torch.backends.cuda.flash_sdp_enabled()


def shares_key_heads(query: torch.Tensor, value: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether torch's attention over padded rows takes fewer key heads. If not, it would keep every pair's weight."""
    has_sizes = query.shape[-1] == value.shape[-1] <= 256
    return has_sizes and (query.device.type != "cuda" or has_packed_attention(query.device, dtype))


def can_attend(states: Sequence[torch.Tensor], dtype: torch.dtype, settings: Settings) -> bool:
    """Whether the kernel takes these queries, keys and values as `dtype`, and has proved itself for their kind."""
    query, key, value = states
    device = query.device
    _, heads, head_size = query.shape
    is_crossing = settings.keys is not settings.queries
    if not has_packed_attention(device, dtype) or (is_crossing and settings.band != WHOLE):
        return False
    if key.shape != value.shape or key.shape[2] != head_size or heads % key.shape[1] or not 0 <= settings.dropout < 1:
        return False
    num_rows = len(settings.queries.ends)
    if device.type == "npu":
        fits = num_rows <= 1024 and max(len(query), len(key)) <= 10**6 and heads <= 256 and head_size <= 768
    else:
        fits = num_rows < 2**16 and head_size % 8 == 0 and head_size <= _most_cuda_head_size(device)
    band = settings.band.within(settings.queries.longest)
    return fits and is_proven(
        PackedAttention(
            device=device,
            dtype=dtype,
            head_size=head_size,
            band=Band(band.before and 2, band.after and 1),
            has_fewer_key_heads=key.shape[1] < heads,
            has_dropout=settings.dropout > 0,
            is_crossing=is_crossing,
        )
    )


def attend(states: Sequence[torch.Tensor], settings: Settings) -> torch.Tensor:
    """The output for queries, keys and values, each [tokens, heads, size]."""
    band = settings.band.within(settings.queries.longest)
    run = _on_ascend if states[0].device.type == "npu" else _on_cuda
    return run(states, band, settings)


@functools.cache
def _most_cuda_head_size(device: torch.device) -> int:
    """It is 0 before Ampere. Cards with less shared memory than an A100 have no backward pass for the largest."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8 or not torch.backends.cuda.is_flash_attention_available():
        return 0
    return 256 if (major, minor) == (8, 0) or major in (9, 10) else 192


def _on_cuda(states: Sequence[torch.Tensor], band: Band, settings: Settings) -> torch.Tensor:
    """This is the operator behind torch's `varlen_attn`, which has no dropout, and which torch 2.9 lacks."""
    return torch.ops.aten._flash_attention_forward(  # type: ignore[no-any-return]
        *(each if each.stride(-1) == 1 else each.contiguous() for each in states),
        settings.queries.bounds,
        settings.keys.bounds,
        settings.queries.longest,
        settings.keys.longest,
        settings.dropout,
        band == CAUSAL,
        False,
        scale=settings.scale,
        window_size_left=-1 if band.before is None else band.before,
        window_size_right=-1 if band.after is None else band.after,
    )[0]


def _on_ascend(states: Sequence[torch.Tensor], band: Band, settings: Settings) -> torch.Tensor:
    return ascend.operator("npu_fusion_attention")(  # type: ignore[no-any-return]
        *states,
        states[0].shape[1],
        "TND",
        atten_mask=None if band == WHOLE else _triangle(states[0].device),
        scale=settings.scale,
        keep_prob=1 - settings.dropout,
        pre_tockens=_NO_LIMIT if band.before is None else band.before,
        next_tockens=_NO_LIMIT if band.after is None else band.after,
        actual_seq_qlen=settings.queries.ends,
        actual_seq_kvlen=settings.keys.ends,
        sparse_mode={WHOLE: 0, CAUSAL: 3}.get(band, 4),
    )[0]


@functools.cache
def _triangle(device: torch.device) -> torch.Tensor:
    """The mask from which Ascend's kernel makes that of any band, for rows of any length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@dataclass(frozen=True, kw_only=True)
class PackedAttention(Kernel):
    """That kernel, on three short rows."""

    head_size: int
    band: Band
    has_fewer_key_heads: bool = False
    has_dropout: bool = False
    is_crossing: bool = False

    def describe(self) -> str:
        name = "npu_fusion_attention" if self.device.type == "npu" else "torch's flash attention"
        kinds = {WHOLE: "bidirectional", CAUSAL: "causal"}
        words = ["cross" if self.is_crossing else kinds.get(self.band, "sliding window")]
        words += ["GQA"] * self.has_fewer_key_heads + ["dropout"] * self.has_dropout
        return f"{name} on packed rows ({', '.join(words)}; heads of {self.head_size}; {self.dtype})"

    def _lengths(self) -> tuple[list[int], list[int]]:
        """Those of the queries and the keys. `_kept` needs an entry of a head for each key."""
        queries = [min(length, self.head_size) for length in (7, 1, 5)]
        return queries, queries[1:] + queries[:1] if self.is_crossing else queries

    def shapes(self) -> list[tuple[int, ...]]:
        count = sum(self._lengths()[0])
        return [(count, 4, self.head_size), *[(count, 2 if self.has_fewer_key_heads else 4, self.head_size)] * 2]

    def fused(self, *inputs: torch.Tensor) -> torch.Tensor:
        queries, keys = (Lengths(lengths, self.device) for lengths in self._lengths())
        dropout = _DROPOUT_OF_PROOF if self.has_dropout else 0.0
        settings = Settings(queries=queries, keys=keys, band=self.band, scale=self._scale(), dropout=dropout)
        with randomness.reseeded(self.device, (0,), but=()):
            return attend(inputs, settings)

    def _scale(self) -> float:
        """It is not the kernels' default."""
        return float(1.5 * self.head_size**-0.5)

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        query, key, value = (each.repeat_interleave(4 // each.shape[1], 1) for each in inputs)
        (rows, places), (key_rows, key_places) = map(_rows_and_places, self._lengths())
        ahead = key_places - places[:, None]
        is_seen = rows[:, None] == key_rows
        if self.band.before is not None:
            is_seen &= ahead >= -self.band.before
        if self.band.after is not None:
            is_seen &= ahead <= self.band.after
        scores = torch.einsum("qhd,khd->hqk", query, key) * self._scale()
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
        if self.has_dropout:
            is_kept = self._kept(key_places)
            if not abs(is_kept[:, is_seen].float().mean() - (1 - _DROPOUT_OF_PROOF)) < 0.2:
                raise ValueError("it drops another share of the weights than it is told to")
            weights = weights * is_kept / (1 - _DROPOUT_OF_PROOF)
        return torch.einsum("hqk,khd->qhd", weights, value)

    def _kept(self, key_places: torch.Tensor) -> torch.Tensor:
        """Which weights the kernel's dropout keeps, [heads, queries, keys]. One-hot values make them its output."""
        query, key, value = (torch.zeros(shape, device=CPU) for shape in self.shapes())
        value += torch.eye(self.head_size, device=CPU)[key_places, None]
        output = self.fused(*(each.to(self.device, self.dtype) for each in (query, key, value)))
        return output.to(CPU).transpose(0, 1)[:, :, key_places] > 0


def _rows_and_places(lengths: list[int]) -> tuple[torch.Tensor, ...]:
    """Each token's row, and its place there."""
    pairs = [(row, place) for row, length in enumerate(lengths) for place in range(length)]
    return torch.tensor(pairs, device=CPU).unbind(1)
