"""Attention over packed tokens. This is the one place that pads them again, in groups of rows of like length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds.parallel.attention import Attending
from fastnlp_ds.training.padding.prices import Rows
from fastnlp_ds.training.padding.tokens import Gaps, Tokens, token_numbers, upload


@dataclass(frozen=True)
class _Group:
    rows: torch.Tensor
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns.stop - self.columns.start


class Packing:
    """Where the real tokens of padded rows lie: in the rows, end to end, and in the groups that attention gets."""

    def __init__(self, tokens: Tokens, groups: list[Rows], device: torch.device) -> None:
        real = tokens.real
        starts = tokens.starts
        stops = tokens.stops
        windows = [slice(int(starts[rows].min()), int(stops[rows].max())) for rows in groups]
        numbers = token_numbers(real)  # the mask keeps a repeat from the other tokens, and its output is dropped
        sources = np.concatenate([numbers[rows, at].ravel() for rows, at in zip(groups, windows, strict=True)])
        is_real = np.concatenate([real[rows, at].ravel() for rows, at in zip(groups, windows, strict=True)])
        returns = np.flatnonzero(is_real)[sources[is_real].argsort()]
        self.gaps = Gaps.of(real, device)
        self._sources, self._returns, *rows = upload([sources, returns, *groups], device)
        self.groups = [_Group(*each) for each in zip(rows, windows, strict=True)]
        self.shape: tuple[int, ...] = real.shape

    def packed(self, padded: torch.Tensor) -> torch.Tensor:
        """[1, tokens, ...] from [rows, places, ...], or from a single row that holds for all."""
        return padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1).index_select(0, self.gaps.kept)[None]

    def in_groups(self, states: torch.Tensor) -> list[torch.Tensor]:
        """[rows, heads, places, size] for each group, from [1, heads, tokens, size]."""
        if states.shape[0] != 1 or states.shape[2] != len(self.gaps.kept):
            raise ValueError("Attention has got other tokens than its layer.")
        slots = states.squeeze(0).transpose(0, 1).index_select(0, self._sources)
        shapes = [group.shape for group in self.groups]
        parts = slots.split([rows * width for rows, width in shapes]) if len(shapes) > 1 else [slots]
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def from_groups(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """[1, tokens, heads, size] from each group's [rows, places, heads, size]."""
        flat = [output.flatten(0, 1) for output in outputs]
        return (torch.cat(flat) if len(flat) > 1 else flat[0]).index_select(0, self._returns)[None]


class PackedMask(Attending):
    """The model's own mask for padded rows, cut for each group. So causality and sliding windows stay the model's."""

    def __init__(self, mask: torch.Tensor | None, queries: Packing, keys: Packing) -> None:
        self.num_calls = 0
        self._queries = queries
        self._keys = keys
        self._masks = self._cut(mask)

    def _cut(self, table: torch.Tensor | None) -> list[torch.Tensor | None]:
        """Each group's part of a mask or a bias, which is [rows or 1, heads or 1, queries or 1, keys]."""
        if table is None or not table.ndim:
            return [None] * len(self._queries.groups)
        if (
            table.ndim != 4
            or table.shape[2] not in (1, self._queries.shape[1])
            or table.shape[3] != self._keys.shape[1]
        ):
            raise ValueError("Attention has got a mask or a bias that is not for the padded rows.")
        parts: list[torch.Tensor | None] = []
        for queries, keys in zip(self._queries.groups, self._keys.groups, strict=True):
            part = table[:, :, queries.columns if table.shape[2] > 1 else slice(None), keys.columns]
            parts.append(part if len(part) in (1, len(queries.rows)) else part.index_select(0, queries.rows))
        return parts

    def attend(
        self, attention: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        self.num_calls += 1
        query, key, value = states
        grouped = self._queries.in_groups(query), self._keys.in_groups(key), self._keys.in_groups(value)
        biases = self._cut(kwargs.get("position_bias"))
        outputs = []
        for *own, bias in zip(*grouped, self._masks, biases, strict=True):
            if "position_bias" in kwargs:
                kwargs["position_bias"] = bias
            outputs.append(attention(module, *own, *args, **kwargs)[0])
        return self._queries.from_groups(outputs)
