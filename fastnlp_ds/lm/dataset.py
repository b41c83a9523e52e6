"""Fine-tuning records as rows of tokens."""

import array
import operator
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from fastnlp_ds import messages
from fastnlp_ds.files.json_records import json_records
from fastnlp_ds.files.text import TextFile
from fastnlp_ds.lm.encoding import LabelledTokens, RecordTokenizer, Written
from fastnlp_ds.lm.packing import IGNORED
from fastnlp_ds.lm.records import documents_of, is_rated_bad, unread_keys

Remarks = defaultdict[str, "array.array[int]"]
"""The numbers of the records of which the report says something."""

_RECORDS_AT_ONCE = 256
_UNREAD = "have text under {!r} that is left out; if the model needs it, move it into the prompt"
_ABRIDGED = "lose part of an answer, such as its reasoning, in the chat template; to learn it, set one that keeps it"
_SPELT = "spell a special token, which stays text; give a chat as messages, not as its template writes it"


class ChatDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Chats, instructions, texts or preference pairs, as rows with `input_ids` and `labels` for `pack`.

    The labels are the assistant's turns with their end-of-turn tokens. A pair's row holds the chosen answer, and the
    other as `rejected_input_ids` and `rejected_labels`. The tokens lie in a temporary file, four bytes each.

    :param source: a JSON or JSON Lines file, or any iterable of records. docs/language-models.md lists their forms.
    :param tokenizer: of Transformers. Chats need its chat template.
    :param max_length: longer records lose their end. By default the tokenizer's `model_max_length`.
    :param prompts_only: give rows without labels that stop before the last answer, for the model to generate it.
    :ivar lengths: each row's number of tokens, for a sampler.
    :ivar num_cut: how many rows were cut to `max_length`.
    :ivar num_dropped: how many records had no label, or none within `max_length`, and so have no row.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        tokenizer: Any,
        max_length: int | None = None,
        *,
        prompts_only: bool = False,
    ) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise TypeError(
                f"Pass a tokenizer as from AutoTokenizer.from_pretrained, not a {type(tokenizer).__name__}."
            )
        if max_length is not None and (not isinstance(max_length, int | np.integer) or max_length < 2):
            raise ValueError(f"max_length must be a whole number from 2 up, not {max_length!r}.")
        limit = int(max_length or tokenizer.model_max_length)
        record_tokenizer = RecordTokenizer(tokenizer, prompts_only=prompts_only)
        self._has_labels = not prompts_only
        self._sides = 1  # or 2, for preference pairs
        ends = array.array("q", [0])
        remarks = Remarks(lambda: array.array("q"))
        cut = remarks[f"were cut to max_length={limit}"]
        too_long = remarks[f"were dropped, as no answer begins within max_length={limit}"]
        empty = remarks["were dropped, as they have no answer to learn"]
        name, unit, records = _open_source(source)
        written = self._write_records(records, record_tokenizer, remarks, f"{name}, {unit}")
        with tempfile.TemporaryFile(prefix="fastnlp_ds-") as file:
            for number, sides in _tokenize_records(written, record_tokenizer):
                is_long = any(len(ids) > limit for ids, _ in sides)
                if prompts_only and (is_long or not len(sides[0][0])):  # dropping one would shift the answers
                    raise ValueError(f"{name}, {unit} {number}: a prompt needs from 1 to max_length={limit} tokens.")
                if not (prompts_only or all(learnt[:limit].any() for _, learnt in sides)):
                    dropped = too_long if all(learnt.any() for _, learnt in sides) else empty
                    dropped.append(number)
                    continue
                if is_long:
                    cut.append(number)
                for ids, learnt in sides:
                    file.write(np.where(learnt, ids, ~ids)[:limit].tobytes())
                    ends.append(ends[-1] + min(len(ids), limit))
            report = ""
            for what, numbers in remarks.items():
                if numbers:
                    more = ", ..." if len(numbers) > 4 else ""
                    report += f" {len(numbers):,} {what} ({unit} {messages.some(numbers[:4])}{more})."
            if len(ends) == 1:
                raise ValueError(f"{name} has no record to learn from.{report}")
            file.flush()
            self._tokens = np.memmap(file, np.int32, "r")  # a token that is not learnt has its bits inverted
        self._ends = np.array(ends)
        self.lengths: np.ndarray[Any, Any] = np.diff(self._ends[:: self._sides])
        self.num_cut = len(cut)
        self.num_dropped = len(empty) + len(too_long)
        log = messages.warn if report else messages.info
        log(f"{name}: {len(self):,} rows of {ends[-1]:,} tokens in all.{report}")

    def _write_records(
        self, records: Iterator[tuple[int, Any]], record_tokenizer: RecordTokenizer, remarks: Remarks, place: str
    ) -> Iterator[tuple[int, list[Written]]]:
        for count, (number, record) in enumerate(records):
            try:
                documents = documents_of(record)[: None if self._has_labels else 1]
                if count and len(documents) != self._sides:
                    raise ValueError("preference pairs and other records are mixed. Give each kind its own dataset.")
                self._sides = len(documents)
                sides = [record_tokenizer.write(document) for document in documents]
            except ValueError as error:
                raise ValueError(f"{place} {number}: {error}") from None
            for key in unread_keys(record, documents[0]):
                remarks[_UNREAD.format(key)].append(number)
            if any(side.is_abridged for side in sides):
                remarks[_ABRIDGED].append(number)
            if any(side.spells_special_token for side in sides):
                remarks[_SPELT].append(number)
            is_learnt = len(sides) == 2 or not is_rated_bad(record)
            yield number, sides if is_learnt else [replace(sides[0], spans=[])]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        first = range(len(self))[operator.index(index)] * self._sides
        row = {}
        for at, prefix in enumerate(("", "rejected_")[: self._sides], first):
            stored = torch.from_numpy(np.array(self._tokens[self._ends[at] : self._ends[at + 1]], dtype=np.int64))
            row[f"{prefix}input_ids"] = torch.where(stored < 0, ~stored, stored)
            if self._has_labels:
                row[f"{prefix}labels"] = stored.masked_fill(stored < 0, IGNORED)
        return row


def _open_source(source: Any) -> tuple[str, str, Iterator[tuple[int, Any]]]:
    """A source's name, what its records are counted in, and each with its number."""
    if isinstance(source, str | os.PathLike):
        return str(source), "line", json_records(TextFile(source, advice="Save it as UTF-8."))
    if isinstance(source, Mapping) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
        raise TypeError(f"The source must be a file's path or a list of records, not a {type(source).__name__}.")
    return "The records", "index", enumerate(source)


def _tokenize_records(
    written: Iterator[tuple[int, list[Written]]], record_tokenizer: RecordTokenizer
) -> Iterator[tuple[int, list[LabelledTokens]]]:
    while part := list(islice(written, _RECORDS_AT_ONCE)):
        tokens = iter(record_tokenizer.encode([document for _, documents in part for document in documents]))
        yield from ((number, list(islice(tokens, len(documents)))) for number, documents in part)
