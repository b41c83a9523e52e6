"""Finding the Transformers models within a user's, and what they say of themselves."""

import importlib
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages

_VERSION_IN_FASTNLP = "4.11.3"


def outermost(module: nn.Module, is_wanted: Callable[[Any], bool], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The key prefix and module of each wanted one that lies within no other."""
    if is_wanted(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from outermost(child, is_wanted, f"{prefix}{name}.")


def is_transformers(module: Any) -> bool:
    """Whether it is a model of Transformers, or of the copy of that in fastNLP."""
    return hasattr(type(module), "base_model_prefix") and hasattr(module, "config")


def is_fastnlps(config: dict[str, Any]) -> bool:
    """Whether a `saved_config` is from the copy in fastNLP, which is of Transformers 4.11 and reads no safetensors."""
    return config.get("transformers_version") == _VERSION_IN_FASTNLP


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A `saved_config` that names the type of the weights beside it."""
    return config | {"torch_dtype" if is_fastnlps(config) else "dtype": str(dtype).removeprefix("torch.")}


def is_pretrained(module: Any) -> bool:
    """Whether it can be saved for `from_pretrained`, as those and peft's wrappers can."""
    return hasattr(type(module), "from_pretrained") and hasattr(type(module), "save_pretrained")


def transformers_models(module: nn.Module) -> list[Any]:
    """Each Transformers model that lies within no other, also under peft."""
    return list(dict.fromkeys(model for _, model in outermost(module, is_transformers)))


def sole_model(root: nn.Module) -> tuple[str, Any] | None:
    """The key prefix and module of a Transformers model without adapters that holds all of `root`'s parameters."""
    count = len(list(root.parameters()))
    for prefix, model in outermost(root, lambda module: bool(adapters_of(module)) or is_pretrained(module)):
        if len(list(model.parameters())) == count and hasattr(model, "config") and not adapters_of(model):
            return prefix, model
    return None


def base_of(model: Any) -> Any:
    """The Transformers model under peft's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapters_of(model: Any) -> dict[str, Any]:
    """The configs of a model's peft adapters, by name."""
    return getattr(model, "peft_config", None) or {}


def has_adapters(module: nn.Module) -> bool:
    """Whether any model within has some."""
    return any(adapters_of(model) for _, model in outermost(module, is_pretrained))


def arguments_of(model: Any) -> set[str]:
    """The names that a model's forward takes."""
    return set(inspect.signature(base_of(model).forward).parameters) - {"kwargs"}


def is_causal(model: Any) -> bool:
    """Whether it is a decoder alone, which predicts each next token."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def reads_one_text(model: Any) -> bool:
    """Whether it says that it runs on `input_ids` alone. Those of the copy in fastNLP do not say."""
    return getattr(model, "main_input_name", None) == "input_ids" and not model.config.is_encoder_decoder


def why_place_matters(model: Any) -> str | None:
    """What in a model goes by a token's place in the row, and not by its position. A few tokens would not show it."""
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):  # as in Llama 4
        return "its layers scale attention by a token's place in the row"
    if any(getattr(config, "alora_invocation_tokens", None) for config in adapters_of(model).values()):
        return "an activated LoRA goes by a token's place in the row"
    return None


def layers_of(model: Any) -> tuple[nn.Module, nn.ModuleList] | None:
    """The module that runs a model's layers, and the list of those."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for owner in (*model.get_decoder().modules(), *model.base_model.modules()):
        for child in owner.children():
            if type(child) is nn.ModuleList and len(child) == count:
                return owner, child
    return None


def asks_for(name: str, config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a Transformers model, or else its config, switches an option on."""
    return bool(getattr(config, name, False) if kwargs.get(name) is None else kwargs[name])


def width_of(model: Any) -> int:
    """The size of a token's state."""
    return int(getattr(model.config.get_text_config(), "hidden_size", 1))


def computing_dtype(model: Any, device: torch.device) -> torch.dtype:
    """The type of a model's products at this moment."""
    is_cast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else next(model.parameters()).dtype


def padding_token(model: Any) -> int:
    """The token to pad with. Any would do, as it is masked, but some models count positions by this one."""
    token = getattr(model.config.get_text_config(), "pad_token_id", None)
    return token if isinstance(token, int) and token >= 0 else 0


def saved_config(model: Any) -> dict[str, Any]:
    """The content of a model's config.json."""
    return dict(json.loads(model.config.to_json_string()), architectures=[type(model).__name__])


def saved_generation_config(model: Any) -> dict[str, Any] | None:
    """The content of a model's generation_config.json, if it has one."""
    config = getattr(model, "generation_config", None)
    return dict(json.loads(config.to_json_string())) if config is not None and model.can_generate() else None


def tied_keys(model: Any) -> dict[str, str] | None:
    """For each weight that Transformers ties as it loads the model, the one that it is tied to."""
    return getattr(model, "all_tied_weights_keys", None)


def kept_in_fp32(root: nn.Module, precision: str) -> set[nn.Parameter]:
    """The parameters that Transformers leaves in fp32 as it loads the models within `root` in "fp16" or "bf16"."""
    kept = set[nn.Parameter]()
    for model in transformers_models(root):
        kept.update(parameter for name, parameter in model.named_parameters() if stays_in_fp32(model, name, precision))
    return kept


def stays_in_fp32(model: Any, name: str, precision: str) -> bool:
    """The same of one of a Transformers model's tensors."""
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if precision == "fp16" else [])]
    return any(re.search(each.replace("*", ".*"), name) for kind in lists for each in getattr(model, kind, None) or ())


def save_own_code(model: Any, folder: Path) -> None:
    """Copy the Python files of a model that is not part of Transformers, if it is one."""
    if getattr(model, "_auto_class", None) is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder)


def without_weights(name: str) -> Any:
    """The model that a Hugging Face name or folder describes, on the meta device."""
    messages.require("transformers", "Planning for a Hugging Face model", extra="lm")
    transformers = importlib.import_module("transformers")

    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read the config of {name!r}: {str(error).splitlines()[0]} Check the name, or give a number of "
            f"parameters such as 7B."
        ) from None
    kinds = [getattr(transformers, kind) for kind in config.architectures or [] if hasattr(transformers, kind)]
    with torch.device("meta"):
        return kinds[0](config) if kinds else transformers.AutoModel.from_config(config)
