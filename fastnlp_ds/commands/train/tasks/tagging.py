"""Tagging: a tag for each word, learnt at the word's first token."""

import ast
import dataclasses
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from fastNLP import SpanFPreRecMetric, Vocabulary
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tasks.task import IGNORED, Row, Rows, Scores, Shown, Task, padded
from fastnlp_ds.files import arrow, conll, tables
from fastnlp_ds.files.json_records import is_json
from fastnlp_ds.files.text import TextFile

_COLUMNS = {
    "tokens": ("tokens", "words", "chars", "text", "sentence"),
    "tags": ("tags", "ner_tags", "ner", "labels", "label", "bio_tags", "slots"),
}
_SPAN_TAG = re.compile(r"([BIMELSUW])[-_](.+)")
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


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
        sentences = list(_sentences(source))
        marks_words = {tag for _, tags in sentences for tag in tags} <= {*"BIMES"}  # as in Chinese segmentation
        for words, given in sentences:
            tags = _as_bio([f"{tag}-word" for tag in given] if marks_words else given)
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
        spans = [tag for tag in names if _SPAN_TAG.fullmatch(tag)]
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
        scores = _span_scores(sentences, names) if self._has_spans else {}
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


def _as_bio(tags: list[str]) -> list[str]:
    """The same spans with B- and I- alone, which is all that Transformers' `pipeline` reads."""
    converted = []
    has_ended = False
    for tag in tags:
        found = _SPAN_TAG.fullmatch(tag)
        converted.append(f"{'B' if found[1] in 'BSUW' or has_ended else 'I'}-{found[2]}" if found else tag)
        has_ended = bool(found and found[1] in "ELSUW")
    return converted


def _span_scores(sentences: list[list[tuple[str, str]]], names: list[str]) -> dict[str, float]:
    """The scores of whole spans, as conlleval has them, for sentences of predicted and right tags."""
    plain = {name: _as_bio([name if name == "O" or _SPAN_TAG.fullmatch(name) else f"I-{name}"])[0] for name in names}
    vocabulary = Vocabulary(padding=None, unknown=None).add_word_lst([*plain.values(), "O", "B-", "I-"])  # all of BIO
    metric = SpanFPreRecMetric(vocabulary, aggregate_when_get_metric=False)
    for sentence in sentences:
        ids = torch.tensor([[vocabulary[plain[tag]] for tag in pair] for pair in sentence])
        metric.update(ids[None, :, 0], ids[None, :, 1], [len(sentence)])
    found = metric.get_metric()
    return {"f1": found["f"], "precision": found["pre"], "recall": found["rec"]}


def _sentences(source: sources.Source) -> Iterator[conll.Tagged]:
    """From CoNLL, or from records with lists."""
    if _is_conll(source):
        sources.check_keys(source.columns, _COLUMNS)
        numbers = [source.columns.get(key) for key in _COLUMNS]
        words, tags = (number if isinstance(number, int) else None for number in numbers)
        file = TextFile(source.files[0], advice=sources.IN_UTF_8)
        yield from conll.tagged_sentences(file, words, tags, any_tags=True).values()
        return
    for records in sources.read(source, _COLUMNS):
        for at, record in records.by_number.items():
            tokens, found = _as_list(record["tokens"]), _as_list(record["tags"])
            if isinstance(record["tokens"], str) and len(tokens) != len(found) == len(record["tokens"]):
                tokens = list(record["tokens"])  # tagged by characters, as Chinese is
            if len(tokens) != len(found) or any(isinstance(each, list | dict) or each is None for each in found):
                raise records.error(at, f"it has {len(tokens)} tokens, and needs a tag for each, not {found!r:.80}.")
            yield [str(token) for token in tokens], [str(tag).strip() for tag in found]


def _is_conll(source: sources.Source) -> bool:
    if arrow.is_arrow(source.files[0]):
        return False
    file = TextFile(source.files[0], advice=sources.IN_UTF_8)
    names = [[*_COLUMNS[key], str(source.columns.get(key))] for key in _COLUMNS]
    is_table = file.suffix == ".csv" or (file.suffix == ".tsv" and tables.TableReader.find(file, names))
    return not (is_table or is_json(file, file.head(2**12)))


def _as_list(value: Any) -> list[Any]:
    """A cell may hold a list as Python, NumPy or JSON prints it, or words between spaces."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else []
    text = value.strip()
    if text.startswith("[") and text.endswith("]"):
        if re.fullmatch(r"\[[,\s]*\]", _QUOTED.sub("", text)):
            return [ast.literal_eval(each) for each in _QUOTED.findall(text)]
        if re.fullmatch(r"\[[\d,\s]*\]", text):
            return re.findall(r"\d+", text)
    return text.split()
