"""The manifest: the one file whose appearance makes a checkpoint, and by which the others are checked."""

import json
import os
import platform
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

NAME = "manifest.json"
FORMAT = "fastnlp_ds"
VERSION = 2  # it adds pieces that are columns, and a checkpoint without any is written as version 1
MODEL_FILE = "fastnlp_model.pkl.tar"
STOCK_CHECKPOINT = "fastnlp_checkpoint.pkl.tar"
DATA_FOLDER = "data-" + "[0-9a-f]" * 12
PARTIAL = "." + "[0-9a-f]" * 12 + ".partial"
WRITER_THREAD = "fastnlp_ds checkpoint writer"
_ABANDONED_SECONDS = 3600

Manifest = dict[str, Any]


class CheckpointError(RuntimeError):
    """A checkpoint or model file cannot be written, or cannot be used as it is."""


class DamagedError(CheckpointError):
    """A checkpoint's file is missing, unreadable or altered."""


class FrozenDamagedError(DamagedError):
    """That is so of a file of frozen weights, which other checkpoints may share."""


class NewerFormatError(CheckpointError):
    """A checkpoint was written by a later release."""


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def begin(folder: Path, data: str) -> None:
    """Make the data folder of a new save, after the empty file that will become its manifest."""
    try:
        _pending(folder, data).touch()
        (folder / data).mkdir()
    except OSError as error:
        raise cannot_write(folder, error) from error


def _pending(folder: Path, data: str) -> Path:
    return folder / f".{data}.pending"


def commit(folder: Path, content: Manifest) -> None:
    """Write the manifest of a save that was begun, which turns the files that it lists into a checkpoint."""
    has_columns = any("columns" in entry["pieces"][0] for entry in content["tensors"].values())
    manifest = {"format": FORMAT, "version": VERSION if has_columns else 1, **content}
    pending = _pending(folder, content["data"])
    try:
        with open(pending, "r+b") as file:
            file.write(json.dumps(manifest | {"checksum": _checksum(manifest)}).encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(pending, folder / NAME)
    except FileNotFoundError:
        raise CheckpointError(f"Another job saved into {folder} meanwhile. Give each job its own folder.") from None
    except OSError as error:
        raise cannot_write(folder / NAME, error) from error
    sync_folder(folder)


def discard(folder: Path, data: str) -> None:
    """Delete a data folder unless the manifest names it, whichever job is writing either.

    Its pending manifest goes first. After that it cannot be committed, so what the manifest says stays true.
    """
    with suppress(OSError, DamagedError):
        _pending(folder, data).unlink(missing_ok=True)
        if not (folder / NAME).exists() or read(folder)["data"] != data:
            shutil.rmtree(folder / data, ignore_errors=True)


def partial_path(folder: Path) -> Path:
    """A new name in a folder, of the form PARTIAL."""
    return folder / f".{uuid.uuid4().hex[:12]}.partial"


@contextmanager
def partial_in(folder: Path) -> Iterator[Path]:
    """A path of its own, for a file or folder that is being written. It is deleted afterwards, if it is still there.

    So is what killed writers have left long before.
    """
    own = partial_path(folder)
    try:
        yield own
    finally:
        _remove(own)
    with suppress(OSError):
        now = folder.stat().st_mtime  # by the file system's clock
        for other in folder.glob(PARTIAL):
            if all(now - path.stat().st_mtime > _ABANDONED_SECONDS for path in (other, *other.rglob("*"))):
                _remove(other)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on disk."""
    try:
        with partial_in(path.parent) as temporary:
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
    except OSError as error:
        raise cannot_write(path, error) from error
    sync_folder(path.parent)


def cannot_write(path: Path, error: OSError) -> CheckpointError:
    """The error to raise for a failed write."""
    return CheckpointError(f"Cannot write {path}: {error.strerror or error}. What was saved before is untouched.")


def check_visible(folder: Path, rank: int) -> None:
    """Raise unless this rank can see a new folder that rank 0 has made."""
    for parent in reversed(folder.absolute().parents):  # opening a folder makes NFS forget that an entry was missing
        with suppress(OSError):
            os.scandir(parent).close()
    if not folder.is_dir():
        raise CheckpointError(
            f"Rank {rank} on {platform.node()} cannot see {folder.absolute()}, which rank 0 has made. Save to a "
            f"folder that all hosts share, under the same path."
        )


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, where the file system allows it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # such as a cluster's /home, which may be entered and not listed
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems refuse, and write their folders through anyway
    finally:
        os.close(descriptor)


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
        raise _damaged(path, f"cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise _damaged(path, "is truncated or altered")
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {manifest['version']}, and this fastnlp_ds reads up to {VERSION}. Upgrade "
            f"fastnlp_ds."
        )
    return dict(manifest)


def wait_for_writer() -> None:
    """Wait for this process's save in the background, if it has one. Its outcome is for the Trainer to raise."""
    for thread in (thread for thread in threading.enumerate() if thread.name == WRITER_THREAD):
        thread.join()


def is_frozen(name: str) -> bool:
    """Whether a checkpoint's file holds frozen weights, and nothing else."""
    return "-frozen-" in Path(name).name


def _damaged(path: Path, how: str) -> DamagedError:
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


def check_sizes(folder: Path, manifest: Manifest, names: Iterable[str] | None = None) -> None:
    """Raise unless the named files, or all, are there and have their sizes."""
    for name in manifest["files"] if names is None else names:
        path, wanted = folder / name, manifest["files"][name]["size"]
        if not os.path.isfile(path):
            raise _damaged(path, "is missing from the checkpoint")
        if (size := path.stat().st_size) != wanted:
            raise _damaged(path, f"is truncated or altered: it has {size} bytes, not {wanted}")


def checksum_of(path: Path) -> str:
    """The checksum of a file's bytes."""
    buffer, digest = memoryview(bytearray(2**20)), xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def check_contents(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raise unless the named files have their checksums."""
    for name in names:
        try:
            found = checksum_of(folder / name)
        except OSError as error:
            raise _damaged(folder / name, f"cannot be read: {error.strerror}") from error
        if found != manifest["files"][name]["xxh3_128"]:
            raise _damaged(folder / name, "is altered: its checksum is wrong")


def delete(folder: Path) -> None:
    """Delete a save. Its manifest goes first, so that what a kill leaves of it is no checkpoint."""
    (folder / NAME).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


def read_verified(folder: Path) -> Manifest:
    """Read a manifest, and verify every byte of its files."""
    manifest = read(folder)
    check_sizes(folder, manifest)
    check_contents(folder, manifest, manifest["files"])
    return manifest
