"""Helpers for autograd's and torch.compile's graphs."""

import dataclasses

import torch

from fastnlp_ds.overrides import F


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
