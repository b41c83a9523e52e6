"""Tagged sentences: reading them in any usual form and scheme, and scoring their spans."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
from fastNLP import SpanFPreRecMetric, Vocabulary

from fastnlp_ds.commands.train import sources
from fastnlp_ds.files import arrow, conll, tables
from fastnlp_ds.files.json_records import is_json
from fastnlp_ds.files.text import TextFile

_COLUMNS = {
    "tokens": ("tokens", "words", "chars", "text", "sentence"),
    "tags": ("tags", "ner_tags", "ner", "labels", "label", "bio_tags", "slots"),
}
SPAN_TAG = re.compile(r"([BIMELSUW])[-_](.+)")
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


def _as_bio(tags: list[str]) -> list[str]:
    """The same spans with B- and I- alone, which is all that Transformers' `pipeline` reads."""
    converted = []
    has_ended = False
    for tag in tags:
        found = SPAN_TAG.fullmatch(tag)
        converted.append(f"{'B' if found[1] in 'BSUW' or has_ended else 'I'}-{found[2]}" if found else tag)
        has_ended = bool(found and found[1] in "ELSUW")
    return converted


def span_scores(sentences: list[list[tuple[str, str]]], names: list[str]) -> dict[str, float]:
    """The scores of whole spans, as conlleval has them, for sentences of predicted and right tags."""
    plain = {name: _as_bio([name if name == "O" or SPAN_TAG.fullmatch(name) else f"I-{name}"])[0] for name in names}
    vocabulary = Vocabulary(padding=None, unknown=None).add_word_lst([*plain.values(), "O", "B-", "I-"])  # all of BIO
    metric = SpanFPreRecMetric(vocabulary, aggregate_when_get_metric=False)
    for sentence in sentences:
        ids = torch.tensor([[vocabulary[plain[tag]] for tag in pair] for pair in sentence])
        metric.update(ids[None, :, 0], ids[None, :, 1], [len(sentence)])
    found = metric.get_metric()
    return {"f1": found["f"], "precision": found["pre"], "recall": found["rec"]}


def read_sentences(source: sources.Source) -> list[conll.Tagged]:
    """The sentences of a CoNLL file, or of records with lists. Their spans are given as BIO."""
    sentences = list(_sentences(source))
    if {tag for _, tags in sentences for tag in tags} <= {*"BIMES"}:  # as in Chinese word segmentation
        sentences = [(words, [f"{tag}-word" for tag in tags]) for words, tags in sentences]
    return [(words, _as_bio(tags)) for words, tags in sentences]


def _sentences(source: sources.Source) -> Iterator[conll.Tagged]:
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
