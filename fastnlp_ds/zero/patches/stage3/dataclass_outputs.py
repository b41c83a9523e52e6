"""Stage 3 gathers a module's weights for backward when it reaches its outputs, and finds none in a dataclass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero import (
    parameter_offload,
)
from deepspeed.runtime.zero import utils as zero_utils

from fastnlp_ds.tensors import map_tensors


def is_record(value: Any) -> bool:
    """Whether this is a dataclass instance, in which DeepSpeed finds no tensors."""
    return dataclasses.is_dataclass(value) and not isinstance(value, dict | type)


def see_into_dataclasses() -> None:
    """Have it look there too."""
    original = zero_utils.apply_to_tensors_only

    def apply(function: Callable[[torch.Tensor], torch.Tensor], value: Any, warning_msg_fn: Any = None) -> Any:
        return map_tensors(value, function) if is_record(value) else original(function, value, warning_msg_fn)

    zero_utils.apply_to_tensors_only = parameter_offload.apply_to_tensors_only = apply
