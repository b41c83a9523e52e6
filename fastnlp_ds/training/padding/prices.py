"""Whether leaving out a call's padding pays on a device, and into which groups of like length its rows then go.

Work is counted as in `training/attention/groups.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fastnlp_ds.devices.accelerator import CPU, Accelerator
from fastnlp_ds.devices.fused.attention import has_packed_attention
from fastnlp_ds.hf.stacks import Stack
from fastnlp_ds.training.attention.groups import (
    CALLS_OF_GROUP,
    SECONDS_PER_CALL,
    AttentionPrices,
    Rows,
    rounded_shape,
    split,
)
from fastnlp_ds.training.padding.tokens import Tokens
from fastnlp_ds.zero.attributes import shape_of

_CALLS_OF_LAYER = 120
_CALLS_TO_BEGIN = 100  # for the indices, the masks and the check of the gradient
_CALLS_TO_PACK = 30  # in each layer
_CALLS_TO_PACK_FOR_KERNEL = 10
_MOVES_TO_ADD_UP = 4  # of each weight's gradient, for each further group
_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Prices:
    """What a stack's pass costs on a device."""

    num_layers: int
    width: int  # of a state
    per_token: float
    num_weights: int  # that get a gradient
    per_call: float
    per_move: float
    device: torch.device
    attention: AttentionPrices
    has_kernel: bool  # for attention over packed rows

    @staticmethod
    def of(stack: Stack, device: torch.device, dtype: torch.dtype) -> "Prices":
        """Those for passes that compute in `dtype`."""
        accelerator = Accelerator(device.type)
        flops, num_bytes = accelerator.nominal_rates(dtype.itemsize)
        width = getattr(stack.model.config, "hidden_size", 1)
        return Prices(
            num_layers=len(stack.layers),
            width=width,
            per_token=6.0 * sum(shape_of(weight).numel() for weight in stack.layers.parameters()),
            num_weights=sum(shape_of(weight).numel() for weight in stack.model.parameters() if weight.requires_grad),
            per_call=SECONDS_PER_CALL * flops,
            per_move=dtype.itemsize * flops / num_bytes,
            device=device,
            attention=AttentionPrices.of(width, device, dtype, has_dropout=True),
            has_kernel=has_packed_attention(device, dtype) and stack.has_plain_sdpa,
        )

    def work(self, num_tokens: float, num_source_tokens: float = 0) -> float:
        """The layers' products with their weights. Those that make a source's keys and values are for its tokens."""
        per_source_token = 12.0 * self.width**2 * self.num_layers if num_source_tokens else 0
        return num_tokens * (self.per_token - per_source_token) + num_source_tokens * per_source_token

    def _pays(self, padded_work: float, work: float, added_calls: float) -> bool:
        """A card works while the host issues, so the slower of the two sets the time."""
        combine: Callable[[list[float]], float] = sum if self.device.type == CPU else max
        calls = _CALLS_OF_LAYER * self.num_layers
        padded = combine([padded_work, calls * self.per_call])
        return combine([work, (calls + added_calls + _CALLS_TO_BEGIN) * self.per_call]) < (1 - _LEAST_GAIN) * padded

    @property
    def _calls_to_pack(self) -> int:
        return self.num_layers * (_CALLS_TO_PACK_FOR_KERNEL if self.has_kernel else _CALLS_TO_PACK)

    def may_pay(self, num_places: int) -> bool:
        """Whether that many places could be worth it, if nearly all were padding."""
        return self._pays(self.work(num_places), 0, self._calls_to_pack)

    def for_packing(self, tokens: Tokens) -> list[Rows] | None:
        """The groups in which to pad the rows again for attention, if packing pays."""
        lengths = tokens.stops - tokens.starts
        source = tokens.source
        source_width = source.real.shape[1] if source else 0
        attention = self.attention
        unmoved = replace(attention, per_place=0)
        groups = attention.groups(lengths, source_width)
        num_rows, width = tokens.real.shape
        padded = self.work(tokens.real.size, source.real.size if source else 0)
        padded += self.num_layers * num_rows * unmoved.of_row(width, source_width)
        calls = self._calls_to_pack
        if self.has_kernel:
            attending = unmoved.of_row(lengths, source_width).sum()
        else:
            shapes = [rounded_shape(len(rows), int(lengths[rows].max()), self.device) for rows in groups]
            attending = sum(count * attention.of_row(length, source_width) for count, length in shapes)
            calls += self.num_layers * CALLS_OF_GROUP * (len(groups) - 1)
        work = self.work(tokens.count, source.count if source else 0) + self.num_layers * attending
        return groups if self._pays(padded, work, calls) else None

    def for_groups(self, tokens: Tokens, *, at_most_one: bool) -> list[Rows] | None:
        """The groups in which to run the whole stack, each cut to its longest row, if that pays."""
        lengths = tokens.stops
        calls = _CALLS_OF_LAYER * self.num_layers
        adding_up = _MOVES_TO_ADD_UP * self.num_weights * self.per_move
        groups = split(lengths, self.work, calls * self.per_call + adding_up, 1 if at_most_one else len(lengths))
        work = self.work(sum(len(rows) * lengths[rows].max() for rows in groups)) + adding_up * (len(groups) - 1)
        return groups if self._pays(self.work(tokens.real.size), work, calls * (len(groups) - 1)) else None
