"""Telling rows that were augmented at random from other rows, by a short sketch of each."""

import functools
from typing import Any

import numpy as np

from fastnlp_ds.data.streams.stream_state import digest

_FEATURES = 1021
_BITS = 512
_PRIME = 2**31 - 1


def sketch(value: Any) -> str | None:
    """Bits of which similar values share most (SimHash), in hexadecimal. It takes text, tokens and arrays."""
    if isinstance(value, str):
        value = np.array([*map(ord, value)], dtype=np.int64)
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = np.array([digest(each) % _PRIME for each in value], dtype=np.int64)
    if not isinstance(value, np.ndarray) or value.ndim == 0 or value.dtype.kind not in "fiub":
        return None
    return bytes(np.packbits(_features(value.reshape(-1)) @ _directions() > 0)).hex()


def _features(flat: Any) -> Any:
    """An array's values, or which tokens and pairs of tokens occur."""
    if flat.dtype.kind == "f":
        values = np.nan_to_num(flat.astype(np.float64), posinf=0, neginf=0)
        return np.bincount(np.arange(len(flat)) % _FEATURES, values, _FEATURES)
    tokens = flat.astype(np.int64) % _PRIME
    features = np.zeros(_FEATURES)
    features[tokens % _FEATURES] = 1
    features[(tokens[:-1] * 48271 + tokens[1:] + 500) % _FEATURES] = 1
    return features


@functools.cache
def _directions() -> Any:
    return np.random.RandomState(0).standard_normal((_FEATURES, _BITS))


def are_counterparts(one: list[str], other: list[str], changed: list[int]) -> bool:
    """Whether most of the changed rows are more like the row in the same place than like any other, on either side.

    Each row's neighbour is among them. So rows that have only shifted fail, even where neighbours are alike.
    """

    def distances(at: int, rows: list[str]) -> list[int]:
        return [(int(one[at], 16) ^ int(each, 16)).bit_count() for each in rows]

    def is_nearest(at: int) -> bool:
        across = distances(at, other)
        within = distances(at, one)
        del within[at]
        return across.pop(at) < min(across + within, default=0)

    return bool(changed) and 4 * sum(map(is_nearest, changed)) >= 3 * len(changed)
