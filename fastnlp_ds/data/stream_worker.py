"""One iterator over a stream, in a DataLoader's worker or in the rank itself: dealing its samples, and resuming it."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils import data

from .. import messages
from . import randomness
from .reading import Start
from .stream_state import StreamState, digest


@dataclass(frozen=True, kw_only=True)
class Share:
    """One of `ways` shares. For training each global batch is cut up, and for evaluation whole batches are dealt."""

    rank: int
    ways: int
    batch_size: int | None
    drop_last: bool
    training: bool
    by_user: bool = False  # whether the stream is one rank's share already, and so has one way
    smallest: int = 1  # as SamplerReader's


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far an iterator has come. `snapshot` is the pickled state of a stream that has one, with its generators."""

    samples: int = 0
    digest: int | None = None  # of the last sample
    ended: bool = False
    snapshot: bytes | None = None


@dataclass(frozen=True)
class Report:
    """What comes with each item. `size` is 0 for another rank's batch, and None if nothing was read."""

    worker: int
    progress: Progress
    size: int | None = None
    count: int = 0


class StreamWorker(data.IterableDataset[Any]):
    """Yields collated batches with their reports.

    The stream draws from global generators of its own, so that it gives the same samples on every rank and after a
    resume, whatever the model and the collate function draw. With `keeps_seeds` they follow from the process's.
    """

    def __init__(self, stream: Any, collate: Callable[[Any], Any], share: Share, *, keeps_seeds: bool) -> None:
        self.stream: Any = stream
        self._collate, self._share, self._keeps_seeds = collate, share, keeps_seeds
        has_state = all(hasattr(stream, name) for name in ("state_dict", "load_state_dict"))
        self._state = StreamState(stream) if share.training and has_state else None
        self.begin(Start(), (), 0, inside=False)

    def begin(self, start: Start, saved: Sequence[Progress], turn: int, *, inside: bool) -> None:
        """Prepare the next pass. `saved` is from `inside` its epoch, or from the end of the one before."""
        self._seed, self._epoch, self._saved, self._turn, self._inside = start.seed, start.epoch, saved, turn, inside

    def __iter__(self) -> Iterator[tuple[Any, Report]]:
        info = data.get_worker_info()
        worker, share = info.id if info else 0, self._share
        epoch, saved = self._epoch, self._saved[worker] if self._saved else Progress()
        inside, waits = self._inside, worker < self._turn
        self._epoch, self._saved, self._turn, self._inside = epoch + 1, (), 0, False  # for a persistent worker
        seed = self._seed, epoch, worker, share.rank if share.by_user else 0
        generators = randomness.Generators(None if self._keeps_seeds else seed)
        return self._items(worker, info.num_workers if info else 0, seed, generators, saved, inside, waits)

    def _items(
        self,
        worker: int,
        num_workers: int,
        seed: tuple[int, ...],
        generators: randomness.Generators,
        saved: Progress,
        inside: bool,
        waits: bool,
    ) -> Iterator[tuple[Any, Report]]:
        share, progress = self._share, saved if inside else Progress()
        if waits:  # the DataLoader starts with the first worker
            yield None, Report(worker, progress)
        samples = self._open(saved, generators, inside=inside)
        size = (share.batch_size or 1) * (share.ways if share.training else 1)
        while not progress.ended:
            with generators.in_use():
                group = list(islice(samples, size))
            number = progress.samples // size * max(num_workers, 1) + worker
            progress = Progress(
                samples=progress.samples + len(group),
                digest=digest(group[-1]) if group else progress.digest,
                ended=len(group) < size,
                snapshot=pickle.dumps((self.stream.state_dict(), generators.state)) if self._state else None,
            )
            if not group or (progress.ended and share.drop_last):
                yield None, Report(worker, progress)
            elif not share.training and number % share.ways != share.rank:
                yield None, Report(worker, progress, 0)
            else:
                own = group[share.rank % share.ways :: share.ways] if share.training else group
                kept = own if len(own) > 1 else (own or group[:1]) * (share.smallest if share.batch_size else 1)
                if num_workers:
                    randomness.seed_from(*seed, share.rank, progress.samples)
                yield (
                    self._collate(kept if share.batch_size else kept[0]),
                    Report(worker, progress, len(kept), len(own)),
                )

    def _open(self, saved: Progress, generators: randomness.Generators, *, inside: bool) -> Iterator[Any]:
        """The samples that are left. A stream without a state is read again up to its place."""
        if saved.snapshot is not None and self._state is not None:
            state, random = pickle.loads(saved.snapshot)
            if not inside or saved.ended:
                with randomness.preserved(None):
                    self._state.load_after_pass(state, ended=saved.ended)
            else:
                at_start, generators.state = generators.state, random
                with generators.in_use():
                    rest = self._state.carry_on(state)
                if rest is not None:
                    return rest
                generators.state = at_start
        if inside and saved.ended:
            return iter(())
        with generators.in_use():
            samples = self._state.new_pass() if self._state else iter(self.stream)
            last = deque(islice(samples, saved.samples if inside else 0), maxlen=1)
        if inside and saved.samples and (not last or digest(last[0]) != saved.digest):
            messages.alert(
                f"Your {type(self.stream).__name__} gives other samples than it did before the checkpoint, so the rest "
                f"of this epoch repeats some and misses others. Give it state_dict and load_state_dict."
            )
        return samples
