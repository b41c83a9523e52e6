"""Stage 3 reduces a leaf module's gradients too early if no positional input needs one, and never if it returns a dict.

The step then fails, or gets zeros or the last step's gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastnlp_ds.tensors import map_tensors, on_raw
from fastnlp_ds.zero.patches.stage3.second_gradient import empty_buckets


def reduce_leaves_last(zero: Any) -> None:
    """Reduce a leaf module's gradients once it has them all."""
    handles = zero._leaf_module_hooks
    zero._leaf_module_hooks = []
    for module, handle in zip(zero.leaf_parameters, handles, strict=True):
        anchor = _Anchor(zero, handle.hooks_dict_ref()[handle.id])
        handle.remove()
        zero._leaf_module_hooks += [
            module.register_forward_pre_hook(anchor.drop),
            module.register_forward_hook(anchor.tie),
        ]


class _Anchor:
    """A node that is older than all of a module's own. Autograd takes the youngest first, so it takes this last."""

    def __init__(self, zero: Any, reduce: Callable[[nn.Module, None, None], None]) -> None:
        self._zero = zero
        self._reduce = reduce
        self._node: torch.Tensor | None = None
        self._chunk: object = None

    def drop(self, module: nn.Module, inputs: Any) -> None:
        """A module that is called again before backward keeps its first node. Each chunk of rows has its own."""
        gathering = getattr(next(module.parameters()), "ds_gathering", None)
        chunk = gathering and gathering.chunk
        if chunk is not None and chunk is not self._chunk:
            self._node = None
        self._chunk = chunk

        @on_raw
        def reached(_: torch.Tensor) -> None:
            self._node = None
            self._reduce(module, None, None)
            if chunk is not None:  # the next chunk may reach an expert on some ranks alone
                empty_buckets(self._zero)

        is_on_trial = gathering and gathering.is_on_trial  # which has no backward pass
        if self._node is None and torch.is_grad_enabled() and not is_on_trial:
            self._node = next(module.parameters()).new_zeros((), dtype=torch.float32, requires_grad=True).clone()
            self._node.register_hook(reached)

    def tie(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        tied: Callable[..., torch.Tensor] = _Tie.apply
        return map_tensors(output, lambda t: tied(t, self._node) if t.requires_grad and self._node is not None else t)


class _Tie(torch.autograd.Function):
    """Passes an output through, and makes the anchor's node a dependency of its gradient."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, node: torch.Tensor) -> torch.Tensor:
        ctx.zero = node.detach()
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, ctx.zero
