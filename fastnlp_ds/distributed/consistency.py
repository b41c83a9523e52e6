"""The check that all ranks agree. While they do, it costs one all-reduce of a few integers."""

from typing import Any, NamedTuple

import xxhash

from . import collectives

_NUM_COUNTS = 4  # every message has one size, so that ranks in different checks still understand each other
_NO_OPINION = -(2**62)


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
    found = collectives.maximum([digests[0], -digests[0], *claim, *counts, *[0] * (_NUM_COUNTS - len(counts))])
    if found[0] != -found[1]:
        raise at_different_places(collectives.gather(topic))
    return Comparison(collectives.gather(value) if found[2] > -found[3] else [], found[4 : 4 + len(counts)])


def at_different_places(topics: list[str]) -> RuntimeError:
    """The error for ranks that are at these topics."""
    one, another, *_ = dict.fromkeys(topics)
    return RuntimeError(
        f"One rank is at {one} while another is at {another}. Check that every rank makes the same calls (none "
        f"under `if rank == 0`), and that none has skipped a step alone. Decide to skip on all ranks together, for "
        f"instance with any(trainer.driver.all_gather(skip, None))."
    )
