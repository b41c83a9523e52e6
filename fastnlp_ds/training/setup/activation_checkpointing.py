"""Activation checkpointing for any model: chosen blocks keep only their inputs, and run again during backward."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.hf.caches import check_caches, without_caches
from fastnlp_ds.tensors import uncompiled
from fastnlp_ds.training.rows.recompute import RepeatableCall

_NUM_TILES = 4


def find_blocks(model: nn.Module, wanted: bool | Sequence[type | str]) -> list[nn.Module]:
    """The outermost modules of the wanted classes. For True, the model's repeated layers."""
    if not wanted:
        return []
    if wanted is True:
        blocks = list(repeated_layers(model))
        if not blocks:
            raise ValueError(
                "activation_checkpointing=True looks for layers of one class in a ModuleList or Sequential, and this "
                "model has none. Name the classes to recompute: activation_checkpointing=[MyBlock]."
            )
        return list(dict.fromkeys(blocks))
    for kind in wanted:
        if not any(_is(module, kind) for module in model.modules()):
            name = getattr(kind, "__name__", kind)
            hint = messages.suggestion(name, sorted({type(module).__name__ for module in model.modules()}))
            raise ValueError(f"activation_checkpointing names {name}, and the model has no such module. {hint}")
    return list(dict.fromkeys(_outermost(model, wanted)))


def _is(module: nn.Module, kind: type | str) -> bool:
    return type(module).__name__ == kind if isinstance(kind, str) else isinstance(module, kind)


def _outermost(module: nn.Module, kinds: Sequence[type | str]) -> Iterator[nn.Module]:
    if any(_is(module, kind) for kind in kinds):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, kinds)


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that stand in a list with others of their class.

    A layer has modules inside. Recomputing a lone Linear would save nothing, as its input is all that it keeps.
    """
    children = list(module.children())
    layers = [
        c for c in children if any(True for _ in c.children()) and not isinstance(c, nn.ModuleList | nn.ModuleDict)
    ]
    kinds = [type(layer) for layer in layers] if isinstance(module, nn.ModuleList | nn.Sequential) else []
    for child in children:
        if child in layers and (kinds.count(type(child)) > 1 or (kinds and len(children) == 1)):
            yield child
        else:
            yield from repeated_layers(child)


def apply(block: nn.Module, device: torch.device) -> None:
    """Have a block recomputed. Its class and state dict stay the same."""
    _Recomputed(block, device)


def tile_mlp(layer: nn.Module, device: torch.device) -> None:
    """Have a Transformers layer's dense MLP run, and run again, on a part of the tokens at a time."""
    mlp = getattr(layer, "mlp", None)
    if mlp is not None and type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts"):
        _Recomputed(mlp, device)
        _Tiled(mlp)


class _Recomputed(overrides.Forward):
    """A block's checkpointed forward."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        super().__init__(block)
        self._device = device

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_caches(self.module, args, kwargs, "Run it under torch.no_grad(), or without activation_checkpointing.")
        # A second run would add to a cache again.
        if not torch.is_grad_enabled() or (given := without_caches(self.module, args, kwargs)) is None:
            return self.__wrapped__(*args, **kwargs)
        return RepeatableCall(self.module, self.__wrapped__, *given, self._device).run()


class _Tiled(overrides.Forward):
    """A forward that takes the tokens in tiles. Their number is fixed, since at stage 3 all ranks must keep step."""

    @uncompiled
    def __call__(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not torch.is_grad_enabled():
            return self.__wrapped__(states, *args, **kwargs)
        return torch.cat([self.__wrapped__(tile) for tile in states.tensor_split(_NUM_TILES, -2)], -2)
