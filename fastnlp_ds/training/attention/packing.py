"""Where the tokens of packed rows lie, in the forms that attention takes: end to end, and padded again in groups."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import CPU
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

    rows: Rows
    columns: slice
    is_real: Array  # [rows, places]
    is_own: Array  # the same, but for the rows that are repeats


class Packing:
    """The tokens that are `real` in some padded rows. Each form goes to the device when it is first needed.

    :param groups: gives the numbers of the rows that are padded together.
    :param may_lengthen: whether there is a mask to hide places that are added to the rows, or no token looks ahead.
    """

    def __init__(
        self,
        real: Array,
        groups: Callable[[], list[Rows]],
        device: torch.device,
        sharing: Sharing | None = None,
        *,
        may_lengthen: bool,
    ) -> None:
        self.real = real
        self.device = device
        self.counts = real.sum(1)
        self.num_states = len(sharing.distinct) if sharing else int(self.counts.sum())
        self.sharing = sharing
        self.may_lengthen = may_lengthen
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
        firsts = packing.counts.cumsum() - packing.counts
        self.groups = [_group_of(packing, rows) for rows in sorted(groups, key=min)]
        tokens = [firsts[group.rows, None] + numbers_in(group.is_real) for group in self.groups]
        sources = np.concatenate([each.ravel() for each in tokens])
        slots = np.flatnonzero(np.concatenate([group.is_own.ravel() for group in self.groups]))
        returns = np.empty_like(slots)
        returns[sources[slots]] = slots
        self._is_shared = packing.sharing is not None
        self._is_in_place = not self._is_shared and np.array_equal(sources, np.arange(len(returns)))
        if sharing := packing.sharing:
            sources = sharing.sources[sources]
            returns = returns[sharing.distinct]
        self._sources, self._returns = upload([sources, returns], packing.device)

    def split(self, *states: torch.Tensor) -> list[list[torch.Tensor]]:
        """For each of some [states, heads, size], each group's [rows, heads, places, size]."""
        if self._is_shared:
            states = tuple(each.index_select(0, self._sources) for each in states)
        elif not self._is_in_place:
            states = _Padded.apply(self._sources, self._returns, *states)  # type: ignore[no-untyped-call]
        shapes = [group.is_real.shape for group in self.groups]
        sizes = [rows * places for rows, places in shapes]
        return [
            [part.view(*shape, *part.shape[1:]).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]
            for parts in (each.split(sizes) if len(sizes) > 1 else [each] for each in states)
        ]

    def join(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """[1, states, heads, size] from each group's [rows, places, heads, size].

        It is never a view, since a compiled layer would be compiled anew for each kind of base.
        """
        flat = [output.reshape(1, -1, *output.shape[2:]) for output in outputs]
        if self._is_in_place:
            return torch.cat(flat, 1)
        return (torch.cat(flat, 1) if len(flat) > 1 else flat[0]).index_select(1, self._returns)


class _Padded(torch.autograd.Function):
    """Selects the tokens' states for the groups. Padding gets no gradient, so backward has nothing to add up."""

    @staticmethod
    def forward(ctx: Any, sources: torch.Tensor, returns: torch.Tensor, *states: torch.Tensor) -> Any:
        ctx.returns = returns
        slots = tuple(each.index_select(0, sources) for each in states)
        ctx.mark_non_differentiable(*compress(slots, (not needs for needs in ctx.needs_input_grad[2:])))
        return slots

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        wanted = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(each.index_select(0, ctx.returns) if needs else None for each, needs in wanted)


def _group_of(packing: Packing, rows: Rows) -> Group:
    """These rows, in a rounded shape. A lone row stays as it is on a CPU, which then need not copy it."""
    real = packing.real
    device = packing.device
    used = np.flatnonzero(real[rows].any(0))
    start = int(used[0])
    num_rows = len(rows)
    length = int(used[-1]) + 1 - start
    if num_rows > 1 or device.type != CPU:
        num_rows, length = rounded_shape(num_rows, length, device)
    if not packing.may_lengthen:
        length = real.shape[1]
    repeated = np.resize(rows, num_rows)
    own = real[repeated, start : start + length]
    is_real = np.zeros((num_rows, length), bool)
    is_real[:, : own.shape[1]] = own
    return Group(repeated, slice(start, start + length), is_real, is_real & (np.arange(num_rows) < len(rows))[:, None])


def numbers_in(is_real: Array) -> Array:
    """For each place, the number within its row of its token. Padding goes through the row's tokens in turn."""
    in_turn = np.arange(is_real.shape[1]) % is_real.sum(1, keepdims=True)
    return np.where(is_real, is_real.cumsum(1) - 1, in_turn)  # type: ignore[no-any-return]
