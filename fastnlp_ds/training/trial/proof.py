"""Finding each term's kind: the one whose factors turn the gradients of a batch's parts into that of the whole."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fastnlp_ds.training.loss import kinds
from fastnlp_ds.training.loss.kinds import BY_GRAPH, Batch, Kind
from fastnlp_ds.training.loss.terms import COMPILED, Group, Key, Slope, Term, grouped
from fastnlp_ds.training.trial.gradients import AtLayer, Sketch
from fastnlp_ds.training.trial.runs import Run


@dataclass
class Proof:
    """The kinds that each group of terms may have, the best first, or why the loss does not split."""

    kinds: dict[Group, list[Kind]] = field(default_factory=dict)
    pooled: set[Key] = field(default_factory=set)
    problem: str | None = None
    is_open: bool = False  # whether other samples may yet show that it does
    shown: set[Group] = field(default_factory=set)  # those with a gradient in two parts or more, in the latest trial
    tried: set[Group] = field(default_factory=set)  # all that it had, but for penalties on the weights


@dataclass(frozen=True)
class _Found:
    """One group of terms in one run."""

    terms: list[Term]
    sketches: list[Sketch]
    batch: Batch


def prove(whole: Run, parts: list[Run], known: Proof, *, is_coarse: bool, are_matched: bool) -> Proof:
    """Add to what is `known`. Unless the parts' layers have given the whole's outputs, rounding may weigh much."""
    numbers = [Counter(term.key for term in run.terms) for run in (whole, *parts)]
    pooled = known.pooled | {key for own in numbers[1:] for key in own if own[key] != numbers[0][key]}
    if any(numbers[0][key] != sum(own[key] for own in numbers[1:]) for key in pooled):
        return Proof(problem="the parts of a batch give other terms than the whole")
    proof = Proof(dict(known.kinds), pooled)
    runs = [_groups_of(run, pooled, as_one=(COMPILED, 0) in known.kinds) for run in (whole, *parts)]
    for group, big in runs[0].items():
        small = [own.get(group, _Found([], [], run.batch)) for own, run in zip(runs[1:], parts, strict=True)]
        is_pooled = group[1] is None
        earlier = known.kinds.get(group)
        possible = earlier or kinds.candidates(big.terms, big.batch, pooled=is_pooled)
        tolerance = (0.05 if is_coarse else 1e-4) * (1 if are_matched or not earlier else 5 if is_coarse else 100)
        size = _size(big)
        if group[0].layers:
            proof.tried.add(group)
        if sum(_size(own) > 0 for own in small) > 1:
            proof.shown.add(group)
        if not is_pooled and big.terms[0].bends_scalars and not _is_constant(big, small, tolerance):
            return Proof(problem="a term is no linear function of sums over the batch")
        if not earlier and any(own.is_blank for sketch in big.sketches for own in sketch.values()):
            return Proof(problem="a layer's outputs have all been 0 so far", is_open=True)
        if not 0 < size < math.inf:
            if not earlier and any(term.key.layers for term in big.terms):
                return Proof(problem="a term has had no gradient so far", is_open=True)
            if size == 0 and any(_size(own) > 0 for own in small):
                return Proof(problem="a term has a gradient in a part of a batch, and none in the whole")
            proof.kinds[group] = earlier or [Kind.SAMPLES]
            continue
        exactness = 0.01 if is_coarse else 1e-4
        proof.kinds[group] = [
            kind
            for kind in possible
            if (factors := _factors(kind, big, small, is_pooled, exactness)) and _agree(big, small, factors, tolerance)
        ]
        if not proof.kinds[group]:
            return Proof(problem="a term mixes the rows of a batch, or depends on its size or padding")
    return proof


def _groups_of(run: Run, pooled: set[Key], *, as_one: bool) -> dict[Group, _Found]:
    sketches = {id(term): sketch for term, sketch in zip(run.terms, run.sketches, strict=True)}
    groups = {
        group: _Found(terms, [sketches[id(term)] for term in terms], run.batch)
        for group, terms in grouped(run.terms, pooled).items()
    }
    if as_one:  # as the real pass shows it, where the trial's is not compiled
        sums = _sums(_Found(run.terms, run.sketches, run.batch), 1.0)
        sketch = {name: AtLayer(own, float(own.square().sum()), 0) for name, own in sums.items()}
        term = Term(None, 0, COMPILED, Slope(), value=torch.tensor(run.loss), is_opaque=True)
        groups[COMPILED, 0] = _Found([term], [sketch], run.batch)
    return groups


def _slope(slope: Slope) -> float:
    """A coefficient of 0 counts as 1, since it may grow."""
    divisor = math.prod(map(float, slope.divisors))
    return math.prod(float(kinds.never_zero(factor)) for factor in slope.multipliers) / divisor if divisor else math.nan


def _sums(found: _Found, factor: float) -> dict[str, torch.Tensor]:
    sums: dict[str, torch.Tensor] = {}
    for term, sketch in zip(found.terms, found.sketches, strict=True):
        for name, at_layer in sketch.items():
            sums[name] = sums.get(name, 0) + factor * _slope(term.slope) * at_layer.sums
    return sums


def _size(found: _Found) -> float:
    pairs = zip(found.terms, found.sketches, strict=True)
    return math.sqrt(sum(_slope(term.slope) ** 2 * own.square for term, sketch in pairs for own in sketch.values()))


def _value(found: _Found) -> float:
    """NaN unless it is known."""
    values = [math.nan if t.value is None else float(t.value) * _slope(t.slope_of_value) for t in found.terms]
    return sum(values) if all(term.slope is term.slope_of_value for term in found.terms) else math.nan


def _is_constant(big: _Found, small: Sequence[_Found], tolerance: float) -> bool:
    has_gradient = _size(big) > 0 or not big.terms[0].key.layers
    return has_gradient and all(_agree(big, [own], [1.0], tolerance / 50) for own in small)


def _factors(kind: Kind, big: _Found, small: Sequence[_Found], is_pooled: bool, exactness: float) -> list[float]:
    """The parts' factors under a kind, or none if the counts in the graphs rule that out."""
    amounts = [kinds.amount(kind, own.terms, own.batch, pooled=is_pooled) for own in (big, *small)]
    whole, *parts = (kinds.Amount(float(each.divisor), float(each.count)) for each in amounts)
    total = sum(part.count for part in parts)
    factors = [float(kinds.share(kind, part, total)) for part in parts]
    if kind in BY_GRAPH and not math.isclose(whole.count, total, rel_tol=exactness):
        return []
    if is_pooled:
        return factors
    # A part that lacks the term must have had nothing to add. A count has to show that: a gradient may be 0 by chance.
    is_covered = all(own.terms for own in small) or big.terms[0].size == sum(t.size for own in small for t in own.terms)
    if kind not in BY_GRAPH and not is_covered:
        return []

    def element_weight(found: _Found) -> float:
        term = found.terms[0]
        count = 1.0 if term.count is None else float(term.count)
        return _slope(term.slope) / count if count else math.nan

    wanted = element_weight(big)
    weights = [
        (element_weight(own), factor) for own, factor in zip(small, factors, strict=True) if own.terms and factor
    ]
    has_hidden_divisor = all(math.isclose(weight, wanted, rel_tol=1e-6) for weight, _ in weights)
    is_right = all(math.isclose(weight * factor, wanted, rel_tol=exactness) for weight, factor in weights)
    return factors if has_hidden_divisor or is_right else []


def _agree(big: _Found, small: Sequence[_Found], factors: Sequence[float], tolerance: float) -> bool:
    """Whether the parts, times their factors, have the whole's gradient and value."""
    counted = [(own, factor) for own, factor in zip(small, factors, strict=True) if factor and own.terms]
    expected = _sums(big, 1.0)
    found = [_sums(own, factor) for own, factor in counted]
    size = _size(big)
    for name in set(expected).union(*found):
        wanted = expected.get(name, torch.zeros(()))
        difference = (sum(sums.get(name, 0) for sums in found) - wanted).abs().max()
        if not difference <= tolerance * (size + wanted.abs().max()):
            return False

    if len(big.terms) == 1 and all(len(own.terms) == 1 for own, _ in counted):
        for name, at_layer in big.sketches[0].items():
            owns = [
                (own.sketches[0][name], f * _slope(own.terms[0].slope)) for own, f in counted if name in own.sketches[0]
            ]
            if (
                at_layer.length and len(owns) > 1 and sum(own.length for own, _ in owns) == at_layer.length
            ):  # each has rows of its own
                norm = math.sqrt(sum(own.square * slope**2 for own, slope in owns))
                if not abs(norm - math.sqrt(at_layer.square) * abs(_slope(big.terms[0].slope))) <= tolerance * size:
                    return False

    values = [factor * _value(own) for own, factor in counted]
    return not abs(sum(values) - _value(big)) > tolerance * (sum(map(abs, values)) + size) + 1e-6
