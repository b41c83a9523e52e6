"""Classification: one label for a text, or for a pair of texts."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from fastNLP import Accuracy, ClassifyFPreRecMetric
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.tasks.task import Row, Rows, Scores, Shown, Task
from fastnlp_ds.files import labels

_COLUMNS = {
    "text": (*labels.TEXT_COLUMNS, "tweet", "comment", "sentence1", "text1", "text_a", "question1", "premise"),
    "text_pair": ("text_pair", "sentence2", "text2", "text_b", "question2", "hypothesis", "passage"),
    "label": labels.LABEL_COLUMNS,
}
_MOST_FRACTIONS = 20  # among the labels, as in ratings by half stars


class Classifier(nn.Module):
    """Trains a model for sequence classification on the mean cross-entropy."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def train_step(self, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> dict[str, Any]:
        logits = self.network(**inputs).logits
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "loss_weight": len(labels)}

    def evaluate_step(self, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {"pred": self.network(**inputs).logits.argmax(-1)}


class Classification(Task):
    """Its rows have the tokenizer's fields, and the `label` as the file spells it."""

    kind = "SEQ_CLS"
    metrics = ("accuracy", "macro_f1")
    defaults: ClassVar = {"max_length": 512, "epochs": 3, "batch_size": 32}

    def read(self, source: sources.Source) -> Rows:
        if "text" in source.columns:  # whoever names one text of a pair names the other
            source = dataclasses.replace(source, columns={"text_pair": None} | source.columns)
        rows = Rows()
        for records in sources.read(source, _COLUMNS, optional=["text_pair"]):
            found = {
                at: (records.text(at, "text"), labels.clean_label(records.text(at, "label")))
                for at in records.by_number
            }
            if records.is_table:
                found = labels.without_totals(source.name, found)
            found = {at: (text, label) for at, (text, label) in found.items() if text}
            for at in sorted(records.by_number.keys() - found.keys()):
                rows.drop(f"{records.where} {at}")
            labels.check_labels(records.where, found)
            if source.is_for_training and len(source.files) == 1:
                labels.name_lone_labels(source.name, found)
            texts = {"text": [text for text, _ in found.values()]}
            if any("text_pair" in record for record in records.by_number.values()):
                texts["text_pair"] = [records.text(at, "text_pair") for at in found]
            for row, (_, label) in zip(self.tokenize(rows.counts, **texts), found.values(), strict=True):
                rows.add(row | {"label": label, "is_pair": "text_pair" in texts}, len(row["input_ids"]))
        return rows

    def prepare(self, train: Sequence[Row], evaluate: Sequence[Row]) -> Sequence[Row]:
        if len({row["is_pair"] for rows in (train, evaluate) for row in rows}) > 1:
            raise ValueError(
                "Some files have pairs of texts, and others single texts. Name text_pair in their columns."
            )
        found = [row["label"] for rows in (train, evaluate) for row in rows]
        self._spelling = labels.one_spelling(found)
        names = sorted({self._spelling[label] for label in found})
        if all(labels.NUMBER.fullmatch(name) for name in names):
            names.sort(key=float)
            if sum(float(name) % 1 != 0 for name in names) > _MOST_FRACTIONS:
                raise ValueError(f"The labels are scores, and no classes: {messages.some(names, 4)}. Round them.")
        taught = self.label_counts(train)
        unseen = [name for name in names if name not in taught and name not in self.base.config.id2label.values()]
        if unseen and isinstance(self.run.evaluate, list):
            hint = messages.suggestion(unseen[0], sorted(taught))
            raise ValueError(f"evaluate has labels that train lacks: {messages.some(map(repr, unseen))}. {hint[:200]}")
        self._ids = self.name_labels(names)
        if len(self._ids) < 2:
            raise ValueError(f"All rows have the label {names[0]!r}, and a classifier needs two. Check columns.")
        self.base.config.problem_type = "single_label_classification"
        self.base.config.pad_token_id = self.pad_id  # by which a decoder finds its last token
        return evaluate

    def label_counts(self, rows: Sequence[Row]) -> Counter[str]:
        return Counter(self._spelling[row["label"]] for row in rows)

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        ids = [self._ids[self._spelling[row["label"]]] for row in rows]
        return {"inputs": self.padded_inputs(rows), "labels": torch.tensor(ids), "target": ids}

    def model(self, network: Any) -> nn.Module:
        return Classifier(network)

    def metric(self) -> Scores:
        return Scores(_score)

    def show(self, row: Row) -> Shown:
        return {"input": [(self.decode(row["input_ids"]), False)], "label": [(self._spelling[row["label"]], True)]}


def _score(preds: list[Any], targets: list[int]) -> dict[str, float]:
    accuracy = Accuracy(aggregate_when_get_metric=False)
    macro = ClassifyFPreRecMetric(f_type="macro", aggregate_when_get_metric=False)
    for metric in (accuracy, macro):
        metric.update(torch.tensor(preds), torch.tensor(targets))
    return {"accuracy": accuracy.get_metric()["acc"], "macro_f1": macro.get_metric()["f"]}
