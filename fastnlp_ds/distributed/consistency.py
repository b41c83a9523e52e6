"""The check that all ranks agree. While they do, it costs one all-reduce of a few integers."""

from collections.abc import Collection
from typing import Any, NamedTuple

import xxhash

from fastnlp_ds.distributed import call_sites, collectives

MESSAGE_LENGTH = 9  # of every check and meeting, so that ranks in different ones still understand each other
_NO_OPINION = -(2**62)


class Whereabouts(NamedTuple):
    """Where a rank is. The fields from `part` on are for `calls`, and say whether it can help rank 0 there."""

    topic: str
    owner: int | None = None  # the number of the object whose call it is
    is_call: bool = False  # of the script's
    part: Any = None
    targets: list[int] | None = None
    moment: Any = None
    site: list[call_sites.Frame] | None = None

    def is_with(self, other: "Whereabouts") -> bool:
        """Whether both are at one call, though perhaps in the two branches of an `if`."""
        return self[:2] == other[:2] and not call_sites.are_in_sequence(self.site or [], other.site or [])


class DifferentPlaces(RuntimeError):
    """The ranks have made different calls."""

    topics: Collection[str] = ()  # of the checks that they are at, where those are known


class WaitsElsewhere(DifferentPlaces):
    """A rank will never come to a meeting, as it waits for this one in an exchange."""

    def __init__(self, call: str, rank: int) -> None:
        super().__init__(*not_on_every_rank(call, f"rank {rank} waits in a torch.distributed call").args)
        self.rank = rank


class Comparison(NamedTuple):
    """Every rank's value if they differ, and nothing if they agree; and the largest of each count."""

    differing: list[Any]
    maxima: list[int]


def digest(value: Any) -> int:
    """A hash of the value's `repr`, which fits among the counts."""
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 2


def compare(topic: str, value: Any, *counts: int) -> Comparison:
    """Compare the `repr` of a value between the ranks, and take the maximum of up to four counts on the way.

    None agrees with anything. `topic` completes "A rank is at ...", for the error when ranks are in different checks.
    """
    digests = [digest(topic), digest(value)]
    claim = [_NO_OPINION] * 2 if value is None else [digests[1], -digests[1]]
    message = [0, digests[0], -digests[0], *claim, *counts]  # a meeting has a request in the first place
    found = collectives.maximum(message + [0] * (MESSAGE_LENGTH - len(message)))[1:]
    if found[0] != -found[1]:
        places = collectives.gather(Whereabouts(topic))
        error = at_different_places(places)
        error.topics = {place.topic for place in places}
        raise error
    return Comparison(collectives.gather(value) if found[2] > -found[3] else [], found[4 : 4 + len(counts)])


def at_different_places(places: list[Whereabouts]) -> DifferentPlaces:
    """The error for ranks that are at these places."""
    one = next((place for place in places if place.is_call), places[0])
    another = next((place for place in places if not place.is_with(one)), one)
    if one.is_call:
        where = another.topic
        if another.topic == one.topic:
            where += " in another line" if another.owner == one.owner else " of another object"
        return not_on_every_rank(one.topic, f"another is at {where}")
    return DifferentPlaces(
        f"One rank is at {one.topic} while another is at {another.topic}. Check that every rank makes the same calls "
        f"(none under `if rank == 0`), and that none has skipped a step alone. Decide to skip on all ranks together, "
        f"for instance with any(trainer.driver.all_gather(skip, None))."
    )


def not_on_every_rank(call: str, whereas: str) -> DifferentPlaces:
    """The error for a call that only some ranks have made, and that the others cannot help with."""
    return DifferentPlaces(
        f"One rank is at {call} while {whereas}. Here every rank must make that call. Check that every rank makes the "
        f"same calls, and move this one out of any `if rank == 0`."
    )
