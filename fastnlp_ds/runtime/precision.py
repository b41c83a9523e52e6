"""Floating-point types: of a model's buffers, of what goes into it, and of what comes out."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from .. import messages

LOW = (torch.float16, torch.bfloat16)


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with `function` applied to its tensors. A container in which nothing changes is not rebuilt."""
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


def cast_down(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t) if dtype in LOW else value


def cast_up(value: Any) -> Any:
    return map_tensors(value, lambda t: t.float() if t.dtype in LOW else t)


def check_model(model: nn.Module, dtype: torch.dtype, *, held: bool) -> None:
    """`held` says that an earlier engine has the model, and will give it back in fp32."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if odd := dtypes & {torch.float64, torch.complex64, torch.complex128}:
        raise ValueError(f"DeepSpeed cannot train {messages.some(odd)} parameters. Call model.float() first.")
    if dtype not in LOW and not held and (low := dtypes & set(LOW)):
        messages.warn(
            f"The model has {messages.some(low)} parameters, and they are trained in fp32, the default. "
            f"Pass deepspeed_kwargs={{'precision': 'bf16'}} or 'fp16' to keep 16 bits."
        )


def cast_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Buffers follow the weights, as under `model.to(dtype)`: DeepSpeed 0.20 leaves them, and then BatchNorm fails.

    Rotary frequencies stay in fp32, since rounding them moves every position, and so do the modules that a
    Transformers model lists.
    """
    kept = ["freq"] if dtype in LOW else []
    for module in model.modules():
        kept += getattr(module, "_keep_in_fp32_modules_strict", None) or []
    for name, buffer in model.named_buffers():
        if buffer.dtype in (torch.float32, *LOW) and not any(word in name for word in kept):
            buffer.data = buffer.data.to(dtype)
