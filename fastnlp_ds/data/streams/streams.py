"""Splitting the loader of an IterableDataset over ranks, and carrying on from a place in it.

Every rank reads the whole stream, and collates only its own samples. Workers are the stream's affair: each has its own
iterator, as under a plain DataLoader.
"""

import functools
import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from fastNLP.core.drivers.torch_driver import TorchDriver
from torch.utils import data

from fastnlp_ds.data.sharding.reading import Batches, Fetched, Reader, Start, paired
from fastnlp_ds.data.streams.stream_resume import StreamCursor
from fastnlp_ds.data.streams.stream_worker import DealingPlan, Report, StreamWorker


@dataclass(frozen=True)
class Place:
    """How far each worker's iterator has come in an epoch, and whose turn it is."""

    epoch: int
    workers: tuple[StreamCursor, ...]
    turn: int = 0

    def to_plain(self) -> dict[str, Any]:
        """As it is stored in a checkpoint."""
        workers = [_with_snapshots(asdict(worker), pickle.loads) for worker in self.workers]
        return {"epoch": self.epoch, "turn": self.turn, "workers": workers}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> "Place":
        """The reverse of `to_plain`."""
        workers = [StreamCursor(**_with_snapshots(worker, pickle.dumps)) for worker in saved["workers"]]
        return cls(saved["epoch"], tuple(workers), saved["turn"])


def _with_snapshots(cursor: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return cursor | {key: convert(cursor[key]) for key in ("snapshot", "earlier_snapshot") if cursor.get(key)}


def is_stream(loader: Any) -> bool:
    """Whether this is a DataLoader of an IterableDataset."""
    return isinstance(loader, data.DataLoader) and isinstance(loader.dataset, data.IterableDataset)


def ways_of(loader: Any) -> int:
    """Over how many ranks the driver has split a stream."""
    return loader.reader.plan.ways if isinstance(loader, SplitStream) else 1


def has_persistent_workers(loader: Any) -> bool:
    """Whether a loader's workers outlast an epoch."""
    if isinstance(loader, SplitStream):
        return loader.reader.persistent
    return bool(getattr(loader, "persistent_workers", False))


class SplitStream:
    """Mixed into the class of a copy of the user's loader, whose own `__iter__` then gets this rank's batches."""

    reader: "StreamReader"

    def _get_iterator(self) -> Iterator[Any]:
        return self.reader.batches()

    def __len__(self) -> int:
        whole: int = super().__len__()  # type: ignore[misc]
        ways = self.reader.plan.ways
        return whole // ways if self.reader.plan.drop_last else -(-whole // ways)


@functools.cache
def _split_class(cls: type) -> type:
    return cls if issubclass(cls, SplitStream) else type(cls.__name__, (SplitStream, cls), {"_users_class": cls})


def split(loader: Any, *, rank: int, ways: int | None, seed: int, training: bool) -> Any:
    """A copy of the loader that gives this rank its share. With `ways` None, the user has split the stream."""
    drop_last = loader.drop_last and training
    plan = DealingPlan(
        rank=rank,
        ways=ways or 1,
        by_user=not ways,
        batch_size=loader.batch_size,
        drop_last=drop_last,
        training=training,
    )
    return StreamReader(loader, plan, seed).loader


class StreamReader(Reader):
    """Reads a stream through a DataLoader of its own, which has the workers of the user's."""

    def __init__(self, loader: Any, plan: DealingPlan, seed: int) -> None:
        super().__init__(object.__new__(_split_class(loader.__class__)))
        self.plan = plan
        self.seed = seed
        self.persistent = has_persistent_workers(loader)
        vars(self.loader).update(vars(loader), reader=self, persistent_workers=False, _iterator=None)
        self.waiting = deque[Fetched](maxlen=_MOST_READ_AHEAD)
        self.digests: list[int | None] = []  # of the first samples of this pass, and once it has ended of all
        self._start = Start(seed=seed)
        self._worker: StreamWorker | None = None
        self._inner: Any = None

    def open(self, start: Start) -> Batches:
        self._start = start
        self.waiting = deque()
        self.place = start.place or (self.place if self._keeps_state else None)
        return paired(iter(self.loader), self.waiting)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the stream's draws from the global generators."""
        self._start = Start(seed=self.seed, epoch=max(epoch, 0))
        self.waiting.clear()

    @property
    def _keeps_state(self) -> bool:
        """Whether a pass goes on with the object that the last one left. A new worker starts from a copy."""
        return not self.loader.num_workers or bool(self.persistent)

    def batches(self) -> Iterator[Any]:
        """This rank's batches of one pass."""
        start = self._start
        self._start = Start(seed=start.seed, epoch=start.epoch + 1)
        place = Place(start.epoch, (StreamCursor(),) * max(self.loader.num_workers, 1))
        inside = start.place is not None and start.place.epoch == start.epoch
        given = start.place if inside or self._keeps_state else None
        if given and len(given.workers) != len(place.workers):
            given = None
        if self._worker is None or given or not self._keeps_state:
            self._worker, self._inner = self._new_loader()
        if given and inside:
            place = given
        self._worker.begin(start, given.workers if given else (), place.turn, inside=inside)
        reports = iter(self._inner)
        return self._own_batches(reports, place, 0 if start.place else start.skip, start.after)

    def _new_loader(self) -> tuple[StreamWorker, Any]:
        loader = self.loader
        seeds_itself = loader.num_workers and not _is_default_worker_init(loader.worker_init_fn)
        own_seeds = self.plan.by_user and (not loader.num_workers or seeds_itself)
        lock = (loader.multiprocessing_context or multiprocessing).Lock() if self.persistent else nullcontext()
        worker = StreamWorker(
            loader.dataset,
            loader.collate_fn,
            self.plan,
            keeps_seeds=bool(own_seeds),
            is_reused=self._keeps_state,
            lock=lock,
        )
        names = "num_workers", "pin_memory", "timeout", "multiprocessing_context", "generator", "prefetch_factor"
        return worker, data.DataLoader(
            worker,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            persistent_workers=self.persistent,
            **{name: getattr(loader, name) for name in names},
        )

    def _own_batches(
        self, reports: Iterator[tuple[Any, Report]], place: Place, skip: int, after: Callable[[], None]
    ) -> Iterator[Any]:
        number = 0
        self.digests = []
        whole = 0
        after = functools.cache(after)  # it runs once
        if not skip:
            after()
        for batch, report in reports:
            workers = list(place.workers)
            workers[report.worker] = report.cursor
            turn = place.turn if report.size is None else (report.worker + 1) % len(workers)
            place = replace(place, workers=tuple(workers), turn=turn)
            if report.size is None:
                continue
            number = number + 1
            whole = hash((whole, report.cursor.digest))
            self.digests = self.digests or [report.cursor.digest]
            if report.size and number > skip:
                after()
                digest = report.cursor.digest if self.plan.ways > 1 else None
                known = Fetched(count=report.count, size=report.size, digest=digest, number=number, place=place)
                load = functools.partial(_unchanged, report.samples)
                self.waiting.append(replace(known, batched=bool(self.plan.batch_size), samples=load))
                yield batch
        self.place = place
        self.digests.append(whole)
        after()


_MOST_READ_AHEAD = 1000  # so that records which nobody takes do not pile up


def _is_default_worker_init(start_worker: Any) -> bool:
    while isinstance(start_worker, functools.partial):  # PreemptionCallback passes the user's on as an argument
        start_worker = start_worker.args[0] if start_worker.args else start_worker.func
    return start_worker in (None, TorchDriver.worker_init_function)


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(start_worker: Callable[[int], None] | None, number: int) -> None:
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.stream)  # a stream is often given its range through this
    if start_worker is not None:
        start_worker(number)
