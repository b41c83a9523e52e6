"""Stage 3 replaces torch's `linear` everywhere, by an autograd function that `__torch_function__` does not see."""

from typing import Any

import torch
from deepspeed.runtime.zero import (
    partition_parameters,
)
from torch import nn

from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.zero.parameters import ShardedParameter


def limit_own_linear() -> None:
    """Use its own only for weights that it holds gathered."""
    own = partition_parameters.zero3_linear_wrap

    def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if torch.compiler.is_compiling():
            return torch._C._nn.linear(input, weight, bias)
        is_held = "ds_id" in vars(weight) and not (
            isinstance(weight, ShardedParameter) or isinstance(bias, ShardedParameter) or in_user_code()
        )
        return (own if is_held else torch._C._nn.linear)(input, weight, bias)

    partition_parameters.zero3_linear_wrap = linear
    if nn.functional.linear is own:
        nn.functional.linear = linear
