"""What a term is a mean over, and the factor that makes a rank's term its share of the big batch's."""

import enum
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastnlp_ds.hf.models import is_causal, transformers_models
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.loss.terms import Term, as_weight
from fastnlp_ds.training.loss.weights import Weight

IGNORED = -100


class Kind(enum.Enum):
    """In the order of preference, where a trial cannot tell them apart. The first ones follow each batch's graph."""

    COUNT = "a mean, by the reduction's own count"
    DIVISOR = "a mean, by all that it is divided by"
    INVERSE = "a mean, by all that it is divided and multiplied by"
    NEXT_LABELS = "a mean over the labels but each row's first"
    LABELS = "a mean over the labels"
    SAMPLES = "a mean over the samples, or a constant"
    SUM = "a sum"


BY_GRAPH = (Kind.COUNT, Kind.DIVISOR, Kind.INVERSE)


@dataclass(frozen=True)
class Batch:
    """What a term may be a mean over, besides the counts in its graph."""

    num_samples: int
    labels: torch.Tensor | None = None
    is_causal: bool = False


@dataclass(frozen=True)
class Amount:
    """What a rank's term has been divided by, and what it adds to the big batch's divisor. Only a clamp parts them."""

    divisor: Weight
    count: Weight


def labels_in(batch: Any) -> torch.Tensor | None:
    """The labels of a batch's tokens, as Transformers names them."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.ndim > 1 else None


def has_causal(model: nn.Module) -> bool:
    """Whether a model is, or holds, a Transformers model that predicts each next token."""
    return any(map(is_causal, transformers_models(model)))


def widths_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    """The sizes to which a batch's tensors are padded."""
    return tuple(tuple(tensor.shape[1:]) for tensor in tensors_in(batch) if not tensor.is_nested)


def candidates(terms: Sequence[Term], batch: Batch, *, pooled: bool) -> list[Kind]:
    """The kinds that a group of terms may have."""
    first = terms[0]
    kinds = [Kind.COUNT] if first.count is not None and not pooled else []
    kinds += [Kind.DIVISOR, Kind.INVERSE]
    if first.is_opaque and batch.labels is not None:
        kinds += [Kind.NEXT_LABELS, Kind.LABELS][:: 1 if batch.is_causal else -1]
    return [*kinds, Kind.SAMPLES, Kind.SUM]


def guess(terms: Sequence[Term], batch: Batch, accumulation: int) -> Kind:
    """The kind that the graph suggests, for terms that no trial can reach."""
    first = terms[0]
    slope = first.slope
    if len(terms) > 1:
        return Kind.SAMPLES
    if any(
        count is not divisor or isinstance(count, torch.Tensor)
        for count, divisor in zip(slope.counts, slope.divisors, strict=True)
    ):
        return Kind.DIVISOR
    is_undivided = not slope.multipliers and slope.divisors in ((), (accumulation,))
    if first.key.node.startswith("Sum") and first.key.layers:
        return Kind.SUM if is_undivided else Kind.DIVISOR if not slope.multipliers else Kind.SAMPLES
    return next(kind for kind in candidates(terms, batch, pooled=False) if kind not in (Kind.DIVISOR, Kind.INVERSE))


def amount(kind: Kind, terms: Sequence[Term], batch: Batch, *, pooled: bool) -> Amount:
    """A batch's amount for a group of terms, which it may lack. A repeat has no samples."""
    if kind in (Kind.SAMPLES, Kind.SUM):
        return Amount(float(batch.num_samples), float(batch.num_samples))
    if not terms or not batch.num_samples:
        return Amount(0.0, 0.0)
    if kind in (Kind.LABELS, Kind.NEXT_LABELS):
        assert batch.labels is not None
        count = as_weight((batch.labels[..., int(kind is Kind.NEXT_LABELS) :] != IGNORED).sum())
        return Amount(count, count)
    first = terms[0]
    own: list[Weight] = [] if first.count is None or pooled else [first.count]
    if kind is Kind.COUNT:
        return Amount(own[0], own[0])
    slope = first.slope
    if kind is Kind.INVERSE:
        own += [1 / never_zero(factor) for factor in slope.multipliers]
    divisor = _size_of([*own, *slope.divisors])
    is_plain = all(count is other for count, other in zip(slope.counts, slope.divisors, strict=True))
    return Amount(divisor, divisor if is_plain else _size_of([*own, *slope.counts]))


def _size_of(factors: list[Weight]) -> Weight:
    """Their product, without its sign."""
    return operator.abs(functools.reduce(operator.mul, factors)) if factors else 1.0  # type: ignore[return-value]


def never_zero(factor: Weight) -> Weight:
    """A coefficient, or 1 while that is 0."""
    return torch.where(factor == 0, 1.0, factor) if isinstance(factor, torch.Tensor) else factor or 1.0


def share(kind: Kind, own: Amount, total: Weight) -> Weight:
    """The factor for a batch's term, given the sum of all batches' counts. The products add up to the big batch's."""
    if kind is Kind.SUM:
        return float(bool(own.count))
    if not isinstance(total, torch.Tensor):
        return own.divisor / max(total, own.divisor) if own.count > 0 else 0.0
    if not isinstance(own.count, torch.Tensor) and not own.count:
        return 0.0
    ratio = own.divisor / (total if own.divisor is own.count else total.clamp(min=own.divisor))
    return torch.where(own.count > 0, ratio, 0.0) if isinstance(own.count, torch.Tensor) else ratio
