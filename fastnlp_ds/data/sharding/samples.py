"""The samples behind a batch: sending them to other ranks, and collating any of them as the loader would."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastNLP.core.dataloaders import OverfitDataLoader
from torch.utils import data
from torch.utils.data.dataloader import _DatasetKind

from fastnlp_ds.data.sharding.orders import has_order
from fastnlp_ds.data.sharding.samplers import SplitBatches, pads_at_end
from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.tensors import map_tensors

Load = Callable[[], bytes | None]
"""Gives a batch's pickled samples, or None if they cannot be had."""


class CannotJoin(ValueError):
    """Rows of ready batches do not make one batch."""


@dataclass(frozen=True)
class Row:
    """Stands in for a sample where a batch came ready: that batch, cut down to one row."""

    batch: Any


class TensorPickler(pickle.Pickler):
    """Stores a tensor's own elements. torch would store all of the tensor that it is a view of, and slowly."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.numel():
            return NotImplemented
        flat = value.detach().to(CPU).clone(memory_format=torch.contiguous_format).view(-1)
        return _tensor_from, (bytearray(flat.view(torch.uint8).numpy()), value.dtype, tuple(value.shape))


def _tensor_from(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)


def pickled(samples: Sequence[Any]) -> bytes | None:
    """The samples as bytes, or None if they cannot be pickled."""
    buffer = io.BytesIO()
    try:
        TensorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump([*samples])
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return buffer.getvalue()


def read_again(dataset: Any, indices: Sequence[Any], seed: tuple[int, ...]) -> bytes | None:
    """A batch's pickled samples, with the random draws that they had."""
    with randomness.preserved(None):
        randomness.seed_from(*seed)
        try:
            has_batches = getattr(dataset, "__getitems__", None)
            samples = dataset.__getitems__(indices) if has_batches else [dataset[index] for index in indices]
        except Exception:  # it may only work in a worker. The loader itself has raised any other error
            return None
    return pickled(samples) if isinstance(samples, list) and len(samples) == len(indices) else None


def rows_of(batch: Any, count: int) -> bytes | None:
    """A ready batch's pickled `Row`s, or None unless its tensors have `count` rows."""

    def row(at: int) -> Row:
        def cut(values: list[Any]) -> Any:
            is_sequence = isinstance(values[0], list) or getattr(values[0], "ndim", 0) > 0
            if is_sequence and len(values[0]) != count:
                raise CannotJoin
            return values[0][at : at + 1] if is_sequence else values[0]

        return Row(_by_field([batch], cut))

    try:
        return pickled([row(at) for at in range(count)])
    except CannotJoin:
        return None


def first_rows(batch: Any, count: int, num_rows: int) -> Any:
    """A copy of a batch with its first rows alone. A field may have several entries for each row, or none."""

    def cut(value: Any) -> Any:
        return value[: len(value) // num_rows * count if num_rows and len(value) % num_rows == 0 else None]

    def of_others(values: list[Any]) -> Any:
        return copy.copy(cut(values[0])) if isinstance(values[0], list | tuple | np.ndarray) else values[0]

    batch = map_tensors(batch, lambda tensor: (cut(tensor) if tensor.ndim else tensor).clone())
    return _by_field([batch], of_others)


def _by_field(batches: list[Any], combine: Callable[[list[Any]], Any]) -> Any:
    """A batch like these, each of whose fields is what `combine` makes of theirs."""
    first = batches[0]
    if isinstance(first, Mapping):
        if any(batch.keys() != first.keys() for batch in batches):
            raise CannotJoin("they have different fields")
        result: Any = copy.copy(first) if hasattr(first, "update") else dict(first)
        result.update({key: _by_field([batch[key] for batch in batches], combine) for key in first})
        return result
    if isinstance(first, list | tuple) and any(isinstance(field, torch.Tensor) and field.ndim for field in first):
        fields = [_by_field(list(each), combine) for each in zip(*batches, strict=False)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    return combine(batches)


def _joined(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, torch.Tensor) and first.ndim and all(value.shape == first.shape for value in values):
        return torch.cat(values)
    if getattr(first, "ndim", 0) or any(value != first for value in values):
        raise CannotJoin("they are padded apart, or hold more than tensors and lists")
    return first


def collated(loader: Any, samples: list[Any]) -> tuple[Any, Any]:
    """The batch that the loader would make of these samples, and the indices that fastNLP's loaders tell."""
    if all(isinstance(sample, Row) for sample in samples):
        return _by_field([sample.batch for sample in samples], _joined), None
    if any(isinstance(sample, Row) for sample in samples):
        raise CannotJoin("only some of them have samples")
    loader = source_of(loader)
    clone = object.__new__(getattr(loader, "_users_class", type(loader)))  # whose __iter__ may edit the batch
    vars(clone).update(
        vars(loader),
        dataset=_Given(samples, loader.dataset),
        batch_sampler=[list(range(len(samples)))],
        _dataset_kind=_DatasetKind.Map,
        _iterator=None,
        num_workers=0,
        persistent_workers=False,
        timeout=0,
        generator=torch.Generator(),
    )
    batch = next(iter(clone))
    return batch, clone.get_batch_indices() if hasattr(clone, "get_batch_indices") else None


def source_of(loader: Any) -> Any:
    """The loader that collates, if this one only keeps its batches."""
    return loader.dataloader if isinstance(loader, OverfitDataLoader) else loader


class _Given:
    """Some samples, in their dataset's place."""

    __getitems__ = None

    def __init__(self, samples: list[Any], dataset: Any) -> None:
        self._samples = samples
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return self._samples[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)


def in_order(loader: Any, shares: list[list[Any]]) -> list[Any]:
    """All replicas' samples in the order of one process. Replicas take turns at the samples, or else at the batches."""
    samples = [sample for share in shares for sample in share]
    if isinstance(samples[0], Row) or deals_batches(loader):
        return samples
    return [share[at] for at in range(max(map(len, shares))) for share in shares if at < len(share)]


def deals_batches(loader: Any) -> bool:
    """Whether the replicas take turns at whole batches, and do not share out each one."""
    loader = source_of(loader)
    if has_order(loader):
        order = loader.batch_sampler
        return type(order) not in (data.BatchSampler, SplitBatches) and not pads_at_end(order)
    return not getattr(loader, "batch_size", None)
