"""Stage 2 copies offloaded gradients more than it needs to.

It keeps a second buffer on the host, and at the step sends each gradient up to the card for its norm, and down again.
It also waits for the card before each one that it sends down.
"""

from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides


def offload_gradients_once(zero: Any) -> None:
    """Accumulate them in the masters' own gradients.

    A 16-bit sum that later micro-batches will fetch stays in 16 bits, in the first half of its place. So whatever reads
    that place must first wait for the copies, and then call `zero.widen_sum`.
    """
    accumulate = zero.async_accumulate_grad_in_cpu_via_gpu
    narrow: dict[nn.Parameter, torch.dtype] = {}
    under_way: set[nn.Parameter] = set()

    def on_host(parameter: nn.Parameter) -> torch.Tensor:
        group, _, offset, numel = zero.grad_position[zero.get_param_id(parameter)]
        place: torch.Tensor = zero.single_partition_of_fp32_groups[group].grad.view(-1)[offset : offset + numel]
        return place.view(narrow[parameter])[:numel] if parameter in narrow else place

    def send_down(parameter: nn.Parameter) -> None:
        if zero.get_param_id(parameter) not in zero._offload_accumulated_param_ids:
            dtype = zero.get_param_gradient_attribute(parameter).dtype
            if zero.gradient_accumulation_steps == 1 or dtype.itemsize >= zero.master_weights_and_grads_dtype.itemsize:
                zero.async_inplace_copy_grad_to_fp32_buffer_from_gpu(parameter)
                under_way.add(parameter)
                return
            narrow[parameter] = dtype
        if parameter in under_way:  # a pass sends each once, so one wait serves for all that the last one has sent
            zero._wait_for_offload_copies()
            under_way.clear()
        with overrides.own_attribute(zero, "_wait_for_offload_copies", lambda: None):
            accumulate(parameter)
        under_way.add(parameter)

    def widen_sum(parameter: nn.Parameter) -> None:
        if parameter in narrow:
            values = on_host(parameter).clone()
            del narrow[parameter]
            on_host(parameter).copy_(values)

    def publish(parameter: nn.Parameter) -> None:
        zero._wait_for_offload_copies()
        under_way.clear()
        widen_sum(parameter)

    overrides.call_before(
        zero, "async_inplace_copy_grad_to_fp32_buffer_from_gpu", lambda parameter: narrow.pop(parameter, None)
    )
    zero._get_cpu_offload_accumulator_slice = on_host
    zero._publish_host_accumulated_grad = publish
    zero.async_accumulate_grad_in_cpu_via_gpu = send_down
    zero.widen_sum = widen_sum
