"""A summary of a few of a dataset's rows, by which two processes can tell whether they have the same data."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from fastNLP import DataSet
from fastNLP.core.dataloaders.torch_dataloader.fdl import _FDataSet
from torch.utils import data

from fastnlp_ds.data.comparison import likeness, reading_apart
from fastnlp_ds.data.streams.stream_state import digest
from fastnlp_ds.devices import randomness

T = TypeVar("T")
_NUM_FIRST_ROWS = 16  # rows that are read from the start. As many pairs of rows are spread over the rest
_DEEPEST = 6
_STATELESS = (list, tuple, DataSet, data.TensorDataset, data.Subset, data.ConcatDataset)


@dataclass(frozen=True)
class Column:
    """One field of the rows that were read."""

    rows: list[int | float]  # hashes, or sums for floating-point values, whose last digits differ between hosts
    sketches: list[str] | None  # of the same rows, if they are text or arrays
    identifies: bool  # whether it follows no pattern, so that it would not agree between other rows
    is_label: bool  # whether each row has a single integer
    numbering: int | None  # a hash of which of its integers are equal, if it holds integers that repeat


@dataclass(frozen=True)
class Fingerprint:
    """A dataset's length, and the fields that two readings gave alike."""

    length: int | None = None
    columns: dict[str, Column] = field(default_factory=dict)
    subsets: list[int] = field(default_factory=list)  # a hash of each Subset's indices


def changed_rows(one: list[Any], other: list[Any]) -> list[int]:
    """The places at which the `rows` of two columns disagree."""

    def agree(a: Any, b: Any) -> bool:
        return math.isclose(a, b, rel_tol=1e-5) if isinstance(a, float) else bool(a == b)

    if len(one) != len(other):
        return list(range(max(len(one), len(other))))
    return [at for at in range(len(one)) if not agree(one[at], other[at])]


def of(dataset: Any, *, has_workers: bool = False) -> Fingerprint:
    """Read some rows twice, and leave the dataset as it was. One that cannot be read by row has no columns."""
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):
        return Fingerprint()

    def stable_columns(rows: Any) -> dict[str, Column]:
        places = _probed_rows(length)
        first = {name: _column(values) for name, values in _read_columns(rows, places).items()}
        again = {name: list(map(_summary, values)) for name, values in _read_columns(rows, places).items()}
        return {name: column for name, column in first.items() if column.rows == again.get(name)}

    hashes = [digest(np.asarray(subset.indices, dtype=np.int64)) for subset in subsets(dataset)]
    return Fingerprint(length, _read_without_side_effects(dataset, stable_columns, has_workers), hashes)


def trace(dataset: Any, columns: dict[str, list[Any]], *, has_workers: bool) -> dict[str, tuple[int, int]]:
    """For each column's `rows`, how many are in other places of an equally long dataset, and how many are gone."""

    def count(rows: Any) -> dict[str, tuple[int, int]]:
        sought = {name: set(summaries) for name, summaries in columns.items()}
        found: dict[tuple[str, Any], set[int]] = {}
        for index in range(len(rows)):
            for name, value in _fields(rows[index]).items():
                if name in sought and (summary := _summary(_as_array(value))) in sought[name]:
                    found.setdefault((name, summary), set()).add(index)
        counts = {}
        for name, summaries in columns.items():
            now = [found.get((name, summary)) for summary in summaries]
            has_moved = [bool(each and at not in each) for at, each in zip(_probed_rows(len(rows)), now, strict=True)]
            counts[name] = sum(has_moved), now.count(None)
        return counts

    return _read_without_side_effects(dataset, count, has_workers) if columns else {}


def _probed_rows(length: int) -> list[int]:
    spread = np.linspace(1, length - 1, _NUM_FIRST_ROWS, dtype=np.int64).tolist() if length > _NUM_FIRST_ROWS else []
    return sorted({*range(min(length, _NUM_FIRST_ROWS)), *spread, *(at - 1 for at in spread)})


def _read_without_side_effects(dataset: Any, read: Callable[[Any], dict[str, T]], has_workers: bool) -> dict[str, T]:
    """What `read` finds in a dataset, or nothing. If training meets the same error, it is raised there."""
    rows = dataset.dataset if isinstance(dataset, _FDataSet) else dataset
    try:
        if all(type(each) in _STATELESS for each in nested_datasets(rows)):
            return read(rows)
        with suppress(EOFError):
            return reading_apart.in_child(lambda: read(rows), is_isolated=True)
        # It needs a connection, a thread or a device, so it is read where its loader will read it.
        if has_workers:
            return reading_apart.in_child(lambda: read(rows), is_isolated=False)
        with randomness.preserved(None):
            return read(rows)
    except Exception:
        return {}


def subsets(dataset: Any) -> list[data.Subset[Any]]:
    """The Subsets among a dataset and those within it."""
    return [each for each in nested_datasets(dataset) if isinstance(each, data.Subset)]


def nested_datasets(dataset: Any, depth: int = 0) -> list[Any]:
    """A dataset, and those that it wraps or joins."""
    found = [dataset]
    if depth < _DEEPEST:
        for name, value in getattr(dataset, "__dict__", {}).items():
            if name == "datasets" and isinstance(value, list | tuple):
                found += [each for inner in value for each in nested_datasets(inner, depth + 1)]
            elif name == "dataset" or isinstance(value, data.Dataset):
                found += nested_datasets(value, depth + 1)
    return found


def _read_columns(dataset: Any, indices: list[int]) -> dict[str, list[Any]]:
    with randomness.seeded(0):
        rows = [_fields(dataset[index]) for index in indices]
    names = [name for name in rows[0] if all(name in row for row in rows)] if rows else []
    return {name: [_as_array(row[name]) for row in rows] for name in names}


def _fields(row: Any, prefix: str = "") -> dict[str, Any]:
    if callable(getattr(row, "items", None)):
        parts = list(row.items())
    elif isinstance(row, tuple):
        parts = list(enumerate(row))
    elif isinstance(getattr(row, "__dict__", None), dict) and not isinstance(row, torch.Tensor | np.ndarray | type):
        return {f"{prefix}{name}": value for name, value in vars(row).items() if not name.startswith("_")}
    else:
        return {prefix.removesuffix(".") or "the sample": row}
    return {name: value for key, part in parts for name, value in _fields(part, f"{prefix}{key}.").items()}


def _as_array(value: Any) -> Any:
    """Numbers as one array, in whatever form they came."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    is_numbers = isinstance(value, list) and all(isinstance(each, int | float) for each in value)
    return np.asarray(value) if is_numbers or isinstance(value, int | float | np.number) else value


def _dtype_kind(value: Any) -> str:
    return value.dtype.kind if isinstance(value, np.ndarray) else ""


def _summary(value: Any) -> int | float:
    if _dtype_kind(value) == "f":
        flat = np.nan_to_num(value.astype(np.float64).reshape(-1), posinf=0, neginf=0)
        return float((np.abs(flat) * (1 + np.arange(flat.size) % 7 + (flat < 0) / 2)).sum())
    return digest(value.astype(np.int64) if _dtype_kind(value) in ("i", "u", "b") else value)


def _column(values: list[Any]) -> Column:
    rows = [_summary(value) for value in values]
    numbering = None
    is_integers = all(_dtype_kind(value) in ("i", "u") for value in values)
    if is_integers:
        flat = np.concatenate([value.reshape(-1) for value in values])
        _, first_places, kinds = np.unique(flat, return_index=True, return_inverse=True)
        numbering = digest(first_places[kinds]) if len(first_places) < len(flat) else None
    start = rows[:_NUM_FIRST_ROWS]
    repeats = any(start[period:] == start[:-period] for period in range(1, _NUM_FIRST_ROWS // 2 + 1))
    is_label = is_integers and all(value.size == 1 for value in values)
    sketches: list[Any] = [likeness.sketch(value) for value in values]
    identifies = not repeats and not _is_sorted(values)
    return Column(rows, sketches if all(sketches) else None, identifies, is_label, numbering)


def _is_sorted(values: list[Any]) -> bool:
    """As a row's number is, or a name that is made from it."""
    keys: list[Any]
    if all(isinstance(value, str) for value in values):
        keys = [(len(value), value) for value in values]
    elif all(_dtype_kind(value) in ("i", "u", "f") and value.size == 1 for value in values):
        keys = [value.item() for value in values]
    else:
        return False
    return all(a <= b for a, b in pairwise(keys)) or all(a >= b for a, b in pairwise(keys))
