"""Keeping bitsandbytes' 4-bit weights in an engine, where they are frozen parameters of bytes.

Bytes are never cast or rounded, so the rest of the package needs to know nothing of them. Stage 3 shards them as it
does any weight. Every rank keeps the scales whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf import quantized


def leave_other_cards(model: nn.Module, device: torch.device) -> None:
    """Move a quantised model to the host if it is on another rank's card. `from_pretrained` puts it on the first."""
    places = {layer.weight.device for layer in quantized.layers_of(model).values()}
    if cards := [place for place in places if place.type not in (CPU, "meta") and place != device]:
        model.to(CPU)
        getattr(torch, cards[0].type).empty_cache()


def take_over(model: nn.Module, device: torch.device) -> list[Callable[[], None]]:
    """Make each packed weight one of bytes, with rank 0's scales. Returns the functions that undo it. Collective."""
    undo: list[Callable[[], None]] = []
    for layer in quantized.layers_of(model).values():
        weight = layer.weight.requires_grad_(False)  # bitsandbytes gives it no gradient
        if not weight.bnb_quantized:  # a layer that was built by hand is quantised by its first move
            weight.to(device)
        if getattr(weight.quant_state, "packing_format_for_cpu", False):  # as an evaluation leaves it on some CPUs
            layer.state_dict()  # which brings the usual order back
        undo.append(functools.partial(quantized.store_as, weight, weight.dtype))
        quantized.store_as(weight, torch.uint8)
        weight.quant_state.to(device)
        for tensor in quantized.scale_tensors(layer):
            tensor.copy_(collectives.from_rank_zero(tensor, device))
        # Its own `to` makes a new parameter, which DoRA would put in the place of the engine's.
        vars(weight)["to"] = functools.partial(torch.Tensor.to, weight)
    return undo


def replace_forwards(model: nn.Module, *, shards_weights: bool) -> None:
    """Give the 4-bit linear layers a forward that leaves their parameters as the engine has them."""
    for layer in quantized.layers_of(model).values():
        if type(layer).forward.__qualname__ == "Linear4bit.forward":
            overrides.put_innermost(layer, _ShardedLinear if shards_weights else _Linear)


class _Linear(overrides.Forward):
    """Linear4bit's forward. Its own casts the bias for good, and on some CPUs repacks the weight in an evaluation."""

    def __init__(self, module: nn.Module) -> None:
        from bitsandbytes import matmul_4bit

        super().__init__(module)
        self.matmul = matmul_4bit

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        layer = self.module
        inputs = x if layer.compute_dtype is None else x.to(layer.compute_dtype)
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return self.product(inputs, layer.weight, bias).to(x.dtype)

    def product(self, inputs: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
        return self.matmul(inputs, weight, weight.quant_state, bias=bias)  # type: ignore[no-any-return]


class _ShardedLinear(_Linear):
    """The same at stage 3. bitsandbytes keeps a view of the weight for backward, and so all that was gathered."""

    def product(self, inputs: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().product(inputs, weight, bias)
        return _Product.apply(inputs, bias, weight, self.matmul)  # type: ignore[no-any-return, no-untyped-call]


class _Product(torch.autograd.Function):
    """A product with a packed weight, which backward reads from the parameter again."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, bias: torch.Tensor | None, weight: Any, matmul: Any) -> Any:
        ctx.weight = weight
        return matmul(inputs, weight, weight.quant_state, bias=bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        from bitsandbytes.functional import dequantize_4bit

        of_inputs = None
        of_bias = None
        if ctx.needs_input_grad[0]:
            of_inputs = gradient @ dequantize_4bit(ctx.weight.detach(), ctx.weight.quant_state).to(gradient.dtype)
        if ctx.needs_input_grad[1]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_inputs, of_bias, None, None
