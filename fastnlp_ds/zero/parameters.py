"""Classes that an engine's parameters take on, so that no edit is missed and no absent weight is taken for empty.

Code that deals in the shards themselves runs in a `raw` block: ours, and DeepSpeed's hooks and engine methods.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds.devices.accelerator import KINDS
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.tensors import checksum, raw
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.layout import layout_of

NEEDS_NOTHING = {
    *("dtype", "device", "layout", "element_size", "itemsize", "get_device", "_version", "__hash__", "__dir__"),
    *("requires_grad", "requires_grad_", "grad_fn", "grad_dtype", "is_leaf", "retain_grad", "retains_grad"),
    *(f"is_{kind}" for kind in (*KINDS, "meta", "xpu", "mps", "xla", "sparse", "nested", "complex")),
    *("is_quantized", "is_floating_point", "is_inference", "_base", "_is_view", "_has_compatible_shallow_copy_type"),
    *("register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "_post_accumulate_grad_hooks"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
NEEDS_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "nbytes", "__len__"}
NEEDS_SHAPE |= {"stride", "is_contiguous"}
_NEEDS_SHAPE_AND_PLACE = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_MODELLED_ON_SECOND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_DATA = vars(torch._C.TensorBase)["data"]
_SEEN = "ds_checksum_before_data"
_VERSION = "ds_accepted_version"


def name_of(func: Any) -> str:
    """The name of a torch function, or of the property that it gets or sets."""
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name)


def replaced(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A torch function's arguments, with `function` applied to the tensors. Lists of numbers are not searched."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: replaced(each, function) for key, each in value.items()}
    if type(value) is tuple or (type(value) is list and value and isinstance(value[0], torch.Tensor | list | None)):
        return type(value)([replaced(each, function) for each in value])
    return value


def tensors_among(value: Any) -> list[torch.Tensor]:
    """The tensors that `replaced` would meet."""
    found: list[torch.Tensor] = []
    replaced(value, found.append)
    return found


def without_values(
    name: str, args: Any, shape: Callable[[torch.Tensor], torch.Size | None], dtype: torch.dtype | None = None
) -> tuple[Any, ...] | None:
    """The arguments for an operation that needs only a parameter's `shape`, or None if it needs more."""
    at = int(name in _MODELLED_ON_SECOND)
    is_known = at or name in NEEDS_SHAPE or name in _NEEDS_SHAPE_AND_PLACE
    if not is_known or len(args) <= at or (at and shape(args[0]) is not None):
        return None
    if not isinstance(parameter := args[at], torch.Tensor) or (size := shape(parameter)) is None:
        return None
    with raw():
        if name in NEEDS_SHAPE:
            like = torch.empty(size, dtype=parameter.dtype, device="meta")
        else:
            like = parameter.new_empty((), dtype=None if at else dtype).expand(size)
    return (*args[:at], like, *args[at + 1 :])


class TrackedParameter(nn.Parameter):
    """A parameter whose values are also kept elsewhere. It notes a use of `.data`, as torch counts no edit there."""

    @property
    def data(self) -> torch.Tensor:
        """The values, as torch gives them."""
        values: torch.Tensor = _DATA.__get__(self)
        if _is_plain_use():
            _note_use(self)
        return values

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if _is_plain_use():
            if isinstance(self, ShardedParameter) and values is not self:
                _DATA.__get__(self)  # which gathers it
            _note_use(self)
        _DATA.__set__(self, values)


def _is_plain_use() -> bool:
    """Whether the code that is running takes a parameter for an ordinary one, and is not shown a whole copy."""
    return torch._C._is_torch_function_enabled() and not in_user_code()  # the first is `not is_raw()`, without a call


def _note_use(parameter: nn.Parameter) -> None:
    if _SEEN not in vars(parameter):
        with torch._C.DisableTorchFunction():
            vars(parameter).update({_SEEN: checksum(parameter)} if parameter.numel() else {})


def is_edited(parameter: nn.Parameter) -> bool:
    """Whether a parameter's own tensor was changed since `mark_unedited`."""
    marks = vars(parameter)
    if _SEEN in marks and parameter.numel() and not torch.equal(marks[_SEEN], checksum(parameter)):
        return True
    return bool(parameter._version != marks.get(_VERSION, parameter._version))


def mark_unedited(parameter: nn.Parameter) -> None:
    """Note that the engine knows the parameter's values."""
    vars(parameter).pop(_SEEN, None)
    vars(parameter)[_VERSION] = parameter._version


class ShardedParameter(TrackedParameter):
    """A parameter of which this rank has only a part: at stage 3 while no running module holds it, or a slice.

    A pass that touches one of the first kind gathers it. Other code is refused.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        if name not in NEEDS_NOTHING and name != "grad":
            if (given := without_values(name, args, _unsharded_shape)) is not None:
                return func(*given, **kwargs)
            sharded: list[Any] = [t for t in tensors_among((args, kwargs)) if isinstance(t, ShardedParameter)]
            if sharded and all(not is_slice(p) and p.ds_gathering.gather_for_pass(p) for p in sharded):
                return func(*args, **kwargs)
            with raw():
                if absent := [p for p in sharded if p.numel() < math.prod(_unsharded_shape(p) or ())]:
                    return _on_absent(absent[0], name, func, args, kwargs)
        with raw():
            return func(*args, **kwargs)


def is_slice(parameter: torch.Tensor) -> bool:
    """Whether the parameter's own tensor is only a part of its weight, even while stage 3 has gathered it."""
    layout = layout_of(parameter)
    return layout.is_split and layout.is_in_engine


def _unsharded_shape(tensor: torch.Tensor) -> torch.Size | None:
    if not isinstance(tensor, ShardedParameter):
        return None
    return layout_of(tensor).shape if is_slice(tensor) else shape_of(tensor)


def is_gathered_in_step(model: nn.Module) -> bool:
    """Whether a pass now gathers weights as it goes, so that all ranks must make equally many."""
    return not in_user_code() and any(
        "ds_gathering" in vars(p) and not vars(p)["ds_active_sub_modules"] for p in model.parameters()
    )


def _on_absent(parameter: Any, name: str, func: Any, args: Any, kwargs: Any) -> Any:
    if name == "__repr__":
        how = layout_of(parameter).option or "ZeRO stage 3"
        return f"sharded by {how}, size={tuple(_unsharded_shape(parameter) or ())}, dtype={parameter.dtype}"
    if name in ("to", "float", *KINDS) and func(*args, **kwargs) is parameter:
        return parameter
    if name == "data" and len(args) == 2 and args[1] is parameter:  # as `Module.to` ends, when nothing moves
        return None
    if is_slice(parameter):
        layout = layout_of(parameter)
        without = " To train without it, even under strategy='auto', pass expert_parallel=1." * layout.is_exchanged
        raise RuntimeError(
            f"{layout.option} leaves each rank a slice of this {list(layout.shape)} weight, so only its "
            f"layer and callbacks can use it. For a penalty on weights, use the optimizer's weight_decay. Outside "
            f"training, use it under `with trainer.driver.weights():` on every rank, or call trainer.driver.close() "
            f"first for an ordinary model.{without}"
        )
    raise RuntimeError(
        f"{parameter.ds_gathering.name_of(parameter)} is sharded over the ranks at ZeRO stage 3, and this is outside "
        f"the Trainer's passes and callbacks. On every rank, use it under `with trainer.driver.weights():`, or call "
        f"trainer.driver.close() first for an ordinary model."
    )


@functools.cache
def _class_for(kind: type, own: type) -> type:
    made = kind if own is nn.Parameter else type(own.__name__, (own, kind), {"ds_own_class": own})
    if own is nn.Parameter:  # or torch's optimizers would step these one by one
        importlib.import_module("torch.optim.optimizer")._foreach_supported_types.append(made)
    return made


def own_class(parameter: nn.Parameter) -> type:
    """The class that a parameter has outside an engine."""
    return (
        getattr(type(parameter), "ds_own_class", nn.Parameter)
        if isinstance(parameter, TrackedParameter)
        else type(parameter)
    )


def set_class(parameter: nn.Parameter, kind: type[TrackedParameter] | None) -> None:
    """Make a parameter one of a `kind`, or with None of its own class again."""
    parameter.__class__ = _class_for(kind, own_class(parameter)) if kind else own_class(parameter)


def give_shape(parameter: nn.Parameter) -> None:
    """Give an absent parameter its shape and no memory, as autograd needs to hand it a gradient."""
    with raw():
        if not parameter.numel():
            parameter.data = parameter.new_full((), torch.nan).expand(shape_of(parameter))


@contextmanager
def with_shape(parameter: nn.Parameter) -> Iterator[None]:
    """Do what `give_shape` does, for a block."""
    with raw():
        before = parameter.data
        give_shape(parameter)
        try:
            yield
        finally:
            parameter.data = before


def on_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function of DeepSpeed's past our parameter classes, and outside inference mode, lest weights keep it."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with raw():
            if not torch.is_inference_mode_enabled():
                return function(*args, **kwargs)
            with torch.inference_mode(False), torch.no_grad():
                return function(*args, **kwargs)

    return run
