"""Writing a run's records to JSON Lines, TensorBoard and a function, each step once, also over a resume."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.files import atomic

Record = dict[str, Any]
_MARK = ".last_logged_step"


class Records:
    """Rank 0's outputs. A resume takes back from the files what it will redo, and keeps that from the function.

    :param tag_of: gives TensorBoard's name for a key.
    """

    def __init__(
        self,
        jsonl: str | os.PathLike[str] | None,
        tensorboard: str | os.PathLike[str] | None,
        log: Callable[..., Any] | None,
        tag_of: Callable[[str], str],
    ) -> None:
        self._jsonl = jsonl
        self._tensorboard = tensorboard
        self._log = log
        self._tag_of = tag_of
        self._writer: Any = None
        self._mark: Path | None = None
        self.logged = -1  # the last step that the function got

    def open(self, run: str, step: int | None, checkpoints: Path | None) -> None:
        """Begin a run, or with a `step` go on with it from there. `checkpoints` is the run's own folder of them."""
        if self._jsonl is not None:
            path = Path(self._jsonl)
            path.parent.mkdir(parents=True, exist_ok=True)
            open(path, "a").close()
            if path.is_file():
                _rewind(path.resolve(), run, step)
        if self._tensorboard is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(os.fspath(self._tensorboard), purge_step=step)
        self._mark = checkpoints / _MARK if checkpoints and self._log else None
        if step is not None and self._mark and self._mark.exists():
            self.logged = max(self.logged, int(self._mark.read_text() or -1))
            if self.logged > step:
                messages.info(f"ThroughputCallback's log has had the steps up to {self.logged}, and gets later ones.")

    def write(self, record: Record, *, is_final: bool = True) -> None:
        """Write a step's record. One that a resume may add to is kept from the function, which cannot take it back."""
        step = record["step"]
        numbers = {key: value for key, value in record.items() if key != "step" and isinstance(value, int | float)}
        if self._jsonl is not None:
            with open(self._jsonl, "a") as file:
                file.write(json.dumps(record) + "\n")
        if self._writer is not None:
            for key, value in numbers.items():
                self._writer.add_scalar(self._tag_of(key), value, step)
            self._writer.flush()
        if self._log is not None and is_final and step > self.logged:
            self._log(numbers, step=step)
            self.logged = step
            if self._mark and self._mark.parent.is_dir():
                self._mark.write_text(str(step))

    def close(self) -> None:
        """Close TensorBoard's file."""
        writer = self._writer
        self._writer = None
        if writer is not None:
            writer.close()


def _rewind(path: Path, run: str, step: int | None) -> None:
    """Take a run's records from `step` on out of a file, and a last line that a kill has cut short."""
    lines = path.read_bytes().splitlines(keepends=True)
    kept = list[bytes]()
    undone = list[bytes]()
    for line in lines:
        whole = line.rstrip(b"\n") + b"\n"
        if not line.endswith((b"\n", b"}")):
            undone.append(whole)
        elif step is None or f'"run": "{run}"'.encode() not in line or (at := json.loads(line)["step"]) < step:
            kept.append(whole)
        elif at > step:  # that of the step itself is in the checkpoint, and is written again
            undone.append(whole)
    if undone:
        with open(f"{path}.undone", "ab") as aside:
            aside.writelines(undone)
    if kept != lines:
        with atomic.replacing(path) as file:
            file.writelines(kept)
