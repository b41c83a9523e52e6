"""Padding a stack's outputs again, and noticing a gradient at the places that were never computed."""

import functools
from collections.abc import Callable

import torch

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.tensors import raw


@functools.lru_cache(maxsize=16)
def stand_in(width: int, size: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A state of about that `size`, with both signs. Zeros could hide from a maximum, and NaN would outlast a mask."""
    return (size * torch.arange(1, width + 1, dtype=torch.float32, device=device).square().sin()).to(dtype)


class Filling:
    """Fills the places that a stack has left out, and watches their gradient."""

    def __init__(self, size: float = 4.0) -> None:
        self._size = size
        self._flags: list[Callable[[], float]] = []

    def padded(self, states: torch.Tensor, places: torch.Tensor, left_out: torch.Tensor, num_rows: int) -> torch.Tensor:
        """[rows, tokens, width], with `states` at the flat `places`, and a stand-in at those `left_out`."""
        width = states.shape[-1]
        fill = stand_in(width, self._size, states.dtype, states.device)
        flat = fill.expand(len(places) + len(left_out), width).index_put((places,), states)
        if flat.grad_fn is not None and len(left_out):
            flat.grad_fn.register_prehook(functools.partial(self._check, left_out))
        return flat.view(num_rows, -1, width)

    def _check(self, left_out: torch.Tensor, gradients: tuple[torch.Tensor | None, ...]) -> None:
        """NaN is no sign of a read: an overflow in fp16 makes it of a mask's zeros."""
        if (gradient := gradients[0]) is not None:
            with raw(), torch.no_grad():
                is_read = (gradient.index_select(0, left_out).abs_() > 0).any()
                self._flags.append(Accelerator(gradient.device.type).read_later(is_read))

    def take_flag(self) -> bool:
        """Whether a loss has read any such place since the last call.

        Each flag left the card ahead of the stack's backward pass, so the card does not run dry while the host reads.
        """
        flags = self._flags
        self._flags = []
        return any(read() for read in reversed(flags))
