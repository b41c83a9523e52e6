"""The files that `from_pretrained` opens, from a model without values and a source of its weights."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.tensors import Lazy, safetensors_chunks
from fastnlp_ds.checkpoint.models import conversion, folders
from fastnlp_ds.checkpoint.models.torch_files import torch_file_chunks
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf import adapters, configs, names, quantized
from fastnlp_ds.hf.models import adapters_of, is_fastnlps, stays_in_fp32, tied_keys, with_dtype
from fastnlp_ds.zero.copies import copy_with_weights

FileContents = dict[str, Any]
"""By file name: the tensors of a file of weights, the content of a JSON file, or bytes."""
_OWN_FILE_NAME = "transformers_weights"  # a config's key that would send `from_pretrained` to the file it was read with
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def merged_weights(base: Any, lazy_of: Callable[[torch.Tensor], Lazy]) -> dict[str, Lazy]:
    """The state dict of a copy of a Transformers model, with any adapters merged. Tied weights are one object."""
    layers = adapters.take_out(base) if adapters_of(base) else {}
    state = base.state_dict(keep_vars=True)
    lazies = {tensor: lazy_of(tensor) for tensor in state.values()}
    tensors = {key: lazies[tensor] for key, tensor in state.items()}

    def merged(layer: nn.Module, name: str) -> torch.Tensor:
        return adapters.merge(copy_with_weights(layer, lambda p: nn.Parameter(lazy_of(p).fetch(), False)), name)

    for path, layer in layers.items():
        for key in [key for key in state if key.startswith(path)]:
            fetch = functools.partial(merged, layer, key.removeprefix(path))
            tensors[key] = dataclasses.replace(tensors[key], fetch=fetch)
    return tensors


def model_files(
    model: Any,
    tensors: dict[str, Lazy],
    config: dict[str, Any],
    generation_config: dict[str, Any] | None,
    dtype: torch.dtype | None,
) -> FileContents:
    """The files of a whole model. Of the `model`, which may be None, no weight is used."""
    tied = {a: b for a, b in (tied_keys(model) or {}).items() if {a, b} <= tensors.keys()}
    is_tied = all(tensors[target] is tensors[source] for target, source in tied.items())
    if is_tied:
        tensors = {key: lazy for key, lazy in tensors.items() if key not in tied or key in tied.values()}
    wide = {key for key in tensors if dtype in _PRECISIONS and stays_in_fp32(model, key, _PRECISIONS[dtype])}
    tensors = cast(tensors, dtype) | {key: tensors[key] for key in wide}
    config = _corrected(config, dtype or torch.float32, is_tied=is_tied and not _has_own_head(model))
    config.pop(_OWN_FILE_NAME, None)
    if names.has_rules(model):
        config = configs.with_older_keys(model.config, config)
    if (config.get("quantization_config") or {}).get("quant_method") == "bitsandbytes":  # whose weights were unpacked
        del config["quantization_config"]
    form = folders.PICKLED if is_fastnlps(config) else folders.SAFETENSORS
    files = {form.name: conversion.to_disk(model, tensors), folders.CONFIG: config}
    return files if generation_config is None else files | {folders.GENERATION_CONFIG: generation_config}


def _has_own_head(model: Any) -> bool:
    """Whether its head is not its embedding, though its config says so, as that of every T5 does."""
    if model is None or not getattr(model.config, "is_encoder_decoder", False):
        return False
    head = model.get_output_embeddings()
    is_said = getattr(model.config, "tie_word_embeddings", False)
    return bool(
        is_said and hasattr(head, "weight") and head.weight is not model.get_decoder().get_input_embeddings().weight
    )


def _corrected(config: dict[str, Any], dtype: torch.dtype, *, is_tied: bool) -> dict[str, Any]:
    """A config, and those within it, as they hold for the written weights. An adapter on one of two unties them."""
    inner = {key: value for key, value in config.items() if isinstance(value, dict) and "model_type" in value}
    inner = {key: _corrected(value, dtype, is_tied=is_tied) for key, value in inner.items()}
    return with_dtype(config | inner, dtype) | ({} if is_tied else {"tie_word_embeddings": False})


def cast(tensors: Mapping[str, Lazy], dtype: torch.dtype | None) -> dict[str, Lazy]:
    """The tensors, with the floats among them written in this type. Tied ones stay one object."""
    floats = {lazy for lazy in tensors.values() if lazy.dtype.is_floating_point}
    floats -= {tensors[key] for keys in quantized.scale_keys(tensors).values() for key in keys}
    casts = {lazy: dataclasses.replace(lazy, dtype=dtype or lazy.dtype) for lazy in floats}
    return {key: casts.get(lazy, lazy) for key, lazy in tensors.items()}


def rounded_at_random(files: FileContents) -> FileContents:
    """The files with each 16-bit weight rounded up or down at random, so that it is right on average.

    Fine-tuning moves most weights by less than half a step of bf16, and rounding to the nearest would undo that.
    """

    def fetch(lazy: Lazy, seed: int) -> torch.Tensor:
        exact = lazy.fetch().detach().to(CPU, torch.float32)
        nearest = exact.to(lazy.dtype)
        error = exact - nearest
        other = torch.nextafter(nearest, (error.sign() * torch.inf).to(lazy.dtype))
        chance = error / (other.float() - nearest)  # NaN where it is exact, or too large for the type
        draws = torch.rand(exact.shape, generator=torch.Generator().manual_seed(seed))
        return torch.where(draws < chance, other, nearest).where(nearest.isfinite(), exact)

    def rounded(content: dict[str, Any]) -> dict[str, Any]:
        halves = [each for each in content.values() if isinstance(each, Lazy) and each.dtype in _PRECISIONS]
        new = {id(z): dataclasses.replace(z, fetch=functools.partial(fetch, z, at)) for at, z in enumerate(halves)}
        return {key: new.get(id(value), value) for key, value in content.items()}

    return {name: rounded(content) if isinstance(content, dict) else content for name, content in files.items()}


def tensors_of(files: FileContents) -> Iterator[torch.Tensor]:
    """Fetch each tensor in the files."""
    for content in files.values():
        yield from (each.fetch() for each in content.values() if isinstance(each, Lazy))


def chunks_of(name: str, content: Any) -> Iterator[bytes | memoryview]:
    """The bytes of one of the `FileContents`. An overflow is raised last, as all ranks must fetch every tensor."""
    if isinstance(content, bytes) or name.endswith(".json"):
        yield content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        return
    too_large = []

    def checked(key: str, lazy: Lazy) -> torch.Tensor:
        values = lazy.fetch()
        narrow = values.to(lazy.dtype)
        if not torch.equal(narrow.isinf(), values.isinf()):
            too_large.append(key)
        return narrow

    halves = {lazy: key for key, lazy in content.items() if lazy.dtype == torch.float16}
    guarded = {lazy: dataclasses.replace(lazy, fetch=functools.partial(checked, k, lazy)) for lazy, k in halves.items()}
    tensors = {key: guarded.get(lazy, lazy) for key, lazy in content.items()}
    yield from torch_file_chunks(tensors) if name == folders.PICKLED.name else safetensors_chunks(tensors)
    if too_large:
        raise CheckpointError(f"{too_large[0]} has values too large for fp16. Choose bf16 or fp32.")
