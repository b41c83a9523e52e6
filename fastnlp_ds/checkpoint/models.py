"""A model's weights alone: one ordinary state dict out, and any of the usual files in."""

import io
import json
import os
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from ..accelerator import CPU
from ..distributed import collectives
from ..training.runtime import Runtime
from ..zero.block_state import InMemory
from . import manifest
from .background import Background
from .contents import Contents
from .load import Opened, Verified
from .manifest import CheckpointError

Target = str | os.PathLike[str] | IO[bytes]
_PARTIAL = "fastnlp_ds.trainable_only"  # a key of the state dict's `_metadata`, which `load_state_dict` passes over
_MODEL_FILES = (manifest.MODEL_FILE, "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def save_model(runtime: Runtime, target: Target, *, trainable_only: bool) -> None:
    """Write the whole state dict. Rank 0 writes a path, and every rank fills its own buffer. Collective."""
    if collectives.alone() and runtime.mesh.size > 1:
        raise CheckpointError("The weights are spread over the ranks, so every rank must call save_model.")
    runtime.check_edits()
    contents = Contents(runtime)
    keeps = runtime.mesh.rank == 0 or not isinstance(target, str | os.PathLike)
    wanted = runtime.zero.state.whole_weights(lambda parameter: parameter.requires_grad or not trainable_only)
    weights = {parameter: whole.to(CPU, copy=True) for parameter, whole in wanted if keeps}
    for placeholder, table in contents.tables.items():
        if placeholder.requires_grad or not trainable_only:
            weights[placeholder] = table.whole(keep=keeps)
    state: Any = OrderedDict()
    for key, value in contents.state_dict.items() if keeps else []:
        if key not in contents.others and value in weights:
            state[key] = weights[value]
        elif key in contents.others:
            state[key] = value.detach().to(CPU, copy=True) if isinstance(value, torch.Tensor) else value
    state._metadata = {**getattr(contents.state_dict, "_metadata", {}), _PARTIAL: {"value": trainable_only}}
    collectives.together(lambda: _write(state, target) if keeps else None)


def _write(state: dict[str, Any], target: Target) -> None:
    if not isinstance(target, str | os.PathLike):
        torch.save(state, target)
        target.truncate()
        return
    path = Path(target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise manifest.cannot_write(path, error) from error
    with manifest.replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch's own complaint about the short write hides the cause
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_model(runtime: Runtime, origin: Target, *, strict: bool, trainable_only: bool) -> None:
    """Load weights from a file, a folder or a buffer. Collective."""
    Background.of(runtime.job).wait()
    contents = Contents(runtime)
    place = collectives.together(lambda: _locate(Path(origin))) if isinstance(origin, str | os.PathLike) else origin
    opened = None
    if isinstance(place, Path) and (place / manifest.NAME).is_file():
        opened = Opened(runtime, Verified(runtime, place, trainable_only=trainable_only))

    def checked() -> dict[str, Any]:
        state = opened.weights() if opened else _read(place, runtime.model)
        partial = (opened and trainable_only) or getattr(state, "_metadata", {}).get(_PARTIAL, {}).get("value")
        source = {key: InMemory(value) if isinstance(value, torch.Tensor) else value for key, value in state.items()}
        part = contents.transformers_part()
        if part and source.keys().isdisjoint(contents.state_dict):  # as `fastnlp-ds export` writes it
            source = {part[0] + key: value for key, value in source.items()}
        complete = strict and not (partial and source.keys() <= contents.state_dict.keys())
        contents.check(source, place if isinstance(place, Path) else "The buffer", strict=complete)
        return source

    contents.load(collectives.together(checked))


def _locate(path: Path) -> Path:
    """The Trainer appends fastNLP's file name to whatever it was given, so a miss is looked up one level higher."""
    if path.name == manifest.MODEL_FILE and not path.exists():
        path = path.parent
    if path.is_file() or (path / manifest.NAME).is_file() or (path / "latest").is_file():
        return path
    for name in (*_MODEL_FILES, manifest.STOCK_CHECKPOINT):
        if (path / name).exists():
            return path / name
    if path.is_dir():
        raise CheckpointError(f"{path} holds no model: none of {', '.join(_MODEL_FILES)} or {manifest.NAME} is there.")
    raise FileNotFoundError(f"There is no model at {path}: the path does not exist.")


def _read(place: Path | IO[bytes], model: torch.nn.Module) -> dict[str, Any]:
    try:
        if not isinstance(place, Path):
            return _read_buffer(place, model)
        if place.is_dir():
            return _read_stock_checkpoint(place)
        if place.name.endswith(".index.json"):
            files = sorted(set(json.loads(place.read_bytes())["weight_map"].values()))
            return {key: value for file in files for key, value in _read(place.parent / file, model).items()}
        with open(place, "rb") as file:
            head = file.read(9)
        return safetensors.torch.load_file(place) if _is_safetensors(head) else _torch_load(str(place), model, head)
    except CheckpointError:
        raise
    except Exception as error:
        cause = "it is truncated, or is no state dict"
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "loading it would run its code. Load it yourself if you trust it, and save its state_dict()"
        raise CheckpointError(f"Cannot read {place}: {cause} ({str(error).splitlines()[-1:]}).") from error


def _is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{"


def _read_buffer(buffer: IO[bytes], model: torch.nn.Module) -> dict[str, Any]:
    data = buffer.read()
    if not data:  # it was just written, and not rewound
        buffer.seek(0)
        data = buffer.read()
    return safetensors.torch.load(data) if _is_safetensors(data) else _torch_load(io.BytesIO(data), model, b"")


def _torch_load(source: str | IO[bytes], model: torch.nn.Module, head: bytes) -> dict[str, Any]:
    """The state dict in a file of torch's. A file is named by a string, as torch_npu 2.9.0 maps no Path."""
    # fastNLP's plain driver pickles the whole model by default. The live model's own classes are safe to rebuild.
    with torch.serialization.safe_globals(list({type(module) for module in model.modules()})):
        loaded = torch.load(source, map_location=CPU, weights_only=True, mmap=head.startswith(b"PK"))
    state: dict[str, Any] = loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded
    if not isinstance(state, dict):
        raise TypeError(f"it holds a {type(state).__name__}")
    return state


def _read_stock_checkpoint(folder: Path) -> dict[str, Any]:
    """What fastNLP's own DeepSpeed driver saved. These files are pickles, as DeepSpeed wrote them."""
    tagged = folder / (folder / "latest").read_text().strip()
    whole = tagged / "mp_rank_00_model_states.pt"
    state = torch.load(whole, map_location=CPU, weights_only=False)["module"] if whole.exists() else {}
    if any(tagged.glob("*zero_pp_rank_*_optim_states.pt")):
        state |= get_fp32_state_dict_from_zero_checkpoint(str(folder))
    wrapped = all(key.startswith("model.") for key in state)
    return {key.removeprefix("model.") if wrapped else key: value for key, value in state.items()}
