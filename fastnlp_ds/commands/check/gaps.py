"""Measuring how far the ranks' values are from those of one process."""

import itertools
import math
import numbers
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fastnlp_ds.commands.check.record import Tensors

_LAST_DIGITS = 2 * torch.finfo(torch.float32).eps  # of a weight, to which its update is rounded
_PIECE = 2**18


@dataclass(frozen=True)
class Distance:
    """The norm of a difference, and that of the value in one process."""

    difference: float = 0.0
    size: float = 0.0

    def relative(self, least_size: float = 0.0) -> float:
        """The difference as a share of the size. It is infinite, and never NaN, where no share can be given."""
        size = max(self.size, least_size)
        if self.difference == 0:
            return 0.0
        return self.difference / size if size > 0 and math.isfinite(self.difference + size) else math.inf


def combined(distances: list[Distance]) -> Distance:
    """The distance of several tensors as one."""
    return Distance(math.hypot(*(d.difference for d in distances)), math.hypot(*(d.size for d in distances)))


@dataclass(kw_only=True)
class StepGaps:
    """One step's. `gradients` has an entry for each backward pass."""

    losses: tuple[float, float] | None = None  # the ranks', and that of one process
    gradients: list[dict[str, Distance]] = field(default_factory=list)
    updates: dict[str, Distance] = field(default_factory=dict)  # of parameters that had the same gradient in both runs
    others: dict[str, Distance] = field(default_factory=dict)  # the changes in buffers and other parameters
    has_overflowed: bool = False


class Gaps:
    """All that has been measured so far. In each pair of arguments, the ranks' comes first."""

    def __init__(self) -> None:
        self.steps: list[StepGaps] = []
        self.precisions: set[str] = set()
        self.optimizers: set[str] = set()
        self.results: dict[str, list[tuple[Any, Any]]] = {}  # of each evaluation
        self.unstepped: list[str] = []  # the optimizers that have had a gradient, and no update
        self.outputs: list[Distance] = []  # of an evaluation's floating-point outputs
        self.num_predictions = 0  # the elements of its other outputs
        self.num_turned = 0.0  # and how many of them differ, where a count that is nearly right weighs less
        self.has_own_outputs = False  # whether the metrics of one process got any that were not the ranks'
        self.parting: str | None = None  # how the runs came to do different things
        self._step = StepGaps()

    def note_precision(self, name: str) -> None:
        """Note a precision in which some of the step is computed."""
        self.precisions.add(name.removesuffix("-mixed"))

    def add_gradients(self, theirs: Tensors | None, own: Tensors) -> None:
        """Compare the gradients after a backward pass. None stands for some that are not finite."""
        if theirs is None:
            self._step.has_overflowed = True
            if "fp16" not in self.precisions and all(gradient.isfinite().all() for gradient in own.values()):
                self.parting = "the ranks' gradient was not finite, and that of one process was"
            return
        zero = torch.zeros(())
        names = theirs | own
        self._step.gradients.append({name: _distance(theirs.get(name, zero), own.get(name, zero)) for name in names})

    def add_outside_gradient(self, name: str, theirs: torch.Tensor, own: torch.Tensor) -> None:
        """Compare the gradient of a parameter outside the model, as a part of the latest backward pass's."""
        if not self._step.gradients or name in self._step.gradients[-1]:
            self._step.gradients.append({})
        self._step.gradients[-1][name] = _distance(theirs, own)

    def add_update(
        self, before: Tensors, theirs: Tensors, own: Tensors, stepped: Container[str], kinds: set[str]
    ) -> None:
        """Compare what a step has changed, in the 1-norm, in which the few elements that turn a sign count little."""
        self.optimizers |= kinds
        for name in own.keys() & before.keys() & theirs.keys():
            if own[name].shape == before[name].shape == theirs[name].shape:
                distances = self._step.updates if name in stepped else self._step.others
                distances[name] = _distance_of_changes(theirs[name], own[name], before[name])

    def end_step(self, their_loss: float | None, own_loss: float | None) -> None:
        """Note the losses, if both runs have shown one, and begin the next step."""
        if their_loss is not None and own_loss is not None and not self._step.has_overflowed:
            self._step.losses = their_loss, own_loss
        self.steps.append(self._step)
        self._step = StepGaps()

    def add_outputs(self, theirs: Any, own: Any) -> None:
        """Compare the model's outputs for a batch of an evaluation. Generated texts may differ in length."""
        if isinstance(own, Mapping) and isinstance(theirs, Mapping):
            for key in own:
                self.add_outputs(theirs.get(key), own[key])
        elif isinstance(own, list | tuple) and isinstance(theirs, list | tuple):
            for pair in itertools.zip_longest(theirs, own):
                self.add_outputs(*pair)
        elif _is_numeric(own) and _is_numeric(theirs):
            self._add_tensors(torch.as_tensor(theirs), torch.as_tensor(own))
        elif isinstance(own, str | int) or isinstance(theirs, str | int):
            self.num_predictions += 1
            self.num_turned += theirs != own

    def _add_tensors(self, theirs: torch.Tensor, own: torch.Tensor) -> None:
        if theirs.shape != own.shape:
            self.num_predictions += own.numel()
            self.num_turned += own.numel()
        elif own.is_floating_point():
            self.outputs.append(_distance(theirs, own))
        else:
            self.num_predictions += own.numel()
            self.num_turned += min(int((theirs != own).sum()), _distance(theirs, own).relative(1) * own.numel())

    def add_results(self, theirs: dict[str, Any], own: dict[str, Any], prefix: str) -> None:
        """Note an evaluation's results."""
        for name in own | theirs:
            self.results.setdefault(prefix + name, []).append((theirs.get(name), own.get(name)))


def _difference(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`one - other`, with 0 where both are infinite alike."""
    return (one - other).masked_fill_(one == other, 0)


def _in_pieces(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Matching pieces of tensors, in fp32 on the host. Whole ones would need several times a table's memory."""
    flat = [tensor.detach().reshape(-1).split(_PIECE) for tensor in torch.broadcast_tensors(*tensors)]
    return ([piece.cpu().float() for piece in pieces] for pieces in zip(*flat, strict=True))


def _distance(theirs: torch.Tensor, own: torch.Tensor) -> Distance:
    return combined(
        [
            Distance(float(_difference(one, other).norm()), float(other.nan_to_num(math.nan, 0, 0).norm()))
            for one, other in _in_pieces(theirs, own)
        ]
    )


def _distance_of_changes(theirs: torch.Tensor, own: torch.Tensor, before: torch.Tensor) -> Distance:
    difference = 0.0
    size = 0.0
    for one, other, old in _in_pieces(theirs, own, before):
        size += float(_difference(other, old).abs_().sum())
        if not torch.equal(one, other):
            difference += float(_difference(one, other).abs_().sub_(other.abs(), alpha=_LAST_DIGITS).relu_().sum())
    return Distance(difference, size)


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, torch.Tensor | float)


def distances_in(theirs: Any, own: Any) -> Iterator[Distance]:
    """Those of the numbers in a metric's result. Anything else that differs is infinitely far."""
    if isinstance(theirs, numbers.Real) and isinstance(own, numbers.Real):
        is_same = theirs == own or (math.isnan(theirs) and math.isnan(own))
        yield Distance(0.0 if is_same else abs(float(theirs) - float(own)), abs(float(own)))
    elif isinstance(theirs, list) and isinstance(own, list) and len(theirs) == len(own):
        for pair in zip(theirs, own, strict=True):
            yield from distances_in(*pair)
    else:
        yield Distance(0.0 if theirs == own else math.inf)
