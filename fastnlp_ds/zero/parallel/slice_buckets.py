"""Ending the buckets of stages 1 and 2 at the same gradients on ranks whose slices differ in size.

DeepSpeed ends a bucket when it is full on this rank. Such ranks would then crash or hang as they reduce the weights
that they share.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.parameters import is_slice


def end_buckets_alike(zero: Any, capacity: int) -> None:
    """End a bucket of `capacity` elements as if each slice had the size of its whole, which all ranks agree on."""
    layouts = [layout_of(parameter) for group in zero.bit16_groups for parameter in group if is_slice(parameter)]
    wholes = {each.parameter: each.shape.numel() for each in layouts if not each.is_exchanged}  # experts' are equal
    counts = Counter[torch.dtype]()

    def end_if_full(parameter: nn.Parameter, _group: int) -> None:
        if zero.get_gradient_for_reduction(parameter) is None:
            return
        dtype = zero.get_param_comm_dtype(parameter)
        bucket = zero.ipg_buckets[dtype]
        numel = wholes.get(parameter, parameter.numel())
        if bucket.params and counts[dtype] + numel > capacity:
            zero.reduce_ipg_grads(dtype)
            if len(bucket.buffer) == 2:  # one is filled while the other is reduced
                bucket.index = 1 - bucket.index
        counts[dtype] = counts[dtype] + numel if bucket.params else numel

    if wholes:
        overrides.call_before(zero, "reduce_independent_p_g_buckets_and_remove_grads", end_if_full)
