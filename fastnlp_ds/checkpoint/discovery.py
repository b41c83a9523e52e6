"""Finding the checkpoint that a restarted job should carry on from."""

import os
from pathlib import Path

from .. import messages
from . import manifest
from .manifest import CheckpointError, DamagedError, FrozenDamagedError, NewerFormatError

_DEPTHS = ("", "*/", "*/*/")  # CheckpointCallback saves to <folder>/<launch time>/<name>


class Latest(str):
    """The path of the newest checkpoint, which also knows the `earlier` ones, newest first."""

    earlier: tuple[str, ...] = ()


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The path of the newest complete checkpoint in or under `folder`, or None if none was ever finished.

    A checkpoint is complete when its manifest is whole and every file has its size. Loading checks the contents,
    and if this very object is what it was given, falls back from a damaged checkpoint to the one before.
    """
    manifest.wait_for_writer()
    root = Path(folder) if Path(folder).exists() else Path(folder).expanduser()  # fastNLP takes a "~" as it stands
    if root.is_file():
        raise CheckpointError(f"{root} is a file. Pass the folder that CheckpointCallback was given.")

    def find(pattern: str) -> list[Path]:
        return sorted(path for depth in _DEPTHS for path in root.glob(depth + pattern))

    marks = [
        path for path in (*find(manifest.DATA_FOLDER), *find(f"trainer-*/*/{manifest.DATA_FOLDER}")) if path.is_dir()
    ]
    stock = [path.parent for path in find(manifest.STOCK_CHECKPOINT)]
    candidates = {path.parent for path in marks}  # a slash in a monitor's name puts them a level deeper
    candidates |= {path for path in find("trainer-*") if path.is_dir()} - {path.parent for path in candidates}
    complete, skipped = [], dict[Path, CheckpointError]()
    for path in sorted(candidates.difference(stock)):
        try:
            content = manifest.read(path)
            manifest.check_sizes(path, content)
            complete.append((content["saved_at_ns"], str(path)))
        except NewerFormatError:
            raise
        except CheckpointError as error:
            skipped[path] = error
    for path, problem in skipped.items():
        messages.warn(f"Skipped {path}: {problem}")
    if complete:
        newest, *earlier = (path for _, path in sorted(complete, reverse=True))
        latest = Latest(newest)
        latest.earlier = tuple(earlier)
        return latest
    if shared := [path for path, problem in skipped.items() if isinstance(problem, FrozenDamagedError)]:
        raise skipped[max(shared, key=lambda path: manifest.read(path)["saved_at_ns"])]
    if damaged := [problem for problem in skipped.values() if isinstance(problem, DamagedError)]:
        raise DamagedError(f"No checkpoint in {root} is whole. To start over, use another folder. {damaged[-1]}")
    if stock:
        manifest.read(stock[-1])  # raises, saying how to take its weights
    models = [path.parent for path in find(manifest.MODEL_FILE) if path.parent.name != "best_so_far"]
    models += [path for path in find("model-*") if path.is_dir() and any(path.iterdir())]
    if models and not skipped:
        raise CheckpointError(
            f"{root} holds only model saves, such as {models[-1]}, and training cannot resume from those. Give "
            f'CheckpointCallback save_object="trainer". To start over, use another folder.'
        )
    return None
