"""The sampler from which a DataLoader takes its order, and copies of a loader that take another."""

import copy
import numbers
from typing import Any

from fastNLP.core.samplers import ReproducibleBatchSampler
from torch.utils import data


def order_of(loader: Any) -> Any:
    """What the loader iterates to get its batches. Without a batch sampler, each index is a batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_order(loader: data.DataLoader[Any], order: Any) -> data.DataLoader[Any]:
    """A copy of the loader that iterates `order`. Copying suits every subclass, whatever its constructor takes."""
    clone = copy.copy(loader)
    if loader.batch_sampler is None:
        vars(clone).update(sampler=order)
    else:
        vars(clone).update(batch_sampler=order, sampler=getattr(order, "sampler", None))
    vars(clone).update(_iterator=None)
    return clone


def with_sampler(loader: data.DataLoader[Any], sampler: Any) -> data.DataLoader[Any]:
    """A copy of the loader that draws from a sampler or a batch sampler."""
    order = order_of(loader)
    if loader.batch_sampler is not None and not isinstance(sampler, ReproducibleBatchSampler):
        sampler = data.BatchSampler(sampler, order.batch_size, order.drop_last)
    return with_order(loader, sampler)


def has_order(loader: Any) -> bool:
    """Whether this is a DataLoader that draws indices from a sampler."""
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def batch_size_of(loader: Any) -> int | None:
    """The loader's batch size, if it states one. A sampler whose batches vary may state -1."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return int(size) if isinstance(size, numbers.Integral) and int(size) > 0 else None


def global_batch_size_of(loader: Any) -> int | None:
    """The size that a batch sampler states if each of its batches is for all ranks together."""
    return getattr(getattr(loader, "batch_sampler", None), "_size_for_all_ranks", None)


def layout_of(loader: Any, world_size: int) -> list[Any]:
    """The size of a batch, if it has one, and how many of them the ranks take at a time."""
    size = global_batch_size_of(loader)
    return [size, 1] if size else [batch_size_of(loader), world_size]
