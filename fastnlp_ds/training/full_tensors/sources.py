"""Reading and writing one whole weight or gradient, by a key that is the same on all ranks."""

import enum
import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer import whole_states

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_RUNTIME = "ds_runtime"
_NUMBER = "ds_number"


class Kind(enum.IntEnum):
    """What a rank can ask the others for."""

    CALL = 0  # whether all are calling the same module. As the least, it is answered when no other is asked
    WEIGHT = 1
    GRADIENT = 2
    NORM = 3  # of several gradients
    STATE = 4  # the optimizer's
    STATES = 5  # of all the parameters of this one's optimizer


class Key(NamedTuple):
    """One tensor of the parameter that has this number."""

    kind: Kind
    number: int

    @property
    def request(self) -> int:
        """The key as one positive integer."""
        return self.kind << 40 | self.number

    @classmethod
    def of_request(cls, request: int) -> "Key":
        """The inverse of `request`."""
        return cls(Kind(request >> 40), request % 2**40)


def runtime_of(tensor: torch.Tensor) -> Any:
    """The Runtime that holds a parameter, and which the parameter keeps alive; or None."""
    return tensor.__dict__.get(_RUNTIME)


def key_of(kind: Kind, parameter: torch.Tensor) -> Key:
    """The key of a parameter that is in an engine."""
    return Key(kind, parameter.__dict__[_NUMBER])


def whole_shape(tensor: torch.Tensor) -> torch.Size | None:
    """The shape that a parameter of an engine has in one process, and None for any other tensor."""
    if runtime_of(tensor) is None:
        return None
    with torch._C.DisableTorchFunction():
        return layout_of(tensor).shape


class Sources:
    """The parameters of all a job's engines. Reading is collective, unless `can_read_alone` says otherwise."""

    def __init__(self) -> None:
        self._parameters = weakref.WeakValueDictionary[int, nn.Parameter]()
        self._numbers = itertools.count(1)
        self.num_weight_changes = 0

    def add(self, runtime: "Runtime") -> None:
        """Number a runtime's parameters."""
        for parameter in (*runtime.model.parameters(), *(overlap.parameter for overlap in runtime.views.overlaps)):
            if runtime_of(parameter) is not runtime:
                vars(parameter).update({_RUNTIME: runtime, _NUMBER: next(self._numbers)})
                self._parameters[vars(parameter)[_NUMBER]] = parameter

    def find(self, key: Key) -> tuple[Any, Any]:
        """The parameter and its Runtime, which is None if that no longer has the tensor."""
        parameter = self._parameters.get(key.number)
        is_same = parameter is not None and vars(parameter).get(_NUMBER) == key.number
        runtime = runtime_of(parameter) if parameter is not None and is_same else None
        return parameter, runtime if runtime and (runtime.step or key.kind is not Kind.GRADIENT) else None

    def describe(self, key: Key) -> str:
        """The tensor in words."""
        parameter, runtime = self.find(key)
        name = next((name for name, other in runtime.model.named_parameters() if other is parameter), "a parameter")
        return name if key.kind is Kind.WEIGHT else f"the gradient of {name}"

    def can_read_alone(self, key: Key) -> bool:
        """Whether this rank can read it alone."""
        parameter, runtime = self.find(key)
        return key.kind is Kind.WEIGHT and runtime.layout(parameter).has_whole_weight(rounded=runtime.supervisor.broken)

    def read(self, key: Key, *, alone: bool = False) -> torch.Tensor | None:
        """A new tensor, in fp32 if it is of a floating type. A gradient may be None."""
        parameter, runtime = self.find(key)
        if key.kind is Kind.GRADIENT:
            return runtime.step.gradients.whole(parameter)  # type: ignore[no-any-return]
        return runtime.layout(parameter).whole_weight(alone=alone).to(parameter.device)  # type: ignore[no-any-return]

    def read_states(self, key: Key) -> Iterator[tuple[nn.Parameter, dict[str, Any]]]:
        """Yield the optimizer's whole state for each parameter that the key stands for."""
        parameter, runtime = self.find(key)
        wanted = {parameter}
        if key.kind is Kind.STATES:
            optimizer = runtime.optimizer.by_parameter()[parameter]
            wanted = {each for group in optimizer.param_groups for each in group["params"]}
        return whole_states.gather(runtime.zero, wanted.__contains__)

    def write(self, edits: dict[Key, torch.Tensor | None]) -> None:
        """Store tensors that are the same on all ranks. Collective."""
        gradients: dict[Any, dict[nn.Parameter, torch.Tensor | None]] = {}
        for key, values in edits.items():
            parameter, runtime = self.find(key)
            if key.kind is Kind.GRADIENT:
                gradients.setdefault(runtime.step.gradients, {})[parameter] = values
            else:
                self.note_weight_change()
                if values is not None and runtime.step and runtime.zero.scales_loss:
                    self._undo_overflow(key, values, is_pending=runtime.has_gradients)
                runtime.layout(parameter).set_weight(values)
        for owner, own in gradients.items():
            owner.assign(own)

    def _undo_overflow(self, key: Key, values: torch.Tensor, *, is_pending: bool) -> None:
        """In fp16 a gradient may overflow, and its step is then skipped. So is an edit of a weight along it."""
        is_lost = ~values.isfinite() if is_pending else values.isnan()
        if is_lost.any() and (before := self.read(key)) is not None:
            values.copy_(torch.where(is_lost, before.to(values), values))

    def note_weight_change(self) -> None:
        """Count a change, or a chance of one, to any weight."""
        self.num_weight_changes += 1
