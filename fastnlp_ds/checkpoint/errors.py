"""The errors of saving and loading."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CheckpointError(RuntimeError):
    """A checkpoint or model file cannot be written, or cannot be used as it is."""


class DamagedError(CheckpointError):
    """A checkpoint's file is missing, unreadable or altered."""


class FrozenDamagedError(DamagedError):
    """That is so of a file of frozen weights, which other checkpoints may share."""


class NewerFormatError(CheckpointError):
    """A checkpoint was written by a later release."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A block that writes to this path. It turns the system's errors into one that says what is safe."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is untouched."
        ) from error
