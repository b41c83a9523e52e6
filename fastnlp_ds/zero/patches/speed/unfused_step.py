"""In 16 bits, stage 0 checks, widens, unscales and copies back each parameter by itself, and waits for every one."""

from typing import Any

import torch

from fastnlp_ds.devices import foreach
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer

_BLOCK_NUMEL = 2**24  # a larger block would seldom fit where the activations have been
_ALIGNMENT = 128  # elements, as an allocator's. One tensor that is out of line slows a kernel for all


def step_all_at_once(zero: Any, inner: InnerOptimizer) -> None:
    """Replace the step of DeepSpeed's optimizer. It goes by the norm of the update that `inner` is making."""

    def step(closure: Any = None) -> bool:
        if inner.overflow:
            return bool(zero._skip_invalid_grad_norm())
        zero.overflow = False
        zero._global_grad_norm = inner.norm
        groups = [pair for pair in zip(zero.fp16_groups, zero.fp32_groups, strict=True) if pair[0]]
        for weights, masters in groups:
            gradients = _empty_like_each(masters)
            torch._foreach_copy_(gradients, [torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            if zero.loss_scale != 1:
                foreach.multiply(gradients, 1 / zero.loss_scale)
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad = gradient
        zero._update_scale(False)
        inner.step()
        for weights, masters in groups:
            for master in masters:
                master.grad = None
            with torch.no_grad():
                torch._foreach_copy_([weight.data for weight in weights], masters)
        return False

    zero.step = step


def _empty_like_each(masters: list[torch.Tensor]) -> list[torch.Tensor]:
    """New tensors of their shapes and strides, of which small ones share a block."""
    blocks: list[list[tuple[torch.Tensor, int]]] = []
    sizes: list[int] = []
    for master in masters:
        numel = master.numel()
        if not blocks or sizes[-1] + numel > _BLOCK_NUMEL:
            blocks.append([])
            sizes.append(0)
        blocks[-1].append((master, sizes[-1]))
        sizes[-1] += numel + -numel % _ALIGNMENT
    made = []
    for places, size in zip(blocks, sizes, strict=True):
        block = masters[0].new_empty(size)
        made += [block.as_strided(master.shape, master.stride(), offset) for master, offset in places]
    return made
