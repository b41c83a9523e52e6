"""Letting the user's code write into a folder such that no file there is ever half written.

The code works in a mirror of the folder and its surroundings. What it has changed there is then done to the real ones.
"""

import itertools
import os
import shutil
import stat
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import claims, manifest

_NUM_PARENTS = 2  # a CheckpointCallback's own folder is that far up
_MOST_ENTRIES = 1000  # of the subfolders and the neighbouring folders, all together
_OURS = (manifest.NAME, claims.NAME, manifest.DATA_FOLDER, f".{manifest.DATA_FOLDER}.pending", manifest.PARTIAL)

Identity = tuple[int, int, int]


class Stage:
    """A mirror of a folder, in the empty place `place`. The user's code gets `path`.

    It has copies of the folder's files, up to `num_bytes`, and links to the rest and to the neighbours' files. `path`
    leads to it through a link, which afterwards leads to the real folder, for code that keeps it or writes later.
    """

    def __init__(self, folder: Path, place: Path, num_bytes: int) -> None:
        self._folder, self._real, self._mirror = folder, [folder, *folder.parents][: _NUM_PARENTS + 1][-1], place
        self._bytes_left, self._entries_left = num_bytes, _MOST_ENTRIES
        self._device = place.parent.stat().st_dev
        self._entrance = Path(tempfile.gettempdir(), f"fastnlp_ds-{uuid.uuid4().hex}")
        self._linked: dict[str, Path] = {}  # the real paths that are mirrored by a link, and those links
        self.path = self._entrance / folder.relative_to(self._real)
        self._in_mirror(folder).mkdir(parents=True)
        self._fill()
        self._before = _contents(place)
        self._entrance.symlink_to(place)

    def _in_mirror(self, real: Path) -> Path:
        return self._mirror / real.relative_to(self._real)

    def _in_reality(self, mirrored: Path) -> Path:
        return self._real / mirrored.relative_to(self._mirror)

    def _fill(self) -> None:
        """What is nearest comes first, and within a folder the newest, since that is what a save replaces."""
        entries = [path for path in self._folder.iterdir() if not any(map(path.match, _OURS))]
        for parent in self._folder.parents[:_NUM_PARENTS]:
            with suppress(PermissionError):
                entries += [path for path in parent.iterdir() if not self._in_mirror(path).exists()]
        waiting = deque([entries])
        while waiting:
            statuses = {}
            for path in waiting.popleft():
                with suppress(FileNotFoundError):  # another job may delete a neighbour
                    statuses[path] = path.lstat()
            for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
                with suppress(FileNotFoundError):
                    waiting.append(self._add(path, statuses[path]))

    def _add(self, real: Path, status: os.stat_result) -> list[Path]:
        """Mirror one entry. Returns those within it that must follow."""
        mirrored, is_inside = self._in_mirror(real), self._folder in real.parents
        is_near = stat.S_ISDIR(status.st_mode) and (is_inside or real.parent == self._folder.parent)
        if is_near and status.st_dev == self._device and (entries := self._few_entries(real)) is not None:
            mirrored.mkdir()
            return entries
        if is_inside and stat.S_ISREG(status.st_mode) and status.st_size <= self._bytes_left:
            self._bytes_left -= status.st_size
            shutil.copy(real, mirrored)
            os.utime(mirrored, ns=(status.st_atime_ns, status.st_mtime_ns - 1))  # a write shows on a coarse clock too
        elif stat.S_ISLNK(status.st_mode):
            mirrored.symlink_to(real.parent / real.readlink() if ".." in real.readlink().parts else real.readlink())
        else:
            mirrored.symlink_to(real)
            self._linked[str(real)] = mirrored
        return []

    def _few_entries(self, folder: Path) -> list[Path] | None:
        with suppress(PermissionError), os.scandir(folder) as listing:
            entries = [Path(entry) for entry in itertools.islice(listing, self._entries_left + 1)]
            if len(entries) <= self._entries_left:
                self._entries_left -= len(entries)
                return entries
        return None

    def written(self) -> list[str]:
        """The names of the folder's own files that are new or changed."""
        own = self._in_mirror(self._folder)
        return [path.name for path in self._changed(_contents(self._mirror)) if path.parent == own]

    def _changed(self, now: dict[Path, Identity | None]) -> list[Path]:
        return [path for path, identity in now.items() if identity and identity != self._before.get(path)]

    def _lead_to_real_folder(self) -> None:
        """From now on `path` is the real folder."""
        replacement = self._entrance.with_suffix(".new")
        replacement.symlink_to(self._real)
        os.replace(replacement, self._entrance)

    def publish(self) -> None:
        """Make the same changes to the real folder. All is on disk first, so only renames part old from new."""
        self._lead_to_real_folder()
        now = _contents(self._mirror)
        changed = self._changed(now)
        for path in itertools.filterfalse(Path.is_symlink, changed):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        for link in filter(Path.is_symlink, changed):
            self._resolve(link, now)
        for path in (path for path, identity in now.items() if identity is None):
            if self._before.get(path):  # a file or a link was in this folder's place
                _delete(self._in_reality(path))
            if self._before.get(path) or path not in self._before:
                self._in_reality(path).mkdir(exist_ok=True)
        for path in changed:
            if path.is_dir() or self._in_reality(path).is_dir():
                _delete(self._in_reality(path))
            shutil.move(path, self._in_reality(path))
        self._delete_what_is_gone(now)
        for folder in {self._in_reality(path).parent for path in changed}:
            manifest.sync_folder(folder)

    def _resolve(self, link: Path, now: dict[Path, Identity | None]) -> None:
        """A link of ours that was renamed stands for the real thing. The user's own must lead out of the mirror."""
        target = link.readlink()
        if (ours := self._linked.get(str(target))) and self._before[ours] == now[link]:
            link.unlink()
            shutil.move(target, link)
        for root in (self._entrance, self._mirror.resolve()):
            if target.is_relative_to(root):
                link.unlink()
                link.symlink_to(self._real / target.relative_to(root))

    def _delete_what_is_gone(self, now: dict[Path, Identity | None]) -> None:
        for path in sorted(self._before.keys() - now.keys(), reverse=True):
            if any(map(now.get, path.parents)):  # a file or a link has taken the place of its folder
                continue
            if self._before[path] is not None:
                _delete(self._in_reality(path))
                continue
            with suppress(OSError):  # it has files that the mirror had not
                self._in_reality(path).rmdir()


@contextmanager
def staged(folder: Path, num_bytes: int) -> Iterator[Stage]:
    """A stage for a folder. What has not been published when the block ends is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    with manifest.partial_in(folder) as place:
        yield Stage(folder, place, num_bytes)


def _contents(root: Path) -> dict[Path, Identity | None]:
    """All that lies under a folder, parents first. A folder has None. Links are not followed."""
    found: dict[Path, Identity | None] = {}
    for path in root.iterdir():
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            found |= {path: None} | _contents(path)
        else:
            found[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return found


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
