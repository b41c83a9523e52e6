"""What is known of a dataset beside its tokens, and the report of the records that did not come through as written."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.lm.data.sources import Source

CUT = "were cut to max_length={limit}"
TOO_LONG = "were dropped, as no answer begins within max_length={limit}"
EMPTY = "were dropped, as they have no answer to learn"
MARKED = "were dropped, as they are marked as not to be learnt"
_PLACES_NAMED = 4


@dataclass
class Summary:
    """It holds only what JSON does."""

    sides: int = 0  # of each row: 2 for preference pairs
    stop_tokens: list[int] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)  # to prompts
    num_lost: int = 0  # tokens, to max_length
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys((CUT, TOO_LONG, EMPTY, MARKED), 0))
    places: dict[str, list[list[int]]] = field(default_factory=dict)  # the first few, each a source and a number

    def note(self, remarks: list[str], source: int, number: int) -> None:
        """Count what is said of a record."""
        for remark in remarks:
            self.counts[remark] = self.counts.get(remark, 0) + 1
            if self.counts[remark] <= _PLACES_NAMED:
                self.places.setdefault(remark, []).append([source, number])

    def report(self, sources: list[Source], limit: int, num_kept: int) -> str:
        """A sentence for each remark, and one for the lost tokens. It is empty if all is well."""
        text = ""
        for remark, count in self.counts.items():
            named = []
            for at, places in groupby(self.places.get(remark, []), lambda place: place[0]):
                file = f"{sources[at].name}, " if len(sources) > 1 else ""
                named.append(f"{file}{sources[at].unit} {messages.some(number for _, number in places)}")
            more = ", ..." if count > _PLACES_NAMED else ""
            text += f" {count:,} {remark.format(limit=limit)} ({'; '.join(named)}{more})." if count else ""
        if self.num_lost:
            text += (
                f" max_length loses {self.num_lost:,} tokens, {self.num_lost / (self.num_lost + num_kept):.1%} of all."
            )
        return text
