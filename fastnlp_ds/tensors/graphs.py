"""Helpers for autograd's and torch.compile's graphs."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from fastnlp_ds.overrides import F


def saving_hooks() -> Any:
    """The innermost hooks on saved tensors, or None. Each running checkpoint that is not reentrant has its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def uncompiled(function: F) -> F:
    """Keep a function, and all that it calls, out of torch.compile's graphs."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True, slots=True)
class SavedTensor:
    """A tensor that is kept for backward, with the version at which it was saved."""

    tensor: torch.Tensor
    version: int

    def value(self) -> torch.Tensor:
        if self.tensor._version != self.version:  # autograd leaves this check to whoever hooks its saved tensors
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that backward needs has been modified by an inplace "
                f"operation since the forward pass. Change a copy, or change it after backward."
            )
        return self.tensor


@contextmanager
def without_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Take one torch function mode off the stack for a block, and leave the others on it."""
    stack = _get_current_function_mode_stack()
    above = stack[stack.index(mode) :] if mode in stack else []
    _replace_modes(above, above[1:])
    try:
        yield
    finally:
        _replace_modes(above[1:], above)


def _replace_modes(old: list[TorchFunctionMode], new: list[TorchFunctionMode]) -> None:
    for _ in old:
        _pop_mode()
    for mode in new:
        _push_mode(mode)


def nodes_behind(roots: Iterable[torch.Tensor]) -> dict[Any, None]:
    """The nodes that a backward pass from these tensors would run, as an ordered set."""
    found: dict[Any, None] = {}
    waiting: list[Any] = [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
