"""Loading a stream's `state_dict`. Streams differ in how long a loaded state holds, so that is found out by trying."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash

from .. import messages

_DEEPEST = 3  # of objects within objects, which may refer to each other


class StreamState:
    """Puts a stream where a saved run had it, and keeps the state that it loaded out of later passes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._loaded: tuple[Any, int | None] | None = None  # the state before a load, and how the next pass began

    def _load(self, state: Any) -> None:
        self._loaded = self._loaded or (copy.deepcopy(self._stream.state_dict()), None)
        self._stream.load_state_dict(copy.deepcopy(state))

    def _peek(self, count: int = 1) -> tuple[Iterator[Any], int | None]:
        """A new iterator, and a digest of the stream's state after its first samples, if it has that many."""
        samples = iter(self._stream)
        first = list(islice(samples, count))
        return chain(first, samples), digest(self._stream.state_dict()) if len(first) == count else None

    def _begin_at(self, state: Any) -> Iterator[Any]:
        self._load(state)
        samples, beginning = self._peek()
        self._loaded = self._loaded and (self._loaded[0], beginning)
        return samples

    def carry_on(self, state: Any) -> Iterator[Any] | None:
        """The rest of the pass in which `state` was taken, or None if the stream cannot load it."""
        name = type(self._stream).__name__
        try:
            samples = self._begin_at(state)
        except (LookupError, ValueError) as error:
            messages.alert(f"Your {name} cannot load its own state ({error!r}), so it is read again up to its place.")
            assert self._loaded is not None
            self._stream.load_state_dict(self._loaded[0])
            self._loaded = None
            return None
        if _has_shuffle_buffer(self._stream):
            messages.alert(
                f"The state of your {name} leaves out its shuffle buffer, so this epoch misses the samples that were "
                f"in it. For an exact resume, which reads the start again, wrap it in a stream without state_dict."
            )
        return samples

    def load_after_pass(self, state: Any, *, ended: bool) -> None:
        """Load the state in which a pass left the stream. One that was cut short is resumed, and cut short again."""
        if not ended:
            self._load(state)
            _, second = self._peek(2)
            self._begin_at(state)
            if self._peek()[1] != second:  # a new iterator starts anew
                self._begin_at(state)
                return
        self._load(state)
        self._loaded = self._loaded and (self._loaded[0], None)

    def new_pass(self) -> Iterator[Any]:
        """An iterator from the start. Hugging Face's streams would begin every pass at the state that was loaded."""
        if self._loaded is not None:
            (before, resumed), self._loaded = self._loaded, None
            for _ in range(2):
                samples, beginning = self._peek()
                if beginning not in (None, resumed):
                    return samples
            self._stream.load_state_dict(before)
        return chain(self._stream)


def _has_shuffle_buffer(part: Any) -> bool:
    """Whether any link of a Hugging Face stream has one."""
    inner = [getattr(part, name, None) for name in ("_ex_iterable", "ex_iterable")] + list(
        getattr(part, "ex_iterables", ())
    )
    return "BufferShuffled" in type(part).__name__ or any(
        _has_shuffle_buffer(each) for each in inner if each is not None
    )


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
