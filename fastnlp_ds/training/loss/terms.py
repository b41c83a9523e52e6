"""Reading a loss's graph as a linear sum of *terms*, each of which is one reduction, such as a sum or a mean."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.training.loss.record import Place, Rescaled, note_of
from fastnlp_ds.training.loss.weights import Weight

_MEAN = 1  # torch's number for that reduction
_PASSING = ("ToCopy", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias", "NanToNum", "Expand")
_STAGE_3_HOOKS = ("PreBackwardFunction", "PostBackwardFunction")
_MIXING = ("TopkBackward", "SortBackward", "CdistBackward", "EuclideanDistBackward", "RollBackward")


class Key(NamedTuple):
    """Tells a term from the others, alike on every rank and in every batch."""

    node: str
    stack: tuple[Place, ...] | None = None  # None if no watched code made it
    layers: tuple[str, ...] = ()  # the nearest whose outputs it reads
    rescaled: Rescaled = Rescaled.NO


COMPILED = Key("a compiled loss")
Group = tuple[Key, int | None]
"""A key, and which of its terms is meant. None stands for all, as of a loop over the rows."""


@dataclass(frozen=True)
class Slope:
    """The factors between a term and the loss. `counts` are the divisors, before they were kept from being 0."""

    multipliers: tuple[Weight, ...] = ()
    divisors: tuple[Weight, ...] = ()
    counts: tuple[Weight, ...] = ()

    def times(self, factor: Any) -> "Slope":
        """With one more multiplier."""
        factor = as_weight(factor)
        return (
            self
            if isinstance(factor, float) and factor == 1
            else replace(self, multipliers=(*self.multipliers, factor))
        )

    def over(self, divisor: Any, count: Any = None) -> "Slope":
        """With one more divisor."""
        is_plain = count is None or count is divisor
        divisor = as_weight(divisor)
        counts = (*self.counts, divisor if is_plain else as_weight(count))
        return replace(self, divisors=(*self.divisors, divisor), counts=counts)

    def applied_to(self, value: Any) -> Any:
        """What a term of this value adds to the loss."""
        value = functools.reduce(operator.mul, self.multipliers, value)
        return functools.reduce(operator.truediv, self.divisors, value)

    @property
    def known_divisors(self) -> list[float]:
        """Those that the script has given as Python's numbers."""
        return [
            divisor
            for divisor, count in zip(self.divisors, self.counts, strict=True)
            if isinstance(divisor, float) and divisor is count
        ]

    @property
    def known_multiplier(self) -> float:
        """The product of the multipliers that lie on the host."""
        return math.prod(factor for factor in self.multipliers if isinstance(factor, float))


@dataclass(frozen=True)
class Term:
    """One reduction. `count` is its own divisor, if it is a mean. `value` has the slope `slope_of_value`."""

    node: Any
    output: int
    key: Key
    slope: Slope
    count: Weight | None = None
    size: int = 0  # the number of elements that it reduces
    value: torch.Tensor | None = None
    slope_of_value: Slope = Slope()
    constants: tuple[tuple[Any, Slope], ...] = ()  # that are added on its way to the loss, and no earlier term's
    offsets: tuple[torch.Tensor, ...] = ()  # likewise, those by which a stand-in has changed the loss's value
    ends: tuple[Any, ...] = ()  # the nodes of the layers' outputs and of the weights that it reads
    mixes: bool = False  # whether its graph sorts, or multiplies two matrices that are no weights
    is_opaque: bool = False  # whether it is fused or compiled, so that its graph shows no divisor
    bends_scalars: bool = False  # whether it is a function of other reductions that is not linear, such as their ratio

    @property
    def looks_mixed(self) -> bool:
        """Whether its graph suggests that it does not split."""
        return self.mixes or (self.bends_scalars and bool(self.key.layers))

    @property
    def is_idle(self) -> bool:
        """Whether it only makes the loss need a gradient, as `0 * x.sum()` and `zeros((), requires_grad=True)` do."""
        if (leaf := getattr(self.node, "variable", None)) is not None:
            return not isinstance(leaf, nn.Parameter)
        return self.key.node.startswith("Sum") and self.slope.known_multiplier == 0

    @property
    def share_of_loss(self) -> torch.Tensor | None:
        """What it adds to the loss, if that is known."""
        return None if self.value is None else self.slope_of_value.applied_to(self.value.float().reshape(()))


def as_weight(value: Any) -> Weight:
    """A number of the host's, or else an fp32 scalar that stays on its card."""
    if isinstance(value, torch.Tensor) and value.device.type != CPU:
        return value.detach().float().reshape(())
    return float(value)


def terms_of(loss: torch.Tensor) -> list[Term]:
    """The terms of a loss, in the order in which the script has added them."""
    with torch._C.DisableTorchFunction():
        found: list[Term] = []
        valued: set[int] = set()
        waiting = [Term(loss.grad_fn, loss.output_nr, Key(""), Slope())] if loss.grad_fn else []
        while waiting:
            term = waiting.pop()
            if (note := note_of(term.node)) and note.value is not None:
                key = term.key._replace(stack=note.stack or term.key.stack)
                term = replace(term, key=key, value=note.value, slope_of_value=term.slope)
            if note and note.rescaled > term.key.rescaled and note.stack is None:
                term = replace(term, key=term.key._replace(rescaled=note.rescaled))
            if note and note.constant is not None:
                term = replace(term, constants=(*term.constants, (note.constant, term.slope)))
            if note and note.offset is not None:
                term = replace(term, offsets=(*term.offsets, term.slope.applied_to(note.offset)))
            if (inputs := None if note and note.layer else _linear_inputs(term)) is not None:
                waiting += reversed([*inputs[:1], *(replace(each, constants=(), offsets=()) for each in inputs[1:])])
                continue
            if id(term.value) in valued:  # one call has made several terms, as with label smoothing
                term = replace(term, value=None)
            valued.add(id(term.value))
            found.append(_described(term))
        if not any(term.key.node.startswith("Compiled") for term in found):
            return found
        offsets = tuple(offset for term in found for offset in term.offsets)
        value = own_value(loss, found)
        return [Term(loss.grad_fn, loss.output_nr, COMPILED, Slope(), value=value, offsets=offsets, is_opaque=True)]


def is_any_within_another(terms: Collection[Term]) -> bool:
    """Whether a term is computed from another, as in `x + x**2`. The factor of the inner one would then scale both."""
    nodes = {term.node for term in terms}
    return len(nodes) > 1 and any(nodes & _ends_of(node)[2] != {node} for node in nodes)


def own_value(loss: torch.Tensor, terms: Iterable[Term]) -> torch.Tensor:
    """What a loss is for this rank's batch, even if it was computed from a stand-in."""
    with torch._C.DisableTorchFunction():
        return sum((offset for term in terms for offset in term.offsets), loss.detach().float().sum())


def grouped(terms: Iterable[Term], pooled: Container[Key]) -> dict[Group, list[Term]]:
    """The terms that share a factor: all of a key that is `pooled`, and otherwise each by itself."""
    groups: dict[Group, list[Term]] = {}
    numbers = Counter[Key]()
    for term in terms:
        groups.setdefault((term.key, None if term.key in pooled else numbers[term.key]), []).append(term)
        numbers[term.key] += 1
    return groups


def as_known(term: Term, known: Collection[Group], *, is_first_pass: bool) -> Term:
    """A term with the key that it has in `train_step`, where a callback has called that method itself.

    No trial reaches a later pass, so a number that scales the term there is taken for a coefficient.
    """
    keys = [term.key]
    if term.key.rescaled is Rescaled.BY_NUMBER and not is_first_pass:
        keys.append(term.key._replace(rescaled=Rescaled.NO))
    for own in keys:
        if (own, 0) in known or (own, None) in known:
            return term if own is term.key else replace(term, key=own)
        for key, _ in known:
            if own.stack and key.stack and key == own._replace(stack=own.stack[: len(key.stack)]):
                return replace(term, key=key)
    return term


def _inputs(node: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """The nodes of a node's inputs that need a gradient, with the inputs' shapes."""
    edges = [(earlier, number) for earlier, number in node.next_functions if earlier is not None]
    return [(earlier, tuple(earlier._input_metadata[number].shape)) for earlier, number in edges]


def _linear_inputs(term: Term) -> list[Term] | None:
    """The scalars of which a node is a linear function, or None if it is none."""
    node = term.node
    name = type(node).__name__
    edges = list(node.next_functions)
    slope = term.slope
    is_first = bool(edges) and edges[0][0] is not None
    is_alone = sum(earlier is not None for earlier, _ in edges) == 1
    if name.startswith(_PASSING + _STAGE_3_HOOKS) and is_alone:
        slopes = [slope] * len(edges)
    elif name.startswith("NegBackward"):
        slopes = [slope.times(-1)]
    elif name.startswith(("AddBackward", "SubBackward")):
        slopes = [slope, slope.times(getattr(node, "_saved_alpha", 1) * (1 if name.startswith("Add") else -1))]
    elif name.startswith("RsubBackward"):
        slopes = [slope.times(-node._saved_alpha), slope]
    elif name.startswith("MulBackward") and is_alone:
        slopes = [slope.times(node._saved_other if is_first else node._saved_self)] * 2
    elif name in ("DivBackward0", "DivBackward1") and is_alone and is_first:
        note = note_of(node)
        slopes = [slope.over(node._saved_other, note and note.count)] * 2
    elif name.startswith(("SumBackward", "MeanBackward")) and (scalars := _scalars_within(node)):
        edges = scalars
        slopes = [slope.over(len(edges)) if name.startswith("Mean") else slope] * len(edges)
    else:
        return None
    pairs = zip(edges, slopes, strict=False)
    return [replace(term, node=earlier, output=at, slope=own) for (earlier, at), own in pairs if earlier is not None]


def _scalars_within(reduction: Any) -> list[tuple[Any, int]]:
    """The scalars that a sum or a mean is taken of, if it is of one, or of a stack of them."""
    ((source, shape),) = _inputs(reduction)
    if not shape:
        return list(reduction.next_functions)
    return list(source.next_functions) if type(source).__name__.startswith("Stack") and len(shape) == 1 else []


def _described(term: Term) -> Term:
    node = term.node
    name = type(node).__name__
    count: Weight | None = None
    ends, mixes, _ = _ends_of(node)
    if node in ends:
        count = None
    elif name.startswith("NllLoss") and node._saved_reduction == _MEAN:
        count = as_weight(node._saved_total_weight)
    elif name.startswith("Mean") or getattr(node, "_saved_reduction", None) == _MEAN:
        count = float(math.prod(_inputs(node)[0][1]))
    layers = {note.layer for note in map(note_of, ends) if note and note.layer}
    name = "a layer's output" if node in ends and layers else name
    shapes = [] if node in ends else [shape for _, shape in _inputs(node)]
    return replace(
        term,
        key=term.key._replace(node=name, layers=tuple(sorted(layers))),
        count=count,
        size=math.prod(shapes[0]) if shapes else 0,
        ends=ends,
        mixes=mixes,
        is_opaque=isinstance(node, BackwardCFunction),
        bends_scalars=bool(shapes) and not any(shapes) and not hasattr(node, "_saved_reduction"),
    )


def _ends_of(first: Any) -> tuple[tuple[Any, ...], bool, set[Any]]:
    """The nodes at which a term's graph ends, whether it looks as if it mixes rows, and all its nodes."""
    ends = []
    mixes = False
    seen = {first}
    waiting = [first]
    while waiting:
        node = waiting.pop()
        name = type(node).__name__
        if name == "AccumulateGrad" or ((note := note_of(node)) and note.layer):
            ends.append(node)
            continue
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        mixes |= name.startswith(_MIXING) or (name == "MmBackward0" and sum(not _is_weight(e) for e in inputs) == 2)
        waiting += [earlier for earlier in dict.fromkeys(inputs) if earlier not in seen]
        seen.update(inputs)
    return tuple(ends), mixes, seen


def _is_weight(node: Any) -> bool:
    """Whether a node is a weight, or a function of that alone."""
    while len(inputs := [earlier for earlier, _ in node.next_functions if earlier is not None]) == 1:
        if (note := note_of(node)) and note.layer:
            return False
        node = inputs[0]
    return not inputs
