"""Finding the checkpoint that a restarted job should carry on from."""

import os
from pathlib import Path

from .. import messages
from . import manifest
from .manifest import CheckpointError, NewerFormatError

_DEPTHS = ("", "*/", "*/*/")  # CheckpointCallback saves to <folder>/<launch time>/<name>


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The path of the newest complete checkpoint in or under `folder`, or None if there is none yet.

    A checkpoint is complete when its manifest is whole and every file has its size. Loading checks the contents.
    """
    root = Path(folder).expanduser()
    if root.is_file():
        raise CheckpointError(f"{root} is a file. Pass the folder that CheckpointCallback was given.")

    def find(pattern: str) -> list[Path]:
        return sorted(path for depth in _DEPTHS for path in root.glob(depth + pattern))

    marks = [path for path in find("data-" + "[0-9a-f]" * 12) if path.is_dir()]
    stock = [path.parent for path in find(manifest.STOCK_CHECKPOINT)]
    candidates = {path.parent for path in marks} | {path for path in find("trainer-*") if path.is_dir()}
    complete, skipped = [], []
    for path in sorted(candidates.difference(stock)):
        try:
            content = manifest.read(path)
            manifest.check_sizes(path, content)
            complete.append((content["saved_at_ns"], str(path)))
        except NewerFormatError:
            raise
        except CheckpointError as error:
            skipped.append(f"Skipped {path}: {error}")
    for line in skipped:
        messages.warn(line)
    if complete:
        return max(complete)[1]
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
