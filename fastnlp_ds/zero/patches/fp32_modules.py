"""Only stage 3 without offload keeps in fp32 the weights that a model lists for that, such as T5's `wo` in fp16.

Every stage has a buffer of weights for each parameter group, so a group of their own is most of what they need.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine, get_accelerator
from deepspeed.runtime.keep_in_fp32 import KEEP_IN_FP32_AUTO, keep_in_fp32_pattern, tensors_to_keep_in_fp32
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.config.presets import Config, strategy_of
from fastnlp_ds.config.resolve import DTYPES, precision_of


def listed_parameters(model: nn.Module, config: Config) -> set[nn.Parameter]:
    """The parameters that stay in fp32 in a 16-bit engine, by Transformers' lists or by the config's."""
    stated = config.get("data_types", {}).get("keep_in_fp32_modules", KEEP_IN_FP32_AUTO)
    pattern = keep_in_fp32_pattern(model, stated, DTYPES[precision_of(config)])
    found = tensors_to_keep_in_fp32(model, pattern) if pattern else []
    return {tensor for _, tensor, is_buffer in found if not is_buffer}


@contextmanager
def keeping_them(config: Config) -> Iterator[None]:
    """A block in which a new engine leaves them in fp32. None of its groups may mix the two types."""
    dtype = DTYPES[precision_of(config)]
    with ExitStack() as stack:
        stack.enter_context(overrides.attribute(DeepSpeedEngine, "_keeps_params_in_fp32", lambda _: True))
        # Stages 1 and 2 would take their type from the first weight, and for fp32 not scale the loss.
        Stage2.dtype = property(lambda _: dtype, lambda zero, _: vars(zero).update(dtype=dtype))
        stack.callback(delattr, Stage2, "dtype")
        if strategy_of(config).offload_param:
            stack.enter_context(overrides.attribute(Stage3, "_partition_dtypes", lambda _: [dtype]))
            stack.enter_context(overrides.attribute(Stage3, _ALLOCATE, _allocate_on_host))
        yield


_ALLOCATE = "_create_param_groups_fp16_flat_cpu_memory"
_allocate_in_16_bits = getattr(Stage3, _ALLOCATE)


def _allocate_on_host(zero: Any) -> None:
    """A group in fp32 stays in host memory even under NVMe, whose buffers have 16 bits."""
    _allocate_in_16_bits(zero)
    for index, group in enumerate(zero.trainable_param_groups):
        if any(parameter.dtype == torch.float32 for parameter in group["params"]):
            numel = sum(parameter.partition_numel() for parameter in group["params"])
            buffer = torch.empty(numel, dtype=torch.float32)
            zero.param_groups_fp16_flat_cpu_memory[index] = get_accelerator().pin_memory(buffer)
