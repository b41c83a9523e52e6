"""Standing in for a backbone's output that the script was not seen to use, such as logits beside a pooled vector."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fastnlp_ds.tensors import map_tensors
from fastnlp_ds.zero.parameters import name_of

_NEEDS_NO_VALUES = {"shape", "size", "dim", "ndim", "dtype", "device", "layout", "is_floating_point", "__len__"}


class LeftOut(torch.Tensor):
    """A tensor that takes no memory. If it is used after all, it is computed then, with its gradient."""

    @classmethod
    def like(cls, part: torch.Tensor, shape: list[int], compute: Callable[[], torch.Tensor]) -> "LeftOut":
        """One of this shape, with the type of `part`."""
        tensor = part.new_full((), torch.nan).expand(shape).as_subclass(cls)
        vars(tensor)["computed"] = functools.cache(compute)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = map_tensors((args, kwargs or {}), computed)
        return func(*args, **kwargs)


def computed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the one that it stands in for."""
    return vars(tensor)["computed"]() if isinstance(tensor, LeftOut) else tensor
