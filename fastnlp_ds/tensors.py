"""Helpers for tensors, and for the containers that hold them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch.utils._contextlib import context_decorator

F = TypeVar("F", bound=Callable[..., Any])

_WIDTH = 512


raw = torch._C.DisableTorchFunctionSubclass
"""A block in which a parameter is whatever tensor DeepSpeed has left in it: nothing is gathered, refused or noted."""


def is_raw() -> bool:
    """Whether a `raw` block is running."""
    return not torch._C._is_torch_function_enabled()


def on_raw(function: F) -> F:
    """Run a function, or each step of a generator, in a `raw` block."""
    return context_decorator(lambda: raw(), function)  # type: ignore[no-any-return]


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply `function` to every tensor in `value`. A container in which nothing changes is not rebuilt."""
    if isinstance(value, torch.Tensor):
        return function(value)
    items: dict[Any, Any]
    if isinstance(value, Mapping):
        items = dict(value)
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, old in items.items() if (new := map_tensors(old, function)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        values = (items | changed).values()
        return type(value)(*values) if hasattr(value, "_fields") else type(value)(values)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items | changed
    result = copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, MutableMapping | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_tensors` would meet."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def moved(value: Any, device: torch.device | str) -> Any:
    """`value` with all its tensors on `device`."""
    return map_tensors(value, lambda tensor: tensor.to(device))


def without_waiting(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor of numbers on a device. `torch.tensor` would wait until a card has done all its work."""
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def is_aliased(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses its memory."""
    storage = tensor.untyped_storage()  # held in a name, it counts as a user in every release of torch
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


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


def uncompiled(function: F) -> F:
    """Keep a function, and all that it calls, out of torch.compile's graphs."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True, slots=True)
class Kept:
    """A tensor that is kept for backward, with the version at which it was saved."""

    tensor: torch.Tensor
    version: int

    def value(self) -> torch.Tensor:
        if self.tensor._version != self.version:  # autograd leaves this check to whoever hooks its saved tensors
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that backward needs has been modified by an inplace "
                f"operation since the forward pass. Change a copy, or change it after backward."
            )
        return self.tensor
