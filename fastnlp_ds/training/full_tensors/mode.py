"""The torch function mode under which the user's code runs, which puts whole tensors in place of parameters."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds import messages
from fastnlp_ds.tensors import is_raw, raw
from fastnlp_ds.training import unrounded
from fastnlp_ds.training.full_tensors import backward
from fastnlp_ds.training.full_tensors.sources import Key, Kind, key_of, runtime_of, whole_shape
from fastnlp_ds.training.full_tensors.whole_tensors import WholeTensors
from fastnlp_ds.zero import parameters
from fastnlp_ds.zero.attributes import RESIZED
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, name_of, replaced
from fastnlp_ds.zero.views.overlap import WOULD_PART, memory_of, part_of

if TYPE_CHECKING:
    from fastnlp_ds.training.full_tensors.user_code import Access


class WholeMode(TorchFunctionMode):
    """Runs each operation that touches a parameter or its `.grad` on the tensor that one process would have."""

    def __init__(self, access: "Access", wholes: WholeTensors) -> None:
        super().__init__()
        self._access = access
        self._wholes = wholes
        self._keys = WeakIdKeyDictionary()  # of the gradients that were handed out, for `p.grad.data = ...`
        self.module_depth = 0  # how many modules of a stage 3 model are running. They need its own dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        if name in NEEDS_NOTHING or not self._access.in_user_code:
            return func(*args, **kwargs)
        if func in backward.FUNCTIONS:
            return backward.run(self._access, func, args, kwargs)
        self._wholes.note_call(name)
        touched = list(filter(runtime_of, parameters.tensors_among((args, kwargs))))
        if touched and is_raw():
            return func(*args, **kwargs)
        if name in ("grad", "data") and len(args) == 2:
            return self._assign(func, name, *args)
        if not touched:
            return self._call(func, args, kwargs)
        if name == "grad":
            return self._gradient(args[0])
        if (given := parameters.without_values(name, args, whole_shape, self._dtype_for(touched[0]))) is not None:
            return func(*given, **kwargs)
        return self._on_wholes(func, name, args, kwargs)

    def _dtype_for(self, parameter: torch.Tensor) -> torch.dtype:
        with raw():
            return torch.float32 if parameter.is_floating_point() and not self.module_depth else parameter.dtype

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Whole tensors are in fp32, and may meet a 16-bit model's outputs or copies."""
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if not self._access.has_16_bit_model():
                raise
        return unrounded.call_with_both_types(func, args, kwargs)

    def _on_wholes(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        shown: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__setitem"))
        is_recorded = torch.is_grad_enabled() and name not in ("data", "detach")

        def whole(tensor: torch.Tensor) -> torch.Tensor:
            if runtime_of(tensor) is None:
                return tensor
            values = self._weight(tensor, may_move=name == "detach")  # as for a state dict
            with raw():
                values = values.to(tensor.dtype) if self.module_depth and not is_in_place else values
                values = backward.attached(tensor, values) if is_recorded and tensor.requires_grad else values
            shown[id(values)] = tensor, values
            return values

        given, named = replaced((args, kwargs), whole)
        result = given[0] if name == "data" else self._call(func, given, named)
        if id(result) not in shown or name == "data":
            return result
        parameter = shown[id(result)][0]
        if name == "set_":
            self._set_weight(parameter, result)
        with raw():
            return parameter if is_in_place or result.dtype == parameter.dtype else result

    def _weight(self, parameter: torch.Tensor, *, may_move: bool = False) -> torch.Tensor:
        with self._access.meetings.in_session():
            values = self._wholes.get(key_of(Kind.WEIGHT, memory_of(parameter)), may_move=may_move)
        assert values is not None
        return part_of(parameter, values)

    def _gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        runtime = runtime_of(parameter)
        with self._access.meetings.in_session():
            if not _trains(parameter):
                if runtime.step and parameter in runtime.step.left_out and parameter.grad is None:
                    messages.warn_once(
                        "A callback reads the gradient of a parameter that is in none of the Trainer's optimizers, "
                        "and such a parameter gets none. Give it to an optimizer, with a rate of 0 to keep it still."
                    )
                return parameter.grad
            key = key_of(Kind.GRADIENT, parameter)
            if (values := self._wholes.get(key)) is not None:
                self._keys[values] = key
            return values

    def _assign(self, func: Any, name: str, owner: torch.Tensor, value: torch.Tensor | None) -> None:
        if value is not None and runtime_of(value):
            value = self._weight(value)
        if runtime_of(owner) and name == "data" and value is not None:
            self._set_weight(owner, value)
        elif runtime_of(owner) and _trains(owner):
            self._set_gradient(key_of(Kind.GRADIENT, owner), whole_shape(owner), value)
        else:
            if name == "data" and value is not None and self._wholes.is_alias(key := self._keys.get(owner), owner):
                self._set_gradient(key, owner.shape, value)
            with raw():
                func(owner, value)

    def _set_weight(self, parameter: torch.Tensor, values: torch.Tensor) -> None:
        key = key_of(Kind.WEIGHT, parameter)
        if values.shape != whole_shape(parameter):
            raise RuntimeError(RESIZED.format(self._access.sources.describe(key)))
        if memory_of(parameter) is parameter:
            self._wholes.assign(key, values)
        elif values.data_ptr() != self._weight(parameter).data_ptr():
            raise RuntimeError(WOULD_PART.format(self._access.sources.describe(key)))

    def _set_gradient(self, key: Key, shape: torch.Size | None, values: torch.Tensor | None) -> None:
        if values is not None and values.shape != shape:
            name = self._access.sources.describe(key)
            raise RuntimeError(f"A tensor of {values.shape} cannot be {name}, which has {shape}.")
        self._wholes.assign(key, values)


def _trains(parameter: torch.Tensor) -> bool:
    runtime = runtime_of(parameter)
    return bool(runtime.step and runtime.sharding.trains_any([parameter]))
