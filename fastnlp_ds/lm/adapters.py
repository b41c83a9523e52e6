"""What some of peft's adapters need: an input for each row, or hooks that last until a layer is recomputed."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.hf.adapters import changes_the_base
from fastnlp_ds.hf.models import adapters_of, base_of, padding_token
from fastnlp_ds.lm.packing import BY_ROW, Batch
from fastnlp_ds.tensors import raw
from fastnlp_ds.training.setup import activation_checkpointing

_TAKE_TASKS = ("POLY", "MULTITASK_PROMPT_TUNING")
_HOOKED_FOR_A_PASS = ("POLY", "XLORA")  # and an activated LoRA


def _is_of_kind(model: Any, kinds: tuple[str, ...]) -> bool:
    return any(config.peft_type in kinds for config in adapters_of(model).values())


def with_inputs_by_row(model: Any, batch: Batch, fields: dict[str, Any], *, repeats: int = 1) -> Batch:
    """The batch with the fields that peft takes for each row. If there are any, it is padded.

    :param repeats: how many consecutive documents each entry holds for.
    """
    inputs = {name: fields[name] for name in BY_ROW if fields.get(name) is not None}
    if "task_ids" in inputs and not _is_of_kind(model, _TAKE_TASKS):
        del inputs["task_ids"]
    if not inputs or base_of(model) is model:
        return batch
    for name, values in inputs.items():
        if name == "task_ids":
            inputs[name] = torch.as_tensor(values, device=batch.device).repeat_interleave(repeats)
        elif name == "input_type_mask":
            inputs[name] = nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in values], batch_first=True)
        else:
            inputs[name] = [value for value in values for _ in range(repeats)]
    if batch.lengths is not None:
        batch = batch.padded(padding_token(model), "left" if fields["labels"] is None else "right")
    return dataclasses.replace(batch, inputs=batch.inputs | inputs)


@contextmanager
def recomputing_with_hooks(model: Any, device: torch.device) -> Iterator[None]:
    """A block in which our checkpointing stands in for Transformers', if an adapter has hooks for one pass only.

    Transformers' recomputes a layer when those have gone. peft makes up for that only if backward follows each pass.
    """
    is_activated = any(getattr(config, "alora_invocation_tokens", None) for config in adapters_of(model).values())
    with ExitStack() as stack:
        for layer in model.modules() if is_activated or _is_of_kind(model, _HOOKED_FOR_A_PASS) else ():
            if hasattr(type(layer), "gradient_checkpointing") and layer.gradient_checkpointing:
                stack.enter_context(overrides.own_attribute(layer, "gradient_checkpointing", False))
                stack.enter_context(overrides.around_forward(layer, _run_directly, layer))
                if layer.training:
                    activation_checkpointing.apply(layer, device)
        yield


def _run_directly(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with overrides.own_attribute(layer, "gradient_checkpointing", False):  # also in backward
        return forward(*args, **kwargs)


def check_none_is_lost(model: Any) -> None:
    """Raise if a new adapter has taken the place of one that the model had, as `get_peft_model` lets it."""
    base = base_of(model)
    if base is model or not (getattr(base, "_hf_peft_config_loaded", False) or base_of(base) is not base):
        return
    layers = [base.get_submodule(name) for name in getattr(model.base_model, "targeted_module_names", ())]
    active = [m.lora_B[name].weight for m in layers for name in m.active_adapters if name in getattr(m, "lora_B", ())]
    with raw():
        has_values = any(weight.any() for weight in active)
    starts = [getattr(config, "init_lora_weights", None) for config in adapters_of(model).values()]
    is_loaded = has_values and not any(map(changes_the_base, starts))
    if layers and not is_loaded:
        raise ValueError(
            "get_peft_model has put a new adapter in place of the one that this model had, so training would start "
            "from the bare base. To go on from an adapter's folder, load its base model and call "
            "peft.PeftModel.from_pretrained(base, folder, is_trainable=True). For a new adapter on top, call "
            "merge_and_unload() on that first, and save the result with merge=True."
        )
