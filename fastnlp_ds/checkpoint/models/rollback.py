"""Putting a folder's files back when the user's code fails, or its process is killed, while it saves there."""

import itertools
import os
import shutil
import signal
import stat
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from fastnlp_ds.checkpoint import claims
from fastnlp_ds.checkpoint.errors import writing
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.files import atomic

UNFINISHED = ".unfinished"
_MOST_ENTRIES = 1000  # in the subfolders, all together
_CHUNK_BYTES = 2**24
OUR_FILES = (
    manifest.NAME,
    manifest.DATA_FOLDER,
    f".{manifest.DATA_FOLDER}.pending",
    atomic.PARTIAL,
    claims.NAME,
    UNFINISHED,
)
"""What a save itself keeps in a folder."""

Identity = tuple[int, int, int]


def identity_of(path: Path) -> Identity | None:
    """What changes when a regular file is written or replaced. None if there is no such file."""
    with suppress(OSError):
        if stat.S_ISREG((status := path.lstat()).st_mode):
            return status.st_mtime_ns, status.st_size, status.st_ino
    return None


def open_files() -> set[Path]:
    """The files that this process has open for writing, such as its logs."""
    return {Path(file.path) for file in psutil.Process().open_files() if file.mode != "r"}


class Backup:
    """A folder's newest files, up to `num_bytes`, in a file without a name, so that the user's code meets none."""

    def __init__(self, folder: Path, num_bytes: int, store: IO[bytes]) -> None:
        self._folder = folder
        self._store = store
        self._left_alone = open_files()
        self._before = self._look(is_first=True)
        self._copies: dict[Path, range] = {}
        for path in sorted(self._before, key=self._before.__getitem__, reverse=True):
            start = store.tell()
            if start + self._before[path][1] <= num_bytes:
                with suppress(OSError), open(path, "rb") as file:  # the temporary folder may be full
                    while chunk := file.read(_CHUNK_BYTES):
                        if store.write(chunk) < len(chunk):
                            raise OSError
                    self._copies[path] = range(start, store.tell(), _CHUNK_BYTES)

    def _look(self, *, is_first: bool = False) -> dict[Path, Identity]:
        """The folder's files. The first look sets aside subfolders that are large, or hold other saves."""
        files = {}
        waiting = deque([self._folder])
        room = _MOST_ENTRIES
        while waiting:
            folder = waiting.popleft()
            entries = []
            is_limited = is_first and folder != self._folder
            with suppress(OSError), os.scandir(folder) as listing:
                entries = [Path(each) for each in itertools.islice(listing, room + 1 if is_limited else None)]
            is_a_save = folder != self._folder and any(each.name in (manifest.NAME, claims.NAME) for each in entries)
            if is_a_save or (is_limited and len(entries) > room):
                self._left_alone.add(folder)
                continue
            room -= len(entries) if is_limited else 0
            for path in entries:
                if path in self._left_alone or any(map(path.match, OUR_FILES)):
                    continue
                if identity := identity_of(path):
                    files[path] = identity
                elif path.is_dir() and not path.is_symlink():
                    waiting.append(path)
        return files

    def _chunks(self, path: Path) -> Iterator[bytes]:
        part = self._copies[path]
        return (os.pread(self._store.fileno(), min(part.step, part.stop - start), start) for start in part)

    def written(self) -> list[Path]:
        """The files that are new or changed."""
        return [path for path, identity in self._look().items() if identity != self._before.get(path)]

    def restore(self) -> None:
        """Put back what there is a copy of. What was written goes to the subfolder UNFINISHED."""
        aside = self._folder / UNFINISHED
        written = [path for path in self.written() if path in self._copies or path not in self._before]
        if written:
            shutil.rmtree(aside, ignore_errors=True)
        for path in written:
            target = aside / path.relative_to(self._folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
        missing = [path for path in self._copies if not os.path.lexists(path)]
        if missing and shutil.disk_usage(self._folder.parent).free < sum(self._before[path][1] for path in missing):
            shutil.rmtree(aside, ignore_errors=True)
        for path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
            with writing(path), atomic.replacing(path) as file:
                file.writelines(self._chunks(path))


@contextmanager
def on_failure(folder: Path, num_bytes: int) -> Iterator[Backup]:
    """A block that leaves the folder's files as they were, unless it ends well."""
    folder = folder.resolve()
    with tempfile.TemporaryFile(buffering=0) as store:
        backup = Backup(folder, num_bytes, store)
        try:
            with _restored_after_a_kill(backup):
                yield backup
        except BaseException:
            backup.restore()
            raise
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


@contextmanager
def _restored_after_a_kill(backup: Backup) -> Iterator[None]:
    """A forked process waits for this one's end of a pipe to close, which it does only if this one dies."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                signal.signal(number, signal.SIG_IGN)
            os.close(writer)
            os.read(reader, 1)
            backup.restore()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reader)
        os.close(writer)
