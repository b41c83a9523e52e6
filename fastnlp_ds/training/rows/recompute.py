"""Running a chunk of rows so that it keeps only its inputs, and runs again during backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from fastnlp_ds.devices import randomness

_LARGEST_CHANGING_BUFFER = 2**16  # statistics are vectors; larger buffers are masks and tables, too costly to copy


def run(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Return `forward(*args, **kwargs)`, and keep nothing for backward but the arguments.

    Backward calls `forward` again, with the random state, autocast and buffers of `module` that the first call had.
    Without gradients this is a plain call.

    :param forward: the module's forward, or a function that uses no trained weight but the module's. It enters any
        other context that it needs by itself, since none of the caller's is in place during backward. Any tensor that
        needs a gradient must come in as an argument, and go out as a result: alone, or within tuples, lists, mappings
        or dataclasses. It must be given no cache of keys and values.

    At stages 2 and 3, all ranks must make the same number of calls, and send a gradient into each, if only zeros.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    call = RepeatableCall(module, forward, args, kwargs, device)
    on_device = torch.empty(0, device=device)  # tells torch whose autocast to restore
    return checkpoint(lambda _: call(), on_device, use_reentrant=False, preserve_rng_state=False)


class RepeatableCall:
    """One call of a block. Run again, it sees the inputs, buffers and random state that it saw, and leaves no trace."""

    def __init__(
        self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, device: torch.device
    ) -> None:
        self._block = block
        self._forward = forward
        self._device = device
        self._given: Any = args, kwargs
        self._leaves, self._structure = tree_flatten(self._given)  # the caller may go on to change a list
        self._versions = self._count_edits()
        self._random = randomness.capture(device)
        self._buffers = [
            (module._buffers, name, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= _LARGEST_CHANGING_BUFFER
        ]

    def _count_edits(self) -> list[int]:
        return [leaf._version for leaf in self._leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]

    def __call__(self) -> Any:
        if self._given is not None:
            args, kwargs = self._given
            self._given = None
            return self._forward(*args, **kwargs)
        if self._count_edits() != self._versions:
            raise RuntimeError(
                f"An input of {type(self._block).__name__} was changed in place, so activation_checkpointing cannot "
                f"run it again. Write `h = h + block(h)` for `h += block(h)`, and begin the block with inplace=False."
            )
        args, kwargs = tree_unflatten(self._leaves, self._structure)
        current = [table[name] for table, name, _ in self._buffers]
        try:
            for table, name, earlier in self._buffers:
                table[name] = earlier.clone()
            with randomness.preserved(self._device):
                randomness.restore(self._random, self._device)
                return self._forward(*args, **kwargs)
        finally:
            for (table, name, _), buffer in zip(self._buffers, current, strict=True):
                table[name] = buffer
