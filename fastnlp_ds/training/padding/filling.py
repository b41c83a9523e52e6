"""Padding a stack's outputs again, and noticing that the places which were never computed are needed after all."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from fastnlp_ds.devices.accelerator import CPU, Accelerator
from fastnlp_ds.tensors import raw, saving_hooks
from fastnlp_ds.training.padding.tokens import Gaps

FAR = -15.0
"""A `spread` that gives stand-ins unlike any real state."""


def keeping_indices() -> AbstractContextManager[None]:
    """A block whose indices a checkpoint keeps.

    Backward would otherwise begin the replay here, and so earlier than on a rank that ran padded. At stage 3 the two
    would then gather different weights.
    """
    return torch.autograd.graph.saved_tensors_hooks(_same, _same) if saving_hooks() else nullcontext()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class Filling:
    """Fills the places that a stack has left out, and raises a flag if they are read.

    A stand-in is the state of a real token of its row, changed a little and differently for each place. So it competes
    in a maximum as a true padded state would. Zeros or NaN would hide from one, or outlast a mask.
    """

    def __init__(self, spread: float = 0.4) -> None:
        self._spread = spread
        self._flags: list[Callable[[], float]] = []

    def stand_ins(self, models: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Those for some places, from the states on which they are modelled."""
        angles = places[:, None].float() * 1.7
        shares = (self._spread * angles.sin()).to(models.dtype), (0.5 * self._spread * angles.cos()).to(models.dtype)
        return models.addcmul(models, shares[0]).addcmul_(models.roll(1, 1), shares[1])

    def padded(self, states: torch.Tensor, gaps: Gaps) -> torch.Tensor:
        """[rows, places, width] from the states of the places that were computed."""
        flat = states.new_empty(len(gaps.kept) + len(gaps.left_out), states.shape[-1])
        with torch.no_grad():
            flat.index_put_((gaps.left_out,), self.stand_ins(states.index_select(0, gaps.models), gaps.left_out))
        with keeping_indices():
            flat.index_put_((gaps.kept,), states)
        if flat.grad_fn is not None and len(gaps.left_out):
            flat.grad_fn.register_prehook(functools.partial(self._check_gradient, gaps))
        return flat.view(gaps.num_rows, -1, states.shape[-1])

    def _check_gradient(self, gaps: Gaps, gradients: tuple[torch.Tensor | None, ...]) -> None:
        """NaN only counts if the real tokens have none. An overflow, or a mean over nothing, puts it everywhere."""
        if (gradient := gradients[0]) is not None:
            with raw(), torch.no_grad():
                sizes = torch.linalg.vector_norm(gradient, torch.inf, dim=1)
                at_padding = sizes.index_select(0, gaps.left_out)
                is_sound = sizes.index_select(0, gaps.kept).isfinite().all()
                self.flag_if(((at_padding > 0) | (at_padding.isnan() & is_sound)).any())

    def check_mask(self, mask: torch.Tensor | None, gaps: Gaps) -> None:
        """Have a card check that its mask has no real token where the host's copy has none."""
        if mask is not None and mask.device.type != CPU:
            self.flag_if(mask.flatten().index_select(0, gaps.left_out).any())

    def check_real(self, mask: torch.Tensor | None, gaps: Gaps) -> None:
        """Have a card check that a mask hides none of the tokens that are kept."""
        if mask is not None and mask.device.type != CPU:
            self.flag_if(~mask.flatten().index_select(0, gaps.kept).all())

    def flag(self) -> None:
        """Raise the flag."""
        self._flags.append(lambda: True)

    def flag_if(self, is_needed: torch.Tensor) -> None:
        """Raise the flag if this is true, without a wait."""
        self._flags.append(Accelerator(is_needed.device.type).read_later(is_needed))

    def take_flag(self) -> bool:
        """Whether the flag was raised since the last call.

        It left the card ahead of the stack's backward pass, so the card does not run dry while the host reads it.
        """
        flags = self._flags
        self._flags = []
        return any(read() for read in reversed(flags))
