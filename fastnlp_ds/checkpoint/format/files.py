"""Putting one rank's files on the disk. One of frozen weights is linked to an earlier one if it can be."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import writing
from fastnlp_ds.checkpoint.format import manifest, verification

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives a file's bytes, each time that it is called."""

Earlier = dict[str, list[Path]]
"""The frozen files of a run's earlier checkpoints, by their checksums."""


class FileWriter:
    """Writes into a checkpoint's `data` folder, and keeps each file's entry for the manifest."""

    def __init__(self, folder: Path, data: str, earlier: Earlier) -> None:
        self.entries: dict[str, Any] = {}
        self._folder = folder
        self._data = data
        self._earlier = earlier

    def add(self, name: str, chunks: Chunks) -> None:
        """Put a file on the disk."""
        path = self._folder / self._data / name
        with writing(path):
            entry = (self._link(path, chunks) if manifest.is_frozen(name) else None) or _write(path, chunks)
        self.entries[f"{self._data}/{name}"] = entry
        if manifest.is_frozen(name):
            self._earlier.setdefault(entry["xxh3_128"], []).append(path.absolute())

    def _link(self, path: Path, chunks: Chunks) -> dict[str, Any] | None:
        if not self._earlier:
            return None
        digest = xxhash.xxh3_128()
        for chunk in chunks():
            digest.update(chunk)
        sources = self._earlier.get(digest.hexdigest(), [])
        while sources:
            try:
                os.link(sources[-1], path)
                if verification.checksum_of(path) == digest.hexdigest():
                    return {"size": path.stat().st_size, "xxh3_128": digest.hexdigest()}
                messages.alert(f"{sources[-1]} is damaged, as are the checkpoints that share it. It is written anew.")
                sources.clear()
            except OSError:  # it was deleted, or the file system has no links
                sources.pop()
            path.unlink(missing_ok=True)
        return None


def _write(path: Path, chunks: Chunks) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with open(path, "xb") as file:
        for chunk in chunks():
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return {"size": file.tell(), "xxh3_128": digest.hexdigest()}
