"""Writing a file so that it is either whole and on disk, or as it was before."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL = "." + "[0-9a-f]" * 12 + ".partial"
_ABANDONED_SECONDS = 3600


def partial_path(folder: Path) -> Path:
    """A new name in a folder, of the form PARTIAL."""
    return folder / f".{uuid.uuid4().hex[:12]}.partial"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` as the block ends. Until then it is `partial`, by default a new name.

    Files with such names that killed writers have left in the folder long before are deleted.
    """
    partial = partial or partial_path(path.parent)
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)
    with suppress(OSError):
        now = path.parent.stat().st_mtime  # by the file system's clock
        for other in path.parent.glob(PARTIAL):
            if now - other.stat().st_mtime > _ABANDONED_SECONDS:
                other.unlink()


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, where the file system allows it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # such as a cluster's /home, which may be entered and not listed
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems refuse, and write their folders through anyway
    finally:
        os.close(descriptor)
