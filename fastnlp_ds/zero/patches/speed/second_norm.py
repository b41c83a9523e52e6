"""At stages 1 to 3, a step looks for an overflow and takes a norm in float64, gradient by gradient, and waits for both.

One norm tells both, and ours has been taken by then.
"""

from typing import Any

import torch
from deepspeed import get_accelerator

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer


def use_known_norm(zero: Any, inner: InnerOptimizer) -> None:
    """Have DeepSpeed's optimizer go by the norm of the update that `inner` is making."""

    def scaled_norm() -> torch.Tensor:
        return torch.tensor(inner.norm * zero.loss_scale, device=CPU)

    def skip(*_: Any) -> None:
        """Stands for the same work on each offloaded gradient."""

    zero.has_overflow = lambda *_, **__: inner.overflow
    if hasattr(zero, "scaled_global_norm"):
        zero.check_grad_overflow = True
        zero.scaled_global_norm = scaled_norm
        zero.set_norm_for_param_grad_in_gpu = skip
        zero.update_offload_overflow_tracker = skip
    else:
        zero._get_norm_groups = lambda: [scaled_norm()]
        zero._constant_buffered_norm2 = skip
        if zero.offload_optimizer:
            _hand_over_on_host(zero)


def _hand_over_on_host(zero: Any) -> None:
    """Stage 3 sends offloaded gradients up for their norms, and down to the masters. Only the norm waits for that."""
    original = zero._offload_grad_partitions_at_boundary
    buffers = zero.grad_partitions_flat_buffers.values()
    is_on_host = not zero.swap_optimizer and all(buffer.device.type == CPU for buffer in buffers)

    def hand_over(parameters: list[Any]) -> None:
        if is_on_host:
            with overrides.own_attribute(get_accelerator(), "on_accelerator", lambda _: True):
                original(parameters)
        else:
            original(parameters)
            get_accelerator().synchronize()

    zero._offload_grad_partitions_at_boundary = hand_over
