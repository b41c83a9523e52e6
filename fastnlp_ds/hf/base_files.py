"""Whether the files that an adapter names as its base still hold the model that it was trained on."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from fastnlp_ds.hf.adapters import changes_the_base
from fastnlp_ds.hf.models import adapters_of, base_of

_NUM_COMPARED = 8  # enough for each kind of layer in a block


def weights_to_compare(model: Any) -> dict[str, torch.Tensor]:
    """The first frozen floats under an adapter's layers, by their names in the base."""
    if any(changes_the_base(getattr(config, "init_lora_weights", None)) for config in adapters_of(model).values()):
        return {}
    found = {
        name.replace(".base_layer", ""): weight
        for name, weight in base_of(model).named_parameters()
        if name.endswith(".base_layer.weight") and weight.is_floating_point() and not weight.requires_grad
    }
    return dict(list(found.items())[:_NUM_COMPARED])


def differs(base: str, name: str, weight: torch.Tensor) -> bool:
    """Whether a model's files on this host have other values for a weight, beyond the rounding of loading it."""
    from transformers.utils.hub import cached_file

    with contextlib.suppress(Exception):  # they are elsewhere, or of another form
        config = Path(str(cached_file(base, "config.json", local_files_only=True)))
        for path in config.parent.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                if name in file.keys() and (saved := file.get_tensor(name)).shape == weight.shape:  # noqa: SIM118
                    loaded = (saved.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
                    return not any(torch.equal(each, weight.float().cpu()) for each in loaded)
    return False
