"""A checkpoint seen from outside a job: its description, and its weights as `from_pretrained` opens them."""

import contextlib
import math
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest, verification
from fastnlp_ds.checkpoint.format.tensors import Lazy, Store, Stored
from fastnlp_ds.checkpoint.models import folders, pretrained
from fastnlp_ds.hf import adapters
from fastnlp_ds.hf.models import is_fastnlps, with_dtype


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


def export(folder: Path, out: Path, dtype: torch.dtype | None, *, adapter_only: bool = False) -> list[Path]:
    """Write the weights, one tensor in memory at a time, with any config and LoRA adapters. Returns the files."""
    content = verification.read_verified(folder)
    stored = Store(folder, content).under("model/")
    stored |= {alias: stored[name] for alias, name in content["aliases"].items()}

    def lazy(tensor: Stored) -> Lazy:
        wanted = dtype if dtype is not None and tensor.dtype.is_floating_point else tensor.dtype

        def fetch() -> torch.Tensor:
            values = tensor.read(0, math.prod(tensor.shape))
            cast = values.to(wanted)
            if wanted == torch.float16 and not torch.equal(cast.isinf(), values.isinf()):
                raise CheckpointError(f"{tensor.key} has values too large for fp16. Export as bf16 or fp32.")
            return cast

        return Lazy(wanted, tensor.shape, fetch)

    transformers = content["transformers"] or {"prefix": "", "config": None, "alone": False}
    tied = _tied_on_loading(content, stored)
    wanted = [name for name in stored if name.startswith(transformers["prefix"]) or not transformers["alone"]]
    weights = {name.removeprefix(transformers["prefix"]): lazy(stored[name]) for name in wanted if name not in tied}
    files: pretrained.FileContents = {} if adapter_only else {"model.safetensors": weights}
    if transformers["config"] is not None and not adapter_only:
        files["config.json"] = with_dtype(transformers["config"], dtype or torch.float32)
        files["config.json"].pop(pretrained.OWN_FILE_NAME, None)
        if transformers["generation_config"] is not None:
            files["generation_config.json"] = transformers["generation_config"]
        if is_fastnlps(transformers["config"]):
            lazies = {stored[name].key: lazy(stored[name]) for name in wanted}
            named = {name.removeprefix(transformers["prefix"]): lazies[stored[name].key] for name in wanted}
            files[folders.PICKLED.name] = named
    for name, adapter in content["adapters"].items():
        own = Path(adapters.folder_of(name))
        files[str(own / adapters.FILE)] = {key: lazy(stored[saved]) for key, saved in adapter["tensors"].items()}
        files[str(own / adapters.CONFIG)] = adapter["config"]
    if not files:
        raise CheckpointError(
            f"{folder} describes no LoRA adapter. If its model has one, load it into a Trainer and call "
            f"trainer.driver.save_pretrained."
        )
    folder = out
    written = files
    if out.suffix == ".safetensors":
        folder = out.parent
        written = {out.name: next(iter(files.values()))}
    chunks = {name: pretrained.chunks_of(name, each) for name, each in written.items()}
    if folder != out and out.name not in (folders.SAFETENSORS.name, folders.ADAPTER.name):
        folders.put(folder, chunks)  # no reader of the folder takes a file of this name
        return [out]
    for form in (folders.SAFETENSORS, folders.ADAPTER):
        if form.name in written and form.config not in written:
            _check_kept_config(folder, form, written[form.name], files.get(str(form.config)))
    write = folders.Write(folder, written, torch.nn.Module())
    for form in write.others:
        write.compare(form, ((tensor.whole(), _is_trained(content, tensor)) for tensor in stored.values()))
    write.check()
    folders.put(folder, chunks)
    write.finish()
    return [folder / name for name in written]


def _is_trained(content: manifest.Manifest, tensor: Stored) -> bool:
    return not manifest.is_frozen(content["tensors"][tensor.key]["pieces"][0]["file"])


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


def _tied_on_loading(content: manifest.Manifest, stored: dict[str, Stored]) -> list[str]:
    """The names that Transformers ties to others as it loads, unless it finds them in the file."""
    transformers = content["transformers"]
    aliases = content["aliases"]
    if not transformers:
        return []
    if (tied := transformers["tied"]) is None:  # not recorded, so go by the usual case
        config = transformers["config"]
        rows = (config.get("vocab_size"),) if config.get("tie_word_embeddings", True) else None
        return [alias for alias in aliases if stored[alias].shape[:1] == rows]
    pairs = [(transformers["prefix"] + target, transformers["prefix"] + source) for target, source in tied.items()]
    same = [(t, s) for t, s in pairs if t != s and t in stored and s in stored and stored[t].key == stored[s].key]
    return [target for target, source in same if source not in dict(same)]
