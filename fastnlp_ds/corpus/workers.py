"""The work on one window of documents, in this process or in a pool of others.

A window's bounds and its seed come from the file alone, so the result is the same wherever it is computed.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np

from fastnlp_ds import forks
from fastnlp_ds.corpus import masking, packing, shards
from fastnlp_ds.corpus.settings import Settings
from fastnlp_ds.corpus.shards import ATTENTION, IDS, LABELS, ROLES
from fastnlp_ds.corpus.vocabulary import Vocabulary
from fastnlp_ds.corpus.words import CachingTokenizer

_POSITIONS_AT_ONCE = 2**17


@dataclass(frozen=True)
class DocumentWindow:
    """Documents that are packed and shuffled together."""

    documents: list[str]
    sentence_per_line: bool
    seed: tuple[int, ...]
    bytes_read: int = 0  # of its file, up to here
    is_last: bool = False  # of its file's windows


Result = tuple[list[shards.CompressedRows], Counter[str]]


class Worker:
    """Turns a window into compressed rows of masked tokens."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self._tokenizer = CachingTokenizer(vocabulary.definition)

    def __call__(self, window: DocumentWindow) -> Result:
        vocabulary = self._vocabulary
        settings = self._settings
        if not window.documents:
            return [], Counter()
        packed = packing.pack(
            window.documents,
            self._tokenizer,
            vocabulary,
            seq_len=settings.seq_len,
            sentence_per_line=window.sentence_per_line,
            across=settings.pack_documents,
        )
        generator = np.random.default_rng(window.seed)
        order = generator.permutation(np.tile(np.arange(len(packed.starts)), settings.dupe_factor))
        unknown = int(np.count_nonzero(packed.ids == vocabulary.unknown))
        counts = Counter(documents=len(window.documents), tokens=packed.num_tokens, unknown=unknown, rows=len(order))
        compressed = []
        step = shards.ROWS_PER_CHUNK * max(1, _POSITIONS_AT_ONCE // settings.seq_len // shards.ROWS_PER_CHUNK)
        for start in range(0, len(order), step):
            ids, roles, attention = packed.rows(order[start : start + step], vocabulary, settings.seq_len)
            ids, labels = masking.mask(ids, roles, vocabulary.masking, settings.max_predictions_per_seq, generator)
            counts.update(masked=int((labels != masking.UNMASKED).sum()), padding=int((attention == 0).sum()))
            compressed.append(shards.compress({IDS: ids, ATTENTION: attention, LABELS: labels, ROLES: roles}))
        return compressed, counts


def results(
    windows: Iterable[DocumentWindow], vocabulary: Vocabulary, settings: Settings, num_workers: int
) -> Generator[tuple[DocumentWindow, Result], None, None]:
    """Yield each window with its result, in the order given. Only a few windows are read ahead."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return forks.in_order(Worker(vocabulary, settings), windows, num_workers, advice="Lower --worker.")
