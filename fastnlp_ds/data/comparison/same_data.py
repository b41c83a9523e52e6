"""Making sure that ranks which share out a dataset have the same one, and that a resumed run has that of its start."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from fastnlp_ds import messages
from fastnlp_ds.data.comparison import fingerprints, likeness
from fastnlp_ds.data.comparison.fingerprints import Column, Fingerprint, changed_rows
from fastnlp_ds.data.sharding.orders import order_of
from fastnlp_ds.data.sharding.samplers import inner_samplers
from fastnlp_ds.data.streams.stream_state import digest

_SEED_FIX = (
    "Seed torch, NumPy and random alike on every rank before the data is split or shuffled, as with "
    "torch.manual_seed(0), np.random.seed(0) and random.seed(0)."
)
_OWN_SHARE_FIX = "If each rank already has its own share, pass use_dist_sampler=False."
_NEW_RUN_FIX = "Or pass resume_training=False to start a new run from the checkpoint."


def _is_augmented(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether a column that differs holds the same rows, with random changes. Each has `rows` and `sketches`."""
    if not (one["sketches"] and other["sketches"]) or len(one["rows"]) != len(other["rows"]):
        return False
    return likeness.are_counterparts(one["sketches"], other["sketches"], changed_rows(one["rows"], other["rows"]))


def _stored(column: Column) -> dict[str, Any]:
    return {"rows": column.rows, "sketches": column.sketches}


def check_ranks(found: list[Fingerprint]) -> Fingerprint:
    """Raise unless all ranks' fingerprints are of the same rows. Returns one without what they have augmented apart."""
    first = found[0]
    if len({each.length for each in found}) > 1:
        raise ValueError(
            f"The ranks have {[each.length for each in found]} samples, so their datasets differ, and cannot be shared "
            f"out. Give every rank the whole dataset. {_SEED_FIX} {_OWN_SHARE_FIX}"
        )
    if any(each.subsets != first.subsets for each in found):
        raise ValueError(f"The ranks have different data: each has drawn another split. {_SEED_FIX} {_OWN_SHARE_FIX}")
    names = [name for name in first.columns if all(name in each.columns for each in found)]
    versions = {name: [each.columns[name] for each in found] for name in names}
    others = {name: [c for c in columns if changed_rows(c.rows, columns[0].rows)] for name, columns in versions.items()}
    same = {name: first.columns[name] for name in names if not others[name]}
    differing = [name for name in names if others[name]]
    for name in differing:
        if {column.numbering for column in versions[name]} == {first.columns[name].numbering} != {None}:
            raise ValueError(
                f"The ranks give different numbers to the same values of {name!r}. Sort any set from which a "
                f"vocabulary or a list of labels is built, since each process has its own order. {_SEED_FIX}"
            )
    are_same_rows = any(column.identifies for column in same.values()) or any(
        all(_is_augmented(_stored(first.columns[name]), _stored(other)) for other in others[name]) for name in differing
    )
    may_be_renumbered = any(all(c.is_label and c.numbering is None for c in versions[name]) for name in differing)
    if differing and (may_be_renumbered or not are_same_rows):
        raise ValueError(
            f"The ranks have different data, which cannot be shared out: their rows differ in "
            f"{messages.some(differing)}. {_SEED_FIX} {_OWN_SHARE_FIX}"
        )
    return replace(first, columns=same)


def _describe_splits(loader: Any) -> list[list[int]]:
    """For each Subset or sampler of one, its length and that of what it is taken from, and a hash of its rows."""
    parts: list[tuple[Any, Any]] = [(each, each.dataset) for each in fingerprints.subsets(loader.dataset)]
    for sampler in inner_samplers(order_of(loader)):
        sources = inner_samplers(getattr(sampler, "source", sampler))
        parts += [(each, loader.dataset) for each in sources if isinstance(each, data.SubsetRandomSampler)]
    return [[len(part), len(whole), digest(np.sort(np.asarray(part.indices, dtype=np.int64)))] for part, whole in parts]


def describe(loader: Any, fingerprint: Fingerprint) -> dict[str, Any]:
    """What a checkpoint keeps of the training data."""
    return {
        "length": fingerprint.length,
        "columns": {name: _stored(column) for name, column in fingerprint.columns.items()},
        "splits": _describe_splits(loader),
        "torch_seed": torch.initial_seed(),
    }


def differing_fields(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The fields in which the rows of two results of `describe` differ."""
    shared = [name for name in saved["columns"] if name in now["columns"]]
    return [name for name in shared if changed_rows(saved["columns"][name]["rows"], now["columns"][name]["rows"])]


def check_resumed(saved: dict[str, Any], now: dict[str, Any], loader: Any, *, inside_epoch: bool) -> None:
    """Raise if a run goes on with another split, or inside an epoch with other rows. Both are from `describe`."""
    seed = ""
    if saved["torch_seed"] != now["torch_seed"]:
        seed = f" For the saved run's draws from torch, begin the script with torch.manual_seed({saved['torch_seed']})."
    shared = {
        name: (column, now["columns"][name]) for name, column in saved["columns"].items() if name in now["columns"]
    }
    differing = differing_fields(saved, now)
    are_other_rows = not all(_is_augmented(*shared[name]) for name in differing)
    if are_other_rows and inside_epoch:
        raise ValueError(
            f"The checkpoint stopped inside an epoch of other data: the rows differ in {messages.some(differing)}. Use "
            f"the same data, with the same seed for any split or shuffle.{seed} {_NEW_RUN_FIX}"
        )
    old_splits = saved["splits"]
    new_splits = now["splits"]
    is_other_split = old_splits != new_splits and [each[:2] for each in old_splits] == [each[:2] for each in new_splits]
    if are_other_rows and not is_other_split and saved["length"] == now["length"]:
        is_other_split = _overlaps_in_part({name: shared[name][0]["rows"] for name in differing}, loader)
    if is_other_split:
        raise ValueError(
            f"The training data is another split of the dataset than the checkpoint's, so rows that were trained on "
            f"may now be evaluated. Give the split the seed that it had.{seed} {_NEW_RUN_FIX}"
        )
    if differing:
        messages.warn(
            f"The run goes on with other data than the checkpoint's: the rows differ in {messages.some(differing)}. "
            f"If you did not mean that, seed any split or shuffle."
        )


def _overlaps_in_part(columns: dict[str, list[Any]], loader: Any) -> bool:
    """Whether many of these rows have moved to other places in the dataset, and some are gone."""
    distinct = {name: rows for name, rows in columns.items() if 4 * len(set(rows)) >= 3 * len(rows)}
    found = fingerprints.trace(loader.dataset, distinct, has_workers=loader.num_workers > 0)
    return any(num_gone and 4 * num_moved >= len(distinct[name]) for name, (num_moved, num_gone) in found.items())
