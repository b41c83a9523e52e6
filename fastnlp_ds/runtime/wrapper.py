"""Calling any method of the user's model through the engine, whose hooks only see `forward`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero import utils as zero_utils
from fastNLP.core.drivers.torch_driver.utils import _DeepSpeedWrappingModel
from fastNLP.core.utils import auto_param_call
from torch import nn

from . import precision

Call = Callable[[Any], Any]


def bind(fn: Callable[..., Any], signature_fn: Callable[..., Any] | None, *, match_arguments: bool) -> Call:
    def call(batch: Any) -> Any:
        if match_arguments and isinstance(batch, dict):
            return auto_param_call(fn, batch, signature_fn=signature_fn)
        return fn(batch)

    return call


class Wrapper(_DeepSpeedWrappingModel):  # type: ignore[misc]
    """fastNLP's wrapper, casting to either 16-bit type on any device."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(model, fp16=False)
        self.input_dtype = dtype

    def forward(self, batch: Any, **kwargs: Any) -> Any:
        return super().forward(precision.cast_down(batch, self.input_dtype), **kwargs)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, dict | type)


@functools.cache
def see_into_dataclasses() -> None:
    """ZeRO-3 gathers a module's weights for backward when it reaches the module's outputs. DeepSpeed 0.20 does not
    find those in a dataclass, which is one of the two things that fastNLP lets a model return."""
    original = zero_utils.apply_to_tensors_only

    def apply(function: Callable[[torch.Tensor], torch.Tensor], value: Any, warning_msg_fn: Any = None) -> Any:
        return (
            precision.map_tensors(value, function) if _is_record(value) else original(function, value, warning_msg_fn)
        )

    zero_utils.apply_to_tensors_only = parameter_offload.apply_to_tensors_only = apply


def call_through(engine: Any, call: Call, batch: Any) -> Any:
    """Run `call(batch)` as the forward of the engine's module."""
    outputs: Any = None

    def forward(batch: Any) -> Any:
        nonlocal outputs
        outputs = call(batch)
        # DeepSpeed finds the tensors that start backward in dicts and lists alone, and returns replacements for them.
        if _is_record(outputs):
            return {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
        return outputs

    if isinstance(engine.module, Wrapper):
        result = engine(batch, fastnlp_fn=forward, fastnlp_signature_fn=None, wo_auto_param_call=True)
    else:
        result = _call_unwrapped(engine, forward, batch)
    if _is_record(outputs):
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
        return forward(precision.cast_down(batch, engine.get_data_types()[0]))

    attributes["forward"] = once
    try:
        return engine(batch)
    finally:
        restore()
