"""Standing in for a large tensor that the script may never use, such as the states beside a pooled vector."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fastnlp_ds.tensors import map_tensors
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, NEEDS_SHAPE, name_of

T = TypeVar("T", bound="LeftOut")
_NEEDS_NO_VALUES = (NEEDS_NOTHING | NEEDS_SHAPE) - {"register_hook", "retain_grad", "stride", "is_contiguous"}


class Source:
    """Computes what a stand-in stands for. `on_values` is told of each tensor that it makes."""

    def __init__(self, compute: Callable[[], torch.Tensor]) -> None:
        self._compute = compute
        self.values: torch.Tensor | None = None
        self._version = 0
        self.on_values: Callable[[torch.Tensor], None] = lambda _: None

    def computed(self) -> torch.Tensor:
        """The tensor, which is computed only once."""
        if self.values is None:
            self.values = self._compute()
            self._version = self.values._version
            self.on_values(self.values)
        return self.values

    def unedited(self) -> torch.Tensor:
        """The tensor as it was before any edit in place."""
        if self.computed()._version == self._version:
            return self.computed()
        values = self._compute()
        self.on_values(values)
        return values


class LeftOut(torch.Tensor):
    """A tensor that takes no memory. If it is used after all, it is computed then, with its gradient."""

    source: Source

    @classmethod
    def of(cls: type[T], source: Source, shape: Any, dtype: torch.dtype, device: torch.device) -> T:
        """One for a tensor of this shape and type."""
        with torch._C.DisableTorchFunction():
            tensor = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(cls)
        tensor.source = source
        return tensor

    def tell(self, on_values: Callable[[torch.Tensor], None]) -> None:
        """Have a function called with whatever is computed in its place."""
        self.source.on_values = on_values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if is_in_function():
            if name_of(func) == "detach":  # as stage 3's hooks do with whatever passes a module
                copy = cls.of(args[0].source, args[0].shape, args[0].dtype, args[0].device)
                vars(copy).update(vars(args[0]))
                return copy
            raise RuntimeError(
                "A tensor that was left out to save memory has reached an autograd.Function, which would lose its "
                "gradient. Pass tensor.clone() instead."
            )
        args, kwargs = map_tensors((args, kwargs or {}), computed)
        return func(*args, **kwargs)


def is_in_function() -> bool:
    """Whether the forward of an autograd.Function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def computed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the one that it stands in for."""
    return tensor.source.computed() if isinstance(tensor, LeftOut) else tensor
