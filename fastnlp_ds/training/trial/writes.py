"""Finding the tensors that a torch function changes in place."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.tensors import is_raw
from fastnlp_ds.zero.parameters import name_of, tensors_among

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_KEEPING_VALUES = {"requires_grad_", "share_memory_"}


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values a call of the function with this name changes."""
    if (name[-1:] == "_" and name[-2:] != "__" and name not in _KEEPING_VALUES) or name in _WRITING:
        return tensors_among(args[:1])
    if name == "data" and len(args) == 2:
        return [args[0]]
    if name in ("batch_norm", "instance_norm"):
        return tensors_among((args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")))
    return tensors_among(kwargs["out"]) if "out" in kwargs else []


class KeepingWeights(TorchFunctionMode):
    """Leaves out a step's edits of weights, as of a momentum encoder, and of their gradients. `left_out` sums each."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: list[torch.Tensor] = []
        self.edited: set[torch.Tensor] = set()  # the parameters that they were meant for
        self._aliases = WeakIdKeyDictionary()  # with the parameter of each

    def _is_weight(self, tensor: Any) -> bool:
        return isinstance(tensor, nn.Parameter) or (isinstance(tensor, torch.Tensor) and tensor in self._aliases)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or is_raw():  # in which DeepSpeed gathers and frees weights
            return func(*args, **kwargs)
        name = name_of(func)
        sets_grad = name == "grad" and len(args) == 2
        if written := list(filter(self._is_weight, args[:1] if sets_grad else written_by(name, args, kwargs))):
            self.edited.update(() if sets_grad else (self._aliases.get(tensor, tensor) for tensor in written))
            given = [tensor for tensor in tensors_among((args, kwargs)) if not self._is_weight(tensor)]
            self.left_out += [tensor.detach().float().sum() for tensor in given]
            return None if name in ("data", "grad", "__setitem__") else kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        is_of_weight = isinstance(result, torch.Tensor) and bool(args) and self._is_weight(args[0])
        if is_of_weight and (name in ("data", "grad", "detach") or result._is_view()):
            self._aliases[result] = self._aliases.get(args[0], args[0])
        return result
