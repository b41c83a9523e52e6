"""The layers that bitsandbytes has quantised to 4 bits: finding them, their scales, and their values.

Such a layer's weight is a parameter of packed bytes. Its scales are in the weight's `quant_state`, and are neither
parameters nor buffers. A state dict has them under the weight's name, as `weight.absmax` and so on.
"""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.hf.models import transformers_models

_SETTINGS = ".quant_state.bitsandbytes__"  # within the name of a tensor that holds JSON


def _holding(model: nn.Module, kind: str) -> dict[str, Any]:
    """By path, the modules whose weight is of this class of bitsandbytes."""
    if (library := sys.modules.get("bitsandbytes.nn")) is None:
        return {}
    wanted = getattr(library, kind)
    return {path: module for path, module in model.named_modules() if _has_weight(module, wanted)}


def _has_weight(module: nn.Module, kind: type) -> bool:
    return "weight" in module._parameters and isinstance(module._parameters["weight"], kind)


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The 4-bit layers, by path."""
    return _holding(model, "Params4bit")


def check(model: nn.Module) -> None:
    """Raise if a model is quantised in a way that cannot be trained on ranks."""
    if layers := _holding(model, "Int8Params"):
        raise ValueError(
            f"{messages.some(layers)} have 8-bit weights (LLM.int8), whose results change with the rows that share a "
            f"batch, and which ZeRO cannot shard. Load the model with BitsAndBytesConfig(load_in_4bit=True)."
        )
    for part in transformers_models(model):
        places = set(map(str, (getattr(part, "hf_device_map", None) or {}).values()))
        if len(places) > 1 and layers_of(part):
            raise ValueError(
                f"device_map has spread this {type(part).__name__} over {messages.some(sorted(places))}, and each rank "
                f"runs all of it on one device. Leave device_map out, and use stage 3 to spread the weights."
            )


def keep_packing(model: nn.Module) -> None:
    """Stop the layers from repacking their weights in a pass in evaluation mode, as they do on a CPU with AVX512-BF16.

    That rounds the scales for good, and no gradient passes through such a layer afterwards.
    """
    for layer in layers_of(model).values():
        layer.support_avx512bf16_for_cpu = False


def compute_dtypes(model: nn.Module) -> set[torch.dtype]:
    """The types in which the 4-bit layers multiply and unpack, whatever type the model has."""
    found = set()
    for layer in layers_of(model).values():
        found |= {getattr(layer, "compute_dtype", None), getattr(layer.weight.quant_state, "dtype", None)}
    return {dtype for dtype in found if dtype is not None}


def packed_bytes(layer: Any) -> int:
    """The size of a layer's whole weight once it is packed."""
    state = layer.weight.quant_state
    return int((layer.weight.shape if state is None else state.shape).numel() + 1) // 2


def store_as(weight: nn.Parameter, dtype: torch.dtype) -> None:
    """Have a packed weight's bytes read as another type."""
    weight.data = weight.data.view(-1).view(dtype).view(-1, 1)


def scale_tensors(layer: Any) -> list[torch.Tensor]:
    """The tensors of a layer's scales."""
    state = layer.weight.quant_state
    if state is None:
        return []
    return [state.absmax, state.code, *([state.offset, state.state2.absmax, state.state2.code] if state.nested else [])]


def is_settings(key: str) -> bool:
    """Whether a state dict's entry is a layer's settings, whose length is that of their text."""
    return _SETTINGS in key


def shape_in(settings: torch.Tensor) -> tuple[int, ...]:
    """The shape of the unpacked weight that has these settings."""
    return tuple(json.loads(bytes(settings.tolist()))["shape"])


def scale_keys(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each packed weight in a state dict, the keys of its scales."""
    found: dict[str, list[str]] = {key.partition(_SETTINGS)[0]: [] for key in state if is_settings(key)}
    for key in state if found else ():
        weight = key.partition(_SETTINGS)[0] if is_settings(key) else key.rpartition(".")[0]
        if weight in found:
            found[weight].append(key)
    return found


def state_from(scales: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """The `quant_state` that these entries of a state dict describe."""
    messages.require("bitsandbytes", "Reading 4-bit weights", extra="qlora")
    from bitsandbytes.functional import QuantState

    return QuantState.from_dict(dict(scales), device)


def set_state(layer: Any, state: Any) -> None:
    """Give a layer other scales. `load_state_dict` passes them over."""
    weight = layer.weight
    layer.quant_state = state
    weight.quant_state = state
    weight.blocksize = state.blocksize
    weight.quant_type = state.quant_type
    weight.compress_statistics = state.nested


def unpacked(packed: torch.Tensor, state: Any) -> torch.Tensor:
    """The values of a packed weight in fp32, with a row for each output."""
    from bitsandbytes.functional import dequantize_4bit

    wide = copy.copy(state)
    wide.dtype = torch.float32
    values: torch.Tensor = dequantize_4bit(packed.detach().to(state.absmax.device), wide)
    return values


def make_plain(model: nn.Module, weights: Mapping[torch.Tensor, nn.Parameter]) -> list[str]:
    """In a copy of a model, make the layers that hold these packed weights ordinary, with the given weights instead.

    Returns the paths of those that Transformers stores transposed, as it does GPT-2's.
    """
    transposed = []
    for path, module in model.named_modules():
        if getattr(module, "base_layer", module)._parameters.get("weight") not in weights:
            continue
        if isinstance(module, nn.Linear | nn.Embedding):
            module.__class__ = nn.Linear if isinstance(module, nn.Linear) else nn.Embedding
            module.weight = weights[module.weight]
            if getattr(module, "source_cls", nn.Linear).__name__ == "Conv1D":
                transposed.append(path.removesuffix(".base_layer"))
        elif type(module).__module__ == "peft.tuners.lora.bnb":  # whose merge would round to 4 bits again
            module.__class__ = sys.modules["peft.tuners.lora.layer"].Linear
        else:
            raise ValueError(f"Of the adapters on 4-bit layers only LoRA can be merged, and {path} has another.")
    return transposed
