"""Samplers that share out, among ranks, the order of a sampler that knows nothing of ranks."""

import copy
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
import xxhash
from fastNLP import BucketedBatchSampler, RandomBatchSampler, RandomSampler, SequentialSampler, SortedSampler
from fastNLP.core.samplers import MixSampler
from torch.utils import data

from fastnlp_ds import overrides
from fastnlp_ds.authorship import is_called_by_user, package_of
from fastnlp_ds.data.balanced import BalancedBatchSampler
from fastnlp_ds.devices import randomness


def inner_samplers(sampler: Any) -> list[Any]:
    """A batch sampler and the sampler within it, or just a sampler."""
    return [s for s in (sampler, getattr(sampler, "sampler", None)) if s is not None]


def pads_at_end(sampler: Any) -> bool:
    """Whether a sampler splits itself over ranks as fastNLP's do: in turns, with any repeat as a rank's last sample."""
    kinds = RandomSampler, SequentialSampler, SortedSampler, RandomBatchSampler, BucketedBatchSampler
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in (*kinds, BalancedBatchSampler))


def size_of(sampler: Any) -> int:
    """How many samples such a sampler has for all ranks."""
    return len(sampler.length) if isinstance(sampler, BalancedBatchSampler) else int(sampler.num_samples)


def num_own(order: Any) -> tuple[float, float]:
    """How many samples, and how many batches, a rank's next pass over a sampler gives before any repeat."""
    for sampler in inner_samplers(order):
        if isinstance(sampler, DealtBatches):
            return math.inf, sampler.num_own()
        if pads_at_end(sampler):
            count = size_of(sampler) - (0 if sampler.during_iter else sampler.num_consumed_samples)
            return len(range(sampler.rank, count, sampler.num_replicas)), math.inf
        if isinstance(sampler, data.DistributedSampler):
            count = len(sampler.dataset)  # type: ignore[arg-type]
            if 0 < len(sampler) * sampler.num_replicas - count < sampler.num_replicas:
                return len(range(sampler.rank, count, sampler.num_replicas)), math.inf
    return math.inf, math.inf


def draw(source: Any, seed: int, epoch: int) -> list[Any]:
    """One epoch of `source`, with its randomness fixed so that every rank, and a resumed run, draws the same."""
    samplers = inner_samplers(source)
    for sampler in samplers:
        if callable(getattr(sampler, "set_epoch", None)):
            is_fastnlps = package_of(type(sampler)) == "fastNLP" and not isinstance(sampler, MixSampler)
            sampler.set_epoch(epoch if is_fastnlps else max(epoch, 0))  # those shuffle an evaluation by its -1
    epoch = max(epoch, 0)
    generators = [s.generator for s in samplers if isinstance(getattr(s, "generator", None), torch.Generator)]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed((seed + epoch) % 2**63)
        with randomness.seeded(seed + epoch):
            return [copy.copy(item) if isinstance(item, list) else item for item in source]
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class Draws:
    """The passes over a user's sampler: one an epoch, and counted, since each may change what the next gives."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.history: list[int] = []
        self.digest: int | None = None
        self._items: list[Any] | None = None

    def forget(self) -> None:
        """Drop the current pass, so that the next is drawn anew."""
        self._items = None

    def current(self, seed: int, epoch: int) -> list[Any]:
        """The items of the current pass, which is drawn if it has not been."""
        if self._items is None:
            self._items = draw(self.source, seed, epoch)
            self.history.append(epoch)
            self.digest = _digest(self._items)
        return self._items

    def catch_up(self, seed: int, history: list[int]) -> None:
        """Make the passes that an earlier run had made, so that a sampler with a state of its own is in that state."""
        for epoch in history[len(self.history) :]:
            self.forget()
            self.current(seed, epoch)


def _digest(items: list[Any]) -> int:
    """Of the order alone, however it is cut into batches."""
    digest = xxhash.xxh3_64()
    indices = chain.from_iterable(item if isinstance(item, list) else [item] for item in items)
    while part := list(islice(indices, 4096)):
        digest.update(repr(part).encode())
    return digest.intdigest()


class _InPlaceOfSource:
    """Lets the script reach its own sampler's attributes through `trainer.dataloader`, as a curriculum does."""

    def __getattr__(self, name: str) -> Any:
        if "source" in vars(self) and is_called_by_user():
            return getattr(self.source, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_sources = "source" in vars(self) and is_called_by_user() and hasattr(self.source, name)
        if is_sources:
            setattr(self.source, name, value)
        if not is_sources or name in vars(self):
            super().__setattr__(name, value)


class DealtSamples(_InPlaceOfSource, RandomSampler):  # type: ignore[misc]
    """fastNLP's striding, padding and saved state, over the indices that `source` draws."""

    def __init__(self, source: Any, seed: int, **kwargs: Any) -> None:
        kwargs.pop("dataset", None)
        super().__init__(source, seed=seed, **kwargs)
        self.source = source
        self.draws = Draws(source)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.draws.forget()

    def generate_indices(self) -> list[Any]:
        return list(self.draws.current(self.seed, self.epoch))

    def digest(self) -> int | None:
        """A hash of this epoch's order."""
        self.draws.current(self.seed, self.epoch)
        return self.draws.digest


class DealtBatches(_InPlaceOfSource):
    """Gives each rank every n-th batch of `source`. `pad` repeats the first batches so that all get equally many."""

    def __init__(self, source: Any, *, seed: int, rank: int, world_size: int, pad: bool) -> None:
        self.source = source
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.pad = pad
        self.batch_size = getattr(source, "batch_size", None)
        self.draws = Draws(source)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order."""
        self._epoch = epoch
        self.draws.forget()

    def num_own(self) -> int:
        """How many of this rank's batches are no repeats."""
        return len(range(self.rank, len(self.draws.current(self.seed, self._epoch)), self.world_size))

    def _places(self) -> range:
        count = len(self.draws.current(self.seed, self._epoch))
        return range(self.rank, count + (-count % self.world_size if self.pad else 0), self.world_size)

    def digest(self) -> int | None:
        """A hash of this epoch's order."""
        self.draws.current(self.seed, self._epoch)
        return self.draws.digest

    def __iter__(self) -> Iterator[Any]:
        batches = self.draws.current(self.seed, self._epoch)
        return (batches[place % len(batches)] for place in self._places())

    def __len__(self) -> int:
        return len(self._places())


class Repeat(list[Any]):
    """The indices of a batch that only keeps its rank in step."""


class SplitBatches(DealtBatches):
    """Has `source` make one batch for all ranks, and gives each its part. So a step has one task, as in one process.

    A source of ours with a `_size_for_all_ranks` makes such batches already, whatever the number of ranks.
    """

    def __init__(self, source: Any, **kwargs: Any) -> None:
        super().__init__(source, **kwargs)
        self._size_for_all_ranks = getattr(source, "_size_for_all_ranks", None)
        if self._size_for_all_ranks is None:
            self.draws = Draws(_Enlarged(source, self.world_size))

    def num_own(self) -> int:
        return len(self)

    def __iter__(self) -> Iterator[Any]:
        batches = self.draws.current(self.seed, self._epoch)
        return (batch[self.rank :: self.world_size] or Repeat(batch[:1]) for batch in batches)

    def __len__(self) -> int:
        return len(self.draws.current(self.seed, self._epoch))


class _Enlarged:
    """A batch sampler's passes at a multiple of its `batch_size`. As under fastNLP, it is not told the epoch."""

    def __init__(self, source: Any, factor: int) -> None:
        self._source = source
        self._factor = factor

    def __iter__(self) -> Iterator[list[Any]]:
        with overrides.attribute(self._source, "batch_size", self._source.batch_size * self._factor):
            return iter([list(batch) for batch in self._source])


class EarlierOrder:
    """The samples in the order in which a fastNLP batch sampler gave them out under another batch and world size.

    The order of those samplers depends on both, so a resumed run that changes either keeps its first run's order.
    """

    def __init__(self, batch_sampler: Any, *, batch_size: int, world_size: int) -> None:
        self.batch_sampler = batch_sampler
        self.batch_size = batch_size
        self.world_size = world_size
        self.epoch = 0
        self._length = sum(1 for _ in self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        ranks = []
        for rank in range(self.world_size):
            sampler = copy.copy(self.batch_sampler)
            sampler.batch_size = self.batch_size
            pad = not getattr(sampler, "drop_last", False)
            sampler.set_distributed(num_replicas=self.world_size, rank=rank, pad=pad)
            sampler.set_epoch(self.epoch)
            left, _ = num_own(sampler)
            batches = list(sampler)
            if batches and sum(map(len, batches)) > left:
                batches[-1].pop()  # a repeat
            ranks.append(batches)
        return chain.from_iterable(chain.from_iterable(zip(*ranks, strict=True)))

    def __len__(self) -> int:
        return self._length
