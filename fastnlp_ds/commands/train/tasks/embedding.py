"""Embedding: a query's vector is drawn to that of its positive, and away from the step's other documents."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import xxhash
from torch import nn

from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.pooling import Pooling
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tasks.task import Row, Rows, Scores, Shown, Task

_COLUMNS = {
    "query": ("query", "anchor", "question", "sentence1", "text1", "text_a", "question1", "premise", "text", "mr"),
    "positive": (
        *("positive", "pos", "passage", "document", "answer", "sentence2", "text2", "text_b", "question2"),
        *("hypothesis", "text_pair", "ref"),
    ),
    "negative": ("negative", "negatives", "neg", "hard_negative"),
    "label": ("label", "score", "is_duplicate"),
}
_NEGATIVES = ["negative", *(f"negative_{number}" for number in range(1, 16))]
_COLUMNS |= {name: (name,) for name in _NEGATIVES[1:]}
_IS_A_MATCH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_SCALE = 20.0  # of the cosines, as in sentence-transformers
_TOP = 10


class Encoder(nn.Module):
    """Gives each text a vector of length 1."""

    def __init__(self, network: Any, pooling: Pooling) -> None:
        super().__init__()
        self.network = network
        self.pooling = pooling

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return nn.functional.normalize(self.pooling(states.float(), attention_mask), dim=-1)


class Retriever(nn.Module):
    """Trains an encoder to pick each query's positive among all documents of the step, on all ranks."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def train_step(self, texts: list[dict[str, torch.Tensor]], keys: torch.Tensor) -> dict[str, Any]:
        """`texts` has the queries, the positives, and any negatives. Equal texts have equal `keys`, and none has 0."""
        queries, *documents = [self.encoder(each["input_ids"], each["attention_mask"]) for each in texts]
        scores = _SCALE * queries @ torch.cat(documents).T
        candidates = keys[:, 1:].T.flatten()
        same_query = (keys[:, :1] == keys[:, 0]).float()
        is_positive = same_query @ (keys[:, 1:2] == candidates).float() > 0  # of this query, in any row
        own = torch.arange(len(scores), device=scores.device)
        is_own = own[:, None] == torch.arange(len(candidates), device=scores.device)
        is_no_negative = (is_positive | (candidates == 0)) & ~is_own
        return {"loss": nn.functional.cross_entropy(scores.masked_fill(is_no_negative, -torch.inf), own)}

    def evaluate_step(self, texts: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
        return {"pred": self.encoder(texts[0]["input_ids"], texts[0]["attention_mask"])}


class Embedding(Task):
    """Its rows have the `texts` of a query, its positive and its negatives, with their `keys`."""

    kind = "FEATURE_EXTRACTION"
    metrics = ("ndcg@10", "mrr@10", "accuracy@1")
    defaults: ClassVar = {"max_length": 512, "epochs": 1, "batch_size": 64}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if self.run.batch_size < 2:
            raise ValueError("A query's negatives are the other rows of its step, so batch_size must be 2 or more.")
        self._pooling = Pooling.of(self.base, run.prefix)

    def usual_learning_rate(self) -> float:
        return super().usual_learning_rate() / 2

    def read(self, source: sources.Source) -> Rows:
        rows = Rows()
        for records in sources.read(source, _COLUMNS, optional=[*_NEGATIVES, "label"]):
            groups = []
            for at, record in records.by_number.items():
                label = records.text(at, "label").lower() if "label" in record else "1"
                if label not in _IS_A_MATCH:
                    raise records.error(
                        at,
                        f"the label {label!r} is neither 1 nor 0, and only pairs that match can be learnt. Keep those "
                        f"alone, and add columns: {{label: null}}.",
                    )
                query, positives = records.text(at, "query"), records.texts(at, "positive")
                if query and positives and _IS_A_MATCH[label]:
                    negatives = [text for name in _NEGATIVES if name in record for text in records.texts(at, name)]
                    groups += [self._pooling.prompted(query, [each, *negatives]) for each in positives]
                else:
                    rows.drop(f"{records.where} {at}")
            distinct = list(dict.fromkeys(text for group in groups for text in group))
            tokens = dict(zip(distinct, self.tokenize(rows.counts, text=distinct), strict=True))
            for group in groups:
                texts = [tokens[text]["input_ids"] for text in group]
                keys = [xxhash.xxh3_64_intdigest(text.encode()) >> 1 or 1 for text in group]
                rows.add({"texts": texts, "keys": keys}, sum(map(len, texts)))
        return rows

    def groups_of(self, row: Row) -> list[Hashable]:
        return [row["keys"][0]]

    def prepare(self, train: Sequence[Row], evaluate: Sequence[Row]) -> Sequence[Row]:
        """Each query is to find its positives among all documents of `evaluate`. So each of those texts gets a row."""
        self._width = max(len(row["texts"]) for row in train)
        queries: dict[int, Row] = {}
        documents: dict[int, Row] = {}
        for row in evaluate:
            query, *others = (
                {"texts": [text], "keys": [key]} for text, key in zip(row["texts"], row["keys"], strict=True)
            )
            queries.setdefault(row["keys"][0], query | {"positives": []})["positives"].append(row["keys"][1])
            documents |= {each["keys"][0]: each | {"positives": []} for each in others}
        return [*queries.values(), *documents.values()]

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        width = 1 if "positives" in rows[0] else self._width
        blank = np.array([self.pad_id])  # for a row with fewer negatives
        columns = zip(*(row["texts"] + [blank] * (width - len(row["texts"])) for row in rows), strict=True)
        batch = {
            "texts": [self.padded_inputs([{"input_ids": ids} for ids in column]) for column in columns],
            "keys": torch.tensor([row["keys"] + [0] * (width - len(row["keys"])) for row in rows]),
        }
        return batch | {"target": [(row["keys"][0], row["positives"]) for row in rows]} if width == 1 else batch

    def model(self, network: Any) -> nn.Module:
        return Retriever(Encoder(network, self._pooling))

    def metric(self) -> Scores:
        return Scores(_score)

    def files(self) -> dict[str, Any]:
        return self._pooling.files(self.base.width, self.run.max_length)

    def show(self, row: Row) -> Shown:
        titles = ["query", "positive", *(f"negative {at}" for at in range(1, len(row["texts"]) - 1))]
        return {
            title: [(self.decode(ids), title == "positive")] for title, ids in zip(titles, row["texts"], strict=True)
        }


def _score(vectors: list[Any], targets: list[tuple[int, list[int]]]) -> dict[str, float]:
    """Rank all documents for each query. The queries, which come first, are those with positives."""
    count = sum(bool(positives) for _, positives in targets)
    documents = np.stack(vectors[count:])
    keys = np.array([key for key, _ in targets[count:]])
    gains = 1 / np.log2(np.arange(_TOP) + 2)
    scores = []
    for vector, (own, positives) in zip(vectors, targets[:count], strict=False):
        likeness = documents @ vector
        if own not in positives:  # among paraphrases, a query may be another's positive
            likeness[keys == own] = -np.inf
        top = torch.from_numpy(likeness).topk(min(_TOP, len(keys))).indices.numpy()
        hits = np.flatnonzero(np.isin(keys[top], positives))
        ndcg = gains[hits].sum() / gains[: len(set(positives))].sum()
        scores.append((ndcg, 1 / (hits[0] + 1) if len(hits) else 0, 0 in hits))
    return dict(zip(Embedding.metrics, np.mean(scores, axis=0), strict=True))
