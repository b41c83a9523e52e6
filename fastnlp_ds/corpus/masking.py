"""Whole-word masking of rows of token ids."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

NEVER = 0
WORD_START = 1
WORD_REST = 2
"""The roles of a row's tokens. Special tokens, padding and a word that is too long for a row are never chosen."""
UNMASKED = -1
_RATE = 0.15
_TO_MASK = 0.8
_TO_RANDOM = 0.1


@dataclass(frozen=True)
class MaskIds:
    """The token ids that masking writes."""

    mask: int
    ranges: tuple[tuple[int, int], ...]
    """The ids that may stand in as a random token, from each start up to its stop."""

    @staticmethod
    def of(mask: int, ordinary: Sequence[int]) -> "MaskIds":
        """Build them from the mask token and the sorted ids of ordinary tokens."""
        runs = np.split(np.array(ordinary), np.flatnonzero(np.diff(ordinary) != 1) + 1)
        return MaskIds(mask, tuple((int(run[0]), int(run[-1]) + 1) for run in runs))

    @functools.cached_property
    def ordinary(self) -> NDArray[np.int32]:
        """Every id in the ranges."""
        return np.concatenate([np.arange(*bounds, dtype=np.int32) for bounds in self.ranges])


def mask(
    ids: NDArray[np.int32], roles: NDArray[np.uint8], mask_ids: MaskIds, cap: int, generator: np.random.Generator
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The masked rows, and rows that hold the original id at each chosen place."""
    chosen = _choose(roles, cap, generator)
    values = ids[chosen]
    chance = generator.random(np.count_nonzero(chosen))
    values = np.where(chance < _TO_MASK + _TO_RANDOM, generator.choice(mask_ids.ordinary, len(values)), values)
    masked = ids.copy()
    masked[chosen] = np.where(chance < _TO_MASK, mask_ids.mask, values)
    return masked, np.where(chosen, ids, np.int32(UNMASKED))


def _choose(roles: NDArray[np.uint8], cap: int, generator: np.random.Generator) -> NDArray[np.bool_]:
    """Each row takes its words in a random order, passing over those that no longer fit."""
    usable = roles != NEVER
    starts = roles[usable] == WORD_START
    word_of_token = np.cumsum(starts) - 1
    rows = np.nonzero(roles == WORD_START)[0]
    lengths = np.bincount(word_of_token)
    left = np.clip(np.rint(_RATE * usable.sum(1)), 1, cap).astype(np.int64)
    waiting = np.argsort(rows + generator.random(len(rows)))
    taken = np.zeros(len(rows), dtype=bool)
    while len(waiting := waiting[~taken[waiting] & (lengths[waiting] <= left[rows[waiting]])]):
        row = rows[waiting]
        length = lengths[waiting]
        in_rows = np.bincount(row, length, len(roles)).astype(np.int64)
        fits = np.cumsum(length) - (np.cumsum(in_rows) - in_rows)[row] <= left[row]
        taken[waiting[fits]] = True
        left -= np.bincount(row[fits], length[fits], len(roles)).astype(np.int64)
    chosen = np.zeros(roles.shape, dtype=bool)
    chosen[usable] = taken[word_of_token]
    return chosen


def ids_digest(tokens: dict[str, int]) -> str:
    """A hash that is equal for tokenizers whose ids mean the same."""
    return xxhash.xxh3_64_hexdigest(ascii(sorted(tokens.items())).encode())
