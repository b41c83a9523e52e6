"""Stages 1 and 2 reduce a gradient in place if no bucket can hold it, although another may have the same memory."""

from typing import Any

import torch

from fastnlp_ds import overrides
from fastnlp_ds.tensors import is_aliased


def copy_shared_gradients(zero: Any) -> None:
    """Copy such a gradient first."""

    def unshare(parameter: torch.Tensor, _group: int) -> None:
        gradient = parameter.grad
        if gradient is not None and gradient.numel() > zero.reduce_bucket_size and is_aliased(gradient):
            parameter.grad = gradient.clone()

    overrides.call_before(zero, "reduce_independent_p_g_buckets_and_remove_grads", unshare)
