"""Whether leaving out a call's padding pays on a device, and into which groups of like length its rows then go.

Work is counted in floating-point operations of a forward and a backward pass. The rates are nominal and never timed,
since the choice changes the dropout masks, and a run must repeat.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.hf.stacks import Stack
from fastnlp_ds.training.padding.tokens import Tokens
from fastnlp_ds.zero.attributes import shape_of

Rows = np.ndarray[Any, Any]

_SECONDS_PER_CALL = 1e-5  # in which the host issues one operator
_CALLS_OF_LAYER = 120
_CALLS_TO_BEGIN = 100  # for the indices, the masks and the check of the gradient
_CALLS_TO_PACK = 30  # in each layer
_CALLS_OF_ATTENTION = 50  # for each further group, in each layer
_MOVES_TO_PACK = 20  # reads and writes of a state, for each place of a group, in each layer
_MOVES_TO_ADD_UP = 4  # of each weight's gradient, for each further group
_ATTENTION_ON_CPU = 6  # times its products, for the softmax and the dropout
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
    on_cpu: bool

    @staticmethod
    def of(stack: Stack, device: torch.device, dtype: torch.dtype) -> "Prices":
        """Those for passes that compute in `dtype`."""
        accelerator = Accelerator(device.type)
        flops, num_bytes = accelerator.nominal_rates(dtype.itemsize)
        return Prices(
            num_layers=len(stack.layers),
            width=getattr(stack.model.config, "hidden_size", 1),
            per_token=6.0 * sum(shape_of(weight).numel() for weight in stack.layers.parameters()),
            num_weights=sum(shape_of(weight).numel() for weight in stack.model.parameters() if weight.requires_grad),
            per_call=_SECONDS_PER_CALL * flops,
            per_move=dtype.itemsize * flops / num_bytes,
            on_cpu=accelerator.on_cpu,
        )

    def work(self, num_tokens: float, num_source_tokens: float = 0) -> float:
        """The layers' products with their weights. Those that make a source's keys and values are for its tokens."""
        per_source_token = 12.0 * self.width**2 * self.num_layers if num_source_tokens else 0
        return num_tokens * (self.per_token - per_source_token) + num_source_tokens * per_source_token

    def _pays(self, padded_work: float, work: float, added_calls: float) -> bool:
        """A card works while the host issues, so the slower of the two sets the time."""
        combine: Callable[[list[float]], float] = sum if self.on_cpu else max
        calls = _CALLS_OF_LAYER * self.num_layers
        padded = combine([padded_work, calls * self.per_call])
        return combine([work, (calls + added_calls + _CALLS_TO_BEGIN) * self.per_call]) < (1 - _LEAST_GAIN) * padded

    def may_pay(self, num_places: int) -> bool:
        """Whether that many places could be worth it, if nearly all were padding."""
        return self._pays(self.work(num_places), 0, _CALLS_TO_PACK * self.num_layers)

    def for_packing(self, tokens: Tokens) -> list[Rows] | None:
        """The groups in which to pad the rows again for attention, if packing pays."""
        lengths = tokens.stops - tokens.starts
        per_pair = 12.0 * self.width * (_ATTENTION_ON_CPU if self.on_cpu else 1)
        per_place = _MOVES_TO_PACK * self.width * self.per_move
        source = tokens.source
        source_width = source.real.shape[1] if source else 0

        def per_row(length: Any) -> Any:
            return length * (per_pair * (length + source_width) + per_place)

        groups = _split(lengths, per_row, _CALLS_OF_ATTENTION * self.per_call)
        num_rows, width = tokens.real.shape
        padded = self.work(tokens.real.size, source.real.size if source else 0)
        padded += self.num_layers * num_rows * (per_row(width) - width * per_place)
        work = self.work(tokens.count, source.count if source else 0)
        work += self.num_layers * sum(len(rows) * per_row(lengths[rows].max()) for rows in groups)
        calls = self.num_layers * (_CALLS_TO_PACK + _CALLS_OF_ATTENTION * (len(groups) - 1))
        return groups if self._pays(padded, work, calls) else None

    def for_groups(self, tokens: Tokens, *, at_most_one: bool) -> list[Rows] | None:
        """The groups in which to run the whole stack, each cut to its longest row, if that pays."""
        lengths = tokens.stops
        calls = _CALLS_OF_LAYER * self.num_layers
        adding_up = _MOVES_TO_ADD_UP * self.num_weights * self.per_move
        price = np.inf if at_most_one else calls * self.per_call + adding_up
        groups = _split(lengths, self.work, price)
        work = self.work(sum(len(rows) * lengths[rows].max() for rows in groups)) + adding_up * (len(groups) - 1)
        return groups if self._pays(self.work(tokens.real.size), work, calls * (len(groups) - 1)) else None


def _split(lengths: Rows, per_row: Callable[[Any], Any], price: float) -> list[Rows]:
    """Split the rows by length, for as long as a further group saves more than its price."""
    groups = []
    waiting = [np.argsort(lengths, kind="stable")]
    while waiting:
        rows = waiting.pop()
        costs = per_row(lengths[rows].astype(float))
        savings = np.arange(1, len(rows) + 1) * (costs[-1] - costs)
        best = int(savings.argmax())
        if savings[best] > price:
            waiting += [rows[: best + 1], rows[best + 1 :]]
        else:
            groups.append(np.sort(rows))
    return groups
