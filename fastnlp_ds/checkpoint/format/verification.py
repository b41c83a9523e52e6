"""Checking a checkpoint's files against its manifest."""

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.manifest import Manifest


def check_sizes(folder: Path, content: Manifest, names: Iterable[str] | None = None) -> None:
    """Raise unless the named files, or all, are there and have their sizes."""
    for name in content["files"] if names is None else names:
        path = folder / name
        wanted = content["files"][name]["size"]
        if not os.path.isfile(path):
            raise manifest.damaged(path, "is missing from the checkpoint")
        if (size := path.stat().st_size) != wanted:
            raise manifest.damaged(path, f"is truncated or altered: it has {size} bytes, not {wanted}")


def checksum_of(path: Path) -> str:
    """The checksum of a file's bytes."""
    buffer = memoryview(bytearray(2**20))
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def check_contents(folder: Path, content: Manifest, names: Iterable[str]) -> None:
    """Raise unless the named files have their checksums."""
    for name in names:
        try:
            found = checksum_of(folder / name)
        except OSError as error:
            raise manifest.damaged(folder / name, f"cannot be read: {error.strerror}") from error
        if found != content["files"][name]["xxh3_128"]:
            raise manifest.damaged(folder / name, "is altered: its checksum is wrong")


def read_verified(folder: Path) -> Manifest:
    """Read a manifest, and verify every byte of its files."""
    content = manifest.read(folder)
    check_sizes(folder, content)
    check_contents(folder, content, content["files"])
    return content
