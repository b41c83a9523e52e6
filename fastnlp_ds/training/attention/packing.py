"""Where the tokens of packed rows lie, in the forms that attention takes: end to end, and padded again in groups."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.fused.attention import Lengths
from fastnlp_ds.devices.kernels import upload
from fastnlp_ds.training.attention.groups import Rows, rounded_shape

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Sharing:
    """Which tokens of packed rows have states of their own. The others have the same as one of those."""

    distinct: Array  # their places among all
    sources: Array  # for each token, which of those has its states


@dataclass(frozen=True)
class Group:
    """Some of the padded rows, cut to some `columns`. It may repeat rows, and reach beyond their last column."""

    rows: torch.Tensor | None  # None stands for all, in order
    columns: slice
    is_real: Array  # [rows, places]


class Packing:
    """The tokens that are `real` in some padded rows. Each form goes to the device when it is first needed.

    :param groups: gives the numbers of the rows that are padded together.
    """

    def __init__(
        self, real: Array, groups: Callable[[], list[Rows]], device: torch.device, sharing: Sharing | None = None
    ) -> None:
        self.real = real
        self.device = device
        self.counts = real.sum(1)
        self.num_states = len(sharing.distinct) if sharing else int(self.counts.sum())
        self.sharing = sharing
        self._groups = groups

    @functools.cached_property
    def lengths(self) -> Lengths:
        """Those of the rows."""
        return Lengths(self.counts.tolist(), self.device)

    @functools.cached_property
    def has_holes(self) -> bool:
        """Whether a row has padding between its tokens, which then lie nearer to each other once they are packed."""
        return int(np.count_nonzero(np.diff(self.real, prepend=False, append=False))) > 2 * len(self.real)

    @functools.cached_property
    def _shared(self) -> list[torch.Tensor]:
        return upload([self.sharing.sources, self.sharing.distinct], self.device) if self.sharing else []

    def end_to_end(self, states: torch.Tensor) -> torch.Tensor:
        """Each token's entry of the [states, ...]."""
        return states.index_select(0, self._shared[0]) if self.sharing else states

    def from_end_to_end(self, outputs: torch.Tensor) -> torch.Tensor:
        """Each state's entry of the [tokens, ...]."""
        return outputs.index_select(0, self._shared[1]) if self.sharing else outputs

    @functools.cached_property
    def grouped(self) -> "Grouped":
        """The rows in their groups."""
        return Grouped(self, self._groups())


class Grouped:
    """Packed rows, padded again. A padded place repeats a token of its row, which the mask keeps from the others."""

    def __init__(self, packing: Packing, groups: list[Rows]) -> None:
        real = packing.real
        firsts = packing.counts.cumsum() - packing.counts
        self._is_bare = len(real) == 1 and bool(real.all())  # so that a long document is not copied
        parts = [_padded(real, rows, packing.device) for rows in groups]
        sources = np.concatenate([(firsts[rows, None] + numbers_in(is_real)).ravel() for rows, _, is_real in parts])
        is_own = [
            is_real & (np.arange(len(rows)) < len(own))[:, None]
            for (rows, _, is_real), own in zip(parts, groups, strict=True)
        ]
        slots = np.flatnonzero(np.concatenate([each.ravel() for each in is_own]))
        returns = np.empty_like(slots)
        returns[sources[slots]] = slots
        if sharing := packing.sharing:
            sources = sharing.sources[sources]
            returns = returns[sharing.distinct]
        self._sources, self._returns, *on_device = upload(
            [sources, returns, *(part[0] for part in parts)], packing.device
        )
        self.groups = [
            Group(None if np.array_equal(rows, np.arange(len(real))) else own, columns, is_real)
            for (rows, columns, is_real), own in zip(parts, on_device, strict=True)
        ]

    def split(self, states: torch.Tensor) -> list[torch.Tensor]:
        """[rows, heads, places, size] for each group, from [states, heads, size]."""
        slots = states if self._is_bare else states.index_select(0, self._sources)
        parts = slots.split([group.is_real.size for group in self.groups]) if len(self.groups) > 1 else [slots]
        return [
            part.unflatten(0, group.is_real.shape).transpose(1, 2)
            for part, group in zip(parts, self.groups, strict=True)
        ]

    def join(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """[states, heads, size] from each group's [rows, places, heads, size]."""
        flat = [output.flatten(0, 1) for output in outputs]
        slots = torch.cat(flat) if len(flat) > 1 else flat[0]
        return slots if self._is_bare else slots.index_select(0, self._returns)


def _padded(real: Array, rows: Rows, device: torch.device) -> tuple[Rows, slice, Array]:
    """A group's rows, its columns and its real places, in a rounded shape."""
    used = np.flatnonzero(real[rows].any(0))
    start = int(used[0])
    num_rows, length = rounded_shape(len(rows), int(used[-1]) + 1 - start, device)
    if real.all():  # such rows may have no mask that could hide more
        length = real.shape[1]
    rows = np.resize(rows, num_rows)
    own = real[rows, start : start + length]
    is_real = np.zeros((num_rows, length), bool)
    is_real[:, : own.shape[1]] = own
    return rows, slice(start, start + length), is_real


def numbers_in(is_real: Array) -> Array:
    """For each place, the number within its row of its token. Padding goes through the row's tokens in turn."""
    in_turn = np.arange(is_real.shape[1]) % is_real.sum(1, keepdims=True)
    return np.where(is_real, is_real.cumsum(1) - 1, in_turn)  # type: ignore[no-any-return]
