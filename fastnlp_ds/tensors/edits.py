"""Noticing edits to a tensor, and getting past the classes that do so."""

from typing import Any

import torch
from torch.utils._contextlib import context_decorator

from fastnlp_ds.overrides import F
from fastnlp_ds.tensors.containers import tensors_in

raw = torch._C.DisableTorchFunctionSubclass
"""A block in which a parameter is whatever tensor DeepSpeed has left in it: nothing is gathered, refused or noted."""


def is_raw() -> bool:
    """Whether a `raw` block is running."""
    return not torch._C._is_torch_function_enabled()


def on_raw(function: F) -> F:
    """Run a function, or each step of a generator, in a `raw` block."""
    return context_decorator(lambda: raw(), function)  # type: ignore[no-any-return]


def is_aliased(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses its memory."""
    storage = tensor.untyped_storage()  # held in a name, it counts as a user in every release of torch
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


_WIDTH = 512


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Two integers on the tensor's device, which nearly every edit changes.

    One is the sum of its bits. The other weighs each value by its place, and so sees values that change places.
    """
    flat = tensor.detach().reshape(-1)
    bits = flat.view(torch.int32 if flat.itemsize >= 4 else torch.int16 if flat.itemsize == 2 else torch.int8)
    rows, rest = flat.float().split([len(flat) - len(flat) % _WIDTH, len(flat) % _WIDTH])
    with torch.autocast(flat.device.type, enabled=False):
        sums = torch.cat([rows.view(-1, _WIDTH).mv(_weights(_WIDTH, flat.device)), rest])
    weighed = (sums * _weights(len(sums), flat.device)).sum()
    return torch.stack([bits.sum(dtype=bits.dtype).int(), weighed.view(torch.int32)])


def _weights(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(1, count + 1, dtype=torch.float32, device=device).sin_()


def identity_of(value: Any) -> list[tuple[Any, ...]]:
    """What changes when any tensor within a batch is replaced or edited. It holds their memory, lest that be reused."""
    tensors = [tensor for tensor in tensors_in(value) if tensor.layout is torch.strided and not tensor.is_inference()]
    return [(tensor.untyped_storage(), tensor.data_ptr(), tensor.shape, tensor._version) for tensor in tensors]
