"""A stream's state: loading its `state_dict`, and undoing a trial reading.

Streams differ in how long a loaded state holds, so that is found out by trying.
"""

import copy
import functools
import io
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data

from fastnlp_ds.devices import randomness

_DEEPEST = 3  # of objects within objects, which may refer to each other
_MOST_PARTS = 1000  # a longer container holds samples, and no streams


class StreamState:
    """Puts a stream where a saved run had it, and keeps the state that it loaded out of later passes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._loaded: tuple[Any, int | None] | None = None  # the state before a load, and how the next pass began

    def note_start(self) -> None:
        """Keep the present state as the one from which a whole pass can be read."""
        self._loaded = self._loaded or (copy.deepcopy(self._stream.state_dict()), None)

    def _load(self, state: Any) -> None:
        self.note_start()
        self._stream.load_state_dict(copy.deepcopy(state))

    def _peek(self, count: int = 1) -> tuple[Iterator[Any], int | None]:
        """A new iterator, and a digest of the stream's state after its first samples, if it has that many."""
        samples = iter(self._stream)
        first = list(islice(samples, count))
        return chain(first, samples), digest(self._stream.state_dict()) if len(first) == count else None

    def carry_on(self, state: Any) -> Iterator[Any]:
        """The rest of the pass in which `state` was taken."""
        self._load(state)
        samples, beginning = self._peek()
        self._loaded = self._loaded and (self._loaded[0], beginning)
        return samples

    def load_after_pass(self, state: Any, *, ended: bool) -> None:
        """Load the state in which a pass left the stream. One that was cut short is resumed, and cut short again."""
        if not ended:
            self._load(state)
            _, second = self._peek(2)
            self.carry_on(state)
            if self._peek()[1] != second:  # a new iterator starts anew
                self.carry_on(state)
                return
        self._load(state)
        self._loaded = self._loaded and (self._loaded[0], None)

    def new_pass(self) -> Iterator[Any]:
        """An iterator from the start. Hugging Face's streams would begin every pass at the state that was loaded."""
        if self._loaded is not None:
            before, resumed = self._loaded
            self._loaded = None
            generators = randomness.capture(None)
            for _ in range(2):
                samples, beginning = self._peek()
                if beginning not in (None, resumed):
                    return samples
                randomness.restore(generators, None)
            self._stream.load_state_dict(before)
        return chain(self._stream)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undo what a block loads into the stream and reads from it."""
        with ExitStack() as undo:
            undo.callback(Attributes(self._stream).restore)
            # For what lies beyond its attributes, such as a file's position.
            undo.callback(self._stream.load_state_dict, copy.deepcopy(self._stream.state_dict()))
            yield


class Attributes:
    """The attributes of a stream and of the streams within it, as they are now. Samples are not copied."""

    def __init__(self, stream: Any) -> None:
        self.hold_an_iterator = False  # which cannot be put back
        self._undo: list[Callable[[], Any]] = []
        waiting = [stream]
        seen = set()
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen.add(id(value))
                waiting += self._record(value)

    def restore(self) -> None:
        """Put them back, in place."""
        for undo in self._undo:
            undo()

    def _record(self, value: Any) -> list[Any]:
        """Note how to put one value back, and return the values in it."""
        if isinstance(value, data.IterableDataset) or hasattr(type(value), "load_state_dict"):
            return [] if isinstance(value, torch.nn.Module) else [getattr(value, "__dict__", None)]
        if type(value) in (list, deque, dict, set):
            self._undo.append(functools.partial(_refill, value, value.copy()))
            if len(value) <= _MOST_PARTS:
                return list(value.values() if isinstance(value, dict) else value)
        elif type(value) is tuple and len(value) <= _MOST_PARTS:
            return list(value)
        elif type(value) is random.Random:
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.RandomState | torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, Iterator) and not (isinstance(value, io.IOBase) and (value.closed or value.seekable())):
            self.hold_an_iterator = True
        return []


def begun_iterator(stream: Iterable[Any]) -> Iterator[Any]:
    """An iterator that has fetched its first sample, and so has run the start of a generator's `__iter__`."""
    samples = iter(stream)
    return chain(list(islice(samples, 1)), samples)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    else:
        container.extend(content)


def digest(value: Any, depth: int = 0) -> int:
    """A hash of the numbers and text in a sample or a state, which is the same in every process."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return xxhash.xxh3_64_intdigest(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return xxhash.xxh3_64_intdigest(value.tobytes())
    is_sequence = isinstance(value, list | tuple)
    if isinstance(value, int | float | str | bytes) or (is_sequence and all(type(v) in (int, float) for v in value)):
        return xxhash.xxh3_64_intdigest(repr(value).encode())
    if is_sequence:
        return digest([digest(item, depth) for item in value])
    if callable(getattr(value, "items", None)):
        return sum(digest(item, depth) for item in value.items()) % 2**64
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())] if depth < _DEEPEST else []
    return digest([digest(getattr(value, name, None), depth + 1) for name in sorted(names) if not name.startswith("_")])
