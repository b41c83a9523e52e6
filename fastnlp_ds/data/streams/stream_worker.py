"""One iterator over a stream, in a DataLoader's worker or in the rank itself: dealing its samples."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from fastnlp_ds.data.sharding.reading import Start
from fastnlp_ds.data.sharding.samples import pickled
from fastnlp_ds.data.streams.stream_resume import (
    NUM_COMPARED,
    Lock,
    Passes,
    Reading,
    Resume,
    Seed,
    StreamCursor,
    generators_from,
)
from fastnlp_ds.data.streams.stream_state import StreamState, begun_iterator, digest
from fastnlp_ds.devices import randomness


@dataclass(frozen=True, kw_only=True)
class DealingPlan:
    """How a stream is dealt to `ways` ranks. Training cuts up each global batch, and evaluation deals whole ones."""

    rank: int
    ways: int
    batch_size: int | None
    drop_last: bool
    training: bool
    by_user: bool = False  # whether the stream is one rank's share already, and so has one way
    apart: bool = False  # as SamplerReader's


@dataclass(frozen=True)
class Report:
    """What comes with each item. `size` is 0 for another rank's batch, and None if nothing was read."""

    worker: int
    cursor: StreamCursor
    size: int | None = None
    count: int = 0
    samples: bytes | None = None  # pickled, in training


class StreamWorker(data.IterableDataset[Any]):
    """Yields collated batches with their reports.

    The stream draws from global generators of its own, so that it gives the same samples on every rank and after a
    resume, whatever the model and the collate function draw. With `keeps_seeds` they follow from the process's.

    :param is_reused: whether each pass reads the object that the last one left.
    :param lock: lets one worker at a time begin a pass during a resume. Each repeats earlier passes, and they may
        share the stream's epoch, as those of Hugging Face's streams do.
    """

    def __init__(
        self,
        stream: Any,
        collate: Callable[[Any], Any],
        plan: DealingPlan,
        *,
        keeps_seeds: bool,
        is_reused: bool,
        lock: Lock,
    ) -> None:
        self.stream: Any = stream
        self._collate = collate
        self._plan = plan
        self._keeps_seeds = keeps_seeds
        self._is_reused = is_reused
        has_state = all(hasattr(stream, name) for name in ("state_dict", "load_state_dict"))
        self._state = StreamState(stream) if plan.training and has_state else None
        self._cursor = StreamCursor()
        self._lock = lock
        self._resumed_at: StreamCursor | None = None  # in the last pass
        self.begin(Start(), (), 0, inside=False)

    def begin(self, start: Start, saved: Sequence[StreamCursor], turn: int, *, inside: bool) -> None:
        """Prepare the next pass. `saved` is from `inside` its epoch, or from the end of the one before."""
        self._seed = start.seed
        self._epoch = start.epoch
        self._saved = saved
        self._turn = turn
        self._inside = inside
        self._is_cut_short = start.stop is not None

    def __iter__(self) -> Iterator[tuple[Any, Report]]:
        info = data.get_worker_info()
        worker = info.id if info else 0
        epoch = self._epoch
        saved = self._saved[worker] if self._saved else None
        inside = self._inside
        waits = worker < self._turn
        # A persistent worker is not told of the next pass, which is a whole one.
        self._epoch += 1
        self._saved = ()
        self._turn = 0
        self._inside = False
        rank = self._plan.rank if self._plan.by_user else 0
        seed = self._seed, epoch, worker, rank
        stream_seed = _drawn_seed() if self._keeps_seeds else seed
        if saved is not None and saved.seed is None:  # an older checkpoint, or a worker that had given nothing yet
            count = 1 if self._is_cut_short else sys.maxsize
            passes = tuple(((self._seed, each, worker, rank), count) for each in range(epoch if self._is_reused else 0))
            recent = () if saved.digest is None else (saved.digest,)
            saved = replace(saved, seed=stream_seed if inside else None, passes=passes, recent=recent)
        return self._items(worker, seed, stream_seed, saved, inside, waits)

    def _items(
        self, worker: int, seed: Seed, stream_seed: Seed, saved: StreamCursor | None, inside: bool, waits: bool
    ) -> Iterator[tuple[Any, Report]]:
        plan = self._plan
        info = data.get_worker_info()
        if saved is not None and inside:
            cursor = self._cursor = self._resumed_at = saved
            samples, generators = Resume(self.stream, self._state, saved, self._lock).rest_of_pass()
            yield None, Report(worker, cursor)  # so that no batch is trained on before every worker has its place
            if waits:  # the DataLoader starts with the first worker
                yield None, Report(worker, cursor)
        else:
            passes, (samples, generators) = self._new_pass(stream_seed, saved)
            cursor = StreamCursor(seed=stream_seed, passes=passes)
        size = (plan.batch_size or 1) * (plan.ways if plan.training else 1)
        snapshots = deque([(cursor.earlier_samples, cursor.earlier_snapshot)])
        while not cursor.ended:
            with generators.in_use():
                group = list(islice(samples, size))
            number = cursor.samples // size * (info.num_workers if info else 1) + worker
            cursor = self._cursor = self._advance_cursor(group, size, cursor, generators, snapshots)
            if not group or (cursor.ended and plan.drop_last):
                yield None, Report(worker, cursor)
            elif not plan.training and number % plan.ways != plan.rank:
                yield None, Report(worker, cursor, 0)
            else:
                own = group[plan.rank % plan.ways :: plan.ways] if plan.training else group
                kept = own or group[:1]
                stored = pickled(own) if plan.training and plan.batch_size else None  # collating may edit them
                with randomness.preserved(None) if plan.apart and not info else nullcontext():
                    if info or plan.apart:
                        randomness.seed_from(*seed, plan.rank, cursor.samples)
                    batch = self._collate(kept if plan.batch_size else kept[0])
                yield batch, Report(worker, cursor, len(kept), len(own), stored)

    def _new_pass(self, seed: Seed, saved: StreamCursor | None) -> tuple[Passes, Reading]:
        """The earlier passes, and the reading of a new one. `saved` is from the end of the last."""
        resumed_at = self._resumed_at
        self._resumed_at = None
        if resumed_at is not None and resumed_at.ended:  # then this object has not had that pass
            saved = resumed_at
        passes = self._cursor.passes_with_this
        generators = generators_from(seed)
        with self._lock if saved or resumed_at else nullcontext():
            if saved is not None:
                passes = Resume(self.stream, self._state, saved, nullcontext()).end_pass()
            with generators.in_use():
                return passes, (begun_iterator(self._state.new_pass() if self._state else self.stream), generators)

    def _advance_cursor(
        self,
        group: list[Any],
        size: int,
        before: StreamCursor,
        generators: randomness.Generators,
        snapshots: deque[tuple[int, bytes | None]],
    ) -> StreamCursor:
        """The cursor after a group of samples. `snapshots` is kept to those that a resume may be checked from."""
        count = before.samples + len(group)
        num_digests = NUM_COMPARED if self._plan.training else 1
        recent = (*before.recent, *map(digest, group[-num_digests:]))[-num_digests:]
        snapshots.append((before.samples, before.snapshot))
        while len(snapshots) > 1 and (snapshots[0][1] is None or snapshots[1][0] <= count - NUM_COMPARED):
            snapshots.popleft()
        return replace(
            before,
            samples=count,
            digest=recent[-1] if recent else None,
            ended=len(group) < size,
            snapshot=pickle.dumps((self.stream.state_dict(), generators.state)) if self._state else None,
            recent=recent,
            earlier_samples=snapshots[0][0],
            earlier_snapshot=snapshots[0][1],
        )


def _drawn_seed() -> Seed:
    return random.getrandbits(32), int(np.random.randint(2**32)), int(torch.randint(2**32, ()))
