"""The mask of packed rows, which runs attention: in one call of the card's kernel, or else on a few padded groups."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fastnlp_ds.devices.fused import attention as kernel
from fastnlp_ds.devices.fused.attention import CAUSAL, WHOLE, Band, Settings
from fastnlp_ds.devices.kernels import upload
from fastnlp_ds.hf.attention import Sdpa, sdpa_of
from fastnlp_ds.parallel.attention import Attending
from fastnlp_ds.training.attention.packing import Group, Packing


class PackedMask(Attending):
    """Keeps packed rows apart. A subclass makes each group's mask.

    :param band: what a token sees of its row, if the mask says no more than that. Only then can a kernel take it.
    """

    def __init__(self, queries: Packing, keys: Packing, band: Band | None) -> None:
        self.num_calls = 0
        self._queries = queries
        self._keys = keys
        self._band = band

    def _make_masks(self) -> list[torch.Tensor | None]:
        raise NotImplementedError

    @functools.cached_property
    def _masks(self) -> list[torch.Tensor | None]:
        return self._make_masks()

    def _band_for(self, sdpa: Sdpa) -> Band | None:
        return self._band

    def attend(
        self, attention: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        self.num_calls += 1
        sides = self._queries, self._keys, self._keys
        if any(len(each) != 1 or each.shape[2] != side.num_states for each, side in zip(states, sides, strict=True)):
            raise ValueError("Attention has got other tokens than its layer.")
        states = [each.squeeze(0).transpose(0, 1) for each in states]
        sdpa = sdpa_of(attention, module, args, kwargs)
        if sdpa and (output := self._by_kernel(states, sdpa)) is not None:
            return output.unsqueeze(0)
        if self._keys is self._queries:
            grouped = self._queries.grouped.split(*states)
        else:
            grouped = self._queries.grouped.split(states[0]) + self._keys.grouped.split(*states[1:])
        biases = self._cut(kwargs.get("position_bias"), hides=False)
        outputs = []
        for *own, mask, bias in zip(*grouped, self._masks, biases, strict=True):
            if "position_bias" in kwargs:
                kwargs["position_bias"] = bias
            if sdpa and mask is None:
                outputs.append(_unmasked(own, sdpa))
            else:
                outputs.append(attention(module, *own, mask, *args, **kwargs)[0])
        return self._queries.grouped.join(outputs)

    def _by_kernel(self, states: list[torch.Tensor], sdpa: Sdpa) -> torch.Tensor | None:
        dtype = _dtype_for(states)
        band = self._band_for(sdpa)
        if band is None or dtype is None or not kernel.has_packed_attention(states[0].device, dtype):
            return None
        queries = self._queries
        keys = self._keys
        if band not in (WHOLE, CAUSAL) and queries.has_holes:
            return None
        scale = states[0].shape[-1] ** -0.5 if sdpa.scale is None else sdpa.scale
        settings = Settings(queries=queries.lengths, keys=keys.lengths, band=band, scale=scale, dropout=sdpa.dropout)
        if not kernel.can_attend(states, dtype, settings):
            return None
        sides = zip(states, (queries, keys, keys), strict=True)
        return queries.from_end_to_end(
            kernel.attend([side.end_to_end(each.to(dtype)) for each, side in sides], settings)
        )

    def _cut(self, table: torch.Tensor | None, *, hides: bool) -> list[torch.Tensor | None]:
        """Each group's part of a mask or a bias, which is [rows or 1, heads or 1, queries or 1, keys]."""
        groups = self._queries.grouped.groups
        if table is None or not table.ndim:
            return [None] * len(groups)
        widths = self._queries.real.shape[1], self._keys.real.shape[1]
        if table.ndim != 4 or table.shape[2] not in (1, widths[0]) or table.shape[3] != widths[1]:
            raise ValueError("Attention has got a mask or a bias that is not for the padded rows.")
        pairs = zip(groups, self._keys.grouped.groups, strict=True)
        return [part_of(table, queries, keys, hides=hides) for queries, keys in pairs]


class CutMask(PackedMask):
    """The model's own mask for padded rows, cut for each group. So causality and sliding windows stay the model's."""

    def __init__(self, mask: torch.Tensor | None, queries: Packing, keys: Packing, band: Band | None) -> None:
        super().__init__(queries, keys, band)
        self._mask = mask
        if mask is not None and mask.requires_grad:  # a layer that is run again must do what it did the first time
            self._masks = self._make_masks()

    def _make_masks(self) -> list[torch.Tensor | None]:
        return self._cut(self._mask, hides=True)

    def _band_for(self, sdpa: Sdpa) -> Band | None:
        if self._mask is not None:
            return self._band
        if sdpa.is_causal:
            return CAUSAL
        return WHOLE if self._keys.real.all() else None


def part_of(table: torch.Tensor, queries: Group, keys: Group, *, hides: bool) -> torch.Tensor:
    """A group's part of a mask or a bias. A mask `hides` the keys beyond its edge, and no query sees nothing."""
    has_queries = table.shape[2] > 1
    part = table[:, :, queries.columns if has_queries else slice(None), keys.columns]
    if len(part) > 1 and not np.array_equal(queries.rows, np.arange(len(part))):
        part = part.index_select(0, *upload([queries.rows], part.device))
    if has_queries and (missing := queries.is_real.shape[1] - part.shape[2]):
        part = functional.pad(part, (0, 0, 0, missing), value=part.dtype == torch.bool)
    if missing := keys.is_real.shape[1] - part.shape[3]:
        part = functional.pad(part, (0, missing), value=hiding(part.dtype) if hides else 0)
    return part


def hiding(dtype: torch.dtype) -> float:
    """The value with which a mask of this type hides a key."""
    return False if dtype == torch.bool else torch.finfo(dtype).min


def _dtype_for(states: Sequence[torch.Tensor]) -> torch.dtype | None:
    """The type in which torch's attention would take these, if they agree on one."""
    kind = states[0].device.type
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return states[0].dtype if all(each.dtype == states[0].dtype for each in states) else None


def _unmasked(states: Sequence[torch.Tensor], sdpa: Sdpa) -> torch.Tensor:
    """What Transformers' "sdpa" gives without a mask. That would pass fewer key heads where no lean kernel has them."""
    query, key, value = states
    copies = query.shape[1] // key.shape[1]
    shares = copies > 1 and kernel.shares_key_heads(query, value, _dtype_for(states) or query.dtype)
    if copies > 1 and not shares:
        key, value = (each.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2) for each in (key, value))
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        None,
        sdpa.dropout,
        sdpa.is_causal and query.shape[2] > 1,
        scale=sdpa.scale,
        enable_gqa=shares,
    )
    return output.transpose(1, 2)
