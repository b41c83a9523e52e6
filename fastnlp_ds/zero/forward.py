"""Calling any method of the user's model through the engine, whose hooks only see `forward`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import deepspeed
from fastNLP.core.drivers.torch_driver.utils import _DeepSpeedWrappingModel
from torch import nn

from fastnlp_ds.zero.patches.stage3 import dataclass_outputs

Call = Callable[[Any], Any]


def user_model(model: nn.Module) -> nn.Module:
    """The user's own module, out of any engine around it."""
    model = model.module if isinstance(model, deepspeed.DeepSpeedEngine) else model
    return model.model if isinstance(model, _DeepSpeedWrappingModel) else model


def call_through(engine: Any, call: Call, batch: Any) -> Any:
    """Run `call(batch)` as the forward of the engine's module."""
    outputs: Any = None

    def forward(batch: Any) -> Any:
        nonlocal outputs
        outputs = call(batch)
        # DeepSpeed finds the tensors that start backward in dicts and lists alone, and returns replacements for them.
        if dataclass_outputs.is_record(outputs):
            return {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
        return outputs

    if isinstance(engine.module, _DeepSpeedWrappingModel):
        result = engine(batch, fastnlp_fn=forward, fastnlp_signature_fn=None, wo_auto_param_call=True)
    else:
        result = _call_unwrapped(engine, forward, batch)
    if dataclass_outputs.is_record(outputs):
        for name, value in result.items():
            object.__setattr__(outputs, name, value)
        return outputs
    return result


def _call_unwrapped(engine: Any, forward: Call, batch: Any) -> Any:
    """An engine that the user built holds the model itself, so its `forward` is replaced for this one call."""
    attributes = vars(engine.module)
    own = {key: attributes[key] for key in ("forward", "_call_impl") if key in attributes}

    def restore() -> None:
        for key in ("forward", "_call_impl"):
            attributes.pop(key, None)
        attributes.update(own)

    def once(batch: Any) -> Any:
        restore()
        attributes["_call_impl"] = engine.module.forward  # `self(x)` in train_step must not run the hooks again
        return forward(batch)

    attributes["forward"] = once
    try:
        return engine(batch)
    finally:
        restore()
