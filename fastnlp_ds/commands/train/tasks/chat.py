"""Chat: a causal language model learns the assistant's turns, or all of a plain text."""

import itertools
from collections import Counter
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import xxhash
from torch import nn

from fastnlp_ds import lm, messages
from fastnlp_ds.commands.train.sources import Source
from fastnlp_ds.commands.train.tasks.task import IGNORED, Row, Rows, Shown, Task

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\n' }}{% endfor %}{{ 'Assistant:\n' if add_generation_prompt }}"
)


class Chat(Task):
    """Its rows are those of a `ChatDataset`."""

    kind = "CAUSAL_LM"
    metrics: ClassVar[tuple[str, ...]] = ("perplexity",)
    defaults: ClassVar[dict[str, Any]] = {"max_length": 2048, "epochs": 2, "batch_size": 16}
    may_keep_adapter = True
    logs_its_rows = True

    def read(self, source: Source) -> Rows:
        self._check_is_causal()
        columns = {key: None if name is None else str(name) for key, name in source.columns.items()}
        try:
            dataset = lm.ChatDataset(source.files, self.tokenizer, self.run.max_length, columns=columns)
        except ValueError as error:
            if self.tokenizer.chat_template or "no chat template" not in str(error):
                raise
            messages.info("The model has no chat template, so it gets a plain one, which the output keeps.")
            self.tokenizer.chat_template = _PLAIN_TEMPLATE
            return self.read(source)
        self._warn_of_plain_prompts(source, dataset[0])
        return Rows(dataset, dataset.lengths, Counter(cut=dataset.num_cut, dropped=dataset.num_dropped))

    def _warn_of_plain_prompts(self, source: Source, row: Row) -> None:
        """A string under "prompt" is taken as it stands, which for a chat model is seldom meant."""
        prompt = row["input_ids"][: int((row["labels"] != IGNORED).nonzero()[0])]
        template = str(self.tokenizer.chat_template or "")
        marks = [token for token in map(str, self.tokenizer.added_tokens_decoder.values()) if token in template]
        if len(prompt) > 1 and marks and not any(mark in self.decode(prompt) for mark in marks):
            messages.warn(
                f"The prompts of {source.name} are plain text, and do not take the model's chat template. To make each "
                f"a user's turn, add columns: {{instruction: prompt}}."
            )

    def _check_is_causal(self) -> None:
        config = self.base.config
        is_like_bert = (
            self.tokenizer.mask_token and self.tokenizer.cls_token and not getattr(config, "is_decoder", True)
        )
        if config.is_encoder_decoder or is_like_bert:
            raise ValueError(f"{self.run.model} is no decoder. Start from a causal language model, or change the task.")

    def groups_of(self, row: Row) -> list[Hashable]:
        """A chat goes with those that open alike, up to one of its answers. A plain text has no such opening."""
        is_learnt = (row["labels"] != IGNORED).numpy()
        starts = np.flatnonzero(is_learnt[2:] & ~is_learnt[1:-1]) + 2
        ids = row["input_ids"].numpy()
        return [xxhash.xxh3_64_intdigest(ids[:end].tobytes()) for end in starts.tolist() or [len(ids)]]

    def tokenizer_to_save(self) -> Any:
        """It stays as it is, since a chat may grow longer than those that were trained on."""
        return self.tokenizer

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        """Of a preference pair, the chosen answer is learnt."""
        return lm.pack([{key: row[key] for key in ("input_ids", "labels")} for row in rows])

    def model(self, network: Any) -> nn.Module:
        return lm.CausalLM(network)

    def metric(self) -> Any:
        return lm.Perplexity()

    def show(self, row: Row) -> Shown:
        return {"text": self.pieces(row["input_ids"], row["labels"])}

    def pieces(self, input_ids: Any, labels: Any) -> list[tuple[str, bool]]:
        """The stretches of a row that are learnt, and those between them."""
        tokens = zip(input_ids.tolist(), (labels != IGNORED).tolist(), strict=True)
        runs = itertools.groupby(tokens, lambda token: token[1])
        return [(self.decode([token for token, _ in run]), is_learnt) for is_learnt, run in runs]
