"""Where the hooks of DeepSpeed 0.20's stage 3 act at the wrong moment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import messages
from . import precision


def keep_for_backward(coordinator: Any) -> None:
    """A module's backward may start a recomputation, whose forward through that module would release its weights."""
    release = coordinator.release_sub_module

    def release_unless_needed(module: Any, forward: bool = False) -> None:
        if not forward or module.ds_id not in coordinator._PartitionedParameterCoordinator__active_backward_submodules:
            release(module, forward=forward)

    coordinator.release_sub_module = release_unless_needed


def reduce_leaves_last(zero: Any) -> None:
    """A leaf module's gradients are reduced from a full backward hook. That fires too early if no positional input
    needs a gradient, and never if the output is a dict. The step would get zeros, or the last step's gradients."""
    handles, zero._leaf_module_hooks = zero._leaf_module_hooks, []
    for module, handle in zip(zero.leaf_parameters, handles, strict=True):
        anchor = _Anchor(handle.hooks_dict_ref()[handle.id])
        handle.remove()
        zero._leaf_module_hooks += [
            module.register_forward_pre_hook(anchor.drop),
            module.register_forward_hook(anchor.tie),
        ]


def check_reduced(zero: Any, names: dict[nn.Parameter, str]) -> None:
    if late := [names[p] for held in zero.leaf_parameters.values() for p in held if p.grad is not None]:
        raise RuntimeError(
            f"{messages.some(late)} got a gradient from outside its leaf module or its MoE layer, which ZeRO stage 3 "
            f"would miss. Untie it, make a module that holds all its uses the leaf, or use 'deepspeed_stage_2'."
        )


class _Anchor:
    """A node that is older than all of a module's own. Autograd takes the youngest first, so it takes this last."""

    def __init__(self, reduce: Callable[[nn.Module, None, None], None]) -> None:
        self._reduce = reduce
        self._node: torch.Tensor | None = None

    def drop(self, module: nn.Module, inputs: Any) -> None:
        """A module that is called again before backward keeps its first node."""

        def reached(_: torch.Tensor) -> None:
            self._node = None
            self._reduce(module, None, None)

        if self._node is None and torch.is_grad_enabled():
            self._node = next(module.parameters()).new_zeros((), requires_grad=True).clone()
            self._node.register_hook(reached)

    def tie(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        tied: Callable[..., torch.Tensor] = _Tie.apply
        return precision.map_tensors(
            output, lambda t: tied(t, self._node) if t.requires_grad and self._node is not None else t
        )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, node: torch.Tensor) -> torch.Tensor:
        ctx.zero = node.detach()
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, ctx.zero
