"""Following the values that depend on the stand-ins of unpadded states, through the code that a step runs on them.

Such an *open* value is computed for a second set of stand-ins too, until the two agree, as after `states[:, 0]` or a
mask. If one is used in a way that cannot be followed, or outlives the step, all are *closed*, with their true values.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds import overrides
from fastnlp_ds.tensors import is_raw, map_tensors, tensors_in
from fastnlp_ds.training.draws import DRAWS
from fastnlp_ds.training.padding.selections import call_with, exposed, is_selection
from fastnlp_ds.training.precision import in_present_autocast
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, NEEDS_SHAPE, name_of

_MOST_OPERATIONS = 24  # on open values, in a batch. With more, padding costs less


@dataclass(frozen=True)
class _Open:
    other: torch.Tensor | None  # its value for the second stand-ins, if that is known
    compute: Callable[[], torch.Tensor]  # its true value


class OpenValues(TorchFunctionMode):
    """Those of one batch."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[int, tuple[weakref.ref[torch.Tensor], _Open]] = {}  # by the id of the step's tensor
        self._settled_views = WeakIdKeyDictionary()  # of open tensors, which hold real tokens alone
        self._num_operations = 0
        self.is_in_operation = False
        self.were_needed = False  # whether any has had to be closed

    def add(self, tensor: torch.Tensor, other: torch.Tensor | None, compute: Callable[[], torch.Tensor]) -> None:
        """Follow a tensor, given its value for the second stand-ins and the function that computes its true one."""
        self._open[id(tensor)] = weakref.ref(tensor), _Open(other, compute)

    def find(self, tensor: torch.Tensor) -> _Open | None:
        """What is known of a tensor, if it is open."""
        reference, value = self._open.get(id(tensor), (lambda: None, None))
        if reference() is tensor:
            return value
        is_unseen_view = tensor._base is not None and tensor not in self._settled_views  # as a custom Function makes
        base = self.find(tensor._base) if is_unseen_view else None  # type: ignore[arg-type]
        return base and _Open(None, base.compute)

    def held(self) -> list[tuple[torch.Tensor, _Open]]:
        """The open tensors that the step still has."""
        return [(tensor, value) for reference, value in self._open.values() if (tensor := reference()) is not None]

    def without_views(self, outputs: Any) -> Any:
        """A step's outputs, with copies of the views that would keep an open tensor alive."""
        return map_tensors(outputs, lambda tensor: tensor.clone() if tensor in self._settled_views else tensor)

    def close(self) -> None:
        """Give the true values to all open tensors that the step still has."""
        held = self.held()
        self._open = {}
        self.were_needed |= bool(held)
        for tensor, value in held:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if 0 in tensor.stride():
                    tensor.data = value.compute()
                else:
                    tensor.copy_(value.compute())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._open or is_raw() or (name := name_of(func)) in NEEDS_NOTHING or name in NEEDS_SHAPE:
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        found = [self.find(tensor) for tensor in given]
        # A write could change what a true value would be computed from.
        is_write = bool(written_by(name, args, kwargs)) or kwargs.get("inplace")
        if not (any(found) or is_write or any(tensor in self._settled_views for tensor in given)):
            return func(*args, **kwargs)
        with overrides.attribute(self, "is_in_operation", True):
            if is_write:
                self.close()
            elif any(found):
                return self._run(name, func, args, kwargs, found)
            return self._settled(func(*args, **kwargs))

    def _settled(self, result: Any) -> Any:
        views = [tensor for tensor in tensors_in(result) if tensor._is_view() or tensor.is_inference()]
        self._settled_views.update(dict.fromkeys(views))
        return result

    def _run(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], found: list[_Open | None]) -> Any:
        if func is torch.nn.functional.dropout and not kwargs.get("training", True):
            return args[0]
        self._num_operations += 1
        is_known = all(value.other is not None for value in found if value) and self._num_operations <= _MOST_OPERATIONS
        if is_known and not (name in DRAWS or "dropout" in name or torch.is_grad_enabled()):
            with suppress(RuntimeError):  # which the true values may not raise
                if (result := self._followed(name, func, args, kwargs, found)) is not None:
                    return result
        self.close()
        return func(*args, **kwargs)

    def _followed(self, name: str, func: Any, args: Any, kwargs: Any, found: list[_Open | None]) -> torch.Tensor | None:
        """An operation's result, if it is one floating-point tensor whose shape does not depend on the stand-ins."""
        given = tensors_in((args, kwargs))
        others = [
            own if value is None or value.other is None else value.other
            for own, value in zip(given, found, strict=True)
        ]
        if is_selection(name):
            other = call_with(lambda *own, **named: exposed(func, own, named, given), args, kwargs, others)
        else:
            other = call_with(func, args, kwargs, others)
        if not (isinstance(other, torch.Tensor) and other.is_floating_point()):
            return None
        result: torch.Tensor = func(*args, **kwargs)
        if result.shape != other.shape:
            return None
        if torch.equal(result, other):
            self._settled(result)
        elif all(result is not own for own in given):
            own_args, own_kwargs = map_tensors((args, kwargs), torch.Tensor.detach)  # the step's own must be free to go
            compute = functools.partial(_true_result, func, own_args, own_kwargs, found)
            self.add(result, other, later(compute, result.device))
        return result


def _true_result(func: Any, args: Any, kwargs: Any, found: list[_Open | None]) -> Any:
    pairs = zip(tensors_in((args, kwargs)), found, strict=True)
    return call_with(func, args, kwargs, [value.compute() if value else own for own, value in pairs])


def later(compute: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that computes a value once, under the autocast of this moment."""
    return functools.cache(in_present_autocast(compute, device))


class UnseenUses(TorchDispatchMode):
    """Notes an open value as needed if an operator gets it by no torch function, as from TorchScript or vmap."""

    def __init__(self, values: OpenValues) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = self._values
        with torch._C.DisableTorchFunction():
            if not values.is_in_operation and (held := values.held()):
                addresses = {tensor.untyped_storage().data_ptr() for tensor, _ in held}
                given = [tensor for tensor in tensors_in((args, kwargs)) if tensor.layout is torch.strided]
                is_use = not func.is_view and any(each.untyped_storage().data_ptr() in addresses for each in given)
                values.were_needed |= is_use
            return func(*args, **kwargs or {})
