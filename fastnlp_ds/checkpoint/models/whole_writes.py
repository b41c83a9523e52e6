"""Making the user's `open(path, "w")` and `torch.save` atomic, as safetensors' writes are by themselves."""

import builtins
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fastnlp_ds import overrides
from fastnlp_ds.checkpoint.models.rollback import identity_of, open_files
from fastnlp_ds.files import atomic


class _Writes:
    """The files that are being written under another name. Each takes its place when it is closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._thread = threading.get_ident()
        self._in_use = open_files()
        self._open = io.open
        self._zip_writer = torch.serialization._open_zipfile_writer
        self.pending: dict[Path, tuple[Path, Any]] = {}  # each one's partial file, and what was in its place

    def _target(self, file: Any) -> Path | None:
        """The real path of a file in the folder that may be replaced by another."""
        if not isinstance(file, str | os.PathLike) or threading.get_ident() != self._thread:
            return None
        path = Path(os.path.realpath(file))
        if self._folder not in path.parents or path in self._in_use or not os.access(path.parent, os.W_OK):
            return None
        return path if not path.exists() or (path.is_file() and os.access(path, os.W_OK)) else None

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if (path := self._target(file)) is not None:
            self.publish(path)  # the function reads it, or writes it again
        if path is None or mode not in ("w", "wb", "wt") or kwargs.get("opener"):
            return self._open(file, mode, *args, **kwargs)
        partial = atomic.partial_path(path.parent)
        opened: Any = self._open(partial, mode, *args, **kwargs)
        self.pending[path] = partial, identity_of(path)
        buffered = getattr(opened, "buffer", opened)
        raw = getattr(buffered, "raw", buffered)
        earlier_error = sys.exc_info()[1]

        def close() -> None:
            if not raw.closed and sys.exc_info()[1] is earlier_error:
                os.fsync(raw.fileno())
                self.publish(path)
            io.FileIO.close(raw)

        raw.name = os.fspath(file)
        raw.close = close
        return opened

    @contextmanager
    def zip_writer(self, file: Any) -> Iterator[Any]:
        """What `torch.save` opens its file with, however it was imported."""
        with ExitStack() as stack:
            opened = stack.enter_context(self.open(file, "wb")) if self._target(file) else file
            yield stack.enter_context(self._zip_writer(opened))

    def move(self, move: Callable[..., None], source: Any, *args: Any, **kwargs: Any) -> None:
        """A file may be renamed while it is still open."""
        if (path := self._target(source)) is not None:
            self.publish(path)
        move(source, *args, **kwargs)

    def publish(self, path: Path) -> None:
        """Put a pending file in its place, unless something else has written there meanwhile."""
        if path in self.pending:
            partial, replaced = self.pending.pop(path)
            with suppress(OSError):  # there is none, or the file system has no modes
                shutil.copymode(path, partial)
            if identity_of(path) == replaced and partial.exists():
                os.replace(partial, path)
            partial.unlink(missing_ok=True)

    def publish_all(self) -> None:
        """Publish the files that are still open, or were closed by an exception that the function has caught."""
        for path in list(self.pending):
            self.publish(path)

    def end(self) -> None:
        """Drop what is pending, and hold nothing back any more, since a module may have kept this `open`."""
        self._thread = 0
        for partial, _ in self.pending.values():
            partial.unlink(missing_ok=True)
        self.pending.clear()


@contextmanager
def within(folder: Path) -> Iterator[None]:
    """A block in which a file that this thread writes in `folder` replaces the earlier one only when it is whole."""
    writes = _Writes(folder)
    replacements = [
        (builtins, "open", writes.open),
        (io, "open", writes.open),
        (torch.serialization, "_open_zipfile_writer", writes.zip_writer),
        (os, "rename", functools.partial(writes.move, os.rename)),
        (os, "replace", functools.partial(writes.move, os.replace)),
    ]
    try:
        with ExitStack() as stack:
            for module, name, replacement in replacements:
                stack.enter_context(overrides.attribute(module, name, replacement))
            yield
        writes.publish_all()
    finally:
        writes.end()
