"""Recognising the modules that compute exactly what Llama's do. Transformers repeats their code for each family."""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from fastnlp_ds.authorship import package_of

_ROTATE = "apply_rotary_pos_emb"


def is_rms_norm(module: nn.Module) -> bool:
    """Whether it is Llama's norm, with a `weight` and a `variance_epsilon`."""
    return _has_forward_of(type(module), "LlamaRMSNorm")


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether it computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""
    return _has_forward_of(type(module), "LlamaMLP")


@functools.cache
def silu_classes() -> tuple[type, ...]:
    """Those that a config's `hidden_act` gives for SiLU."""
    from transformers.activations import SiLUActivation

    return nn.SiLU, SiLUActivation


def has_plain_angles(model: nn.Module) -> bool:
    """Whether its rotary embeddings are Llama's or Qwen's, with cosines and sines that YaRN has not scaled up."""
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

    known = _llama().LlamaRotaryEmbedding.forward, Qwen2RotaryEmbedding.forward  # which differ in Transformers 5.16
    rotaries: list[Any] = [module for module in model.modules() if "Rotary" in type(module).__name__]
    return bool(rotaries) and all(
        any(_is_same(type(rotary).forward, forward) for forward in known) and abs(rotary.attention_scaling) <= 1
        for rotary in rotaries
    )


def is_rotating(module: nn.Module) -> bool:
    """Whether it is an attention that rotates its queries and keys by Llama's function."""
    forward = _undecorated(type(module).forward)
    if package_of(type(module)) != "transformers" or forward is None or _ROTATE not in forward.__code__.co_names:
        return False
    return all(_is_same(forward.__globals__.get(name), getattr(_llama(), name)) for name in (_ROTATE, "rotate_half"))


class Rerouted:
    """A copy of such an attention's `forward`, which calls `rotate(usual, ...)` in place of the usual function.

    The function is a global name, so replacing it there would change every model of the family.
    """

    def __init__(self, kind: type[nn.Module], rotate: Callable[..., Any]) -> None:
        inner = inspect.unwrap(kind.forward)
        self._globals = inner.__globals__
        self._names = [name for name in inner.__code__.co_names if name in self._globals]
        self._values = [self._globals[name] for name in self._names]
        own = self._globals | {_ROTATE: functools.partial(rotate, self._globals[_ROTATE])}
        self.forward = _with_globals(kind.forward, own)

    def is_current(self) -> bool:
        """Whether nobody has since replaced a global name that the forward uses."""
        return list(map(self._globals.get, self._names)) == self._values


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of a function with other globals, within copies of its decorators."""
    cells = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(types.CellType(_with_globals(inner, names)) if _holds(cell, inner) else cell for cell in cells)
        names = function.__globals__
    made = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _holds(cell: types.CellType, value: Any) -> bool:
    return cell != types.CellType() and cell.cell_contents is value


def _has_forward_of(kind: type[nn.Module], name: str) -> bool:
    return package_of(kind) == "transformers" and _is_same(kind.forward, getattr(_llama(), name).forward)


def _llama() -> Any:
    from transformers.models.llama import modeling_llama

    return modeling_llama


def _is_same(one: Any, other: Any) -> bool:
    """Whether two functions are Transformers' own, and have the same instructions."""
    one, other = _undecorated(one), _undecorated(other)
    if one is None or other is None or one.__defaults__ != other.__defaults__:
        return False
    return one.__code__.co_names == other.__code__.co_names and _steps(one.__code__) == _steps(other.__code__)


@functools.cache
def _steps(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]


def _undecorated(function: Any) -> Any:
    """A function of Transformers' without its decorators. It is None if anyone else has replaced or wrapped it."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):  # as the package kernels wraps one
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while isinstance(function, types.FunctionType):
        if function.__globals__.get("__name__", "").partition(".")[0] not in ("transformers", "kernels", "torch"):
            return None
        if not hasattr(function, "__wrapped__"):
            return function
        function = function.__wrapped__
    return None
