"""The batches of a trial: one whole, and unequal parts of it that are collated apart, as the ranks' are."""

import pickle
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from fastnlp_ds.data.sharding.samples import pickled
from fastnlp_ds.tensors import map_tensors, tensors_in

Collate = Callable[[list[Any]], Any]


class TrialBatch:
    """Makes a batch anew for each run, since a script may edit its batch or its samples."""

    def __init__(self, collate: Collate, samples: Sequence[Any]) -> None:
        self.num_samples = len(samples)
        self._collate = collate
        self._stored = pickled(samples) or b""

    def make(self) -> Any:
        """The batch."""
        return self._collate(pickle.loads(self._stored))


class _Part(TrialBatch):
    """Some rows of a whole batch, from `first` on. If collating is random, they keep the whole's draws."""

    def __init__(self, collate: Collate, samples: Sequence[Any], whole: TrialBatch, first: int) -> None:
        super().__init__(collate, samples)
        self._whole = whole
        self._first = first

    def make(self) -> Any:
        wholes = tensors_in(self._whole.make())
        batch = super().make()
        again = tensors_in(self._whole.make())
        if len(wholes) != len(tensors_in(batch)) or all(map(_are_equal, wholes, again)):
            return batch
        owns = tensors_in(batch)
        sides = [
            [self._from_whole(*pair, at_end=at_end) for pair in zip(owns, wholes, strict=True)]
            for at_end in (False, True)
        ]
        cuts = iter(
            max(sides, key=lambda side: sum(int((cut == own).sum()) for cut, own in zip(side, owns, strict=True)))
        )
        return map_tensors(batch, lambda _: next(cuts))

    def _from_whole(self, own: torch.Tensor, whole: torch.Tensor, *, at_end: bool) -> torch.Tensor:
        """The whole's rows, cut to this part's width. They are `at_end` if the padding is on the left."""
        has_rows = own.ndim == whole.ndim > 0 and (len(own), len(whole)) == (self.num_samples, self._whole.num_samples)
        if not has_rows or any(size > most for size, most in zip(own.shape, whole.shape, strict=True)):
            return own
        rows = whole[self._first : self._first + len(own)]
        return rows[tuple(slice(-size, None) if at_end else slice(size) for size in own.shape)].clone()


def _are_equal(one: torch.Tensor, another: torch.Tensor) -> bool:
    return one.layout is not torch.strided or torch.equal(one.nan_to_num(), another.nan_to_num())


def whole_and_parts(
    collate: Collate, shares: list[list[Any]], num_rows: int, most_repeats: int
) -> tuple[TrialBatch, list[TrialBatch]]:
    """At most `num_rows` of the replicas' samples, and at least two, with a part for each replica.

    Further parts each repeat a single sample. That shows a loss which counts distinct labels, or pairs equal ones.
    """
    if len(shares) == 1:
        half = len(shares[0]) // 3
        shares = [part for part in (shares[0][half:], shares[0][:half]) if part]
    # The longest samples of one part meet the shortest of the next, so that they are padded differently.
    shares = [sorted(share, key=size_of, reverse=number == 0) for number, share in enumerate(shares)]
    kept = [0] * len(shares)
    for _, number in sorted((at, n) for n, share in enumerate(shares) for at in range(len(share)))[
        : max(num_rows - 1, 1)
    ]:
        kept[number] += 1
    parts = [share[:count] for share, count in zip(shares, kept, strict=True) if count]
    by_size = sorted((sample for part in parts for sample in part), key=size_of, reverse=True)
    parts += [[sample] for sample in by_size[-max(min(num_rows - len(by_size), most_repeats), 1) :]]
    whole = TrialBatch(collate, [sample for part in parts for sample in part])
    firsts = accumulate(map(len, parts), initial=0)
    return whole, [_Part(collate, part, whole, first) for part, first in zip(parts, firsts, strict=False)]


def size_of(sample: Any) -> int:
    """What grows with a sample's length."""
    return len(pickled([sample]) or b"")
