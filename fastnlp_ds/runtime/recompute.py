"""Activation checkpointing for any model: chosen blocks keep only their inputs, and run again during backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import messages
from ..data import randomness


def find_blocks(model: nn.Module, wanted: bool | Sequence[type | str]) -> list[nn.Module]:
    """The outermost modules of the wanted classes. For True, the model's repeated layers."""
    if not wanted:
        return []
    if wanted is True:
        blocks = list(_repeated_layers(model))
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


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """A layer has modules inside. Recomputing a lone Linear would save nothing, as its input is all that it keeps."""
    children = list(module.children())
    layers = [
        c for c in children if any(True for _ in c.children()) and not isinstance(c, nn.ModuleList | nn.ModuleDict)
    ]
    kinds = [type(layer) for layer in layers] if isinstance(module, nn.ModuleList | nn.Sequential) else []
    for child in children:
        if child in layers and (kinds.count(type(child)) > 1 or (kinds and len(children) == 1)):
            yield child
        else:
            yield from _repeated_layers(child)


def apply(block: nn.Module, device: torch.device) -> Callable[[], None]:
    """Returns the function that undoes it. The block's class and state dict stay as they are."""
    own = {key: value for key, value in vars(block).items() if key == "forward"}
    vars(block)["forward"] = _Recomputed(block, block.forward, device)

    def undo() -> None:
        del vars(block)["forward"]
        vars(block).update(own)

    return undo


class _Recomputed:
    """An object rather than a closure, so that a copy of the model calls its own block."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], device: torch.device) -> None:
        self._block, self.__wrapped__, self._device = block, forward, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caches = [value for value in (*args, *kwargs.values()) if _is_cache(value)]
        if not torch.is_grad_enabled() or any(cache.get_seq_length() for cache in caches):
            return self.__wrapped__(*args, **kwargs)
        # A Transformers model makes an empty cache even in training, and a second run would add to it again.
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
        forward = functools.partial(self.__wrapped__, *args, **kwargs)
        return checkpoint(forward, use_reentrant=False, preserve_rng_state=False, context_fn=self._contexts)

    def _contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        statistics = [
            buffer
            for module in self._block.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        return nullcontext(), _SecondRun(randomness.capture(self._device), statistics, self._device)


def _is_cache(value: Any) -> bool:
    return type(value).__module__.startswith("transformers.") and hasattr(value, "get_seq_length")


class _SecondRun(AbstractContextManager[None]):
    """Draws the first run's random numbers, and leaves no trace. A retained graph enters it more than once."""

    def __init__(self, random: randomness.RandomState, statistics: list[torch.Tensor], device: torch.device) -> None:
        self._random, self._statistics, self._device = random, statistics, device

    def __enter__(self) -> None:
        self._later = randomness.capture(self._device), [buffer.clone() for buffer in self._statistics]
        randomness.restore(self._random, self._device)

    def __exit__(self, *_: object) -> None:
        randomness.restore(self._later[0], self._device)
        for buffer, value in zip(self._statistics, self._later[1], strict=True):
            buffer.data.copy_(value)
