"""Tagging: a tag for each word, learnt at the word's first token."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tags import SPAN_TAG, read_sentences, span_scores
from fastnlp_ds.commands.train.tasks.task import IGNORED, Row, Rows, Scores, Shown, Task, padded


class Tagger(nn.Module):
    """Trains a model for token classification on the mean cross-entropy over all words."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def train_step(self, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> dict[str, Any]:
        logits = self.network(**inputs).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return {"loss": loss, "loss_weight": (labels != IGNORED).sum()}

    def evaluate_step(self, inputs: dict[str, torch.Tensor], starts: torch.Tensor) -> dict[str, Any]:
        return {"pred": self.network(**inputs).logits.argmax(-1).gather(1, starts)}


class Tagging(Task):
    """Its rows have each word's tag and first token. A long sentence has several, so that no word is lost."""

    kind = "TOKEN_CLS"
    metrics = ("f1", "precision", "recall", "accuracy")
    defaults: ClassVar = {"max_length": 512, "epochs": 5, "batch_size": 32}
    tokenizer_settings: ClassVar = {"add_prefix_space": True}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stated_metric = run.metric

    def read(self, source: sources.Source) -> Rows:
        rows = Rows()
        for words, tags in read_sentences(source):
            pieces = list(self._pieces(words, tags, rows.counts))
            rows.counts["split"] += len(pieces) > 1
            rows.counts["dropped"] += not pieces
            for number, row in enumerate(pieces):
                rows.add(row | {"sentence": " ".join(words), "goes_on": number > 0}, len(row["input_ids"]))
        return rows

    def _pieces(self, words: list[str], tags: list[str], counts: Counter[str]) -> Iterator[Row]:
        if not words:
            return
        encoded = self.tokenizer(words, is_split_into_words=True, verbose=False)
        if lost := set(range(len(words))) - set(encoded.word_ids()):  # such as a space of no width
            words = [(self.tokenizer.unk_token or "?") if at in lost else word for at, word in enumerate(words)]
            encoded = self.tokenizer(words, is_split_into_words=True, verbose=False)
        if len(encoded["input_ids"]) > self.run.max_length and len(words) > 1:
            half = len(words) // 2
            yield from self._pieces(words[:half], tags[:half], counts)
            yield from self._pieces(words[half:], tags[half:], counts)
            return
        if len(encoded["input_ids"]) > self.run.max_length:
            counts["cut"] += 1
            encoded = self.tokenizer(words, is_split_into_words=True, truncation=True, max_length=self.run.max_length)
        counts["unknown"] += self.count_unknown(encoded["input_ids"])
        firsts = {word: at for at, word in reversed(list(enumerate(encoded.word_ids())))}
        starts = np.array([firsts[word] for word in range(len(words))], dtype=np.int32)
        yield {"input_ids": np.array(encoded["input_ids"], dtype=np.int32), "starts": starts, "tags": tags}

    def groups_of(self, row: Row) -> list[Hashable]:
        return [row["sentence"]]

    def prepare(self, train: Sequence[Row], evaluate: Sequence[Row]) -> Sequence[Row]:
        taught = self.label_counts(train)
        names = sorted({*taught, *self.label_counts(evaluate)}, key=lambda tag: (tag != "O", tag[2:], tag))
        spans = [tag for tag in names if SPAN_TAG.fullmatch(tag)]
        if spans and (odd := [repr(tag) for tag in names if tag not in (*spans, "O")]):
            raise ValueError(f"Some tags are like {spans[0]!r}, and these are not: {messages.some(odd)}. Correct them.")
        if unseen := [tag for tag in names if tag not in taught]:
            messages.warn(f"No row of train has these tags of evaluate: {messages.some(unseen)}.")
        self._has_spans = bool(spans) or "O" in names
        if not self._has_spans:
            self._go_by_accuracy(names)
        self._ids = self.name_labels(names)
        if len(self._ids) < 2:
            raise ValueError(f"All words have the tag {names[0]!r}, and a tagger needs two. Check columns.")
        return evaluate

    def _go_by_accuracy(self, names: list[str]) -> None:
        problem = f"The tags ({messages.some(names, 4)}) mark no spans, so only the accuracy of words can be scored."
        fix = "For entities, write the tags as O, B-PER and so on."
        if self._stated_metric not in (None, "accuracy"):
            raise ValueError(f"{problem} Delete metric. {fix}")
        messages.warn(f"{problem} {fix}")
        self.run = dataclasses.replace(self.run, metric="accuracy")

    def label_counts(self, rows: Sequence[Row]) -> Counter[str]:
        return Counter(tag for row in rows for tag in row["tags"])

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        inputs = self.padded_inputs(rows)
        labels = np.full(inputs["input_ids"].shape, IGNORED)
        for line, row in zip(labels, rows, strict=True):
            line[row["starts"]] = [self._ids[tag] for tag in row["tags"]]
        return {
            "inputs": inputs,
            "labels": torch.from_numpy(labels),
            "starts": padded([row["starts"] for row in rows], 0),
            "target": [(row["tags"], row["goes_on"]) for row in rows],
        }

    def model(self, network: Any) -> nn.Module:
        return Tagger(network)

    def metric(self) -> Scores:
        return Scores(self._score)

    def _score(self, preds: list[Any], targets: list[tuple[list[str], bool]]) -> dict[str, float]:
        names = list(self._ids)
        sentences: list[list[tuple[str, str]]] = []
        for pred, (tags, goes_on) in zip(preds, targets, strict=True):
            if not goes_on:
                sentences.append([])
            sentences[-1] += [(names[at], tag) for at, tag in zip(pred, tags, strict=False)]
        accuracy = float(np.mean([pred == tag for sentence in sentences for pred, tag in sentence]))
        scores = span_scores(sentences, names) if self._has_spans else {}
        return scores | {"accuracy": accuracy}

    def tokenizer_to_save(self) -> Any:
        """`pipeline` drops the words beyond its length, so that is all that the model takes."""
        tokenizer = super().tokenizer_to_save()
        tokenizer.model_max_length = self.base.num_positions or self.tokenizer.model_max_length
        return tokenizer

    def show(self, row: Row) -> Shown:
        tags = dict(zip(row["starts"].tolist(), row["tags"], strict=True))
        pieces = []
        for at, token in enumerate(row["input_ids"]):
            pieces.append((f" {self.decode([token]).strip()}", False))
            if at in tags:
                pieces.append((tags[at], True))
        return {"input": pieces}
