"""Fine-tuning records as rows of tokens."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fastnlp_ds import messages
from fastnlp_ds.lm.data import cache, report, sources
from fastnlp_ds.lm.data.records import NAME_THE_COLUMNS
from fastnlp_ds.lm.data.rows import Settings
from fastnlp_ds.lm.packing import IGNORED

Location = str | os.PathLike[str]


class ChatDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Chats, instructions, texts or preference pairs, as rows with `input_ids` and `labels` for `pack`.

    The labels are the assistant's turns with their end-of-turn tokens. A pair's row holds the chosen answer, and the
    other as `rejected_input_ids` and `rejected_labels`. One process of a host tokenizes the records, on all its cores.
    The others, and a restart, find the tokens in the cache folder.

    :param source: a file of JSON, JSON Lines, CSV, Parquet or plain text, a folder from `save_to_disk`, a list of
        these, or any iterable of records. docs/records.md lists their forms.
    :param tokenizer: of Transformers. Chats need its chat template.
    :param max_length: of a row, by default the tokenizer's `model_max_length`. A longer text becomes several rows,
        and a longer chat ends with its last answer that fits.
    :param prompts_only: give rows without labels that stop before the last answer, for the model to generate it. They
        have that `answer` as text, for a metric, and the `stop_tokens` at which it ends.
    :param columns: for each of our keys, the name that it has in the records, or None to leave it unread.
    :param chat_template_kwargs: for the chat template, unless a record has its own under this name.
    :ivar lengths: each row's number of tokens, for a sampler.
    :ivar num_cut: how many rows have lost their end to `max_length`.
    :ivar num_dropped: how many records had no label, or none within `max_length`, and so have no row.
    :ivar num_lost_tokens: how many tokens `max_length` has cost.
    :ivar stop_tokens: the ids with which the answers end. A saved model's generation config stops at them.
    """

    states_stop_tokens = True  # so a Trainer notes them for what it saves

    def __init__(
        self,
        source: Location | Iterable[Location] | Iterable[Mapping[str, Any]],
        tokenizer: Any,
        max_length: int | None = None,
        *,
        prompts_only: bool = False,
        columns: Mapping[str, str | None] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise TypeError(
                f"Pass a tokenizer as from AutoTokenizer.from_pretrained, not a {type(tokenizer).__name__}."
            )
        if max_length is not None and (not isinstance(max_length, int | np.integer) or max_length < 2):
            raise ValueError(f"max_length must be a whole number from 2 up, not {max_length!r}.")
        limit = int(max_length or tokenizer.model_max_length)
        settings = Settings(
            limit, prompts_only, sources.checked_columns(columns or {}), dict(chat_template_kwargs or {})
        )
        with sources.opened(source, settings.columns) as files:
            self._tokens, self._ends, summary = cache.rows_of(files, tokenizer, settings)
        name = messages.some((file.name for file in files), 3)
        remarks = summary.report(files, limit, len(self._tokens))
        if not len(self._tokens):
            advice = f" {NAME_THE_COLUMNS}" if summary.counts[report.EMPTY] else ""
            raise ValueError(f"{name} has no record to learn from.{remarks}{advice}")
        self._prefixes = ("", "rejected_")[: summary.sides]
        self._prompts_only = prompts_only
        self._answers = summary.answers if any(summary.answers) else []
        self.lengths: np.ndarray[Any, Any] = np.diff(self._ends[:: summary.sides])
        self.num_cut = summary.counts[report.CUT]
        self.num_dropped = sum(summary.counts[why] for why in (report.EMPTY, report.TOO_LONG, report.MARKED))
        self.num_lost_tokens = summary.num_lost
        self.stop_tokens = summary.stop_tokens
        log = messages.warn if remarks else messages.info
        log(f"{name}: {len(self):,} rows of {len(self._tokens):,} tokens in all.{remarks}")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[operator.index(index)]
        row: dict[str, Any] = {}
        for at, prefix in enumerate(self._prefixes, index * len(self._prefixes)):
            stored = torch.from_numpy(np.array(self._tokens[self._ends[at] : self._ends[at + 1]], dtype=np.int64))
            row[f"{prefix}input_ids"] = torch.where(stored < 0, ~stored, stored)
            if not self._prompts_only:
                row[f"{prefix}labels"] = stored.masked_fill(stored < 0, IGNORED)
        if self._answers:
            row["answer"] = self._answers[index] or ""
        if self._prompts_only:
            row["stop_tokens"] = torch.tensor(self.stop_tokens, dtype=torch.int64)
        return row
