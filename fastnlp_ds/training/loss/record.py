"""Watching the code that computes a loss, for what its graph does not keep: values, places and unclamped counts.

The model's layers are not watched, so this costs a few calls for each pass.
"""

import enum
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds import overrides
from fastnlp_ds.authorship import OURS
from fastnlp_ds.tensors import is_raw, tensors_in, without_mode
from fastnlp_ds.training.chunks.left_out import LeftOut
from fastnlp_ds.training.trial.mixing import COMPARING
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, name_of, tensors_among

Place = tuple[Any, ...]
"""A function's name, its first line, and an expression in it. It is the same on every rank."""

_PASSING_ON = ("torch.", f"{OURS}.")  # an operation, to the next mode
_NOT_THE_SCRIPT = (*_PASSING_ON, "deepspeed.", "fastNLP.core.", "contextlib")
_NOT_IN_A_TRIAL = ("deepspeed.", f"{OURS}.training.chunks.")  # stage 3's hooks, and the cutting and joining of rows
_DIVIDING = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_SCALING = {*_DIVIDING, "mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}
_FLOORING = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "maximum", "max", "where"}
_CONVERTING = {"float", "double", "half", "bfloat16", "long", "int", "to", "type", "type_as", "detach", "clone"}
_SIGNS = {"add": (1, 1), "radd": (1, 1), "iadd": (1, 1), "sub": (1, -1), "isub": (1, -1), "rsub": (-1, 1)}
_READING = {"item", "tolist", "__int__", "__float__", "__bool__"}


class Rescaled(enum.IntEnum):
    """By what a scalar has been scaled after `train_step`, in code that a trial only runs if the loss needs it."""

    NO = 0
    BY_NUMBER = 1
    BY_TENSOR = 2


@dataclass
class Note:
    """What is known of a node of the graph."""

    value: torch.Tensor | None = None  # of a reduction, or of a scalar that came from unwatched code
    stack: tuple[Place, ...] | None = None  # of the call that made a reduction
    count: torch.Tensor | None = None  # of a division: its divisor, before that was kept from being 0
    constant: Any = None  # of an addition: what it has added that needs no gradient
    rescaled: Rescaled = Rescaled.NO
    offset: torch.Tensor | None = None  # of a loss that shows the big batch's value: its own, less that
    layer: str | None = None  # the name of the layer whose output it is


def note_of(node: Any) -> Note | None:
    """The note on a node, if it has one."""
    return node.metadata.get(OURS)  # type: ignore[no-any-return]


def noted(tensor: torch.Tensor) -> Note:
    """The note on a tensor's node, which is given one if it has none."""
    return tensor.grad_fn.metadata.setdefault(OURS, Note())  # type: ignore[union-attr,no-any-return]


class Record(TorchFunctionMode):
    """Notes the places that a micro-batch's passes reach, and puts a `Note` on the nodes that need one.

    :param layers: the modules that are not watched, with their names.
    :param snapshots: are told before a tensor is changed in place.
    """

    def __init__(self, layers: Mapping[nn.Module, str], snapshots: Sequence[Snapshot] = ()) -> None:
        super().__init__()
        self.places: dict[Place, bool] = {}  # whether the result there needs a gradient
        self.num_layer_calls = 0
        self._layers = layers
        self._snapshots = snapshots
        self._counts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a scalar, and the count that it comes from
        self._has_seen_nothing = False  # whether the host has read a count of 0
        self._in_layer = False
        self._notes_places = True

    def watch(self, function: Callable[[Any], Any], argument: Any, *, notes_places: bool = True) -> Any:
        """Call a function of the script."""
        with ExitStack() as stack:
            stack.enter_context(without_mode(self))
            stack.enter_context(overrides.attribute(self, "_notes_places", notes_places))
            for layer, name in self._layers.items():
                stack.enter_context(overrides.around_forward(layer, self._run_layer, name))
            stack.enter_context(self)
            return function(argument)

    def _run_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_layer or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with without_mode(self), overrides.attribute(self, "_in_layer", True):
            outputs = forward(*args, **kwargs)
            for tensor in tensors_in(outputs):
                if isinstance(tensor, LeftOut):
                    tensor.tell(functools.partial(_note_layer, name))
                _note_layer(name, tensor)
        self.num_layer_calls += 1
        return outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := name_of(func)) in NEEDS_NOTHING or is_raw():
            return func(*args, **kwargs)
        given = [tensor for tensor in tensors_among((args, kwargs)) if not isinstance(tensor, nn.Parameter)]
        written = written_by(name, args, kwargs)
        with torch._C.DisableTorchFunction():
            count = self._unclamped_divisor(args) if name in _DIVIDING and len(args) > 1 else None
            self._note_inputs(name, given, written)
        result = func(*args, **kwargs)
        made = written[0] if written and result is None else result
        if isinstance(made, torch.Tensor) and not isinstance(made, nn.Parameter):
            with torch._C.DisableTorchFunction():
                self._note_result(name, made, args, given, count)
        return result

    def _note_inputs(self, name: str, given: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        for tensor in given:
            if not tensor.ndim and tensor.grad_fn is not None and note_of(tensor.grad_fn) is None:
                noted(tensor).value = tensor.detach()
        for tensor in written:
            for snapshot in self._snapshots:
                snapshot.before_write(tensor)
            if tensor.grad_fn is not None and (note := note_of(tensor.grad_fn)) and note.value is not None:
                note.value = note.value.clone()
            if id(tensor) in self._counts:
                self._counts[id(tensor)] = tensor, self._counts[id(tensor)][1].clone()
        if name in _READING and given and id(given[0]) in self._counts:
            self._has_seen_nothing |= not self._counts[id(given[0])][1].item()  # the script waits here anyway
        elif name == "sum" and given:
            self._has_seen_nothing |= not given[0].numel()

    def _unclamped_divisor(self, args: Any) -> torch.Tensor | None:
        """A divisor of 1 may stand for a count of 0. If that was not seen, a numerator of 0 is taken to show it."""
        total, divisor = args[:2]
        if not (isinstance(total, torch.Tensor) and total.requires_grad and total.numel() == 1):
            return None
        if id(divisor) in self._counts:
            return self._counts[id(divisor)][1]
        if isinstance(divisor, torch.Tensor):
            return None if divisor.requires_grad else divisor * ((divisor != 1) | (total != 0))
        return total != 0 if divisor == 1 and self._has_seen_nothing else None

    def _note_result(
        self, name: str, result: torch.Tensor, args: Any, given: list[torch.Tensor], count: torch.Tensor | None
    ) -> None:
        frames = _frames_of_script()
        place = next(frames, None)
        call = place
        if place is not None and self._notes_places:
            if name.strip("_") in ("mul", "rmul") and any(isinstance(arg, int | float) and not arg for arg in args):
                place = (*place, "times 0")  # so that it is new when a coefficient ramps up
            self.places[place] = result.requires_grad or isinstance(result, LeftOut) or self.places.get(place, False)
        if result.grad_fn is not None and result.numel() == 1:
            note = noted(result)
            note.count = note.count if count is None else count
            note.constant = _constant_added(name, args)
            note.rescaled = Rescaled.NO if self._notes_places else _rescaled(name, args, given)
            reduces = any(tensor.ndim for tensor in given) or "loss" in name
            if call is not None and note.stack is None and not result.ndim and reduces:
                note.value = result.detach()
                note.stack = (call, *frames)
        elif not result.ndim:
            self._follow_count(name, result, args, given)

    def _follow_count(self, name: str, result: torch.Tensor, args: Any, given: list[torch.Tensor]) -> None:
        sources = [self._counts[id(tensor)][1] for tensor in given if id(tensor) in self._counts]
        number = next((arg for arg in args if isinstance(arg, int | float)), None)
        is_tiny_addition = name in ("add", "__add__", "__radd__") and number is not None and abs(number) < 1e-4
        if name in ("sum", "count_nonzero") and not sources:
            self._counts[id(result)] = result, result
        elif sources and (name in _FLOORING or name in _CONVERTING or name in COMPARING or is_tiny_addition):
            self._counts[id(result)] = result, sources[0]
        elif sources and name in ("mul", "__mul__", "__rmul__") and number is not None:
            self._counts[id(result)] = result, sources[0] * number
        elif name in _FLOORING and given and not given[0].ndim and given[0] is not result:
            self._counts[id(result)] = result, given[0]
        else:
            self._counts.pop(id(result), None)

    def clear(self) -> None:
        """Start anew after a backward pass."""
        self.places = {}
        self._counts = {}


def _note_layer(name: str, output: torch.Tensor) -> None:
    if output.grad_fn is not None:
        noted(output).layer = name


def _constant_added(name: str, args: Any) -> Any:
    if name.strip("_") not in _SIGNS or len(args) != 2:
        return None
    pairs = zip(args, _SIGNS[name.strip("_")], strict=True)
    return next((sign * arg for arg, sign in pairs if not getattr(arg, "requires_grad", False)), None)


def _rescaled(name: str, args: Any, given: list[torch.Tensor]) -> Rescaled:
    """The Trainer's own division by `accumulation_steps` does not count."""
    if sum(not tensor.requires_grad for tensor in given) == 1:
        return Rescaled.BY_TENSOR
    if name not in _SCALING or not any(isinstance(arg, numbers.Number) for arg in args):
        return Rescaled.NO
    frame: Any = sys._getframe(1)
    while (caller := frame.f_globals.get("__name__", "")).startswith(_PASSING_ON):
        frame = frame.f_back
    return Rescaled.NO if caller.startswith(_NOT_THE_SCRIPT) else Rescaled.BY_NUMBER


def _frames_of_script() -> Iterator[Place]:
    """The calls that have led here from `Record.watch`, the innermost first."""
    frame: Any = sys._getframe(2)
    is_innermost = True
    while frame and frame.f_code is not Record.watch.__code__:
        module = frame.f_globals.get("__name__", "")
        if is_innermost and module.startswith(_NOT_IN_A_TRIAL):
            return
        if not module.startswith(_NOT_THE_SCRIPT):
            is_innermost = False
            yield _place_of(frame.f_code, frame.f_lasti)
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _place_of(code: CodeType, offset: int) -> Place:
    """From Python 3.11 on, the instruction that makes a call changes as the code warms up. Its position does not."""
    positions = getattr(code, "co_positions", None)
    return code.co_name, code.co_firstlineno, next(islice(positions(), offset // 2, None)) if positions else offset
