"""Finding and replacing the tensors within batches and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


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
