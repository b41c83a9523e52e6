"""The size that a model has under LoRA on all its linear layers, and under QLoRA, worked out without building it."""

import os
from dataclasses import replace
from typing import Any

from fastnlp_ds.config.memory import measure
from fastnlp_ds.config.presets import ModelSize

_BLOCK = 64  # weights that share a scale
_DEPTH = 128  # a usual language model has a layer for so many units of its width
_SIDES = 1.5  # the sum of its matrices' rows and columns, over its parameters divided by its width


def planned_size(
    model: Any, tensor_parallel: int, lora: int | None, *, quantize: bool, expert_parallel: int | None = None
) -> ModelSize:
    """The size of a model of this name or number of parameters. One that was saved in 4 bits is counted so."""
    scale_bytes = 4.0
    if isinstance(model, str | os.PathLike):
        from fastnlp_ds.hf.models import without_weights  # which imports torch

        model = without_weights(os.fspath(model))
        saved = getattr(model.config, "quantization_config", None) or {}
        quantize = quantize or bool(saved.get("load_in_4bit"))
        scale_bytes = 1 + 4 / 256 if saved.get("bnb_4bit_use_double_quant") else scale_bytes
    if quantize and lora is None:
        raise ValueError("4-bit weights are frozen, and only an adapter is trained. Give its rank, as in --lora 16.")
    if quantize and tensor_parallel > 1:
        raise ValueError("--tensor-parallel cannot cut 4-bit weights. Leave it out: stage 3 shards them.")
    size = measure(model, None, tensor_parallel, expert_parallel)
    if lora is None:
        return size
    if lora < 1:
        raise ValueError(f"--lora is the adapter's rank, from 1 up, not {lora}.")
    linear, sides = _linear_layers(model, size)
    trained = lora * sides
    size = replace(size, numel=size.numel + trained, trained_numel=trained, trained_sliced_numel=0)
    if not quantize:
        return size
    scales = int(scale_bytes * linear / _BLOCK)
    return replace(size, numel=size.numel - linear // 2, packed_numel=linear // 2, scale_bytes=scales)


def _linear_layers(model: Any, size: ModelSize) -> tuple[int, int]:
    """The elements of the linear layers apart from the head, and the sum of their rows and columns."""
    if isinstance(model, int | float):
        numel = max(size.numel - 2 * size.largest_numel * size.num_slices, size.numel // 2)
        width = (numel * _DEPTH / 12) ** (1 / 3)  # a layer has 12 times the square of the width
        return numel, int(_SIDES * numel / width)
    layers = [module for module in model.modules() if type(module).__name__ in ("Linear", "Conv1D")]
    shapes = [layer.weight.shape for layer in layers if layer is not model.get_output_embeddings()]
    return sum(shape.numel() for shape in shapes), sum(map(sum, shapes))
