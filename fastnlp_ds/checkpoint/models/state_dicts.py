"""A model's weights alone: one ordinary state dict out, and any of the usual files in."""

import functools
import io
import os
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from deepspeed.utils import zero_to_fp32
from torch.nn.modules.module import _IncompatibleKeys

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.errors import CheckpointError, writing
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.checkpoint.load import Opened, Verified
from fastnlp_ds.checkpoint.models import conversion, folders, pickles, pretrained
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.files import atomic
from fastnlp_ds.hf import adapters, names, quantized
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.copies import copy_with_weights
from fastnlp_ds.zero.layout import layout_of

Target = str | os.PathLike[str] | IO[bytes]
_PARTIAL = "fastnlp_ds.trainable_only"  # a key of the state dict's `_metadata`, which `load_state_dict` passes over
_MODEL_FILES = [name for form in folders.MODELS for name in form.entries]


def save_model(runtime: Runtime, target: Target, *, trainable_only: bool) -> None:
    """Write the whole state dict. Rank 0 writes a path, and every rank fills its own buffer. Collective."""
    if collectives.alone() and runtime.mesh.size > 1:
        raise CheckpointError("The weights are spread over the ranks, so every rank must call save_model.")
    runtime.check_edits()
    write = None
    if isinstance(target, str | os.PathLike) and Path(target).name in _MODEL_FILES:
        write = pretrained.plan_write(runtime, Path(target).parent, [Path(target).name])
    contents = Contents(runtime)
    keeps = runtime.mesh.rank == 0 or not isinstance(target, str | os.PathLike)
    parts = (each for each in runtime.model.modules() if getattr(type(each), "is_saved_with_trained", False))
    also = {parameter for part in parts for parameter in part.parameters()}
    wanted = runtime.state.whole_weights(lambda p: p.requires_grad or not trainable_only or p in also, keep=keeps)
    weights = {p: whole.to(CPU, copy=layout_of(p).is_in_engine) for p, whole in wanted if keeps}
    scales = {key for keys in quantized.scale_keys(contents.others).values() for key in keys if trainable_only}
    state: Any = OrderedDict()
    for key, value in contents.state_dict.items():
        if key not in contents.others and value in weights:
            state[key] = weights[value]
        elif key in contents.others and keeps and key not in scales:
            state[key] = value.detach().to(CPU, copy=True) if isinstance(value, torch.Tensor) else value
    state._metadata = {**getattr(contents.state_dict, "_metadata", {}), _PARTIAL: {"value": trainable_only}}

    def finish() -> None:
        if keeps:
            _write(state, target)
        if write:
            write.finish()

    collectives.together(finish)


def _write(state: dict[str, Any], target: Target) -> None:
    if not isinstance(target, str | os.PathLike):
        torch.save(state, target)
        target.truncate()
        return
    path = Path(target)
    folders.make_folder_of(path)
    with writing(path), atomic.replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch's own complaint about the short write hides the cause
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_model(runtime: Runtime, origin: Target, *, strict: bool, trainable_only: bool) -> _IncompatibleKeys:
    """Load weights from a file, a folder or a buffer, and return what `load_state_dict` would. Collective."""
    Background.of(runtime.job).wait()
    contents = Contents(runtime)
    place = collectives.together(lambda: _locate(Path(origin))) if isinstance(origin, str | os.PathLike) else origin
    name = place if isinstance(place, Path) else "The buffer"
    opened = None
    if isinstance(place, Path) and (place / manifest.NAME).is_file():
        opened = Opened(runtime, Verified(runtime, place, trainable_only=trainable_only))

    def checked() -> tuple[dict[str, Any], str, bool]:
        state = opened.fitted(contents) if opened else _read(place, runtime.model)
        modules = getattr(state, "_metadata", {})
        partial = (opened and trainable_only) or modules.get(_PARTIAL, {}).get("value")
        if isinstance(place, Path) and place.name.startswith("adapter_model."):
            state = _under_live_names(runtime, state, place)
            partial = True
        source, prefix = _as_the_model_has_it(contents, state)
        if not opened:
            source = contents.fitted(source, modules, "")
        contents.check(source, name, strict=strict and not (partial and source.keys() <= contents.state_dict.keys()))
        if isinstance(place, Path) and place.name in (*folders.SAFETENSORS.entries, *folders.PICKLED.entries):
            _check_ties(contents, source, place)
        return source, prefix, bool(partial)

    source, prefix, partial = collectives.together(checked)
    contents.load(source)
    missing, unknown = contents.unmatched(source)
    result = _IncompatibleKeys(missing, [key.removeprefix(prefix) for key in unknown])
    _log_unloaded(contents, name, result, partial=partial)
    return result


def _check_ties(contents: Contents, source: dict[str, Any], file: Path) -> None:
    """Raise if a folder has two weights where the model has one. `from_pretrained` would untie them."""
    for alias, name in contents.aliases.items():
        if alias in source and name in source and not torch.equal(source[alias].fetch(), source[name].fetch()):
            raise CheckpointError(
                f"{file} has different values for {alias} and {name}, which are one weight in this model. Open it with "
                f"from_pretrained before you make the Trainer. Nothing was loaded."
            )


def _as_the_model_has_it(contents: Contents, state: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """A file's tensors under the live model's names and in its layouts, and the prefix that they have gained."""
    live = {names.without_wrappers(key): key for key in contents.state_dict}
    source = {names.without_wrappers(key): Lazy.of(v) if isinstance(v, torch.Tensor) else v for key, v in state.items()}
    prefix, model = contents.transformers_part() or ("", None)
    prefix = names.without_wrappers(prefix)
    inner = source  # if the file is that of the Transformers model, as a folder for from_pretrained has it
    if model is not None and names.has_rules(model) and all(isinstance(value, Lazy) for value in source.values()):
        inner = conversion.from_disk(names.unwrap(copy_with_weights(model, pretrained.placeholder_for)), source)
    gain = len(live.keys() & {prefix + key for key in inner}) - len(live.keys() & source.keys())
    if gain > 0 or not prefix:
        source = {prefix + key: value for key, value in inner.items()}
    else:
        prefix = ""
    return {live.get(key, key): value for key, value in source.items()}, prefix


def _log_unloaded(contents: Contents, origin: object, result: _IncompatibleKeys, *, partial: bool) -> None:
    """A `partial` file is meant to lack the frozen parameters and an adapter the buffers, so those are no news."""
    trained = {name for parameter, name in contents.names.items() if parameter.requires_grad}
    if missing := [key for key in result.missing_keys if key in trained or not partial]:
        messages.warn(f"{origin} lacks {messages.some(missing)}, which keep the values that they had.")
    if result.unexpected_keys:
        messages.warn(f"{origin} has {messages.some(result.unexpected_keys)}, which the model lacks. They are unused.")


def _locate(path: Path) -> Path:
    """The Trainer appends fastNLP's file name to whatever it was given, so a miss is looked up one level higher."""
    if path.name == manifest.MODEL_FILE and not path.exists():
        path = path.parent
    if path.is_file():
        return path
    found = [path / name for name in _MODEL_FILES if (path / name).exists()]
    if is_outdated := folders.has_outdated_checkpoint(path):
        found += [file for file in sorted(path.glob(f"*/{adapters.FILE}")) if file.parent.name != folders.SUPERSEDED]
    if (path / manifest.NAME).is_file():
        is_ours = any(path.glob(manifest.DATA_FOLDER))
        has_newer = is_outdated or path / manifest.MODEL_FILE in found
        if not found or (is_ours and not has_newer):
            return path
    if found:
        return found[0]
    if (path / "latest").is_file():
        return path
    if (path / manifest.STOCK_CHECKPOINT).exists():
        return path / manifest.STOCK_CHECKPOINT
    named = [file for file in sorted(path.glob(f"*/{adapters.FILE}")) if file.parent.name != folders.SUPERSEDED]
    if named:
        raise CheckpointError(
            f"{path} holds named adapters. Load each folder: {messages.some(f.parent for f in named)}."
        )
    if path.is_dir():
        files = ", ".join(form.name for form in folders.MODELS)
        raise CheckpointError(f"{path} holds no model: none of {files} or {manifest.NAME} is there.")
    raise FileNotFoundError(f"There is no model at {path}: the path does not exist.")


def _read(place: Path | IO[bytes], model: torch.nn.Module) -> dict[str, Any]:
    try:
        if not isinstance(place, Path):
            return _read_buffer(place, model)
        if place.is_dir():
            return _read_stock_checkpoint(place, model)
        if place.name.endswith(".index.json"):
            files = folders.shards_of(place)
            return {key: value for file in files for key, value in _read(place.parent / file, model).items()}
        with open(place, "rb") as file:
            head = file.read(9)
        return safetensors.torch.load_file(place) if _is_safetensors(head) else _read_pickle(place, model)
    except CheckpointError:
        raise
    except Exception as error:
        cause = str(error).splitlines()[-1:]
        raise CheckpointError(f"Cannot read {place}: it is truncated, or is no state dict ({cause}).") from error


def _is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{"


def _read_buffer(buffer: IO[bytes], model: torch.nn.Module) -> dict[str, Any]:
    data = buffer.read()
    if not data:  # it was just written, and not rewound
        buffer.seek(0)
        data = buffer.read()
    return safetensors.torch.load(data) if _is_safetensors(data) else _read_pickle(io.BytesIO(data), model)


def _read_pickle(source: Path | IO[bytes], model: torch.nn.Module) -> dict[str, Any]:
    state = pickles.state_dict_in(source, model)
    for key, value in state.items():
        if not isinstance(key, str):
            raise TypeError(f"its key {key!r} is no name")
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise TypeError(f"{key} was saved from the meta device, without values")
    return state


def _read_stock_checkpoint(folder: Path, model: torch.nn.Module) -> dict[str, Any]:
    """What fastNLP's own DeepSpeed driver saved. These files are pickles, as DeepSpeed wrote them."""
    tagged = folder / (folder / "latest").read_text().strip()
    whole = tagged / "mp_rank_00_model_states.pt"
    load = functools.partial(pickles.load_with_stand_ins, model=model, map_location=CPU)
    state = load(whole)["module"] if whole.exists() else {}
    if any(tagged.glob("*zero_pp_rank_*_optim_states.pt")):
        with pickles.as_torch_load_of(zero_to_fp32, load):
            state |= zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder))
    elif not whole.exists():
        raise CheckpointError(f"{folder / 'latest'} names {tagged}, which holds no weights.")
    pickles.check_real(state, folder)
    wrapped = all(key.startswith("model.") for key in state)
    return {key.removeprefix("model.") if wrapped else key: value for key, value in state.items()}


def _under_live_names(runtime: Runtime, state: dict[str, Any], file: Path) -> dict[str, Any]:
    """The tensors in the file of a LoRA adapter, by the names that the live model has for them."""
    described = pretrained.describe_adapters(runtime).get("adapters", {})
    adapter = described.get(file.parent.name) or described.get("default")
    if adapter is None:
        raise CheckpointError(
            f"{file} is an adapter, and the model has no LoRA adapter to take it. Open it with "
            f"PeftModel.from_pretrained before you make the Trainer. Nothing was loaded."
        )
    saved = folders.read_config(file.with_name(adapters.CONFIG))
    if differing := adapters.differences(saved, adapter["config"]):
        raise CheckpointError(
            f"{file} is an adapter with another {messages.some(differing)} than the model's. Open it with "
            f"PeftModel.from_pretrained before you make the Trainer. Nothing was loaded."
        )
    return {adapter["tensors"].get(names.without_wrappers(key), key): value for key, value in state.items()}
