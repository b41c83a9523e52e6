"""The tasks of the encoder benchmark: each one's rows, model and score."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.turns import sized
from fastnlp_ds.data import read_conll

MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
IGNORED = -100


@dataclass(frozen=True)
class Task:
    title: str
    model_class: type
    model_name: str
    read: Callable  # takes the data's folder and a tokenizer. Gives the rows to train and test on, and the config
    count: Callable  # takes the outputs, the labels and the config. Gives the score's numerator and denominator
    score_name: str
    rate: float
    batch_size: int
    steps: int


def padded(rows):
    """A batch, padded on the right to its longest row. Both models pad with token 0."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [torch.tensor(row["labels"]) for row in rows]
    return {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True),
        "labels": pad_sequence(labels, True, IGNORED) if labels[0].ndim else torch.stack(labels),
    }


def without_padding(rows):
    """As many rows and tokens, with each row at the mean length. It means nothing, and costs what the real ones do."""
    batch = {}
    for name in ("input_ids", "labels"):
        values = torch.cat([torch.tensor(row[name]).view(-1) for row in rows])
        length = round(len(values) / len(rows))
        batch[name] = values.repeat(2)[: len(rows) * length].view(len(rows), length)
    return batch


def _table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def _banking77(folder, tokenizer):
    tables = [_table(folder / "banking77" / name) for name in ("train.csv", "test.csv")]
    intents = sorted({intent for _, intent in tables[0]})
    train, test = (
        [{"input_ids": tokenizer.encode(text), "labels": intents.index(intent)} for text, intent in table]
        for table in tables
    )
    return train, test, {"num_labels": len(intents)}


def _wnut17(folder, tokenizer):
    files = [read_conll(folder / "wnut17" / name) for name in ("wnut17train.conll", "emerging.test.annotated")]
    names = sorted({tag for _, tags in files[0] for tag in tags})

    def row(words, tags):
        """A word's first token has its tag."""
        ids, labels = [tokenizer.cls_token_id], [IGNORED]
        for pieces, tag in zip(tokenizer(words, add_special_tokens=False)["input_ids"], tags, strict=True):
            ids += pieces or [tokenizer.unk_token_id]
            labels += [names.index(tag)] + [IGNORED] * len(pieces[1:])
        return {"input_ids": [*ids, tokenizer.sep_token_id], "labels": [*labels, IGNORED]}

    train, test = ([row(*sentence) for sentence in sentences] for sentences in files)
    return train, test, {"id2label": dict(enumerate(names))}


def _e2e(folder, tokenizer):
    train, test = (
        [{"input_ids": tokenizer.encode(facts), "labels": tokenizer.encode(text)} for facts, text in _table(path)]
        for path in (folder / "e2e-nlg/devset.csv", folder / "e2e-nlg/testset_w_refs.csv")
    )
    return train, random.Random(0).sample(test, sized(128, len(test))), {"use_cache": False}


def _right_answers(outputs, labels, config):
    return int((outputs.logits.argmax(-1) == labels).sum()), len(labels)


def _entities(tags):
    """Each as its start, its end and its kind. As in conlleval, an I that continues none begins one."""
    found = []
    for at, tag in enumerate(tags):
        if tag.startswith("I") and found and found[-1][1:] == (at, tag[2:]):
            found[-1] = found[-1][0], at + 1, tag[2:]
        elif tag != "O":
            found.append((at, at + 1, tag[2:]))
    return set(found)


def _right_entities(outputs, labels, config):
    right = total = 0
    for guesses, truths in zip(outputs.logits.argmax(-1), labels, strict=True):
        guessed, true = (
            _entities([config.id2label[number] for number in each[truths != IGNORED].tolist()])
            for each in (guesses, truths)
        )
        right += 2 * len(guessed & true)
        total += len(guessed) + len(true)
    return right, total


def _summed_loss(outputs, labels, config):
    count = int((labels != IGNORED).sum())
    return float(outputs.loss) * count, count


TASKS = {
    "banking77": Task(
        title="A MiniLM classifier on Banking77",
        model_class=transformers.BertForSequenceClassification,
        model_name=MINILM,
        read=_banking77,
        count=_right_answers,
        score_name="Accuracy",
        rate=4e-4,
        batch_size=32,
        steps=sized(156, 450),
    ),
    "wnut17": Task(
        title="A MiniLM tagger on WNUT-17",
        model_class=transformers.BertForTokenClassification,
        model_name=MINILM,
        read=_wnut17,
        count=_right_entities,
        score_name="Entity F1",
        rate=2e-4,
        batch_size=sized(16, 32),
        steps=sized(212, 200),
    ),
    "e2e": Task(
        title="T5-small on E2E",
        model_class=transformers.T5ForConditionalGeneration,
        model_name=T5,
        read=_e2e,
        count=_summed_loss,
        score_name="Held-out loss",
        rate=1e-3,
        batch_size=sized(8, 32),
        steps=sized(25, 200),
    ),
}
