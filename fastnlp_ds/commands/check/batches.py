"""The reference's batches: the script's loader collates all replicas' samples of a step at once."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from fastnlp_ds.commands.check.record import Batch
from fastnlp_ds.data.sharding import samples
from fastnlp_ds.tensors import map_tensors, tensors_in


class BigBatches:
    """Collates them. Where a collate function draws, as one that masks words does, they get what the ranks drew."""

    def __init__(self) -> None:
        self.has_other_draws = False  # whether a batch has had random parts that could not be given the ranks' values
        self._random: set[int] = set()  # the places, among a batch's tensors, of those that have been seen to vary

    def collate(self, loader: Any, recorded: Batch) -> tuple[Any, Any]:
        """The batch, and the indices that fastNLP's loaders tell."""

        def collated(places: Any) -> tuple[Any, Any]:
            return samples.collated(loader, copy.deepcopy([recorded.samples[at] for at in places]))

        everything = range(len(recorded.samples))
        batch, indices = collated(everything)
        shares = [(share.places, pickle.loads(share.batch)[0]) for share in recorded.shares if share.batch]
        for places, other in [(everything, batch), *shares]:
            self._random.update(_differing(collated(places)[0], other))
        if not self._random:
            return batch, indices
        theirs = [(places, tensors_in(other)) for places, other in shares]
        numbers = iter(range(len(tensors_in(batch))))

        def as_drawn(tensor: torch.Tensor) -> torch.Tensor:
            if (number := next(numbers)) not in self._random:
                return tensor
            parts = [(places, tensors[number]) for places, tensors in theirs if number < len(tensors)]
            joined = _laid_over(tensor, parts) if len(parts) == len(recorded.shares) else None
            self.has_other_draws |= joined is None
            return tensor if joined is None else joined

        return map_tensors(batch, as_drawn), indices


def _differing(batch: Any, other: Any) -> Iterator[int]:
    pairs = enumerate(zip(tensors_in(batch), tensors_in(other), strict=False))
    return (number for number, (one, two) in pairs if not torch.equal(one.cpu(), two.cpu()))


def _laid_over(whole: torch.Tensor, parts: list[tuple[list[int], torch.Tensor]]) -> torch.Tensor | None:
    """A padded tensor with each part in its rows, or None if they do not fit."""
    if len(parts) == 1:
        return parts[0][1]
    if whole.shape[:1] != (sum(len(rows) for rows, _ in parts),):
        return None
    result = whole.clone()
    for rows, part in parts:
        if part.ndim != whole.ndim or len(part) != len(rows) or any(map(int.__gt__, part.shape, whole.shape)):
            return None
        at_start = (rows, *(slice(size) for size in part.shape[1:]))
        at_end = (rows, *(slice(full - size, full) for full, size in zip(whole.shape[1:], part.shape[1:], strict=True)))
        result[max(at_start, at_end, key=lambda place: int((whole[place] == part).sum()))] = part  # by its padding
    return result
