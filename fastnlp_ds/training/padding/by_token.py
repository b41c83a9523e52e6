"""Watching a module of the user's within packed layers, such as an adapter, for whatever might mix its tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastnlp_ds.tensors import is_raw
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, NEEDS_SHAPE, name_of, tensors_among

_BY_TOKEN = {"add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "imul", "div", "truediv", "neg", "pow", "rsqrt"}
_BY_TOKEN |= {"relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", "elu", "softplus", "exp", "sqrt", "clamp"}
_BY_TOKEN |= {"linear", "dropout", "layer_norm", "rms_norm", "to", "type_as", "float", "clone", "contiguous", "detach"}
_ALONG_LAST = {"mean", "sum", "var", "std", "softmax", "cat", "chunk", "split"}


class ByToken(TorchFunctionMode):
    """Calls `on_mixing` at each operation on [1, `num_tokens`, ...] that is not known to treat each token by itself."""

    def __init__(self, num_tokens: int, on_mixing: Callable[[], None]) -> None:
        super().__init__()
        self._shape = 1, num_tokens
        self._on_mixing = on_mixing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if not (is_raw() or name in NEEDS_NOTHING or name in NEEDS_SHAPE or self._is_by_token(name, args, kwargs)):
            self._on_mixing()
        return func(*args, **kwargs)

    def _is_by_token(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        name = name.strip("_")
        given = [tensor for tensor in tensors_among((args, kwargs)) if not isinstance(tensor, torch.nn.Parameter)]
        if not any(tensor.shape[:2] == self._shape for tensor in given):
            return True
        if name in _ALONG_LAST:
            place = 2 if name in ("chunk", "split") else 1
            return bool(kwargs.get("dim", args[place] if len(args) > place else None) in (-1, 2))
        if name == "matmul":
            return isinstance(args[1], torch.nn.Parameter) or args[1].ndim <= 2
        return name in _BY_TOKEN and all(tensor.shape[:2] == self._shape or tensor.ndim < 3 for tensor in given)
