"""Writing the 4-bit weights of a whole model as ordinary ones, with the values that training computed with."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.checkpoint.models.model_files import merged_weights
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf import quantized


def merged_and_unpacked(
    base: Any, lazy_of: Callable[[torch.Tensor], Lazy], states: Mapping[torch.Tensor, Any]
) -> dict[str, Lazy]:
    """`merged_weights` of a copy of a live model. `states` has the scales of each of its packed weights."""
    plain = {weight: _unpacked(lazy_of(weight), state) for weight, state in states.items()}
    weights = {weight: nn.Parameter(lazy.without_values(), False) for weight, lazy in plain.items()}
    lazies: dict[torch.Tensor, Lazy] = {weights[weight]: lazy for weight, lazy in plain.items()}
    try:
        transposed = quantized.make_plain(base, weights)
    except ValueError as error:
        raise CheckpointError(f"{error} Pass merge=False, and merge it into the base model in 16 bits.") from None
    tensors = merged_weights(base, lambda tensor: lazies.get(tensor) or lazy_of(tensor))
    return tensors | {f"{path}.weight": _transposed(tensors[f"{path}.weight"]) for path in transposed}


def unpacked_for(model: nn.Module | None, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """A checkpoint's tensors as an unquantised `model` has them, and so without scales."""
    tensors = dict(tensors)
    modules = dict(model.named_modules()) if model else {}
    transposed = {f"{path}.weight" for path, m in modules.items() if type(m).__name__ == "Conv1D"}
    for name, keys in quantized.scale_keys(tensors).items():
        scales = {key: tensors.pop(key) for key in keys}
        shape = quantized.shape_in(next(lazy for key, lazy in scales.items() if quantized.is_settings(key)).fetch())
        lazy = Lazy(torch.float32, shape, functools.partial(_read, tensors[name], scales))
        tensors[name] = _transposed(lazy) if name in transposed else lazy
    return tensors


def _read(packed: Lazy, scales: dict[str, Lazy]) -> torch.Tensor:
    state = quantized.state_from({key: lazy.fetch() for key, lazy in scales.items()}, torch.device(CPU))
    return quantized.unpacked(packed.fetch(), state)


def _unpacked(packed: Lazy, state: Any) -> Lazy:
    return Lazy(torch.float32, tuple(state.shape), lambda: quantized.unpacked(packed.fetch(), state))


def _transposed(lazy: Lazy) -> Lazy:
    return Lazy(lazy.dtype, lazy.shape[::-1], lambda: lazy.fetch().T.contiguous())
