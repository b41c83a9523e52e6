"""Random batches whose samples are dealt anew within each step, so that the work is even and the result the same."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from fastNLP import RandomSampler

from fastnlp_ds.data.balanced import check_num_samples, lengths_of

Array = np.ndarray[Any, Any]
_MOST_CUTS = 128  # that are tried for the end of a batch, so that a step of thousands is dealt quickly


class RebalancingSampler(RandomSampler):  # type: ignore[misc]
    """fastNLP's RandomSampler, with the same samples in each optimizer step, dealt by their lengths.

    A Trainer on DeepSpeed deals a step's samples over its ranks and micro-batches in unequal numbers, so that there is
    little padding and no rank waits for another. The weights are those of random batches. Pass it as `sampler`.

    :param dataset: anything with a length.
    :param length: each sample's length, or the name of a field that holds either that or the sequence itself.
    :param packed: whether the collate function joins the samples. Otherwise it pads them to the longest.
    """

    def __init__(
        self,
        dataset: Any,
        length: str | Sequence[int] | Array,
        *,
        packed: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if unknown := kwargs.keys() - vars(RandomSampler(dataset)).keys():  # fastNLP rebuilds a sampler from these
            raise TypeError(f"RebalancingSampler takes no {', '.join(unknown)}. The DataLoader has the batch size.")
        super().__init__(dataset, shuffle, seed, **kwargs)
        self.length = lengths_of(dataset, length)
        self.packed = packed
        if not np.isfinite(self.length).all():
            raise ValueError("`length` must hold finite numbers.")

    def _dealt_batches(self, batch_size: int, steps: Iterable[range]) -> Iterator[list[int]]:
        """This rank's batches, for steps that each stand for a range of the plain batches. Some may be empty."""
        check_num_samples(len(self.length), self.num_samples)
        order = np.array(self.generate_indices()[: self.total_size])
        ranks = self.num_replicas
        for step in steps:
            samples = order[step.start * batch_size * ranks : step.stop * batch_size * ranks]
            samples = samples[np.argsort(-self.length[samples], kind="stable")]
            hands = deal(np.maximum(self.length[samples], 1), len(step), ranks, packed=self.packed)
            yield from (samples[hand].tolist() for hand in hands[self.rank :: ranks])


def deal(lengths: Array, rounds: int, ranks: int, *, packed: bool) -> list[list[int]]:
    """Split falling lengths into a hand for each rank in each round, from the costliest hand to the cheapest."""
    count = rounds * ranks
    if len(lengths) <= count:
        return [[at] if at < len(lengths) else [] for at in range(count)]
    if packed:
        return sorted(_longest_first(lengths, count), key=lambda hand: -lengths[hand].sum())
    # Ranks wait for the slowest. One rank alone only has to stay within the memory of a plain batch.
    plain = -(-len(lengths) // count) * lengths[0]
    hands = _least_padding(lengths, count, plain if ranks == 1 else _lowest_limit(lengths, count, plain))
    return sorted(hands, key=lambda hand: -len(hand) * lengths[hand[0]])


def _longest_first(lengths: Array, count: int) -> list[list[int]]:
    """Each sample goes to the hand that holds the least so far."""
    hands = [(0.0, number, list[int]()) for number in range(count)]
    for at, length in enumerate(lengths.tolist()):
        total, number, hand = hands[0]
        hand.append(at)
        heapq.heapreplace(hands, (total + length, number, hand))
    return [hand for _, _, hand in hands]


def _batch_ends(lengths: Array, limit: float) -> Array:
    """For each sample, where a padded batch that begins with it must end to stay within a limit."""
    sizes = np.floor(limit / lengths * (1 + 1e-12)).clip(max=len(lengths)).astype(np.int64)
    return np.append(np.minimum(np.arange(len(lengths)) + sizes, len(lengths)), len(lengths))


def _lowest_limit(lengths: Array, count: int, enough: float) -> float:
    """The least padded size with which `count` batches hold all samples."""
    low = float(lengths[0])
    high = float(enough)
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        at = 0
        reach = _batch_ends(lengths, middle)
        for _ in range(count):
            at = reach[at]
        low, high = (low, middle) if at == len(lengths) else (middle, high)
    return high


def _least_padding(lengths: Array, count: int, limit: float) -> list[list[int]]:
    """The cut into `count` runs, each within the limit, that has the fewest padded tokens. By dynamic programming."""
    size = len(lengths)
    reach = _batch_ends(lengths, limit)
    earliest = [size]  # where each run must end at least, for the later ones to hold the rest
    for _ in range(count - 1):
        earliest.append(int(np.searchsorted(reach, earliest[-1])))
    starts = np.zeros(1, dtype=np.int64)
    costs = np.zeros(1)
    choices = []
    for later, first in zip(range(count - 1, -1, -1), reversed(earliest), strict=True):
        low = max(first, starts[0] + 1)
        high = min(reach[starts[-1]], size - later)
        stops = np.unique(np.linspace(low, high, _MOST_CUTS).round().astype(np.int64))[:, None]
        fits = (starts < stops) & (stops <= reach[starts])
        table = np.where(fits, costs + (stops - starts) * lengths[starts], np.inf)
        choices.append(dict(zip(stops[:, 0], starts[table.argmin(1)], strict=True)))
        starts = stops[:, 0]
        costs = table.min(1)
    hands = []
    stop = size
    for best in reversed(choices):
        hands.append(list(range(best[stop], stop)))
        stop = best[stop]
    return hands
