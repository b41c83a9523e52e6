"""Making sure that ranks which share out a dataset have the same one, and that a resumed run has that of its start."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .. import messages
from . import fingerprints
from .fingerprints import Fingerprint, is_same
from .stream_state import digest

Gather = Callable[[Any], list[Any]]
"""Returns every rank's value."""

_SEED = (
    "Seed torch, NumPy and random alike on every rank before the data is split or shuffled, as with "
    "torch.manual_seed(0), np.random.seed(0) and random.seed(0)."
)
_OWN_SHARE = "If each rank already has its own share, pass use_dist_sampler=False."
_CERTAIN_OVERLAP = 8  # rows that two random draws are expected to share, from which on sharing none is no chance
_taken_over = weakref.WeakSet[data.Subset[Any]]()


def _subsets(dataset: Any) -> list[data.Subset[Any]]:
    return [each for each in fingerprints.nested(dataset) if isinstance(each, data.Subset)]


def _indices(subset: data.Subset[Any]) -> Any:
    return np.asarray(subset.indices, dtype=np.int64)


def _describe_splits(dataset: Any) -> list[list[int]]:
    """For each Subset, its length and that of what it is taken from, and a hash of its rows."""
    return [[len(each), len(each.dataset), digest(_indices(each))] for each in _subsets(dataset)]  # type: ignore[arg-type]


def _is_drawn_anew(one: list[list[int]], other: list[list[int]]) -> bool:
    return one != other and [split[:2] for split in one] == [split[:2] for split in other]


def is_from_a_split_taken_over(dataset: Any) -> bool:
    """Whether it is a part of a dataset of which another part follows rank 0's split."""
    return any(subset.dataset is other.dataset for subset in _subsets(dataset) for other in _taken_over)


def take_rank_zeros_split(dataset: Any, gather: Gather, share: Callable[[Any], Any]) -> None:
    """Give each Subset rank 0's rows, if the ranks have drawn theirs at random. Collective."""
    first, *others = gather(_describe_splits(dataset))
    differing = [other for other in others if other != first]
    if not differing or not all(_is_drawn_anew(first, other) for other in differing):
        return
    subsets = _subsets(dataset)
    theirs = share([subset.indices for subset in subsets])
    if any(gather(any(map(_is_own_share, subsets, theirs)))):
        return
    for subset, indices in zip(subsets, theirs, strict=True):
        subset.indices = indices
        _taken_over.add(subset)
    messages.warn_once(f"The ranks drew different random splits of the data, so all now have rank 0's. {_SEED}")


def _is_own_share(subset: Any, rank_zeros: Any) -> bool:
    """Whether this rank's rows were chosen on purpose to be others than rank 0's."""
    own = _indices(subset)
    if not len(own) or np.isin(own, np.asarray(rank_zeros)).any():
        return False
    return len(own) ** 2 / len(subset.dataset) >= _CERTAIN_OVERLAP or bool((np.diff(own) > 0).all())


def check_ranks(dataset: Any, gather: Gather) -> Fingerprint:
    """Raise unless all ranks have the same rows. Returns the fingerprint without what they have augmented apart."""
    found: list[Fingerprint] = gather(fingerprints.of(dataset))
    first = found[0]
    if len({each.length for each in found}) > 1:
        raise ValueError(
            f"The ranks have {[each.length for each in found]} samples, so their datasets differ, and cannot be shared "
            f"out. Give every rank the whole dataset. {_SEED} {_OWN_SHARE}"
        )
    shared = {name: column for name, column in first.columns.items() if all(name in each.columns for each in found)}
    same = {n: c for n, c in shared.items() if all(is_same(c.rows, each.columns[n].rows) for each in found)}
    differing = [name for name in shared if name not in same]
    for name in differing:
        if {each.columns[name].numbering for each in found} == {shared[name].numbering} != {None}:
            raise ValueError(
                f"The ranks give different numbers to the same values of {name!r}. Sort any set from which a "
                f"vocabulary or a list of labels is built, since each process has its own order. {_SEED}"
            )
    is_augmented = any(c.identifies for c in same.values()) and not any(shared[name].is_label for name in differing)
    if differing and not is_augmented:
        raise ValueError(
            f"The ranks have different data, which cannot be shared out: their rows differ in "
            f"{messages.some(differing)}. {_SEED} {_OWN_SHARE}"
        )
    return replace(first, columns=same)


def describe(dataset: Any, fingerprint: Fingerprint) -> dict[str, Any]:
    """What a checkpoint keeps of the training data."""
    columns = {name: column.rows for name, column in fingerprint.columns.items()}
    return {"columns": columns, "splits": _describe_splits(dataset), "torch_seed": torch.initial_seed()}


def check_resumed(saved: dict[str, Any], now: dict[str, Any], *, inside_epoch: bool) -> None:
    """Raise if a run goes on with another split, or inside an epoch with other rows. Both are from `describe`."""
    seed = ""
    if saved["torch_seed"] != now["torch_seed"]:
        seed = f" For the saved run's draws, begin the script with torch.manual_seed({saved['torch_seed']})."
    if _is_drawn_anew(saved["splits"], now["splits"]):
        raise ValueError(
            f"The training data is another split of the dataset than the checkpoint's, so rows that were trained on "
            f"may now be evaluated. Give the split the seed that it had.{seed} Or pass resume_training=False to start "
            f"a new run from the checkpoint."
        )
    shared = [name for name in saved["columns"] if name in now["columns"]]
    differing = [name for name in shared if not is_same(saved["columns"][name], now["columns"][name])]
    if differing and inside_epoch:
        raise ValueError(
            f"The checkpoint stopped inside an epoch of other data: the rows differ in {messages.some(differing)}. Use "
            f"the same data, with the same seed for any split or shuffle.{seed} Or pass resume_training=False to start "
            f"a new run from it."
        )
    if differing:
        messages.warn(
            f"The run goes on with other data than the checkpoint's: the rows differ in {messages.some(differing)}. "
            f"If you did not mean that, seed any split or shuffle."
        )
