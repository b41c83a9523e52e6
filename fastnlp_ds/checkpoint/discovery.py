"""Finding the checkpoint that a restarted job should carry on from, and ordering checkpoints without a shared clock."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError, DamagedError, FrozenDamagedError, NewerFormatError
from fastnlp_ds.checkpoint.format import manifest, verification
from fastnlp_ds.checkpoint.format.manifest import Manifest

WRITER_THREAD = "fastnlp_ds checkpoint writer"
_DEPTHS = ("", "*/", "*/*/")  # CheckpointCallback saves to <folder>/<launch time>/<name>
_fallbacks: dict[Path, list[str]] = {}
TEMPORARY: set[Path] = set()
"""The resolved paths of checkpoints that this process is about to delete."""


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The path of the newest complete checkpoint in or under `folder`, or None if none was ever finished.

    A checkpoint is complete when its manifest is whole and every file has its size. Loading checks the contents. If
    they are damaged, a load of that path in this process falls back to the checkpoint before.
    """
    wait_for_writer()
    root = Path(folder) if Path(folder).exists() else Path(folder).expanduser()  # fastNLP takes a "~" as it stands
    if root.is_file():
        raise CheckpointError(f"{root} is a file. Pass the folder that CheckpointCallback was given.")
    stock = [path.parent for path in _find(root, manifest.STOCK_CHECKPOINT)]
    complete = []
    skipped = dict[Path, CheckpointError]()
    for path in sorted(_saves_under(root).difference(stock)):
        if path.resolve() in TEMPORARY:
            continue
        try:
            content = manifest.read(path)
            verification.check_sizes(path, content)
            complete.append((_number_of(content), str(path)))
        except NewerFormatError:
            raise
        except CheckpointError as error:
            skipped[path] = error
    for path, problem in skipped.items():
        messages.warn(f"Skipped {path}: {problem}")
    if complete:
        newest, *earlier = (path for _, path in sorted(complete, reverse=True))
        _fallbacks[Path(newest).resolve()] = earlier
        return newest
    if shared := [path for path, problem in skipped.items() if isinstance(problem, FrozenDamagedError)]:
        raise skipped[max(shared, key=lambda path: _number_of(manifest.read(path)))]
    if damaged := [problem for problem in skipped.values() if isinstance(problem, DamagedError)]:
        raise DamagedError(f"No checkpoint in {root} is whole. To start over, use another folder. {damaged[-1]}")
    if stock:
        manifest.read(stock[-1])  # raises, saying how to take its weights
    models = [path.parent for path in _find(root, manifest.MODEL_FILE) if path.parent.name != "best_so_far"]
    models += [path for path in _find(root, "model-*") if path.is_dir() and any(path.iterdir())]
    if models and not skipped:
        raise CheckpointError(
            f"{root} holds only model saves, such as {models[-1]}, and training cannot resume from those. Give "
            f'CheckpointCallback save_object="trainer". To start over, use another folder.'
        )
    return None


def fallbacks_of(folder: str | os.PathLike[str]) -> list[str] | None:
    """The earlier checkpoints, newest first, if `latest_checkpoint` has returned this path."""
    return _fallbacks.get(Path(folder).resolve())


def _find(root: Path, pattern: str) -> list[Path]:
    return sorted(path for depth in _DEPTHS for path in root.glob(depth + pattern))


def _saves_under(root: Path) -> set[Path]:
    """The folders of checkpoints, finished or not. Each slash in a monitor's name puts one a level deeper."""
    named = [path for path in _find(root, "trainer-*") if path.is_dir()]
    marks = [*_find(root, manifest.DATA_FOLDER), *(mark for path in named for mark in path.rglob(manifest.DATA_FOLDER))]
    saves = {mark.parent for mark in marks if mark.is_dir()}
    return saves | set(named).difference(*(path.parents for path in saves))


def _number_of(content: Manifest) -> int:
    return int(content["number"] or content["saved_at_ns"])


class Numbering:
    """Gives each save a number above those of the checkpoints that came before it.

    The number is the time, unless an earlier host's clock was ahead.
    """

    def __init__(self) -> None:
        self._highest = 0
        self._seen = set[Path]()

    def follow(self, folders: Iterable[Path]) -> None:
        """Note that the next save is later than these checkpoints."""
        for folder in folders:
            with suppress(CheckpointError):
                self._highest = max(self._highest, _number_of(manifest.read(folder)))

    def follow_runs_in(self, root: Path) -> None:
        """Note that it is later than all that `latest_checkpoint(root)` would look at."""
        self.follow(_saves_under(root))

    def next(self, folder: Path) -> int:
        """The number for a save into `folder`, which is also later than its neighbours."""
        if (parent := folder.absolute().parent) not in self._seen:
            self._seen.add(parent)
            with suppress(OSError):
                self.follow(path.parent for path in parent.glob(f"*/{manifest.NAME}"))
        self._highest = max(self._highest + 1, time.time_ns())
        return self._highest


NUMBERING = Numbering()


def wait_for_writer() -> None:
    """Wait for this process's save in the background, if it has one. Its outcome is for the Trainer to raise."""
    for thread in (thread for thread in threading.enumerate() if thread.name == WRITER_THREAD):
        thread.join()
