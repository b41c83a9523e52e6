"""The adapters of a peft model: which tensors are theirs, and the model with them merged into its weights."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import nn

from fastnlp_ds.hf.models import base_of
from fastnlp_ds.hf.names import without_wrappers

FILE = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
_NOT_SHOWN_BY_SHAPES = (
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "use_qalora"),
    *("trainable_token_indices", "alora_invocation_tokens", "layer_replication"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
PREFIX = "base_model.model."  # of the keys in its file


def folder_of(adapter: str) -> str:
    """Where peft looks for an adapter, within the model's folder."""
    return "" if adapter == "default" else adapter


def is_adapters(model: Any, name: str) -> bool:
    """Whether the parameter of this name came with an adapter."""
    return not model.peft_config.keys().isdisjoint(name.split("."))


def is_part_of_one(name: str) -> bool:
    """The same of any LoRA adapter, going by the name alone."""
    return any(part.startswith(("lora_", "modules_to_save", "trainable_tokens_")) for part in name.split("."))


def changes_the_base(start: object) -> bool:
    """Whether this value of `init_lora_weights` moves a part of the base's weights into the adapter."""
    return str(start).lower().startswith(_CHANGE_THE_BASE)


def differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The settings of two adapters' configs that would make the same tensors another function."""
    found = [key for key in _NOT_SHOWN_BY_SHAPES if key in one and one[key] != other.get(key)]
    starts = [config.get("init_lora_weights") for config in (one, other)]
    if "init_lora_weights" in one and starts[0] != starts[1] and any(map(changes_the_base, starts)):
        found.append("init_lora_weights")
    return found


def config_of(model: Any, adapter: str) -> dict[str, Any]:
    """The content of an adapter's config file."""
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    base = base_of(model)
    config["base_model_name_or_path"] = config["base_model_name_or_path"] or getattr(base, "name_or_path", "") or None
    if config["task_type"] is None:
        config["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return dict(json.loads(json.dumps(config, default=sorted)))


def tensors_of(model: Any, adapter: str, trained: Collection[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The content of an adapter's file. Weights of the base model that were trained or resized are part of it."""
    import peft

    state = model.state_dict(keep_vars=True)
    changed = {*trained, *_resized(base_of(model))}
    with_embeddings = _targets_embeddings(model, model.peft_config[adapter])
    tensors = peft.get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=with_embeddings)
    changed -= set(tensors.values())
    tensors |= {key: v for key, v in state.items() if v in changed and not is_adapters(model, key)}
    prefix = "" if isinstance(model, peft.PeftModel) else PREFIX
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _targets_embeddings(model: Any, config: Any) -> bool:
    """Whether peft would save the embeddings for being adapted. Left to decide, it would also ask the Hub."""
    from peft.utils.other import EMBEDDING_LAYER_NAMES

    targets = getattr(config, "target_modules", None) or ()
    if config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None) is not None:
        return False
    if isinstance(targets, str):
        paths = (path for path, _ in base_of(model).named_modules() if re.fullmatch(without_wrappers(targets), path))
        targets = [path.rpartition(".")[2] for path in paths]
    return not set(targets).isdisjoint(EMBEDDING_LAYER_NAMES)


def unwrapped_config(config: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """An adapter's config for a model without torch.compile's wrappers. `keys` are those in the adapter's file."""
    plain = {key: value if key == "base_model_name_or_path" else _unwrapped(value) for key, value in config.items()}
    layers = {without_wrappers(key).removeprefix(PREFIX).partition(".lora_")[0] for key in keys if ".lora_" in key}
    if plain.get("target_modules") != config.get("target_modules") and layers and not config.get("target_parameters"):
        plain["target_modules"] = sorted(layers)  # without the wrapper's name, a target may match more layers
    return dict(plain)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_wrappers(key): _unwrapped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unwrapped(each) for each in value]
    return without_wrappers(value) if isinstance(value, str) else value


def _resized(base: Any) -> list[torch.Tensor]:
    """The embeddings, if the vocabulary is not that of the files from which the model was loaded."""
    with contextlib.suppress(OSError, ValueError):
        if getattr(base, "name_or_path", ""):
            saved = type(base.config).from_pretrained(base.name_or_path, local_files_only=True).get_text_config()
            if getattr(saved, "vocab_size", None) != getattr(base.config.get_text_config(), "vocab_size", None):
                layers = base.get_input_embeddings(), base.get_output_embeddings()
                return [weight for layer in layers if layer is not None for weight in layer.parameters()]
    return []


def take_out(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """Put the plain layers back into a copy of a model. Returns, by its path, the adapter layer that each replaces."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    taken: dict[str, nn.Module] = {}
    child: Any
    for name, child in list(module.named_children()):
        if isinstance(child, ModulesToSaveWrapper):
            kept = [each for each in child.active_adapters if each in child.modules_to_save]
            child = child.modules_to_save[kept[0]] if kept else child.original_module
        if isinstance(child, TrainableTokensWrapper):
            child = child.token_adapter
        if isinstance(child, BaseTunerLayer):
            taken[f"{path}{name}."] = cast(nn.Module, child)
            child = child.get_base_layer()
        else:
            taken |= take_out(child, f"{path}{name}.")
        module._modules[name] = child
    return taken


def merge(copy: Any, name: str) -> torch.Tensor:
    """Merge the active adapters into a copy of an adapter layer, and return one tensor of the plain layer within."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    with torch.no_grad():
        for each in list(copy.modules()):
            if isinstance(each, BaseTunerLayer) and not each.merged:
                each.merge()
    tensor: torch.Tensor = copy.get_base_layer().state_dict()[name]
    return tensor
