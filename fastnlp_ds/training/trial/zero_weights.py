"""Keeping a weight that begins at zero from hiding what it is given."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds.tensors import is_raw, map_tensors
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, name_of

_NEAR_ZERO = 0.01


class NoZeroWeights(TorchFunctionMode):
    """Gives values to each weight that is all but zero, as a new gate or adapter is."""

    def __init__(self) -> None:
        super().__init__()
        self._is_zero: dict[int, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) not in NEEDS_NOTHING and not is_raw():
            args, kwargs = map_tensors((args, kwargs), self._with_values)
        return func(*args, **kwargs or {})

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
            return tensor
        if id(tensor) not in self._is_zero:
            self._is_zero[id(tensor)] = not any(
                (part.abs() > _NEAR_ZERO).any() for part in (tensor.flatten()[-64:], tensor)
            )
        if not self._is_zero[id(tensor)]:
            return tensor
        values = 0.1 * torch.arange(1, tensor.numel() + 1, device=tensor.device).float().square().sin()
        return torch.add(tensor, values.view(tensor.shape).to(tensor.dtype))
