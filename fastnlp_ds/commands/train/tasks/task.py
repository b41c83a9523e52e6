"""What a task has to say: how records become rows and batches, how the model trains on them, and how it is scored."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from fastNLP import Metric
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.commands.train.base_model import BaseModel
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.sources import Source

IGNORED = -100
_TEXTS_AT_ONCE = 4096

Row = dict[str, Any]
Shown = dict[str, list[tuple[str, bool]]]
"""A row for the reader: under each title, pieces of text, and whether they are learnt."""


@dataclass
class Rows:
    """The rows of one source, with their numbers of tokens, and how many were "cut", "dropped" and so on."""

    items: Any = field(default_factory=list)
    lengths: Any = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    first_dropped: str = ""  # where it is

    def drop(self, place: str) -> None:
        """Count a record that gives no row."""
        self.counts["dropped"] += 1
        self.first_dropped = self.first_dropped or place

    def add(self, row: Row, length: int) -> None:
        """Append a row."""
        self.items.append(row)
        self.lengths.append(length)


class Task(ABC):
    """A task with its model's tokenizer and config. `run` has the defaults filled in."""

    kind: ClassVar[str]  # peft's name for the kind of model
    metrics: ClassVar[tuple[str, ...]]  # the first is the default
    defaults: ClassVar[dict[str, Any]]
    tokenizer_settings: ClassVar[dict[str, Any]] = {}
    may_keep_adapter: ClassVar[bool] = False  # an adapter's folder has no place for label names or a pooling
    logs_its_rows: ClassVar[bool] = False

    def __init__(self, run: Run) -> None:
        self.base = BaseModel(run, self.kind)
        self.tokenizer = self.base.tokenizer(**self.tokenizer_settings)
        is_own_token = self.tokenizer.unk_token_id != self.tokenizer.eos_token_id
        self._unknown_id: int = self.tokenizer.unk_token_id if is_own_token else -1
        limit = self.base.num_positions
        if limit and (run.max_length or 0) > limit:
            raise ValueError(f"max_length is {run.max_length}, and {run.model} takes at most {limit} tokens. Lower it.")
        if run.metric not in (None, *self.metrics):
            raise ValueError(
                f"{run.task} has no metric {run.metric!r}. {messages.suggestion(run.metric, self.metrics)}"
            )
        must_merge = self.base.is_merged_first or not self.may_keep_adapter
        if run.lora and must_merge and run.merge is False:
            raise ValueError("An adapter alone would not give this model back. Delete merge: false.")
        usual = self.defaults | {
            "max_length": min(self.defaults["max_length"], self.tokenizer.model_max_length, limit or 2**31),
            "epochs": None if run.steps else self.defaults["epochs"],
            "learning_rate": float(f"{min(self.usual_learning_rate() * (10 if run.lora else 1), 1e-3):.1e}"),
            "metric": self.metrics[0],
            "merge": (must_merge or self.defaults.get("merge", False)) if run.lora else None,
        }
        unstated: dict[str, Any] = {key: value for key, value in usual.items() if getattr(run, key) is None}
        self.run = dataclasses.replace(run, model=self.base.name, **unstated)

    def usual_learning_rate(self) -> float:
        """3e-5 at the width of BERT-base. Narrower models take more, and wider ones less."""
        return min(max(3e-5 * (768 / self.base.width) ** 2, 1e-5), 1e-3)

    @abstractmethod
    def read(self, source: Source) -> Rows:
        """The rows of a source."""

    def groups_of(self, row: Row) -> list[Hashable]:
        """Rows of one group are held out together, so that none is scored on what another has taught.

        If a row has several, the first counts that is small enough to be held out.
        """
        return [np.asarray(row["input_ids"]).tobytes()]

    def prepare(self, train: Sequence[Row], evaluate: Sequence[Row]) -> Sequence[Row]:
        """Take what is needed from all rows, such as the labels, and return the rows to evaluate.

        It is called after `read`, and before the methods below.
        """
        return evaluate

    @abstractmethod
    def collate(self, rows: list[Row]) -> dict[str, Any]:
        """A batch, to train on or to evaluate."""

    @abstractmethod
    def model(self, network: Any) -> nn.Module:
        """The Transformers model with a `train_step` and an `evaluate_step`."""

    @abstractmethod
    def metric(self) -> Any:
        """A metric with the keys of `metrics`."""

    @abstractmethod
    def show(self, row: Row) -> Shown:
        """A row as the model sees it."""

    def label_counts(self, rows: Sequence[Row]) -> Counter[str]:
        """How often each label occurs, if the task has labels."""
        return Counter()

    def files(self) -> dict[str, Any]:
        """The JSON files that the output needs beside the model and the tokenizer."""
        return {}

    def tokenizer_to_save(self) -> Any:
        """The tokenizer, set to pad and to cut as training does."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer("")  # or it would be saved with the truncation of its last call
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(self.pad_id)
        tokenizer.padding_side = "right"
        tokenizer.model_max_length = self.run.max_length
        return tokenizer

    def tokenize(self, counts: Counter[str], **texts: list[str]) -> list[Row]:
        """Each text's tokens, up to `max_length`. The texts come as the tokenizer's `text`, `text_pair` and so on."""
        rows = []
        for start in range(0, len(next(iter(texts.values()))), _TEXTS_AT_ONCE):
            some = {key: values[start : start + _TEXTS_AT_ONCE] for key, values in texts.items()}
            encoded = self.tokenizer(**some, return_attention_mask=False, verbose=False)
            for at, ids in enumerate(encoded["input_ids"]):
                row = {key: values[at] for key, values in encoded.items()}
                if len(ids) > self.run.max_length:
                    counts["cut"] += 1
                    own = {key: values[at] for key, values in some.items()}
                    row = self.tokenizer(
                        **own, return_attention_mask=False, truncation=True, max_length=self.run.max_length
                    )
                row["input_ids"] = row["input_ids"] or [self.pad_id]  # a model needs a token
                counts["unknown"] += self.count_unknown(row["input_ids"])
                rows.append({key: np.array(values, dtype=np.int32) for key, values in row.items()})
        return rows

    def count_unknown(self, ids: list[int]) -> int:
        """How many tokens stand for text that the tokenizer lacks, such as Chinese for an English one."""
        return ids.count(self._unknown_id)

    @property
    def pad_id(self) -> int:
        """The token to pad with."""
        tokens = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return int(next(token for token in tokens if token is not None))

    def padded_inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        """The arguments of a Transformers model for rows from `tokenize`."""
        inputs = {
            "input_ids": padded([row["input_ids"] for row in rows], self.pad_id),
            "attention_mask": padded([np.ones_like(row["input_ids"]) for row in rows], 0),
        }
        if "token_type_ids" in rows[0]:
            inputs["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
        return inputs

    def name_labels(self, labels: Sequence[str]) -> dict[str, int]:
        """Put labels into the config, and return their ids. A model that has them all already keeps its own."""
        config = self.base.config
        known = [config.id2label[at] for at in sorted(config.id2label)]
        names = known if set(labels) <= set(known) else labels
        self.base.has_new_labels = names is not known
        config.id2label = dict(enumerate(names))
        config.label2id = {name: at for at, name in enumerate(names)}
        return dict(config.label2id)

    def decode(self, ids: Any) -> str:
        """Tokens as text, with the special ones."""
        return str(self.tokenizer.decode(np.asarray(ids).tolist()))


def padded(rows: Sequence[Any], value: int) -> torch.Tensor:
    """Sequences of numbers as one tensor, filled up on the right."""
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


class Scores(Metric):  # type: ignore[misc]
    """Collects each row's `pred` and `target`, and gives all of them to a function at the end."""

    def __init__(self, score: Callable[[list[Any], list[Any]], dict[str, float]]) -> None:
        super().__init__(aggregate_when_get_metric=False)
        self._score = score
        self.reset()

    def reset(self) -> None:
        self._preds: list[Any] = []
        self._targets: list[Any] = []

    def update(self, pred: torch.Tensor, target: list[Any]) -> None:
        self._preds += list(pred.cpu().numpy())
        self._targets += target

    def get_metric(self) -> dict[str, float]:
        return {name: round(float(value), 6) for name, value in self._score(self._preds, self._targets).items()}
