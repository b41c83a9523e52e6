"""A checkpoint seen from outside a job: its description, and its weights as one safetensors file."""

import json
import math
from datetime import datetime
from pathlib import Path

import torch

from . import manifest
from .manifest import CheckpointError
from .tensors import Lazy, Store, Stored, safetensors_chunks


def describe(folder: Path) -> dict[str, str]:
    """Verifies every byte first."""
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


def export(folder: Path, out: Path, dtype: torch.dtype | None) -> list[Path]:
    """Write the weights, one tensor in memory at a time, and the config of a Transformers model. Returns the files."""
    content = manifest.read_verified(folder)
    file = out if out.suffix == ".safetensors" else out / "model.safetensors"
    transformers = content["transformers"] or {"prefix": "", "config": None}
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

    tensors = {name.removeprefix(transformers["prefix"]): lazy(tensor) for name, tensor in stored.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    with manifest.replacing(file) as target:
        for chunk in safetensors_chunks(tensors):
            target.write(chunk)
    if transformers["config"] is None or file == out:
        return [file]
    config = transformers["config"] | {"dtype": str(dtype or torch.float32).removeprefix("torch.")}
    with manifest.replacing(out / "config.json") as target:
        target.write(json.dumps(config, indent=2).encode())
    return [file, out / "config.json"]
