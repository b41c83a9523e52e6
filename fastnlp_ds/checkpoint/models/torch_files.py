"""Writing a state dict as `torch.save` does, with one tensor in memory at a time where that needs them all."""

import io
import math
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.devices.accelerator import CPU


@dataclass(frozen=True)
class _Record:
    """The entry of the archive that holds a tensor's values."""

    number: int
    lazy: Lazy


class _Pickler(pickle.Pickler):
    """Writes each Lazy as a tensor whose values are a record."""

    def __init__(self, file: io.BytesIO, records: Mapping[Lazy, _Record]) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self._records = records

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Lazy):
            return NotImplemented
        strides = torch.empty(value.shape, device="meta").stride()
        arguments: Any = self._records[value], 0, tuple(value.shape), strides, False, OrderedDict()
        return torch._utils._rebuild_tensor_v2, arguments

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Record):
            return None
        kind = getattr(torch, torch.storage._dtype_to_storage_type_map()[value.lazy.dtype])
        return "storage", kind, str(value.number), CPU, math.prod(value.lazy.shape)


def torch_file_chunks(tensors: Mapping[str, Lazy]) -> Iterator[bytes]:
    """The bytes of a file for `torch.load`. A Lazy that has several names is written once."""
    records = {lazy: _Record(number, lazy) for number, lazy in enumerate(dict.fromkeys(tensors.values()))}
    pickled = io.BytesIO()
    _Pickler(pickled, records).dump(dict(tensors))
    chunks: list[bytes] = []
    sink: Any = SimpleNamespace(write=lambda chunk: chunks.append(bytes(chunk)))
    archive: Any = torch._C.PyTorchFileWriter(sink)
    archive.write_record("data.pkl", pickled.getvalue(), pickled.tell())
    archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
    for lazy, record in records.items():
        values = lazy.fetch().detach().to(CPU, lazy.dtype, copy=True, memory_format=torch.contiguous_format)
        archive.write_record(f"data/{record.number}", values.untyped_storage(), values.nbytes)
        yield from chunks
        chunks.clear()
    archive.write_end_of_file()
    yield from chunks
