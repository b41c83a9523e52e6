"""Letting the user's code write into a folder such that no file there is ever half written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import claims, manifest

_SMALL_BYTES = 2**24


class Stage:
    """A stand-in for a folder, with its name and its neighbours, in the empty place `parent`.

    It starts with copies of the folder's small files, so that a log can be appended to, or an index deleted.
    """

    def __init__(self, folder: Path, parent: Path) -> None:
        self.path, self._folder = parent / folder.name, folder
        self.path.mkdir(parents=True)
        self._links = _link_neighbours(folder, parent)
        self._copies = _copy_small_files(folder, self.path)

    def written(self) -> list[str]:
        """The names in it that are new or changed."""
        return [name for name in os.listdir(self.path) if self._copies.get(name) != _identity(self.path / name)]

    def publish(self) -> None:
        """Make the same changes to the real folder."""
        present = set(os.listdir(self.path))
        for name in present.difference(self.written()):
            (self.path / name).unlink()
        for link in filter(Path.is_symlink, self._links):
            link.unlink()
        _move_files(self.path.parent, self._folder.parent)
        for name in self._copies.keys() - present:
            (self._folder / name).unlink(missing_ok=True)


@contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """A stage for a folder. What has not been published when the block ends is deleted."""
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with manifest.partial_in(folder) as parent:
        yield Stage(folder, parent)


def _link_neighbours(folder: Path, parent: Path) -> list[Path]:
    links = []
    with suppress(OSError):  # the parent may not be listed, or the file system has no links
        for name in set(os.listdir(folder.parent)) - {folder.name}:
            (parent / name).symlink_to(folder.parent / name)
            links.append(parent / name)
    return links


def _copy_small_files(folder: Path, stage: Path) -> dict[str, tuple[int, int]]:
    copies = {}
    for path in folder.iterdir():
        is_ours = path.name in (manifest.NAME, claims.NAME) or path.suffix in (".pending", ".partial")
        if not is_ours and path.is_file() and not path.is_symlink() and path.stat().st_size <= _SMALL_BYTES:
            shutil.copy2(path, stage)
            os.utime(stage / path.name, ns=(0, 0))  # so that any write shows, however coarse the clock is
            copies[path.name] = _identity(stage / path.name)
    return copies


def _identity(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns


def _move_files(source: Path, target: Path) -> None:
    """Put all files on the disk first, so that nothing but renames lies between the old set and the new."""
    paths = sorted(source.rglob("*"))
    folders = [path for path in paths if path.is_dir() and not path.is_symlink()]
    files = [path for path in paths if path not in folders]
    for path in files:
        if not path.is_symlink():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    for path in folders:
        (target / path.relative_to(source)).mkdir(exist_ok=True)
    for path in files:
        os.replace(path, target / path.relative_to(source))
    for path in folders:
        manifest.sync_folder(target / path.relative_to(source))
