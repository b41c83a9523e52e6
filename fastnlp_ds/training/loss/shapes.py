"""Telling when the ranks' graphs have taken a shape that no trial has seen."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastnlp_ds.distributed import consistency
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.terms import Group, Key

EDITED = "a callback has edited the batch"
_UNEVEN = "the ranks' batches are padded differently"
_digest = functools.lru_cache(maxsize=4096)(consistency.digest)


@dataclass(frozen=True, repr=False)
class Report:
    """What a rank's pass was like. Its `repr` is a hash, so that ranks which agree exchange no more than that.

    :param features: the places that it has reached, and its groups of terms.
    :param multipliers: of the groups that have any on the host.
    :param guesses: the kinds that its graph suggests for groups that have none yet.
    """

    features: set[Any]
    multipliers: dict[Group, float]
    widths: Any
    is_repeat: bool
    on_card: bool
    idle: frozenset[str] = frozenset()  # the layers that it ties in with a coefficient of 0
    guesses: dict[Group, Kind] = field(default_factory=dict)
    mixing: set[Group] = field(default_factory=set)  # those of them that look as if they mixed rows

    def __repr__(self) -> str:
        own = sum(map(_digest, self.features)), list(self.multipliers.values())
        return repr((own, self.widths, self.is_repeat, self.on_card))


def groups_in(features: Iterable[Any]) -> list[Group]:
    """The groups of terms among some features, in an order that all ranks share."""
    return sorted((each for each in features if isinstance(each[0], Key)), key=_digest)


class Seen:
    """The features that have been tried: at all, and where only some ranks had them."""

    def __init__(self) -> None:
        self.features: set[Any] = set()
        self._partial: set[Any] = set()

    @property
    def is_uneven(self) -> bool:
        """Whether batches that are padded differently have been tried."""
        return _UNEVEN in self._partial

    def add(self, shapes: Sequence[set[Any]], *, is_uneven: bool) -> None:
        """Note the features of a trial's runs."""
        self.features = self.features.union(*shapes)
        self._partial |= _partial(shapes) | ({_UNEVEN} if is_uneven else set())

    def forget(self, features: set[Any]) -> None:
        """Have these tried again when they next occur."""
        self.features -= features

    def take_news(self, reports: Sequence[Report]) -> tuple[set[Any], set[Any]]:
        """The features that are new, and those that are new as a difference between ranks. They then count as seen."""
        shapes = [report.features for report in reports]
        partial = _partial(shapes) | ({_UNEVEN} if len({report.widths for report in reports}) > 1 else set())
        for group in set().union(*(report.multipliers for report in reports)):
            if len({report.multipliers.get(group, 1.0) for report in reports if group in report.features}) > 1:
                partial.add(("multiplier", group))
        news = set().union(*shapes) - self.features, partial - self._partial
        self.features |= news[0]
        self._partial |= partial
        return news


def _partial(shapes: Sequence[set[Any]]) -> set[Any]:
    return set().union(*shapes) - set.intersection(*shapes) if shapes else set()
