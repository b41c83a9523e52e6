"""Samplers that share out, among ranks, the order of a sampler that knows nothing of ranks."""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import xxhash
from fastNLP import RandomSampler

from . import randomness


def inner_samplers(sampler: Any) -> list[Any]:
    """A batch sampler and the sampler within it, or just a sampler."""
    return [s for s in (sampler, getattr(sampler, "sampler", None)) if s is not None]


def draw(source: Any, seed: int, epoch: int) -> list[Any]:
    """One epoch of `source`, with its randomness fixed so that every rank, and a resumed run, draws the same."""
    epoch = max(epoch, 0)
    samplers = inner_samplers(source)
    for sampler in samplers:
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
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


def _digest(items: list[Any]) -> int:
    digest = xxhash.xxh3_64()
    for start in range(0, len(items), 4096):
        digest.update(repr(items[start : start + 4096]).encode())
    return digest.intdigest()


class DealtSamples(RandomSampler):  # type: ignore[misc]
    """fastNLP's striding, padding and saved state, over the indices that `source` draws."""

    def __init__(self, source: Any, seed: int, **kwargs: Any) -> None:
        kwargs.pop("dataset", None)
        super().__init__(source, seed=seed, **kwargs)
        self.source = source

    def generate_indices(self) -> list[Any]:
        return draw(self.source, self.seed, self.epoch)

    def digest(self) -> int:
        return _digest(self.generate_indices())


class DealtBatches:
    """Gives each rank every n-th batch of `source`. `pad` repeats the first batches so that all get equally many."""

    def __init__(self, source: Any, *, seed: int, rank: int, world_size: int, pad: bool) -> None:
        self.source, self.seed, self.rank, self.world_size, self.pad = source, seed, rank, world_size, pad
        self.batch_size = getattr(source, "batch_size", None)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._dealt: tuple[list[Any], int] | None = None

    def _deal(self) -> tuple[list[Any], int]:
        if self._dealt is None:
            batches = draw(self.source, self.seed, self._epoch)
            if self.pad and batches:
                batches += [batches[i % len(batches)] for i in range(-len(batches) % self.world_size)]
            self._dealt = batches[self.rank :: self.world_size], _digest(batches)
        return self._dealt

    def digest(self) -> int:
        return self._deal()[1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._deal()[0])

    def __len__(self) -> int:
        return len(self._deal()[0])


class EarlierOrder:
    """The samples in the order in which a fastNLP batch sampler gave them out under another batch and world size.

    The order of those samplers depends on both, so a resumed run that changes either keeps its first run's order.
    """

    def __init__(self, batch_sampler: Any, *, batch_size: int, world_size: int) -> None:
        self.batch_sampler, self.batch_size, self.world_size = batch_sampler, batch_size, world_size
        self.epoch = 0
        self._length = sum(1 for _ in self)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        ranks = []
        for rank in range(self.world_size):
            sampler = copy.copy(self.batch_sampler)
            sampler.batch_size = self.batch_size
            sampler.set_distributed(num_replicas=self.world_size, rank=rank, pad=True)
            sampler.set_epoch(self.epoch)
            ranks.append(list(sampler))
        return chain.from_iterable(chain.from_iterable(zip(*ranks, strict=True)))

    def __len__(self) -> int:
        return self._length
