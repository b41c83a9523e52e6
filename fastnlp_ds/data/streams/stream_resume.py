"""How far a stream has come, and bringing a new stream to that place."""

import enum
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.data.streams.stream_state import Attributes, StreamState, begun_iterator, digest
from fastnlp_ds.devices import randomness

NUM_COMPARED = 32  # samples on each side of a saved place. So many do not agree by chance, even from a small buffer
_NEAR_THE_START = 2 * NUM_COMPARED
Seed = tuple[int, ...]  # three numbers, one for each global generator, or four to be mixed
Reading = tuple[Iterator[Any], randomness.Generators]
Lock = AbstractContextManager[Any]
Passes = tuple[tuple[Seed, int], ...]  # each one's seed, and how often it was asked for a sample


@dataclass(frozen=True, kw_only=True)
class StreamCursor:
    """How far an iterator has come. `snapshot` is the pickled state of a stream that has one, with its generators."""

    samples: int = 0
    digest: int | None = None  # of the last sample
    ended: bool = False
    snapshot: bytes | None = None
    recent: tuple[int, ...] = ()  # the digests of the last few samples
    earlier_samples: int = 0
    earlier_snapshot: bytes | None = None  # after `earlier_samples`, which is a few batches back
    seed: Seed | None = None
    passes: Passes = ()  # those over the same object before this one

    @property
    def passes_with_this(self) -> Passes:
        """The earlier passes and this one."""
        return (*self.passes, (self.seed, self.samples + self.ended)) if self.seed else self.passes


class _Verdict(enum.Enum):
    """What a trial shows of a saved state."""

    EXACT = enum.auto()
    INEXACT = enum.auto()
    UNKNOWN = enum.auto()  # the checkpoint has no earlier state to try it with


class Resume:
    """Brings a new stream to a saved place: by its state where a trial shows that to be exact, or else by reading.

    A state may leave something out, as Hugging Face's does its shuffle buffer. So the trial loads an earlier state.
    From there the stream must give the samples that the saved run had, and then go on as it does from the saved state.
    """

    def __init__(self, stream: Any, state: StreamState | None, saved: StreamCursor, lock: Lock) -> None:
        self._stream = stream
        self._saved = saved
        self._lock = lock
        self._name = type(stream).__name__
        self._state = state if saved.snapshot is not None else None
        self._attributes = Attributes(stream)

    def end_pass(self) -> Passes:
        """Leave the stream as the saved pass did, and return the passes that it has had."""
        saved = self._saved
        begun = _first_samples_only(saved.passes_with_this)
        if not self._attributes.hold_an_iterator:
            if self._state is not None and not self._can_load():
                self._replay_passes(saved.passes_with_this)
                return saved.passes_with_this
            if self._state is not None:
                self._state.note_start()
            self._replay_passes(begun)
        if self._state is None or saved.snapshot is None:
            return begun
        with randomness.preserved(None):
            self._state.load_after_pass(pickle.loads(saved.snapshot)[0], ended=saved.ended)
        return saved.passes_with_this

    def rest_of_pass(self) -> Reading:
        """The samples that are left, and the generators to read them with. Raises if the stream has changed."""
        saved = self._saved
        if saved.ended:
            return iter(()), generators_from(saved.seed)
        verdict = self._try_state() if self._state is not None else _Verdict.INEXACT
        if verdict is not _Verdict.EXACT and (reading := self._read_again()) is not None:
            return reading
        if verdict is _Verdict.INEXACT:
            raise ValueError(
                f"The checkpoint stopped inside an epoch, and your {self._name} gives other samples than it did then. "
                f"Use the same data and seeds, or pass resume_training=False to start a new run from it. A stream "
                f"that cannot repeat itself resumes only from a checkpoint that has its state: give it state_dict and "
                f"load_state_dict, with its place and any seed that it drew. For live data the state may be empty."
            )
        if verdict is _Verdict.UNKNOWN:
            self._warn_unchecked("does not come to the saved place when it is read again")
        assert self._state is not None and saved.snapshot is not None
        state, generators = _load_snapshot(saved.snapshot)
        with self._lock, generators.in_use():
            return self._state.carry_on(state), generators

    def _try_state(self) -> _Verdict:
        """Whether the saved state continues the pass. A stream that cannot be tried is taken at its word."""
        saved = self._saved
        is_far_enough = saved.earlier_snapshot is not None and saved.samples - saved.earlier_samples >= NUM_COMPARED
        if not self._attributes.hold_an_iterator and not self._can_load():
            return _Verdict.INEXACT
        if self._attributes.hold_an_iterator or not self._repeats_itself(saved.snapshot):
            self._warn_unchecked("cannot give the same samples twice")
            return _Verdict.EXACT
        expected = None
        if not is_far_enough and saved.samples <= _NEAR_THE_START:
            expected = self._try_reading(None, skip=saved.samples)
        if expected is None:
            if saved.earlier_snapshot is None:
                return _Verdict.UNKNOWN
            expected = self._try_reading(saved.earlier_snapshot, skip=saved.samples - saved.earlier_samples)
        return _Verdict.EXACT if expected == self._try_reading(saved.snapshot) else _Verdict.INEXACT

    def _can_load(self) -> bool:
        """Whether the stream can begin at the saved state. In a worker, some of Hugging Face's cannot."""
        try:
            self._try_reading(self._saved.snapshot, count=1)
        except (LookupError, ValueError) as error:
            messages.alert(f"Your {self._name} cannot load its own state ({error!r}), so it is read again.")
            return False
        return True

    def _repeats_itself(self, snapshot: bytes | None) -> bool:
        """Whether two readings agree. One sample comes first, since what is read from live data is lost."""
        return all(
            self._try_reading(snapshot, count=n) == self._try_reading(snapshot, count=n) for n in (1, NUM_COMPARED)
        )

    def _try_reading(self, snapshot: bytes | None, *, skip: int = 0, count: int = NUM_COMPARED) -> list[int] | None:
        """The digests of some samples from a snapshot, or else the start. None if `skip` misses the saved place."""
        if self._state is None:
            digests = self._read_digests(snapshot, skip, count)
            self._attributes.restore()
            return digests
        with self._state.trial():
            return self._read_digests(snapshot, skip, count)

    def _read_digests(self, snapshot: bytes | None, skip: int, count: int) -> list[int] | None:
        samples, generators = self._begin_reading(snapshot, _first_samples_only(self._saved.passes))
        with generators.in_use():
            if not self._reaches_saved_place(samples, skip):
                return None
            return [digest(sample) for sample in islice(samples, count)]

    def _begin_reading(self, snapshot: bytes | None, passes: Passes) -> Reading:
        """Begin to read at a snapshot, or else at the start of the saved pass, after `passes`."""
        with self._lock:
            if snapshot is None:
                self._replay_passes(passes)
                generators = generators_from(self._saved.seed)
            else:
                state, generators = _load_snapshot(snapshot)
                self._stream.load_state_dict(state)
            with generators.in_use():
                return begun_iterator(self._stream), generators

    def _read_again(self) -> Reading | None:
        """Read up to the saved place. None if other samples lie there.

        A stream may change with each pass, as by shuffling a list in place. Mostly it is enough to begin the earlier
        passes. If it is not, they are read as far as they were, and last left out, as by a run that was itself resumed.
        """
        saved = self._saved
        if not saved.samples:  # then nothing would show that beginning them is not enough
            return self._begin_reading(None, saved.passes)
        for number, passes in enumerate(dict.fromkeys([_first_samples_only(saved.passes), saved.passes, ()])):
            if number == 1 and not self._repeats_itself(None):
                break
            samples, generators = self._begin_reading(None, passes)
            with generators.in_use():
                if self._reaches_saved_place(samples, saved.samples):
                    return samples, generators
            del samples  # which runs its `finally`
            self._attributes.restore()
        return None

    def _replay_passes(self, passes: Passes) -> None:
        for seed, count in passes:
            with generators_from(seed).in_use():
                deque(islice(self._stream, count), maxlen=0)

    def _reaches_saved_place(self, samples: Iterator[Any], count: int) -> bool:
        """Read `count` samples, and tell whether they end as those before the saved place did."""
        saved = self._saved
        recent = saved.recent[-count:] if count else ()
        deque(islice(samples, count - len(recent)), maxlen=0)
        if tuple(digest(sample) for sample in islice(samples, len(recent))) != recent:
            return False
        if self._state is not None and saved.snapshot is not None and len(recent) == 1 < count:  # an older checkpoint
            return digest(self._stream.state_dict()) == digest(pickle.loads(saved.snapshot)[0])
        return True

    def _warn_unchecked(self, reason: str) -> None:
        messages.alert(
            f"Your {self._name} {reason}, so its state is loaded unchecked. What that leaves out, such as a shuffle "
            f"buffer, is missed in this epoch."
        )


def _first_samples_only(passes: Passes) -> Passes:
    return tuple((seed, 1) for seed, _ in passes)


def _load_snapshot(snapshot: bytes) -> tuple[Any, randomness.Generators]:
    generators = randomness.Generators((0, 0, 0))
    state, generators.state = pickle.loads(snapshot)
    return state, generators


def generators_from(seed: Seed | None) -> randomness.Generators:
    """The global generators with which a pass begins."""
    assert seed is not None
    return randomness.Generators(seed if len(seed) == 3 else randomness.mixed(seed))
