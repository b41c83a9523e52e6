"""A checkpoint seen from outside a job: its description, and its weights as `from_pretrained` opens them."""

import contextlib
import itertools
import math
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import verification
from fastnlp_ds.checkpoint.format.tensors import Lazy, Store
from fastnlp_ds.checkpoint.models import folders
from fastnlp_ds.checkpoint.models.model_files import chunks_of, tensors_of
from fastnlp_ds.checkpoint.models.saved_model import SavedModel
from fastnlp_ds.hf import stopping


def describe(folder: Path) -> dict[str, str]:
    """Verify every byte of a checkpoint, and return its summary by topic."""
    content = verification.read_verified(folder)
    run = content["run"]
    weights = Store(folder, content).under("model/")
    size = sum(entry["size"] for entry in content["files"].values())
    numel = sum(math.prod(tensor.shape) for tensor in weights.values())
    epoch = "" if run["epoch"] is None else f", {run['epoch']} whole epoch(s)"
    return {
        "checkpoint": str(folder),
        "format": f"version {content['version']}",
        "saved": datetime.fromtimestamp(content["saved_at_ns"] / 1e9).isoformat(" ", "seconds"),
        "saved by": f"{run['world_size']} rank(s), ZeRO stage {run['stage']}, {run['precision']}",
        "progress": f"{run['steps']} optimizer step(s){epoch}",
        "model": f"{run['model']}, {numel:,} values in {len(weights)} tensors",
        "optimizer": run["optimizer"] or "none",
        "files": f"{len(content['files'])}, {size / 2**20:,.1f} MiB, all verified",
    }


def export(
    folder: Path, out: Path, dtype: torch.dtype | None, *, adapter_only: bool = False, merge: bool = False
) -> list[Path]:
    """Write the weights, one tensor in memory at a time, with any config and LoRA adapters. Returns the files."""
    content = verification.read_verified(folder)
    saved = SavedModel(folder, content)
    if merge and not content["transformers"]:  # which is a model without an adapter
        files = saved.merged_files(dtype)
    elif adapter_only:
        files = saved.adapter_files(dtype)
    else:
        files = saved.whole_files(dtype)
    if not merge and (content["base"] or {}).get("stops_anew"):
        files[folders.GENERATION_CONFIG] = content["base"]["generation_config"]
        messages.warn(stopping.ADAPTER_DOES_NOT_STOP.format(folder=str(out)))
    if adapter_only and not all(each["config"]["base_model_name_or_path"] for each in content["adapters"].values()):
        messages.warn(f"No folder holds the base of the adapter in {folder}. For the whole model, pass --merge.")
    folder = out
    written = files
    if out.suffix == ".safetensors":
        folder = out.parent
        written = {out.name: next(iter(files.values()))}
    chunks = {name: chunks_of(name, each) for name, each in written.items()}
    if folder != out and out.name not in (folders.SAFETENSORS.name, folders.ADAPTER.name):
        folders.put(folder, chunks)  # no reader of the folder takes a file of this name
        return [out]
    for form in (folders.SAFETENSORS, folders.ADAPTER):
        if form.name in written and form.config not in written:
            _check_kept_config(folder, form, written[form.name], files.get(str(form.config)))
    write = folders.Write(folder, written, torch.nn.Module())
    for form in write.others:
        converted = ((tensor, False) for tensor in tensors_of(files if form.config else {}))
        is_merged = merge and form.config == folders.CONFIG  # the base weights alone would be another model
        write.compare(form, converted if is_merged else itertools.chain(converted, saved.weights()))
    write.check()
    folders.put(folder, chunks)
    write.finish()
    return [folder / name for name in written]


def _check_kept_config(folder: Path, form: folders.Form, weights: dict[str, Lazy], own: dict[str, Any] | None) -> None:
    """Raise if weights that are written without a config would lie beside that of another model.

    Without a config of their `own`, they must have the names and shapes of the weights that they replace.
    """
    if not form.has_config_in(folder):
        return
    if own is not None:
        fits = folders.read_config(folder / str(form.config)) == own
    else:
        replaced = _shapes_in(form.files_in(folder))
        fits = not form.files_in(folder) or replaced == {key: lazy.shape for key, lazy in weights.items()}
    if not fits:
        fix = "Choose another folder" if own is None else "Export to the folder itself, which writes the config too"
        raise CheckpointError(
            f"{folder} has the {form.config} of another model, which from_pretrained would mix with these weights. "
            f"{fix}. Nothing was written."
        )


def _shapes_in(files: list[Path]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        with contextlib.suppress(SafetensorError), safe_open(path, framework="pt") as file:  # one may be the index
            shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return shapes
