"""Sorting rows into a few groups of like length, and rounding the groups' shapes so that they repeat.

Work is counted in floating-point operations of a forward and a backward pass. The rates are nominal and never timed,
since the choice changes the dropout masks, and a run must repeat.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import CPU, Accelerator

Rows = np.ndarray[Any, Any]

SECONDS_PER_CALL = 1e-5  # in which the host issues one operator
CALLS_OF_GROUP = 50  # in each layer
MOST_GROUPS = 6
_MOST_PAIRS_ON_CPU = 2**18
_MOVES_TO_PAD = 20  # reads and writes of a state, for each place of a group, in each layer
_DROPOUT_ON_CPU = 6  # times attention's products, as it then keeps every pair's weight


@dataclass(frozen=True)
class AttentionPrices:
    """What attention over padded rows costs in one layer."""

    per_pair: float
    per_place: float  # for padding it again
    per_group: float

    @staticmethod
    def of(width: int, device: torch.device, dtype: torch.dtype, *, has_dropout: bool) -> "AttentionPrices":
        """Those for states of this width."""
        accelerator = Accelerator(device.type)
        flops, num_bytes = accelerator.nominal_rates(dtype.itemsize)
        return AttentionPrices(
            per_pair=12.0 * width * (_DROPOUT_ON_CPU if has_dropout and accelerator.on_cpu else 1),
            per_place=_MOVES_TO_PAD * width * dtype.itemsize * flops / num_bytes,
            per_group=CALLS_OF_GROUP * SECONDS_PER_CALL * flops,
        )

    def of_row(self, length: Any, source_length: int = 0) -> Any:
        """The work for a row, which may also attend to a source."""
        return length * (self.per_pair * (length + source_length) + self.per_place)

    def groups(self, lengths: Rows, source_length: int = 0) -> list[Rows]:
        """The numbers of each group's rows."""
        return split(lengths, lambda length: self.of_row(length, source_length), self.per_group, MOST_GROUPS)


def split(lengths: Rows, per_row: Callable[[Any], Any], price: float, most: int) -> list[Rows]:
    """Split the rows by length, where that saves the most, for as long as a further group saves more than its price."""
    order = np.argsort(lengths, kind="stable")
    costs = per_row(lengths[order].astype(float))
    places = np.arange(len(order))
    stops = np.array([len(order)])
    while len(stops) < most:
        own = np.searchsorted(stops, places, side="right")
        savings = (places + 1 - np.append(0, stops)[own]) * (costs[stops[own] - 1] - costs)
        if not savings.max() > price:
            break
        stops = np.sort(np.append(stops, savings.argmax() + 1))
    return [np.sort(rows) for rows in np.split(order, stops[:-1])]


def within_cache(rows: Rows, lengths: Rows) -> list[Rows]:
    """A group in parts, for attention on a CPU that keeps a weight for each pair. A large call takes twice as long."""
    most_rows = max(_MOST_PAIRS_ON_CPU // int(lengths[rows].max()) ** 2, 1)
    return np.array_split(rows, -(-len(rows) // most_rows))


def rounded_shape(num_rows: int, length: int, device: torch.device) -> tuple[int, int]:
    """A group's shape, rounded up. A card builds and keeps a plan for each new one, which can take a second.

    That adds less than a quarter to each side on a card, or up to 15 places. A CPU would pay for all it adds, so there
    it is less than a sixteenth.
    """
    if device.type == CPU:
        return _rounded(num_rows, 16), _rounded(length, 16)
    return _rounded(num_rows, 4), _rounded(length, 4, least_step=16)


def _rounded(size: int, steps_to_double: int, least_step: int = 1) -> int:
    step = min(max((1 << size.bit_length() - 1) // steps_to_double, least_step), 256)
    return -(-size // step) * step
