"""The manifest: the one file whose appearance makes a checkpoint, and by which the others are checked."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from fastnlp_ds.checkpoint.errors import CheckpointError, DamagedError, FrozenDamagedError, NewerFormatError, writing
from fastnlp_ds.checkpoint.format.upgrade import upgrade
from fastnlp_ds.files.atomic import sync_folder

NAME = "manifest.json"
FORMAT = "fastnlp_ds"
VERSION = 2  # it adds pieces that are columns, and a checkpoint without any is written as version 1
MODEL_FILE = "fastnlp_model.pkl.tar"
STOCK_CHECKPOINT = "fastnlp_checkpoint.pkl.tar"
DATA_FOLDER = "data-" + "[0-9a-f]" * 12

Manifest = dict[str, Any]


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def begin(folder: Path, data: str) -> None:
    """Make the data folder of a new save, after the empty file that will become its manifest."""
    with writing(folder):
        _pending(folder, data).touch()
        (folder / data).mkdir()


def _pending(folder: Path, data: str) -> Path:
    return folder / f".{data}.pending"


def commit(folder: Path, content: Manifest) -> None:
    """Write the manifest of a save that was begun, which turns the files that it lists into a checkpoint."""
    has_columns = any("columns" in entry["pieces"][0] for entry in content["tensors"].values())
    manifest = {"format": FORMAT, "version": VERSION if has_columns else 1, **content}
    pending = _pending(folder, content["data"])
    with writing(folder / NAME):
        try:
            with open(pending, "r+b") as file:
                file.write(json.dumps(manifest | {"checksum": _checksum(manifest)}).encode())
                file.flush()
                os.fsync(file.fileno())
            os.replace(pending, folder / NAME)
        except FileNotFoundError:
            raise CheckpointError(f"Another job saved into {folder} meanwhile. Give each job its own folder.") from None
    sync_folder(folder)


def discard(folder: Path, data: str) -> None:
    """Delete a data folder unless the manifest names it, whichever job is writing either.

    Its pending manifest goes first. After that it cannot be committed, so what the manifest says stays true.
    """
    with suppress(OSError, DamagedError):
        _pending(folder, data).unlink(missing_ok=True)
        if not (folder / NAME).exists() or read(folder)["data"] != data:
            shutil.rmtree(folder / data, ignore_errors=True)


def read(folder: Path) -> Manifest:
    """Read a manifest, and check its own checksum and its version. Every version has the same kind of checksum."""
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(_why_no_manifest(folder))
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["version"] > VERSION
        is_whole = manifest["checksum"] == _checksum(manifest) if "checksum" in manifest else is_newer
        is_whole = is_whole and manifest["format"] == FORMAT
    except OSError as error:
        raise damaged(path, f"cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise damaged(path, "is truncated or altered")
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {manifest['version']}, and this fastnlp_ds reads up to {VERSION}. Upgrade "
            f"fastnlp_ds."
        )
    return dict(upgrade("manifest", manifest))


def is_frozen(name: str) -> bool:
    """Whether a checkpoint's file holds frozen weights, and nothing else."""
    return "-frozen-" in Path(name).name


def damaged(path: Path, how: str) -> DamagedError:
    """The error for a checkpoint's file that is not as it was written."""
    if not is_frozen(path.name):
        return DamagedError(f"{path} {how}. Restore it from a copy, or resume from an earlier checkpoint.")
    return FrozenDamagedError(
        f"{path} {how}. It holds frozen weights, and the run's other checkpoints may share it. Restore it from a copy, "
        f"or build the model on its base weights and load the rest over them: "
        f"trainer.load_checkpoint({str(path.parent.parent)!r}, trainable_only=True), then trainer.run()."
    )


def _why_no_manifest(folder: Path) -> str:
    if not folder.exists():
        return f"There is no checkpoint at {folder}: the path does not exist."
    if (folder.parent / NAME).is_file():
        return f"{folder} is a part of a checkpoint. Pass its parent, {folder.parent}."
    if (folder / STOCK_CHECKPOINT).exists():
        return (
            f"{folder} was saved by one of fastNLP's own drivers, so training cannot resume from it. "
            f"trainer.load_model({str(folder)!r}) loads its weights."
        )
    if (folder / MODEL_FILE).exists():
        return f'{folder} holds a model alone. Use trainer.load_model, or save with save_object="trainer" to resume.'
    if any(folder.glob(f"*/{NAME}")) or any(folder.glob(f"*/*/{NAME}")):
        return f"{folder} is not a checkpoint, but holds some. Pass fastnlp_ds.latest_checkpoint({str(folder)!r})."
    return f"{folder / NAME} is missing, so {folder} is no checkpoint, or its save did not finish."


def delete(folder: Path) -> None:
    """Delete a save. Its manifest goes first, so that what a kill leaves of it is no checkpoint."""
    (folder / NAME).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
