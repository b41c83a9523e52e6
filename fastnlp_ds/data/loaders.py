"""Giving each rank its share of a dataloader. The caller's loader and samplers are left as they are."""

import copy
import random
from collections.abc import Callable
from typing import Any

import fastNLP
import numpy as np
import torch
import xxhash
from fastNLP.core.samplers import ReproducibleBatchSampler, ReproducibleSampler, UnrepeatedSampler
from torch.utils import data

from .masked_lm import MaskedLMDataset
from .samplers import DealtBatches, DealtSamples, inner_samplers

Share = Callable[[Any], Any]
"""Returns rank 0's value on every rank."""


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
    order = order_of(loader)
    if loader.batch_sampler is not None and not isinstance(sampler, ReproducibleBatchSampler):
        sampler = data.BatchSampler(sampler, order.batch_size, order.drop_last)
    return with_order(loader, sampler)


def has_order(loader: Any) -> bool:
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def batch_size_of(loader: Any) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return None if size is None else int(size)


def set_epoch(loader: Any, epoch: int) -> None:
    """fastNLP tells `loader.sampler` alone, so its batch samplers would not know which epoch a resumed run is in."""
    if not hasattr(loader, "batch_sampler"):
        return
    for sampler in inner_samplers(order_of(loader)):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch if isinstance(sampler, ReproducibleSampler) else max(epoch, 0))
    for dataset in _masked_datasets(loader.dataset) if epoch >= 0 else []:  # an evaluation's epoch is -1
        dataset.set_epoch(epoch)


def _masked_datasets(dataset: Any) -> list[MaskedLMDataset]:
    """Also within Subset, ConcatDataset and fastNLP's own wrapper."""
    if isinstance(dataset, MaskedLMDataset):
        return [dataset]
    attributes = getattr(dataset, "__dict__", {})
    inner = dataset.datasets if isinstance(dataset, data.ConcatDataset) else [attributes.get("dataset")]
    return [found for each in inner if each is not None and each is not dataset for found in _masked_datasets(each)]


def dealer_of(loader: Any) -> DealtBatches | DealtSamples | None:
    samplers = inner_samplers(order_of(loader)) if hasattr(loader, "batch_sampler") else []
    return next((sampler for sampler in samplers if isinstance(sampler, DealtBatches | DealtSamples)), None)


def check_agreement(loader: Any, gather: Callable[[Any], list[Any]], *, training: bool) -> None:
    """Raise on every rank unless all drew the same order for this epoch and, in training, take equally many steps."""
    dealer = dealer_of(loader)
    digest = _digest_of_lengths(loader) if dealer is None else dealer.digest()
    digests, lengths = zip(*gather((digest, len(loader))), strict=True)
    if len(set(digests)) > 1:
        raise ValueError(
            "The ranks' samplers differ, so the data cannot be split among them. Build the same dataset and sampler "
            "on every rank. If each rank already has its own share, pass use_dist_sampler=False."
        )
    if training and len(set(lengths)) > 1:
        raise ValueError(
            f"The ranks have {list(lengths)} training batches, so some would wait for ever for the others. Give every "
            f"rank the same dataset, or with use_dist_sampler=False equally many batches."
        )


def _digest_of_lengths(loader: Any) -> int | None:
    """Samplers that sort by length, and are split over ranks, only agree on an order if they agree on the lengths."""
    for sampler in inner_samplers(order_of(loader)) if hasattr(loader, "batch_sampler") else []:
        if isinstance(getattr(sampler, "length", None), np.ndarray) and getattr(sampler, "num_replicas", 1) > 1:
            return xxhash.xxh3_64_intdigest(sampler.length.tobytes())
    return None


def num_batches_per_rank(loader: Any, world_size: int) -> int:
    return len(shard_for_training(loader, 0, world_size, lambda value: value))


def shard_for_training(loader: Any, rank: int, world_size: int, share: Share) -> Any:
    """Every rank gets equally many batches, padded with repeats from the start of the epoch."""
    if not has_order(loader):
        return _unsplit(loader, world_size)
    order = order_of(loader)
    if _split_by_user(order, world_size):
        return loader
    seed = share(_seed(order))
    batched = type(order) is data.BatchSampler
    source = order.sampler if batched else order

    if isinstance(source, ReproducibleSampler | ReproducibleBatchSampler) and _can_split(source):
        own = _fresh(source)
        if hasattr(own, "seed"):
            own.seed = share(own.seed)
    elif _is_plain(source, loader.dataset):
        own = fastNLP.RandomSampler(loader.dataset, shuffle=type(source) is data.RandomSampler, seed=seed)
    elif batched:
        own = DealtSamples(_whole(source, loader.dataset), seed)
    else:
        return with_order(loader, DealtBatches(order, seed=seed, rank=rank, world_size=world_size, pad=True))
    own.set_distributed(num_replicas=world_size, rank=rank, pad=True)
    return with_order(loader, data.BatchSampler(own, order.batch_size, order.drop_last) if batched else own)


def shard_for_evaluation(loader: Any, rank: int, world_size: int, share: Share) -> Any:
    """The ranks take turns at the batches that one process would see: nothing is repeated, nothing dropped."""
    if not has_order(loader):
        return _unsplit(loader, world_size)
    order = order_of(loader)
    if getattr(order, "word_size", -1) > 1:
        return loader
    if type(order) is data.BatchSampler:
        order = data.BatchSampler(_whole(order.sampler, loader.dataset), order.batch_size, drop_last=False)
    else:
        order = copy.copy(_whole(order, loader.dataset))
        if getattr(order, "drop_last", False):
            order.drop_last = False
    for sampler in inner_samplers(order):
        if isinstance(sampler, _FASTNLP_SAMPLERS) and hasattr(sampler, "seed"):
            sampler.seed = share(sampler.seed)
    return with_order(loader, DealtBatches(order, seed=0, rank=rank, world_size=world_size, pad=False))


_FASTNLP_SAMPLERS = (ReproducibleSampler, ReproducibleBatchSampler, UnrepeatedSampler)


def _unsplit(loader: Any, world_size: int) -> Any:
    if world_size > 1 and not isinstance(loader, fastNLP.core.dataloaders.OverfitDataLoader):
        raise TypeError(
            "This dataloader has no sampler that could be split over ranks (an IterableDataset has none). Use a "
            "dataset with indices, or give each rank its own share and pass use_dist_sampler=False."
        )
    return loader


def _split_by_user(order: Any, world_size: int) -> bool:
    for sampler in inner_samplers(order):
        # `word_size` is how fastNLP's mixing samplers spell it.
        shares = getattr(sampler, "num_replicas", getattr(sampler, "word_size", 1))
        if shares > 1 and not isinstance(sampler, _FASTNLP_SAMPLERS):
            if shares != world_size:
                raise ValueError(
                    f"The {type(sampler).__name__} is split {shares} ways, but {world_size} rank(s) are running. "
                    f"Use shuffle=True in its place, and the driver splits the data."
                )
            return True
    return False


def _can_split(sampler: Any) -> bool:
    return not isinstance(sampler, fastNLP.ReproduceBatchSampler)


def _is_plain(sampler: Any, dataset: Any) -> bool:
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and sampler.generator is None and len(sampler) == len(dataset)
    return type(sampler) is data.SequentialSampler and len(sampler) == len(dataset)


def _seed(order: Any) -> int:
    generators = [s.generator for s in inner_samplers(order) if getattr(s, "generator", None) is not None]
    own = [generator.initial_seed() for generator in generators if hasattr(generator, "initial_seed")]
    # Mixed, since the epoch is added to it, and seed 1's second epoch should not be seed 2's first.
    return int(own[0]) if own else random.Random(torch.initial_seed()).getrandbits(31)


def _fresh(sampler: Any) -> Any:
    """A copy of a fastNLP sampler, at the start of an epoch even if someone has peeked at a batch."""
    clone = copy.copy(sampler)
    if getattr(clone, "during_iter", False):
        clone.during_iter, clone.num_consumed_samples = False, 0
    return clone


def _whole(sampler: Any, dataset: Any) -> Any:
    """The sampler as one process would have it."""
    if isinstance(sampler, data.DistributedSampler):
        return data.DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed)
    if isinstance(sampler, _FASTNLP_SAMPLERS):
        sampler = _fresh(sampler)
        if getattr(sampler, "num_replicas", 1) > 1:
            sampler.set_distributed(num_replicas=1, rank=0)
    return sampler
