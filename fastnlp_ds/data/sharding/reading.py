"""Reading a dataloader for training: its batches without the samples that pad an epoch, each with its count."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

from fastNLP.core.dataloaders import OverfitDataLoader
from torch.utils import data

from fastnlp_ds.data.rebalancing import RebalancingSampler
from fastnlp_ds.data.sharding import samples
from fastnlp_ds.data.sharding.orders import has_order, order_of, with_order
from fastnlp_ds.data.sharding.samplers import Repeat, num_own
from fastnlp_ds.data.sharding.samples import Load
from fastnlp_ds.devices import randomness
from fastnlp_ds.tensors import tensors_in


@dataclass(frozen=True, kw_only=True)
class Fetched:
    """What is known of a batch. It has `size` samples before collation, and `count` is that, or 0 for a repeat."""

    count: int = 1
    size: int = 1
    batched: bool = True  # by the loader. Otherwise it came ready, and only its shape tells its samples
    digest: int | None = None  # of a stream's samples, which all ranks that split it must have alike
    number: int = 0  # among a stream's batches on all ranks
    place: Any = None  # where a stream is after it
    samples: Load | None = None


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a pass begins: after `skip` batches, or in a stream at `place`. `after` runs once they are skipped."""

    epoch: int = 0
    seed: int = 0
    skip: int = 0
    place: Any = None
    after: Callable[[], None] = lambda: None
    accumulation: int = 1  # the batches of a step
    pending: int = 0  # how many of them the first step has had already
    stop: int | None = None  # the number of batches after which a shortened epoch ends
    may_mix_rounds: Callable[[], bool] = lambda: True  # whether a step's result stays if its samples change rounds


Batches = Iterator[tuple[Any, Fetched]]


class Reader:
    """Reads any iterable of batches. Their shapes count their samples, unless they were cached from a DataLoader."""

    place: Any = None

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def open(self, start: Start) -> Batches:
        """Begin a pass."""
        known = fetched_of(self.loader) if isinstance(self.loader, OverfitDataLoader) else []
        batches = paired(iter(self.loader), deque(known))
        for _ in islice(batches, start.skip):
            pass
        start.after()
        return batches


def paired(batches: Iterator[Any], waiting: deque[Fetched]) -> Batches:
    """Each batch with the oldest record that is waiting, since a loader may read ahead."""
    fetched = Fetched(batched=False)
    for batch in batches:
        fetched = waiting.popleft() if waiting else fetched
        rows = 0 if fetched.batched else _num_rows(batch)
        yield batch, replace(fetched, count=rows * fetched.count, size=rows, batched=True) if rows else fetched


def _num_rows(batch: Any) -> int:
    """The first dimension that all of a ready batch's tensors share, or 1 if they share none."""
    fields = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    lengths = {tensor.shape[:1] for tensor in tensors_in(batch)} | {() for f in fields if isinstance(f, int | float)}
    return max((*lengths.pop(), 1)[0], 1) if len(lengths) == 1 else 1


class SamplerReader(Reader):
    """Reads a loader that has a sampler, and stands in for that sampler in a copy of the loader.

    :param apart: whether there are other replicas. Each batch then has random draws of its own, as in a worker.
    """

    def __init__(self, loader: Any, rank: int, *, apart: bool = False) -> None:
        self._order = order_of(loader)
        self._rank = rank
        self._apart = apart and not loader.num_workers
        self._while_loading = ExitStack()
        self._start = Start()
        self._waiting = deque[Fetched]()
        super().__init__(with_order(loader, self))
        vars(self.loader).update(in_order=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_order"), name)

    def __len__(self) -> int:
        return len(self._order)

    def open(self, start: Start) -> Batches:
        self._start = start
        self._waiting = deque()
        return self._with_draws_undone(paired(iter(self.loader), self._waiting))

    def _with_draws_undone(self, batches: Batches) -> Batches:
        while True:
            with self._while_loading:
                item = next(batches, None)
            if item is None:
                return
            yield item

    def __iter__(self) -> Iterator[Any]:
        start = self._start
        waiting = self._waiting
        if type(self._order) is data.BatchSampler and isinstance(self._order.sampler, RebalancingSampler):
            batches = self._rebalanced(start)
        else:
            batches = self._without_repeats()
            deque(islice(batches, start.skip), maxlen=0)
        start.after()
        for number, (indices, fetched) in enumerate(batches, start.skip):
            seed = start.seed, start.epoch, self._rank, number
            has_samples = fetched.batched and self.loader.batch_sampler is not None
            load = functools.partial(samples.read_again, self.loader.dataset, copy.copy(indices), seed)
            waiting.append(replace(fetched, samples=load) if has_samples else fetched)
            if self._apart:
                self._while_loading.enter_context(randomness.preserved(None))
                randomness.seed_from(*seed)
            yield _IndicesWithSeed(indices, seed) if self.loader.num_workers else indices

    def _rebalanced(self, start: Start) -> Batches:
        """The batches from `start` on, with each step's samples dealt anew. A rank that gets none repeats one."""
        stop = min(len(self._order), start.stop or len(self._order))
        ends = range(start.skip + start.accumulation - start.pending, stop, start.accumulation)
        steps = (range(*each) for each in pairwise([start.skip, *ends, stop]) if each[0] < each[1])
        spans = (
            span for step in steps for span in ([step] if start.may_mix_rounds() else [range(n, n + 1) for n in step])
        )
        for own in self._order.sampler._dealt_batches(self._order.batch_size, spans):
            indices = own or [0]
            yield indices, Fetched(count=len(own), size=len(indices))

    def _without_repeats(self) -> Batches:
        samples_left, batches_left = num_own(self._order)
        batches_them = self.loader.batch_sampler is not None
        for number, indices in enumerate(self._order):
            is_batch = hasattr(indices, "__len__") and (batches_them or isinstance(indices, list))
            size = len(indices) if is_batch else 1
            count = int(min(size, samples_left)) if number < batches_left and not isinstance(indices, Repeat) else 0
            samples_left -= count
            if 0 < count < size:
                indices = list(indices)[:count]
                size = count
            yield indices, Fetched(count=count, size=size, batched=is_batch)


class _IndicesWithSeed:
    """A batch's indices on their way to a worker. Arriving, they seed it, so its draws depend on no earlier batch."""

    def __init__(self, indices: Any, seed: tuple[int, ...]) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: tuple[int, ...]) -> Any:
    if data.get_worker_info() is not None:
        randomness.seed_from(*seed)
    return indices


class Cached(OverfitDataLoader):  # type: ignore[misc]
    """This rank's share of the batches of an OverfitDataLoader, with their counts."""

    def __init__(self, loader: Any, batches: list[tuple[Any, Fetched]]) -> None:
        super().__init__(loader, len(batches), [batch for batch, _ in batches])
        self.fetched = [fetched for _, fetched in batches]


def fetched_of(cached: Any) -> list[Fetched]:
    """What is known of each batch of an OverfitDataLoader."""
    if isinstance(cached, Cached):
        return cached.fetched
    sizes: list[int] = []
    if has_order(loader := cached.dataloader) and loader.batch_sampler is not None:
        with randomness.preserved(None):
            sizes = [len(indices) for indices in islice(copy.copy(loader.batch_sampler), len(cached))]
    return [Fetched(count=n, size=n) for n in sizes] + [Fetched(batched=False)] * (len(cached) - len(sizes))
