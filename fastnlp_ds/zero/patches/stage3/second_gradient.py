"""Stage 3 fails when a parameter in its bucket gets another gradient, as from a second reentrant checkpoint."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastnlp_ds.tensors import raw


def reduce_before_second_gradient(zero: Any, parameters: Iterable[nn.Parameter]) -> list[RemovableHandle]:
    """Empty the bucket first."""

    def flush(parameter: nn.Parameter, _: torch.Tensor) -> None:
        with raw():
            for dtype, bucket in zero.ipg_buckets.items():
                if parameter.grad is not None and any(parameter is other for other in bucket.params):
                    zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)

    return [parameter.register_hook(functools.partial(flush, parameter)) for parameter in parameters]


def empty_buckets(zero: Any) -> None:
    """Reduce the gradients that are waiting. Collective."""
    with raw():
        for dtype in zero.ipg_buckets:
            zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)
