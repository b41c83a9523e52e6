"""A run's output folder: what it was begun with, the best model so far, and the finished model."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import xxhash
import yaml

import fastnlp_ds
from fastnlp_ds import messages
from fastnlp_ds.checkpoint import claims
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.sources import Source
from fastnlp_ds.files import atomic

_RECORD = ".run.json"
_METRICS = "metrics.json"
_RUN_FILE = "run.yaml"
_WORK = ("checkpoints", "log.jsonl", "log.jsonl.undone", "tensorboard")
_OURS = (
    *(*_WORK, _METRICS, _RUN_FILE, "*.safetensors", "pytorch_model.bin", "config.json", "*_config.json", "tokenizer.*"),
    *("*.jinja", "*.model", "vocab.*", "merges.txt", "modules.json", "config_sentence_transformers.json", "1_Pooling"),
)
_FREE_TO_CHANGE = ("output", "devices", "deepspeed", "save_every")
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
_PIECE = 2**16
_PIECES_OF_WEIGHTS = 256


class Output:
    """The folder `output`. One rank calls the methods that change it. `base` is the model, or an adapter's base."""

    def __init__(self, run: Run, sources: list[Source], base: str) -> None:
        self.folder = Path(os.path.abspath(Path(run.output).expanduser()))
        self.checkpoints, self.log, _, self.tensorboard = (self.folder / name for name in _WORK)
        self._run = run
        self._record = _record_of(run, sources, base)
        self._base = base

    def metrics(self) -> dict[str, Any] | None:
        """Those of the finished run. None if it has not finished. Raises if the folder is not this run's."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"output is {self.folder}, which is a file. Name a folder.")
        if not (self.folder / _RECORD).exists():
            if taken := [path.name for pattern in _OURS for path in self.folder.glob(pattern)]:
                raise ValueError(
                    f"output is {self.folder}, which has {messages.some(taken, 3)} from elsewhere, and the run would "
                    f"write over that. Choose another output."
                )
            return None
        is_finished = (self.folder / _METRICS).exists()
        if is_finished or fastnlp_ds.latest_checkpoint(self.checkpoints):
            self._check_is_unchanged(is_finished=is_finished)
        elif (self.folder / "config.json").exists() or (self.folder / "adapter_config.json").exists():
            self._check_is_unchanged(is_finished=True)
        return dict(json.loads((self.folder / _METRICS).read_bytes())) if is_finished else None

    def _check_is_unchanged(self, *, is_finished: bool) -> None:
        before = json.loads((self.folder / _RECORD).read_bytes())
        changes = []
        for key in dict.fromkeys([*self._record, *before]):
            old, new = before.get(key), self._record.get(key)
            if old != new and (isinstance(old, list | dict) or isinstance(new, list | dict)) and key != "columns":
                changes.append(f"{key} has other files or content{'' if key == 'model' else ', weights or columns'}")
            elif old != new:
                changes.append(f"{key} was {'unset' if old is None else old}, and is {'unset' if new is None else new}")
        if changes:
            state = "a finished run" if is_finished else "an unfinished run"
            way_on = f"To train that model further, give model: {self.folder}" if is_finished else "Undo that to resume"
            raise ValueError(
                f"{self.folder} holds {state} that differs from this one: {'; '.join(changes)}. {way_on}. For a new "
                f"run, choose another output, or delete that folder. Its options are in {self.folder / _RUN_FILE}."
            )

    def begin(self) -> str | None:
        """Hold the folder, and write the options. Returns the checkpoint to resume from, if there is one."""
        claims.claim_new(self.folder)
        if self.metrics() is not None:
            raise ValueError(f"Another job has just finished the run in {self.folder}.")
        latest = fastnlp_ds.latest_checkpoint(self.checkpoints)
        if latest is None:  # what an earlier start has left may be of other options
            for name in _WORK:
                _delete(self.folder / name)
        _write_json(self.folder / _RECORD, self._record)
        options = self._run.to_plain() | {"output": str(self.folder)}
        _write(self.folder / _RUN_FILE, yaml.safe_dump(options, sort_keys=False, allow_unicode=True))
        return latest

    def place_for_model(self) -> Path:
        """A new folder to save a model in. It counts once `keep` is called."""
        return self.checkpoints / f"best-{os.urandom(6).hex()}"

    def keep(self, place: Path, metrics: dict[str, Any], files: dict[str, Any]) -> None:
        """Make a saved model the best so far, with more JSON `files`, and delete the earlier ones."""
        for name, content in files.items():
            _write_json(place / name, content)
        _write_json(self.checkpoints / "best.json", {"folder": place.name, "metrics": metrics})
        for other in self.checkpoints.glob("best-*"):
            if other != place:
                _delete(other)

    def best(self) -> dict[str, Any] | None:
        """The metrics of the best model so far, which an earlier start may have saved."""
        path = self.checkpoints / "best.json"
        return dict(json.loads(path.read_bytes())["metrics"]) if path.exists() else None

    def finish(self) -> None:
        """Move the best model up, and delete the checkpoints. A job that is killed meanwhile goes on next time."""
        best = json.loads((self.checkpoints / "best.json").read_bytes())
        place = self.checkpoints / best["folder"]
        if (adapter := place / "adapter_config.json").exists():  # whose base may have moved since
            _write_json(adapter, json.loads(adapter.read_bytes()) | {"base_model_name_or_path": self._base})
        for path in sorted(path for path in place.rglob("*") if path.is_file()):
            target = self.folder / path.relative_to(place)
            target.parent.mkdir(exist_ok=True)
            os.replace(path, target)
        _write_json(self.folder / _METRICS, best["metrics"])
        _delete(self.checkpoints)


def _record_of(run: Run, sources: list[Source], base: str) -> dict[str, Any]:
    """All that decides the result. Files count by their content, so that they may be moved."""
    record = {key: value for key, value in run.to_plain().items() if key not in _FREE_TO_CHANGE}
    for key in ("train", "evaluate"):
        own = [source for source in sources if source.is_for_training == (key == "train")]
        if own:
            record[key] = [[_digest(each.files), float(each.entry.weight), each.entry.columns] for each in own]
    record["model"] = [_identity(name) for name in dict.fromkeys([run.model, base])]
    return dict(json.loads(json.dumps(record)))


def _identity(model: str) -> str:
    """A hub name, or the hash of a folder's files."""
    if not Path(model).is_dir():
        return model
    return _digest(sorted(each for each in Path(model).iterdir() if each.suffix in _MODEL_FILES))


def _digest(paths: list[Path]) -> str:
    """A hash of files. Of weights it takes evenly spaced pieces, since every rank would read them all."""
    digest = xxhash.xxh3_128()
    for path in paths:
        size = path.stat().st_size
        stride = max(size // _PIECES_OF_WEIGHTS, _PIECE) if path.suffix in (".safetensors", ".bin") else _PIECE
        with open(path, "rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_PIECE))
    return digest.hexdigest()


def _write_json(path: Path, content: Any) -> None:
    _write(path, json.dumps(content, indent=2) + "\n")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as file:
        file.write(text.encode())


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
