"""The shard on disk. docs/corpus.md describes it."""

import json
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from fastnlp_ds.files import atomic

VERSION = 1
IDS = "input_ids"
ATTENTION = "input_mask"
SEGMENTS = "segment_ids"
LABELS = "masked_lm_positions"
ROLES = "word_roles"
ROWS_PER_CHUNK = 8  # reading one row unpacks this many
_DTYPES = {IDS: "<i4", ATTENTION: "<i4", SEGMENTS: "<i4", LABELS: "<i4", ROLES: "u1"}
_ATTRIBUTE = "fastnlp_ds"
Rows = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class CompressedRows:
    """Rows on their way from a worker: whole chunks, compressed as HDF5's filters would, and the few left over."""

    chunks: list[dict[str, bytes]]
    rest: Rows


def compress(rows: Rows) -> CompressedRows:
    """Compress the rows that fill whole chunks."""
    whole = len(rows[IDS]) - len(rows[IDS]) % ROWS_PER_CHUNK

    def packed(name: str, start: int) -> bytes:
        values = np.ascontiguousarray(rows[name][start : start + ROWS_PER_CHUNK], _DTYPES[name])
        return zlib.compress(values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes(), 1)

    chunks = [{name: packed(name, start) for name in rows} for start in range(0, whole, ROWS_PER_CHUNK)]
    return CompressedRows(chunks, {name: values[whole:].copy() for name, values in rows.items()})


class Writer:
    """Appends rows to a new shard."""

    def __init__(self, file: Any, seq_len: int) -> None:
        self._file = file
        self._num_rows = 0
        layout = {"shape": (0, seq_len), "maxshape": (None, seq_len), "chunks": (ROWS_PER_CHUNK, seq_len)}
        filters = {"shuffle": True, "compression": "gzip", "compression_opts": 1}
        self._sets = {
            name: file.create_dataset(name, dtype=kind, **layout, **filters) for name, kind in _DTYPES.items()
        }
        self._rest: Rows = {name: np.empty((0, seq_len), kind) for name, kind in _DTYPES.items() if name != SEGMENTS}

    def add(self, compressed: CompressedRows) -> None:
        """Append the whole chunks, and keep the other rows until they fill one."""
        merged = compress({name: np.concatenate([rows, compressed.rest[name]]) for name, rows in self._rest.items()})
        chunks = merged.chunks + compressed.chunks
        self._rest = merged.rest
        first = self._grow(len(chunks) * ROWS_PER_CHUNK)
        for number, chunk in enumerate(chunks):
            for name, data in chunk.items():
                self._sets[name].id.write_direct_chunk((first + number * ROWS_PER_CHUNK, 0), data)

    def finish(self, description: dict[str, Any]) -> None:
        """Write the last rows and the description."""
        first = self._grow(len(self._rest[IDS]))
        for name, rows in self._rest.items():
            self._sets[name][first:] = rows
        self._file.attrs[_ATTRIBUTE] = json.dumps({"version": VERSION, **description})

    def _grow(self, count: int) -> int:
        self._num_rows += count
        for dataset in self._sets.values():
            dataset.resize(self._num_rows, axis=0)
        return self._num_rows - count


@contextmanager
def writing(path: Path, seq_len: int) -> Iterator[Writer]:
    """Write a shard, which gets its name once it is whole and on disk. Until then its name does not hold "h5"."""
    for abandoned in path.parent.glob(f".{escape(path.stem)}.{'[0-9a-f]' * 8}.partial"):
        abandoned.unlink(missing_ok=True)
    partial = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial")
    with atomic.replacing(path, partial) as raw, h5py.File(raw, "w") as file:
        yield Writer(file, seq_len)


def open_shard(path: Path) -> Any:
    """Open a shard for reading, and check its datasets."""
    try:
        file = h5py.File(path, "r", locking=False, rdcc_nbytes=2**17)
    except OSError as error:
        raise ValueError(f"{path} is not a whole shard ({error}). Prepare it again.") from None
    shapes = {file[name].shape if name in file else () for name in (IDS, ATTENTION, LABELS)}
    if len(shapes) > 1 or len(shapes.pop()) != 2:
        file.close()
        raise ValueError(f"{path} is not a shard: it needs {IDS}, {ATTENTION} and {LABELS} of one shape.")
    return file


def description_of(file: Any) -> dict[str, Any] | None:
    """What `prepare` recorded in a shard, or None if another program wrote it."""
    description = json.loads(file.attrs[_ATTRIBUTE]) if _ATTRIBUTE in file.attrs else None
    if description and description["version"] > VERSION:
        raise ValueError(f"{file.filename} has format version {description['version']}. Upgrade fastnlp_ds to read it.")
    return description
