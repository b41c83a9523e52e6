"""Running a Transformers model on packed documents, so that its attention keeps them apart and waits for no card."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.fused.attention import Lengths
from fastnlp_ds.devices.kernels import sent, upload
from fastnlp_ds.hf import masks
from fastnlp_ds.hf.attention import implementation_of
from fastnlp_ds.hf.models import computing_dtype, width_of
from fastnlp_ds.lm.packing import Batch, positions_in
from fastnlp_ds.parallel.attention import install
from fastnlp_ds.training.attention.groups import AttentionPrices, Rows, within_cache
from fastnlp_ds.training.attention.masks import PackedMask, hiding, part_of
from fastnlp_ds.training.attention.packing import Group, Packing, Sharing
from fastnlp_ds.training.padding import host_copies

_DENSE = ("sdpa", "eager")


def is_dense(config: Any) -> bool:
    """Whether a model's attention takes a mask for each pair of tokens. It then runs as in `training/attention/`."""
    return implementation_of(config) in _DENSE


@contextmanager
def inputs_for(model: Any, batch: Batch, sharing: Sharing | None) -> Iterator[dict[str, Any]]:
    """A block for one forward pass over a batch. It gives the model's inputs, on the device."""
    config = model.config
    if batch.lengths is None:
        # Without padding, Transformers waits once to see that it can do without a mask, and attention is then faster.
        has_padding = is_dense(config) and batch.mask is not None and not batch.mask.all()
        with masks.masks_made_by(config, masks.made_without_a_wait) if has_padding else nullcontext():
            yield batch.padded_inputs()
        return
    positions = positions_in(batch.lengths)
    kept = sharing.distinct if sharing else slice(None)
    on_device = upload([batch.input_ids.numpy()[0, kept], positions[kept]], batch.device)
    inputs: dict[str, Any] = {"input_ids": on_device[0][None], "position_ids": on_device[1][None]}
    make: Callable[..., Any]
    if is_dense(config):
        install()
        make = functools.partial(_Documents, _packing(model, np.array(batch.lengths), batch.device, sharing))
    elif implementation_of(config) == "flex_attention":
        make = functools.partial(_flex_mask, inputs["position_ids"][0])
    elif "flash" in implementation_of(config):
        own = Lengths(batch.lengths, batch.device)
        inputs |= {"cu_seq_lens_q": own.bounds, "cu_seq_lens_k": own.bounds}
        inputs |= {"max_length_q": own.longest, "max_length_k": own.longest}
        make = _no_mask
    else:
        yield inputs
        return
    # Given a padding mask, the model describes the mask of a single document, sliding window and all.
    ones = torch.ones_like(inputs["position_ids"])
    host_copies.note([torch.ones_like(ones, device=CPU)], [ones])  # which shows that there is nothing to unpad
    with masks.masks_made_by(config, make):
        yield inputs | {"attention_mask": ones}


def _packing(model: Any, lengths: Any, device: torch.device, sharing: Sharing | None) -> Packing:
    prices = AttentionPrices.of(width_of(model), device, computing_dtype(model, device), has_dropout=False)
    real = np.arange(lengths.max()) < lengths[:, None]
    keeps_pairs = device.type == CPU and implementation_of(model.config) == "eager"

    def groups() -> list[Rows]:
        found = prices.groups(lengths)
        return [part for rows in found for part in within_cache(rows, lengths)] if keeps_pairs else found

    return Packing(real, groups, device, sharing, may_lengthen=True)


class _Documents(PackedMask):
    """The model's own mask for one document, made for each group of them."""

    def __init__(self, packing: Packing, make: Callable[..., Any], **arguments: Any) -> None:
        function = arguments["mask_function"]
        super().__init__(packing, packing, masks.band_of(function))
        self._is_causal = masks.is_causal(function)
        self._make = functools.partial(make, **arguments | {"attention_mask": None})
        if packing.sharing and not self._is_causal and function(*torch.tensor([0, 0, 0, 1], device=packing.device)):
            raise ValueError("The model's tokens attend to later ones, so its documents cannot share a prefix.")

    def _make_masks(self) -> list[torch.Tensor | None]:
        return [self._mask_for(group) for group in self._queries.grouped.groups]

    def _mask_for(self, group: Group) -> torch.Tensor | None:
        """The padding follows a document, so a causal mask hides it anyway."""
        length = int(group.is_real.sum(1).max())
        if self._is_causal or group.is_real.all():
            mask = self._make(q_length=length, kv_length=length)
            return None if mask is None else part_of(mask, group, group, hides=True)
        mask = self._make(
            q_length=length, kv_length=length, allow_is_causal_skip=False, allow_is_bidirectional_skip=False
        )
        is_real = sent(torch.from_numpy(group.is_real), self._queries.device)
        is_padding = is_real[:, None, :, None] & ~is_real[:, None, None, :]  # so that no query sees nothing
        return torch.where(is_padding, hiding(mask.dtype), part_of(mask, group, group, hides=True))


def _flex_mask(positions: torch.Tensor, make: Callable[..., Any], **arguments: Any) -> Any:
    """The model's own mask within each document."""
    own = arguments["mask_function"]
    documents = (positions == 0).cumsum(0)

    def within_documents(row: Any, head: Any, query: Any, key: Any) -> Any:
        return (documents[query] == documents[key]) & own(row, head, positions[query], positions[key])

    return make(**arguments | {"attention_mask": None, "mask_function": within_documents})


def _no_mask(*_: Any, **__: Any) -> None:
    return None
