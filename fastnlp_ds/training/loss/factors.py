"""The way by weights: one small all-reduce gives each rank a factor for each term of its loss."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.training.loss import kinds, values
from fastnlp_ds.training.loss.kinds import Amount, Kind
from fastnlp_ds.training.loss.terms import Term
from fastnlp_ds.training.loss.weights import Weight, is_one, times


@dataclass(frozen=True)
class Part:
    """This rank's part of one of the big batch's terms. It has no `terms` if its batch did not lead to any."""

    kind: Kind
    terms: list[Term]
    amount: Amount


@dataclass
class Weighing:
    """How one backward pass is weighed. The mean of the ranks' `shown` values is the round's loss."""

    num_samples: float  # of the round
    count: Weight | None = None  # that the round's loss is a mean over, if it is one mean
    is_sum: bool = False
    factors: list[tuple[Term, Weight]] = field(default_factory=list)
    shown: Weight = 0.0
    may_differ: bool = False  # whether the ranks' graphs may


def host_numbers(parts: Sequence[Part], num_samples: int) -> list[float]:
    """What this rank adds to the sums that the host takes. A count on a card is left out."""
    counts = [part.amount.count for part in parts]
    return [num_samples, *(0.0 if isinstance(count, torch.Tensor) else count for count in counts)]


def totals(
    parts: Sequence[Part], num_samples: int, job: Job, copies: int, *, are_equal: bool, on_card: bool
) -> tuple[float, list[Weight]]:
    """The round's samples, and each term's count. `copies` ranks have each batch. Collective, but awaits no card."""
    own = host_numbers(parts, num_samples)
    samples, *sums = (n / copies for n in ([job.mesh.size * n for n in own] if are_equal else collectives.total(own)))
    if not on_card:
        return samples, [*sums]
    counts = [part.amount.count for part in parts]
    stacked = torch.stack([c if isinstance(c, torch.Tensor) else torch.full((), c, device=job.device) for c in counts])
    if job.mesh.size > 1:
        dist.all_reduce(stacked, group=job.mesh.world.group)
    return samples, [*(stacked if copies == 1 else stacked / copies)]


def weigh(
    value: torch.Tensor, parts: Sequence[Part], own_samples: int, sums: tuple[float, list[Weight]], num_replicas: int
) -> Weighing:
    """Work out the factors for a loss of this `value`, from the round's `sums`. They make up for ZeRO's mean."""
    num_samples, counts = sums
    weighing = Weighing(num_samples, is_sum=bool(parts) and all(part.kind is Kind.SUM for part in parts))
    if len(parts) == 1 and not weighing.is_sum:
        weighing.count = counts[0]
    for part, total in zip(parts, counts, strict=True):
        factor = kinds.share(part.kind, part.amount, total) * num_replicas
        weighing.factors += [(term, factor) for term in part.terms]
    weighing.shown = values.part_of_round(value, weighing.factors, own_samples / num_samples * num_replicas)
    return weighing


@contextmanager
def applied(factors: Sequence[tuple[Term, Weight]]) -> Iterator[None]:
    """Multiply the gradient of each term in a backward pass."""
    by_node: dict[Any, dict[int, Weight]] = {}
    for term, factor in factors:
        if not is_one(factor):
            by_node.setdefault(term.node, {})[term.output] = factor
    with ExitStack() as stack:
        for node, own in by_node.items():
            stack.enter_context(node.register_prehook(functools.partial(_scaled, own)))
        yield


def _scaled(factors: Mapping[int, Weight], gradients: tuple[torch.Tensor | None, ...]) -> tuple[Any, ...]:
    return tuple(times(g, factors[at]) if g is not None and at in factors else g for at, g in enumerate(gradients))


class RoundWeights:
    """What each round of an accumulation weighs: its count if the loss is one mean, 1 for a sum, or its samples."""

    def __init__(self) -> None:
        self._unit: str | None = None
        self._weight: Weight = 0.0
        self._num_samples = 0.0
        self._has_several = False

    def next(self, weighing: Weighing, *, is_first: bool) -> Weight:
        """The weight of a round, which may be its step's first."""
        self._has_several |= weighing.count is None and not weighing.is_sum
        weight: Weight = weighing.num_samples
        unit = "samples"
        if weighing.is_sum and not self._has_several:
            weight = 1.0
            unit = "rounds"
        elif weighing.count is not None and not self._has_several:
            weight = weighing.count
            unit = "counts"
        if is_first or self._unit is None:
            self._unit = unit
            self._weight = 0.0
            self._num_samples = 0.0
        if unit != self._unit:  # a further term has appeared within a step
            weight = weighing.num_samples * kinds.never_zero(self._weight) / self._num_samples
        self._weight = self._weight + weight
        self._num_samples += weighing.num_samples
        return weight
