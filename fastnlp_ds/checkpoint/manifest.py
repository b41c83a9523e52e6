"""The manifest: the one file whose appearance makes a checkpoint, and by which the others are checked."""

import json
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

NAME = "manifest.json"
FORMAT = "fastnlp_ds"
VERSION = 1
MODEL_FILE = "fastnlp_model.pkl.tar"
STOCK_CHECKPOINT = "fastnlp_checkpoint.pkl.tar"

Manifest = dict[str, Any]


class CheckpointError(RuntimeError):
    """A checkpoint or model file cannot be written, or cannot be used as it is."""


class NewerFormatError(CheckpointError):
    pass


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def commit(folder: Path, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    with replacing(folder / NAME) as file:
        file.write(json.dumps(manifest | {"checksum": _checksum(manifest)}).encode())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on disk."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()
    sync_folder(path.parent)


def cannot_write(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot write {path}: {error.strerror or error}. What was saved before is untouched.")


def check_visible(folder: Path, rank: int) -> None:
    """`folder` is a new one that rank 0 has made."""
    for parent in reversed(folder.absolute().parents):  # opening a folder makes NFS forget that an entry was missing
        with suppress(OSError):
            os.scandir(parent).close()
    if not folder.is_dir():
        raise CheckpointError(
            f"Rank {rank} on {platform.node()} cannot see {folder.absolute()}, which rank 0 has made. Save to a "
            f"folder that all hosts share, under the same path."
        )


def sync_folder(folder: Path) -> None:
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
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(_why_no_manifest(folder))
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"] if manifest["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError):
        version = None
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this fastnlp_ds reads up to {VERSION}. Upgrade fastnlp_ds."
        )
    if version is None or manifest.get("checksum") != _checksum(manifest):
        raise CheckpointError(f"{path} is truncated or altered. {_USE_ANOTHER}")
    return dict(manifest)


_USE_ANOTHER = "Restore it from a copy, or move this checkpoint away and resume from an earlier one."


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


def check_sizes(folder: Path, manifest: Manifest) -> None:
    for name, entry in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            raise CheckpointError(f"{path} is missing from the checkpoint. {_USE_ANOTHER}")
        if (size := path.stat().st_size) != entry["size"]:
            raise CheckpointError(
                f"{path} is truncated or altered: it has {size} bytes, not {entry['size']}. {_USE_ANOTHER}"
            )


def check_contents(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    buffer = memoryview(bytearray(2**20))
    for name in names:
        digest = xxhash.xxh3_128()
        with open(folder / name, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
        if digest.hexdigest() != manifest["files"][name]["xxh3_128"]:
            raise CheckpointError(f"{folder / name} is altered: its checksum is wrong. {_USE_ANOTHER}")


def read_verified(folder: Path) -> Manifest:
    manifest = read(folder)
    check_sizes(folder, manifest)
    check_contents(folder, manifest, manifest["files"])
    return manifest
