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
        self._random: set[int] = set()  # the numbers, among a batch's tensors, of those that have been seen to vary

    @property
    def are_random(self) -> bool:
        """Whether the same samples have given different batches."""
        return bool(self._random)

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
        for rows, share in shares:
            batch = share if len(rows) == len(everything) else self._with_share(batch, len(everything), rows, share)
        return batch, indices

    def _with_share(self, batch: Any, size: int, rows: list[int], share: Any) -> Any:
        """The batch with one replica's random tensors in its rows, as far as they have rows and fit."""
        pairs = dict(enumerate(zip(tensors_in(batch), tensors_in(share), strict=False)))
        pairs = {number: pair for number, pair in pairs.items() if _fits(*pair, size, len(rows))}
        edited = {}
        for number in self._random & pairs.keys():
            whole, part = pairs[number]
            alike = [pair for pair in pairs.values() if (pair[0].shape, pair[1].shape) == (whole.shape, part.shape)]
            edited[id(whole)] = whole.clone()
            edited[id(whole)][_place_of(alike, rows)] = part
        return map_tensors(batch, lambda tensor: edited.get(id(tensor), tensor))


def _differing(batch: Any, other: Any) -> Iterator[int]:
    pairs = enumerate(zip(tensors_in(batch), tensors_in(other), strict=False))
    return (number for number, (one, two) in pairs if not torch.equal(one.cpu(), two.cpu()))


def _fits(whole: torch.Tensor, part: torch.Tensor, size: int, part_size: int) -> bool:
    has_rows = whole.shape[:1] == (size,) and part.shape[:1] == (part_size,)
    return has_rows and part.ndim == whole.ndim and all(map(int.__le__, part.shape, whole.shape))


def _place_of(pairs: list[tuple[torch.Tensor, torch.Tensor]], rows: list[int]) -> Any:
    """Where parts of one shape lie in their wholes: before the padding or after it, whichever agrees more."""
    sizes = list(zip(pairs[0][0].shape[1:], pairs[0][1].shape[1:], strict=True))
    at_start: Any = (rows, *(slice(size) for _, size in sizes))
    at_end: Any = (rows, *(slice(full - size, full) for full, size in sizes))
    return max(at_start, at_end, key=lambda place: sum(int((whole[place] == part).sum()) for whole, part in pairs))
