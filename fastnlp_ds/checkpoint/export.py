"""A checkpoint seen from outside a job: its description, and its weights as one safetensors file."""

import math
from datetime import datetime
from pathlib import Path

import torch

from . import adapters, manifest, pretrained
from .manifest import CheckpointError
from .tensors import Lazy, Store, Stored


def describe(folder: Path) -> dict[str, str]:
    """Verify every byte of a checkpoint, and return its summary by topic."""
    content = manifest.read_verified(folder)
    run, weights = content["run"], Store(folder, content).under("model/")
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
    content = manifest.read_verified(folder)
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

    transformers, tied = content["transformers"] or {"prefix": "", "config": None}, _tied_on_loading(content, stored)
    wanted = [name for name in stored if name.startswith(transformers["prefix"]) or not transformers.get("alone")]
    weights = {name.removeprefix(transformers["prefix"]): lazy(stored[name]) for name in wanted if name not in tied}
    files: pretrained.Files = {} if adapter_only else {"model.safetensors": weights}
    if transformers["config"] is not None and not adapter_only:
        files["config.json"] = transformers["config"] | {"dtype": str(dtype or torch.float32).removeprefix("torch.")}
        if "generation_config" in transformers:
            files["generation_config.json"] = transformers["generation_config"]
    for name, adapter in content.get("adapters", {}).items():
        own = Path(adapters.folder_of(name))
        files[str(own / adapters.FILE)] = {key: lazy(stored[saved]) for key, saved in adapter["tensors"].items()}
        files[str(own / adapters.CONFIG)] = adapter["config"]
    if not files:
        raise CheckpointError(
            f"{folder} describes no LoRA adapter. If its model has one, load it into a Trainer and call "
            f"trainer.driver.save_pretrained."
        )
    if out.suffix == ".safetensors":
        out, files = out.parent, {out.name: next(iter(files.values()))}
    pretrained.check_folder(out, files)
    for name, each in files.items():
        pretrained.write(out / name, pretrained.chunks_of(name, each))
    return [out / name for name in files]


def _tied_on_loading(content: manifest.Manifest, stored: dict[str, Stored]) -> list[str]:
    """The names that Transformers ties to others as it loads, unless it finds them in the file."""
    transformers, aliases = content["transformers"], content["aliases"]
    if not transformers:
        return []
    if (tied := transformers.get("tied")) is None:  # not recorded, so go by the usual case
        config = transformers["config"]
        rows = (config.get("vocab_size"),) if config.get("tie_word_embeddings", True) else None
        return [alias for alias in aliases if stored[alias].shape[:1] == rows]
    pairs = [(transformers["prefix"] + target, transformers["prefix"] + source) for target, source in tied.items()]
    same = [(t, s) for t, s in pairs if t != s and t in stored and s in stored and stored[t].key == stored[s].key]
    return [target for target, source in same if source not in dict(same)]
