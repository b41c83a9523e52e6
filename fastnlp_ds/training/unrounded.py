"""fp32 inputs and buffers in a 16-bit model, each rounded only where it meets a weight or an attention.

A feature does. A label, a running statistic or a rotary frequency never does.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastnlp_ds.devices.accelerator import PACKAGES
from fastnlp_ds.nn import MoE, ShardedEmbedding, SwiGLU
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.zero.parameters import ShardedParameter

LOW = (torch.float16, torch.bfloat16)
WIDE = (torch.float32, torch.float64)
_LOSS = re.compile("loss|entropy|kl_div")
_TORCH_LAYERS = ("torch.nn.", *PACKAGES)  # torch_npu replaces the forward of some, such as LSTM
_OUR_LAYERS = (SwiGLU.forward, MoE.forward, ShardedEmbedding.forward)
_HOOK = -1  # always the same key, since a compiled block is compiled anew for each other one


class Unrounded(torch.Tensor):
    """A wide tensor that may meet 16-bit ones. What is computed from it is one too, for as long as it is wide."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedParameter) for kind in types):  # which gathers the weight, and calls again
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = call_with_both_types(func, args, kwargs or {})
            for tensor in tensors_in(result):
                _mark(tensor)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return as_unrounded(copy.deepcopy(plain(self), memo))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)


def as_unrounded(tensor: torch.Tensor) -> torch.Tensor:
    """The same values as an Unrounded, if they are wide."""
    return tensor.as_subclass(Unrounded) if type(tensor) is torch.Tensor and tensor.dtype in WIDE else tensor


def marked_like(original: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values, as an Unrounded if the `original` is one."""
    return as_unrounded(tensor) if isinstance(original, Unrounded) else tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values as an ordinary tensor."""
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, Unrounded) else tensor


def call_with_both_types(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function, casting its arguments if it does not take wide and 16-bit ones together."""
    low = next((tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.dtype in LOW), None)
    if low is None:
        return func(*args, **kwargs)

    def cast(dtype: torch.dtype, *, but_first: bool = False) -> Any:
        rest, named = map_tensors((args[but_first:], kwargs), lambda t: t.to(dtype) if t.is_floating_point() else t)
        return func(*args[:but_first], *rest, **named)

    name = getattr(func, "__name__", "")
    if func in (functional.batch_norm, functional.instance_norm):  # they update their statistics in place
        return cast(torch.float32, but_first=True)
    if _LOSS.search(name):
        return cast(torch.float32)
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:  # torch has many ways to say that the types differ
        if "memory" in str(error):
            raise
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return cast(args[0].dtype)
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors_in((args, kwargs))]
    meets_weight = any(isinstance(base, nn.Parameter) for base in bases)
    return cast(low if meets_weight or "attention" in name else torch.float32)


class MarkingNew(TorchFunctionMode):
    """Marks the wide tensors that a pass makes. Some take their type from an input, as `dtype=x.dtype` does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _mark(func(*args, **kwargs or {}))


def _mark(value: Any) -> Any:
    if type(value) is torch.Tensor and value.dtype in WIDE:
        value.__class__ = Unrounded
    return value


@contextmanager
def rounding_for_layers(rnns: list[nn.RNNBase]) -> Iterator[None]:
    """Round the inputs of torch's layers and ours in a block. They check types themselves, or run code unseen here."""
    with ExitStack() as stack:
        if _HOOK not in (hooks := nn.modules.module._global_forward_pre_hooks):
            hooks[_HOOK] = _round_wide_inputs
            stack.callback(hooks.pop, _HOOK)
        for rnn in rnns:  # only a module's own hook sees keywords
            hook = rnn.register_forward_pre_hook(lambda m, *given: _round_inputs(m, given), with_kwargs=True)
            stack.enter_context(hook)
        yield


def _round_wide_inputs(module: nn.Module, args: tuple[Any, ...]) -> Any:
    """Every module's call comes here, so the usual one must leave at once."""
    for value in args:
        if type(value) is not torch.Tensor or value.dtype in WIDE:
            return _round_inputs(module, args)
    return None


def _round_inputs(module: nn.Module, args: Any) -> Any:
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward in _OUR_LAYERS:
        weight = next(module.parameters(), None)
    elif str(getattr(type(module).forward, "__module__", "")).startswith(_TORCH_LAYERS):
        weight = next(module.parameters(recurse=False), None)
    else:
        return None
    if weight is None or weight.dtype not in LOW or getattr(module, "track_running_stats", False):
        return None
    return map_tensors(args, lambda t: t.to(weight.dtype) if t.dtype in WIDE else t)
