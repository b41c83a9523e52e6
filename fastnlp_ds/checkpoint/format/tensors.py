"""Tensors on disk: streamed out one at a time, and read back in any slice from the pieces that ranks wrote."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from fastnlp_ds.checkpoint.format.manifest import Manifest
from fastnlp_ds.devices.accelerator import CPU

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAPPED_BYTES = 2**24  # a file is mapped anew after this much, since mapped pages count as the process's memory


@dataclass(frozen=True)
class Lazy:
    """A tensor that is fetched only as it is written."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    fetch: Callable[[], torch.Tensor]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Lazy":
        """Wrap a tensor that exists already."""
        return Lazy(tensor.dtype, tuple(tensor.shape), lambda: tensor)

    def without_values(self) -> torch.Tensor:
        """One like it on the meta device."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor."""
        return self.fetch().detach().reshape(-1)[start:stop]


def safetensors_header(tensors: Mapping[str, Lazy]) -> tuple[bytes, list[Lazy]]:
    """The start of a safetensors file, and the tensors in the order in which their bytes must follow it."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, lazy in ordered:
        end = offset + math.prod(lazy.shape) * lazy.dtype.itemsize
        header[key] = {"dtype": DTYPE_NAMES[lazy.dtype], "shape": lazy.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, [lazy for _, lazy in ordered]


def safetensors_chunks(tensors: Mapping[str, Lazy]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file. The library's own writer needs every tensor in host memory at once."""
    header, ordered = safetensors_header(tensors)
    yield header
    for lazy in ordered:
        if math.prod(lazy.shape):
            yield lazy.fetch().detach().to(CPU, lazy.dtype).contiguous().view(-1).view(torch.uint8).numpy().data


class Store:
    """The tensors of a checkpoint, by key."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.entries = manifest["tensors"]
        self._open: dict[str, Any] = {}
        self._num_bytes = 0

    def __getitem__(self, key: str) -> "Stored":
        return Stored(self, key, tuple(self.entries[key]["shape"]), DTYPES[self.entries[key]["dtype"]])

    def under(self, prefix: str) -> dict[str, "Stored"]:
        """The tensors whose keys start with `prefix`, by the rest of the key."""
        return {key.removeprefix(prefix): self[key] for key in self.entries if key.startswith(prefix)}

    def piece(self, file: str, key: str) -> torch.Tensor:
        """One file's part of a tensor, mapped from disk."""
        if self._num_bytes > _MAPPED_BYTES:
            self._open = {}
            self._num_bytes = 0
        if file not in self._open:
            self._open[file] = safe_open(self.folder / file, framework="pt")
        tensor: torch.Tensor = self._open[file].get_tensor(key)
        self._num_bytes += tensor.nbytes
        return tensor


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, which may lie in several files."""

    store: Store
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def whole(self) -> torch.Tensor:
        """A copy of all of it, in its shape."""
        return self.read(0, math.prod(self.shape)).view(self.shape).clone()

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor. The result may be mapped from the file."""
        pieces = self.store.entries[self.key]["pieces"]
        if start == stop:
            return torch.empty(0, dtype=self.dtype)
        if "first_row" in pieces[0]:
            return self._read_rows(pieces, start, stop)
        if "columns" in pieces[0]:
            return self._read_columns(pieces, start, stop)
        parts = [
            self.store.piece(piece["file"], self.key).view(-1)[max(start - piece["start"], 0) : stop - piece["start"]]
            for piece in sorted(pieces, key=lambda piece: piece["start"])
            if piece["start"] < stop and start < piece["stop"]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read_columns(self, pieces: list[dict[str, Any]], start: int, stop: int) -> torch.Tensor:
        width = self.shape[1]
        low = start // width
        high = -(-stop // width)
        bands: dict[tuple[int, int], torch.Tensor] = {}
        for piece in pieces:
            left, right = piece["columns"]
            band = bands.setdefault((left, right), torch.empty((high - low) * (right - left), dtype=self.dtype))
            begin = max(piece["start"], low * (right - left))
            end = min(piece["stop"], high * (right - left))
            if begin < end:
                held = self.store.piece(piece["file"], self.key).view(-1)[begin - piece["start"] : end - piece["start"]]
                band[begin - low * (right - left) :][: len(held)] = held
        rows = torch.cat([bands[columns].view(high - low, -1) for columns in sorted(bands)], 1)
        return rows.view(-1)[start - low * width : stop - low * width]

    def _read_rows(self, pieces: list[dict[str, Any]], start: int, stop: int) -> torch.Tensor:
        width = math.prod(self.shape[1:])
        low = start // width
        high = -(-stop // width)
        rows = torch.empty(high - low, width, dtype=self.dtype)
        for piece in pieces:
            first = piece["first_row"]
            step = piece["row_step"]
            begin, end = (max(0, -(-(edge - first) // step)) for edge in (low, high))
            held = self.store.piece(piece["file"], self.key).view(-1, width)[begin:end]
            rows[first + begin * step - low :: step][: len(held)] = held
        return rows.view(-1)[start - low * width : stop - low * width]
