"""Telling when the ranks' graphs have taken a shape that no trial has seen."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastnlp_ds.distributed import consistency
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.record import Place
from fastnlp_ds.training.loss.terms import Group, Key, Term

Feature = tuple[Any, Any]
"""One of the things that tell a graph from another: a group of terms, a place that was reached, or a remark."""

_UNEVEN: Feature = "the ranks pad differently", "their batches"
_digest = functools.lru_cache(maxsize=4096)(consistency.digest)


def features_of(places: Mapping[Place, bool], groups: Mapping[Group, list[Term]], num_samples: int) -> set[Feature]:
    """A pass's features. A place comes with whether its result needs a gradient."""
    pooled = [group for group in groups if group[1] is None]
    skipping = [("a loop skips rows", group) for group in pooled if len(groups[group]) % max(num_samples, 1)]
    divided = {group: terms[0].slope.known_divisors for group, terms in groups.items() if num_samples > 1}
    by_rows = [("is divided by the rows", (group, num_samples in own)) for group, own in divided.items()]
    return {*places.items(), *groups, *skipping, *by_rows}


def groups_in(features: Iterable[Feature]) -> list[Group]:
    """The groups of terms among some features, in an order that all ranks share."""
    return sorted((feature for feature in features if isinstance(feature[0], Key)), key=_digest)


def multipliers_of(groups: Mapping[Group, list[Term]], kinds: Mapping[Group, list[Kind]]) -> dict[Group, float]:
    """The coefficients on the host, which must be the same on all ranks unless they are what a term is a mean by."""
    plain = [group for group in groups_in(groups) if kinds.get(group, [])[:1] != [Kind.INVERSE]]
    return {group: groups[group][0].slope.known_multiplier for group in plain}


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """What a rank's pass was like. Its `repr` is a hash, so that ranks which agree exchange no more than that."""

    features: set[Feature]
    multipliers: dict[Group, float]
    widths: Any  # to which its batch is padded, until a trial has seen batches that differ in that
    is_repeat: bool
    on_card: bool  # whether any of its counts is
    layers: frozenset[str]  # whose outputs its loss reads
    guesses: dict[Group, Kind]  # what its graph suggests for the groups that have no kind yet
    looks_mixed: bool  # whether any of those looks as if it mixed rows

    def __repr__(self) -> str:
        features = sum(map(_digest, self.features))
        return repr((features, list(self.multipliers.values()), self.widths, self.is_repeat, self.on_card))


class Unseen(NamedTuple):
    """Features that are `new`, and those that only some ranks have, for the first time."""

    new: set[Feature]
    partial: set[Feature]


class Seen:
    """The features that have been tried: at all, and where only some ranks had them."""

    def __init__(self) -> None:
        self.features: set[Feature] = set()
        self._partial: set[Feature] = set()

    @property
    def is_uneven(self) -> bool:
        """Whether batches that are padded differently have been tried."""
        return _UNEVEN in self._partial

    def add(self, runs: Sequence[set[Feature]], *, is_uneven: bool) -> None:
        """Note the features of a trial's runs."""
        self.features = self.features.union(*runs)
        self._partial |= _partial(runs) | ({_UNEVEN} if is_uneven else set())

    def forget(self, features: set[Feature]) -> None:
        """Have these tried again when they next occur."""
        self.features -= features

    def take_unseen(self, reports: Sequence[Report]) -> Unseen:
        """What is unseen in the ranks' passes. It then counts as seen."""
        features = [report.features for report in reports]
        partial = _partial(features) | ({_UNEVEN} if len({report.widths for report in reports}) > 1 else set())
        for group in set().union(*(report.multipliers for report in reports)):
            if len({report.multipliers[group] for report in reports if group in report.multipliers}) > 1:
                partial.add(("the ranks' coefficients differ", group))
        unseen = Unseen(set().union(*features) - self.features, partial - self._partial)
        self.features |= unseen.new
        self._partial |= partial
        return unseen


def _partial(features: Sequence[set[Feature]]) -> set[Feature]:
    return set().union(*features) - set.intersection(*features) if features else set()
