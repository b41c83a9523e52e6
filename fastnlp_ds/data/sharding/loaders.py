"""Giving each rank its share of a dataloader. The caller's loader and samplers are left as they are."""

import copy
import os
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import fastNLP
import numpy as np
import torch
import xxhash
from fastNLP.core.dataloaders import OverfitDataLoader
from fastNLP.core.samplers import (
    MixSampler,
    ReproduceBatchSampler,
    ReproducibleBatchSampler,
    ReproducibleSampler,
    UnrepeatedSampler,
)
from torch.utils import data

from fastnlp_ds.data.balanced import BalancedBatchSampler
from fastnlp_ds.data.masked_lm import MaskedLMDataset
from fastnlp_ds.data.sharding.orders import global_batch_size_of, has_order, order_of, with_order
from fastnlp_ds.data.sharding.reading import Cached, Reader, SamplerReader, Start, fetched_of
from fastnlp_ds.data.sharding.samplers import (
    DealtBatches,
    DealtSamples,
    SplitBatches,
    inner_samplers,
    pads_at_end,
    size_of,
)
from fastnlp_ds.data.streams import streams
from fastnlp_ds.devices import randomness

Broadcast = Callable[[Any], Any]
"""Returns rank 0's value on every rank."""


MINED_APART = (
    "A rank sees only its share of trainer.dataloader, so if a callback picks samples by their scores, combine those "
    "with trainer.driver.all_gather, or get them from trainer.driver.predict."
)
STREAMS_DIFFER = (
    "The ranks read different samples from the stream, so it cannot be split among them. Build and seed it alike on "
    "every rank. If each rank already has its own share, pass use_dist_sampler=False."
)
UNSIZED = sys.maxsize
_FASTNLP_SAMPLERS = (ReproducibleSampler, ReproducibleBatchSampler, UnrepeatedSampler)
_SHARDED_MARK = "_made_by_fastnlp_ds"
TRAINING = "training"
EVALUATION = "evaluation"


def length_of(loader: Any) -> int | None:
    """The loader's number of batches, if it can tell."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def planned_length(loader: Any) -> int:
    """What fastNLP is told of a loader's length. For one of ours that has none, that is more than any run takes."""
    return UNSIZED if getattr(loader, _SHARDED_MARK, False) and length_of(loader) is None else len(loader)


def _as_sharded(loader: Any, use: str = TRAINING) -> Any:
    vars(loader)[_SHARDED_MARK] = use
    return loader


def is_share(loader: Any, use: str) -> bool:
    """Whether a loader is a rank's share for this use, or wraps any share."""
    if isinstance(loader, data.DataLoader):
        return vars(loader).get(_SHARDED_MARK) == use
    inner = [loader, *getattr(loader, "__dict__", {}).values()]
    return any(isinstance(each, Cached) or getattr(each, _SHARDED_MARK, None) for each in inner)


def reader_of(loader: Any, rank: int, *, apart: bool = False) -> Reader:
    """A new reader for training on this rank's loader. `apart` gives its batches random draws of their own."""
    if streams.is_stream(loader):
        if not isinstance(loader, streams.SplitStream):
            loader = streams.split(loader, rank=rank, ways=None, seed=0, training=True)
        return streams.StreamReader(loader, replace(loader.reader.plan, apart=apart), loader.reader.seed)
    return SamplerReader(loader, rank, apart=apart) if has_order(loader) else Reader(loader)


def cached(loader: Any, count: int) -> Any:
    """What a Trainer makes of `overfit_batches`, if this loader is ours: its first batches, or for -1 all."""
    if not getattr(loader, _SHARDED_MARK, False):
        return OverfitDataLoader(loader, count)
    batches = reader_of(loader, int(os.environ.get("RANK", 0))).open(Start(seed=seed_of(loader)))
    return Cached(loader, list(islice(batches, count if count > 0 else None)))


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the epoch to every sampler and masked dataset. fastNLP tells `loader.sampler` alone."""
    if not hasattr(loader, "batch_sampler"):
        return
    if isinstance(reader := getattr(loader, "reader", None), streams.StreamReader):
        reader.set_epoch(epoch)
    for sampler in inner_samplers(order_of(loader)):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch if isinstance(sampler, ReproducibleSampler | DealtBatches) else max(epoch, 0))
    if epoch >= 0:  # an evaluation's epoch is -1
        for dataset in _masked_datasets(loader.dataset):
            dataset.set_epoch(epoch)


def _masked_datasets(dataset: Any) -> list[MaskedLMDataset]:
    """Also within Subset, ConcatDataset and fastNLP's own wrapper."""
    if isinstance(dataset, MaskedLMDataset):
        return [dataset]
    attributes = getattr(dataset, "__dict__", {})
    inner = dataset.datasets if isinstance(dataset, data.ConcatDataset) else [attributes.get("dataset")]
    return [found for each in inner if each is not None and each is not dataset for found in _masked_datasets(each)]


def samplers_of(loader: Any) -> list[Any]:
    """The loader's batch sampler and the sampler within it, as far as it has them."""
    return inner_samplers(order_of(loader)) if hasattr(loader, "batch_sampler") else []


def dealer_of(loader: Any) -> DealtBatches | DealtSamples | None:
    """The sampler of ours that shares this loader's order out, if it has one."""
    return next((sampler for sampler in samplers_of(loader) if isinstance(sampler, DealtBatches | DealtSamples)), None)


def check_agreement(loader: Any, differing: Callable[[Any], list[Any]], *, same_length: bool) -> None:
    """Raise on every rank unless all drew the same order for this epoch and, if asked, have equally many batches."""
    dealer = dealer_of(loader)
    digest = _digest_of_lengths(loader) if dealer is None else dealer.digest()
    own = digest, length_of(loader) if same_length else None
    digests, lengths = zip(*differing(own) or [own], strict=True)
    if len(set(digests)) > 1:
        raise ValueError(
            "The ranks' samplers differ, so the data cannot be split among them. Build the same dataset and sampler "
            "on every rank, with the same seed for any split. If each rank already has its own share, pass "
            f"use_dist_sampler=False. {MINED_APART}"
        )
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The ranks have {list(lengths)} training batches, so their datasets differ. Give every rank the same one. "
            f"If each rank already has its own share, pass use_dist_sampler=False to the Trainer."
        )


def _digest_of_lengths(loader: Any) -> int | None:
    """Samplers that sort by length, and are split over ranks, only agree on an order if they agree on the lengths."""
    for sampler in samplers_of(loader):
        if isinstance(getattr(sampler, "length", None), np.ndarray) and getattr(sampler, "num_replicas", 1) > 1:
            return xxhash.xxh3_64_intdigest(sampler.length.tobytes())
    return None


def num_batches_per_rank(loader: Any, world_size: int) -> int | None:
    """How many training batches each rank gets in an epoch, if that is known."""
    return length_of(shard_for_training(loader, 0, world_size, lambda value: value))


def unsplit(loader: Any) -> Any:
    """A loader that is this rank's share already. One without a length is copied, to be marked as ours."""
    if isinstance(loader, data.DataLoader) and length_of(loader) is None:
        return _as_sharded(copy.copy(loader))
    return loader


def shard_for_training(loader: Any, rank: int, world_size: int, broadcast: Broadcast) -> Any:
    """This rank's loader for training. All get equally many batches, padded with repeats that a Reader leaves out."""
    if not has_order(loader):
        return _shard_without_order(loader, rank, world_size, broadcast, training=True)
    order = order_of(loader)
    if _split_by_user(order, world_size):
        return _as_sharded(copy.copy(loader))
    seed = broadcast(seed_of(order))
    batched = type(order) is data.BatchSampler
    source = order.sampler if batched else order
    if isinstance(source, (*_FASTNLP_SAMPLERS, DealtBatches)):
        source = _for_all_ranks(source, loader.dataset)
        if isinstance(source, _FASTNLP_SAMPLERS) and hasattr(source, "seed"):
            source.seed = broadcast(source.seed)

    if pads_at_end(source) and (batched or size_of(source) >= world_size):
        own = source
    elif _is_default_sampler(source, loader.dataset):
        own = fastNLP.RandomSampler(loader.dataset, shuffle=type(source) is data.RandomSampler, seed=seed)
    elif batched:
        own = DealtSamples(_for_all_ranks(source, loader.dataset), seed)
    else:
        is_split = isinstance(source, MixSampler | ReproduceBatchSampler) or global_batch_size_of(loader)
        kind = SplitBatches if is_split else DealtBatches
        dealer = kind(source, seed=seed, rank=rank, world_size=world_size, pad=True)
        return _as_sharded(with_order(loader, dealer))
    own.set_distributed(num_replicas=world_size, rank=rank, pad=not getattr(order, "drop_last", False))
    if isinstance(own, BalancedBatchSampler):
        own._may_repeat = True
    if batched:
        own = data.BatchSampler(own, order.batch_size, order.drop_last)
    return _as_sharded(with_order(loader, own))


def shard_for_evaluation(loader: Any, rank: int, world_size: int, broadcast: Broadcast) -> Any:
    """This rank's loader for evaluation. Ranks take turns at one process's batches: none is repeated or dropped."""
    if not has_order(loader):
        return _shard_without_order(loader, rank, world_size, broadcast, training=False)
    order = order_of(loader)
    if getattr(order, "word_size", -1) > 1:
        return _as_sharded(copy.copy(loader), EVALUATION)
    if type(order) is data.BatchSampler:
        order = data.BatchSampler(_for_all_ranks(order.sampler, loader.dataset), order.batch_size, drop_last=False)
    else:
        order = copy.copy(_for_all_ranks(order, loader.dataset))
        if getattr(order, "drop_last", False):
            order.drop_last = False
    for sampler in inner_samplers(order):
        if isinstance(sampler, _FASTNLP_SAMPLERS) and hasattr(sampler, "seed"):
            sampler.seed = broadcast(sampler.seed)
    dealer = DealtBatches(order, seed=0, rank=rank, world_size=world_size, pad=False)
    return _as_sharded(with_order(loader, dealer), EVALUATION)


def for_one_process(sharded: Any) -> Any:
    """An evaluation loader that gives all the batches, of which `sharded` gives a rank's share."""
    if isinstance(sharded, OverfitDataLoader):
        raise RuntimeError("With overfit_batches each rank keeps its own, so every rank must call evaluator.run().")
    return shard_for_evaluation(sharded, 0, 1, lambda value: value)


def in_own_order(whole: Any, sharded: Any, broadcast: Broadcast) -> Any:
    """An evaluation loader, made to deal the batches in the order in which rank 0 would now get them from `whole`."""
    dealer = order_of(sharded)
    if not isinstance(dealer, DealtBatches):
        dealer = DealtBatches(dealer, seed=0, rank=0, world_size=1, pad=False)
    with randomness.preserved(None):
        torch.empty((), dtype=torch.int64).random_(generator=whole.generator)  # a DataLoader first draws a seed
        batches = broadcast([copy.copy(batch) for batch in dealer.source])
    dealer = DealtBatches(batches, seed=0, rank=dealer.rank, world_size=dealer.world_size, pad=False)
    return _as_sharded(with_order(whole, dealer), EVALUATION)


def _shard_without_order(loader: Any, rank: int, world_size: int, broadcast: Broadcast, *, training: bool) -> Any:
    if streams.is_stream(loader):
        seed = broadcast(seed_of(loader))
        share = streams.split(loader, rank=rank, ways=world_size, seed=seed, training=training)
        return _as_sharded(share, TRAINING if training else EVALUATION)
    if isinstance(loader, Cached):  # a Trainer's own, which it also evaluates
        return Cached(loader.dataloader, [each for each in zip(loader, loader.fetched, strict=True) if each[1].count])
    if isinstance(loader, OverfitDataLoader):
        known = [replace(fetched, number=number) for number, fetched in enumerate(fetched_of(loader))]
        batches = broadcast(list(zip(loader, known, strict=True)))
        repeats = [(batch, replace(fetched, count=0)) for batch, fetched in batches[:1] if training]
        return Cached(loader.dataloader, (batches + repeats * (-len(batches) % world_size))[rank::world_size])
    if world_size > 1:
        raise TypeError(
            f"A {type(loader).__name__} has no sampler that could be split over ranks. Use a DataLoader, or give each "
            f"rank its own share and pass use_dist_sampler=False."
        )
    return loader


def _split_by_user(order: Any, world_size: int) -> bool:
    for sampler in inner_samplers(order):
        # `word_size` is how fastNLP's mixing samplers spell it.
        shares = getattr(sampler, "num_replicas", getattr(sampler, "word_size", 1))
        if shares > 1 and not isinstance(sampler, _FASTNLP_SAMPLERS):
            if shares != world_size:
                raise ValueError(
                    f"The {type(sampler).__name__} is split {shares} ways, but {world_size} rank(s) split the data. "
                    f"Use shuffle=True in its place, and the driver splits the data."
                )
            return True
    return False


def _is_default_sampler(sampler: Any, dataset: Any) -> bool:
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and sampler.generator is None and len(sampler) == len(dataset)
    return type(sampler) is data.SequentialSampler and len(sampler) == len(dataset)


def seed_of(order: Any) -> int:
    """A seed that follows from the generator of a sampler or a loader, or else from torch's."""
    generators = [s.generator for s in inner_samplers(order) if getattr(s, "generator", None) is not None]
    own = [generator.initial_seed() for generator in generators if hasattr(generator, "initial_seed")]
    # Mixed, since the epoch is added to it, and seed 1's second epoch should not be seed 2's first.
    return int(own[0]) if own else random.Random(torch.initial_seed()).getrandbits(31)


def _for_all_ranks(sampler: Any, dataset: Any) -> Any:
    """The sampler as one process would have it."""
    if isinstance(sampler, DealtBatches):
        return _for_all_ranks(sampler.source, dataset)
    if isinstance(sampler, data.DistributedSampler):
        return data.DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed)
    if isinstance(sampler, _FASTNLP_SAMPLERS):
        sampler = copy.copy(sampler)
        if getattr(sampler, "during_iter", False):  # someone has peeked at a batch, so go back to the epoch's start
            sampler.during_iter = False
            sampler.num_consumed_samples = 0
        if getattr(sampler, "num_replicas", 1) > 1:
            sampler.set_distributed(num_replicas=1, rank=0)
    return sampler
