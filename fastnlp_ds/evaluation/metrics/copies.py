"""Telling which ranks evaluate the same data, where the driver does not split it."""

import copy
from itertools import chain
from typing import Any

from fastnlp_ds.data.comparison import fingerprints
from fastnlp_ds.data.sharding.orders import has_order, order_of
from fastnlp_ds.data.sharding.samplers import draw
from fastnlp_ds.distributed import consistency
from fastnlp_ds.parallel.batch_group import digest_of


def describe(loader: Any, first_batch: Any) -> dict[str, list[Any]]:
    """Some rows of the dataset and the set of samples that are drawn from it, or for a stream its first batch."""
    found = fingerprints.of(loader.dataset, has_workers=loader.num_workers > 0) if has_order(loader) else None
    if found is None or not found.columns:
        return {"batch": [consistency.digest(digest_of(first_batch))]}
    batches = draw(copy.copy(order_of(loader)), 0, 0)
    indices = sorted(map(repr, chain.from_iterable(each if isinstance(each, list) else [each] for each in batches)))
    rows = {f"field {name}": column.rows for name, column in found.columns.items()}
    return rows | {"samples": [found.length, *found.subsets, consistency.digest(indices)]}


def originals(descriptions: list[dict[str, list[Any]]]) -> list[int]:
    """The ranks whose data no earlier rank has."""

    def are_same(one: dict[str, list[Any]], other: dict[str, list[Any]]) -> bool:
        return one.keys() == other.keys() and not any(fingerprints.changed_rows(one[key], other[key]) for key in one)

    return [rank for rank, own in enumerate(descriptions) if not any(are_same(own, d) for d in descriptions[:rank])]
