"""Cutting the tokens of some documents into rows."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastnlp_ds.corpus.masking import NEVER, WORD_REST, WORD_START
from fastnlp_ds.corpus.sentences import sentence_starts
from fastnlp_ds.corpus.vocabulary import Vocabulary
from fastnlp_ds.corpus.words import CachingTokenizer


@dataclass(frozen=True)
class Packed:
    """Tokens that are cut into rows. Row i holds `ids[starts[i]:stops[i]]`."""

    ids: NDArray[np.int32]
    roles: NDArray[np.uint8]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    num_tokens: int

    def rows(
        self, numbers: NDArray[np.int64], vocabulary: Vocabulary, seq_len: int
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8], NDArray[np.int32]]:
        """Those rows' ids, roles and attention mask, with [CLS], [SEP] and padding."""
        starts = self.starts[numbers, None]
        lengths = (self.stops - self.starts)[numbers, None]
        columns = np.arange(-1, seq_len - 1)
        inside = (columns >= 0) & (columns < lengths)
        ids = np.full(inside.shape, vocabulary.pad, np.int32)
        roles = np.full(inside.shape, NEVER, np.uint8)
        places = (starts + columns)[inside]
        ids[inside] = self.ids[places]
        roles[inside] = self.roles[places]
        roles[roles[:, 1] == WORD_REST, 1] = WORD_START  # a tokenizer may have dropped a document's first character
        ids[:, 0] = vocabulary.cls
        ids[columns == lengths] = vocabulary.sep
        return ids, roles, (columns <= lengths).astype(np.int32)


def pack(
    documents: list[str],
    tokenizer: CachingTokenizer,
    vocabulary: Vocabulary,
    *,
    seq_len: int,
    sentence_per_line: bool,
    across: bool,
) -> Packed:
    """Tokenize documents and cut them into rows, between sentences where that is possible."""
    text = "\n".join(documents)
    tokens = tokenizer.encode(text)
    ids = tokens.ids
    roles = np.where(tokens.starts_word, WORD_START, WORD_REST).astype(np.uint8)
    ends = np.unique(np.searchsorted(tokens.places, np.cumsum([len(document) + 1 for document in documents])))
    ends = ends[ends > 0]
    if across:
        ids = np.insert(ids, ends[:-1], vocabulary.sep)
        roles = np.insert(roles, ends[:-1], NEVER)
        ends = sentences = np.array([len(ids)])
    else:
        line_starts = np.cumsum([len(line) + 1 for line in text.split("\n")]).tolist()
        breaks = line_starts if sentence_per_line else line_starts + sentence_starts(text)
        sentences = np.unique(np.searchsorted(tokens.places, breaks))
        sentences = sentences[np.append(tokens.starts_word, True)[sentences]]
    spans = _cut(roles, sentences.tolist(), ends.tolist(), seq_len - 2, ids == vocabulary.sep)
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    return Packed(ids, roles, starts, stops, len(tokens.ids))


def _cut(
    roles: NDArray[np.uint8],
    sentence_ends: list[int],
    document_ends: list[int],
    room: int,
    separates: NDArray[np.bool_],
) -> list[tuple[int, int]]:
    """A sentence that fits no row fills the current one, up to its last whole word, and goes on in the next."""
    spans = []
    start = 0
    for end in document_ends:
        while start < end:
            stop = min(start + room, end)
            if stop < end:
                following = bisect_right(sentence_ends, stop)
                whole = sentence_ends[following - 1] if following else 0
                if whole > start and sentence_ends[following] - whole <= room:
                    stop = whole
                else:
                    stop = _before_a_word(roles, start, stop)
            spans.append((start, stop - int(separates[stop - 1])))  # a row's own [SEP] ends a document too
            start = stop + int(stop < end and separates[stop])
    return spans


def _before_a_word(roles: NDArray[np.uint8], start: int, stop: int) -> int:
    for place in range(stop, start, -1):
        if roles[place] != WORD_REST:
            return place
    end = stop  # one word fills the row, and masking either part would choose it partly
    while end < len(roles) and roles[end] == WORD_REST:
        end += 1
    roles[start:end] = NEVER
    return stop
