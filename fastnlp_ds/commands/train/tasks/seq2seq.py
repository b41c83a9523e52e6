"""Sequence to sequence: an encoder-decoder writes a target for each source, as in translation and summaries."""

import itertools
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.tasks.task import IGNORED, Row, Rows, Scores, Shown, Task, padded
from fastnlp_ds.zero.parameters import is_gathered_in_step

_COLUMNS = {
    "source": (
        *("source", "src", "input", "input_text", "source_text", "text", "document", "article", "dialogue", "content"),
        *("instruction", "prompt", "question", "mr", "meaning_representation", "原文"),
    ),
    "target": (
        *("target", "tgt", "output", "target_text", "summary", "highlights", "completion", "response", "answer"),
        *("ref", "reference", "references", "human_reference", "译文", "摘要"),
    ),
}
_HAN_OR_KANA = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN_OR_KANA}]|[^\W_{_HAN_OR_KANA}]+")


class Writer(nn.Module):
    """Trains an encoder-decoder on the mean cross-entropy over the targets' tokens, and generates in evaluation."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def train_step(self, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> dict[str, Any]:
        loss = self.network(**inputs, labels=labels, use_cache=False).loss
        return {"loss": loss, "loss_weight": (labels != IGNORED).sum()}

    def evaluate_step(self, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {"pred": self.network.generate(**inputs, do_sample=False, synced_gpus=is_gathered_in_step(self))}


class Seq2Seq(Task):
    """Its rows have the source's `input_ids`, the target's `labels`, and the `references` to score against."""

    kind = "SEQ_2_SEQ_LM"
    metrics = ("bleu", "chrf", "rouge_l")
    defaults: ClassVar = {"max_length": 512, "epochs": 3, "batch_size": 16, "merge": True}
    may_keep_adapter = True  # but then without the length to generate

    def usual_learning_rate(self) -> float:
        return 3e-4 if "t5" in self.base.config.model_type else super().usual_learning_rate()

    def read(self, source: sources.Source) -> Rows:
        rows = Rows()
        for records in sources.read(source, _COLUMNS):
            pairs = []
            for at in records.by_number:
                text, targets = records.text(at, "source"), records.texts(at, "target")
                if not (text and targets):
                    rows.drop(f"{records.where} {at}")
                pairs += [(text, target) for target in targets if text]
            inputs = self.tokenize(rows.counts, text=[(self.run.prefix or "") + text for text, _ in pairs])
            outputs = self.tokenize(rows.counts, text_target=[target for _, target in pairs])
            for (text, target), given, wanted in zip(pairs, inputs, outputs, strict=True):
                row = {"input_ids": given["input_ids"], "labels": wanted["input_ids"]}
                rows.add(row | {"source": text, "references": [target]}, len(row["input_ids"]) + len(row["labels"]))
        return rows

    def prepare(self, train: Sequence[Row], evaluate: Sequence[Row]) -> Sequence[Row]:
        """A source with several targets is evaluated once, against all of them."""
        for module in ("sacrebleu", "rouge_score") if evaluate else ():
            messages.require(module, "The evaluation of seq2seq", extra="train")
        self._longest = min(2 * max(len(row["labels"]) for row in train) + 1, self.run.max_length)
        by_source: dict[str, Row] = {}
        for row in evaluate:
            by_source.setdefault(row["source"], row | {"references": []})["references"] += row["references"]
        return list(by_source.values())

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        labels = padded([row["labels"] for row in rows], IGNORED)
        return {"inputs": self.padded_inputs(rows), "labels": labels, "target": [row["references"] for row in rows]}

    def model(self, network: Any) -> nn.Module:
        """The lengths that the base was to generate give way to those of the targets, in the output too."""
        vars(network.generation_config).update(max_length=self._longest, max_new_tokens=None, min_length=None)
        return Writer(network)

    def metric(self) -> Scores:
        return Scores(self._score)

    def _score(self, preds: list[Any], references: list[list[str]]) -> dict[str, float]:
        import sacrebleu
        from rouge_score.rouge_scorer import RougeScorer

        texts = [self.tokenizer.decode(pred.tolist(), skip_special_tokens=True).strip() for pred in preds]
        streams = list(itertools.zip_longest(*references))
        words = _WORD.findall(" ".join(streams[0]))
        is_unspaced = 2 * len(re.findall(f"[{_HAN_OR_KANA}]", "".join(words))) > len(words)
        rouge = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower())))
        overlaps = [rouge.score_multi(*each)["rougeL"].fmeasure for each in zip(references, texts, strict=True)]
        return {
            "bleu": sacrebleu.corpus_bleu(texts, streams, force=True, tokenize="zh" if is_unspaced else "13a").score,
            "chrf": sacrebleu.corpus_chrf(texts, streams).score,
            "rouge_l": 100 * sum(overlaps) / len(overlaps),
        }

    def show(self, row: Row) -> Shown:
        return {"source": [(self.decode(row["input_ids"]), False)], "target": [(self.decode(row["labels"]), True)]}
