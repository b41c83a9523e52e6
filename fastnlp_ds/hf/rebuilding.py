"""Describing a model for a checkpoint's manifest, and building it again from that, without values."""

import contextlib
import copy
import warnings
from typing import Any

import torch
from torch import nn

from fastnlp_ds.hf import configs, names
from fastnlp_ds.hf.models import saved_config, saved_generation_config, tied_keys

_LAYER_STATE = ("_active_adapter", "merged_adapters", "scaling")  # what a script can change, and a config does not say


def describe(model: Any) -> dict[str, Any]:
    """What it takes to write a Transformers model's files from its weights."""
    kinds = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    described = {"config": saved_config(model), "tied": tied_keys(model), "generation_config": None}
    with contextlib.suppress(AttributeError, TypeError):  # it is of another kind, or JSON cannot hold it
        described["generation_config"] = saved_generation_config(model)
    return described | {"class": next(kinds, None), "rules": names.describe_rules(model)}


def describe_files(name: str) -> dict[str, Any]:
    """The same from the files of a model that is on this host."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    described = {"config": config.to_diff_dict(), "tied": None, "generation_config": None, "class": None, "rules": None}
    with contextlib.suppress(OSError):
        generation = transformers.GenerationConfig.from_pretrained(name, local_files_only=True)
        described["generation_config"] = generation.to_diff_dict()
    return described


def build(described: dict[str, Any]) -> Any:
    """The described model on the meta device. Its class must be one of Transformers' own."""
    import transformers

    kind = getattr(transformers, described["class"] or described["config"]["architectures"][0])
    config = configs.parse(kind.config_class, described["config"])
    with torch.device("meta"):
        model = kind(config)
    names.restore_rules(model, described["rules"])
    return model


def describe_layers(base: nn.Module) -> dict[str, dict[str, Any]]:
    """By its path, which adapters each of peft's layers applies, and how strongly."""
    layers = {path: vars(module) for path, module in base.named_modules() if "_active_adapter" in vars(module)}
    return copy.deepcopy({path: {key: own[key] for key in _LAYER_STATE if key in own} for path, own in layers.items()})


def add_adapters(base: Any, adapters: dict[str, dict[str, Any]], layers: dict[str, dict[str, Any]]) -> None:
    """Put LoRA adapters into a model on the meta device. Unless `layers` say otherwise, the first is active."""
    import peft

    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")  # the run has had them
        for name, saved in reversed(adapters.items()):
            config = peft.PeftConfig.from_peft_type(**saved | {"init_lora_weights": True})
            peft.inject_adapter_in_model(config, base, name, low_cpu_mem_usage=True)
    for path, module in base.named_modules():
        if "_active_adapter" in vars(module):
            vars(module).update(layers.get(path, {"_active_adapter": list(adapters)[:1]}))
