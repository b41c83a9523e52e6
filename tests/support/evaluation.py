"""Metrics of every kind, uneven dataloaders, and their results in one process."""

import torch
import torchmetrics
from fastNLP import Accuracy, ClassifyFPreRecMetric, Evaluator, Metric, SpanFPreRecMetric, Vocabulary
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.toy import Toy

SIZES = (1, 2, 5, 13)
DOES_NOT_FIT = {"zero_optimization": {"stage3_max_live_parameters": 100}}


class Scored(Toy):
    def evaluate_step(self, words, x):
        pred = self(words, x)
        tags = (pred.argsort(1), words[:, :3] % 3, torch.full((len(x),), 3))
        return {"pred": pred, "preds": pred.softmax(1), **dict(zip(("tags", "gold", "length"), tags, strict=True))}


class Spans(SpanFPreRecMetric):
    def update(self, tags, gold, length):
        SpanFPreRecMetric.update(self, tags, gold, length)


class Indices(Metric):
    def reset(self):
        self.seen = []

    def update(self, index):
        self.seen += index.tolist()

    def get_metric(self):
        return {"seen": sorted(index for part in self.all_gather_object(self.seen) for index in part)}


def metrics():
    return {
        "acc": Accuracy(),
        "classes": ClassifyFPreRecMetric(f_type="macro"),
        "spans": Spans(Vocabulary(padding=None, unknown=None).add_word_lst(["O", "B-x", "I-x"])),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),  # its state is a list of tensors
        "indices": Indices(),
    }


def loaders():
    return {f"n{n}": DataLoader(toy.samples(n, seed=n), 2, shuffle=True, drop_last=n > 2) for n in SIZES}


def in_one_process(model):
    whole = {f"n{n}": DataLoader(toy.samples(n, seed=n), 2) for n in SIZES}
    return Evaluator(model, whole, metrics(), driver="torch", device="cpu", verbose=0).run()


def assert_same_results(results, model):
    expected = in_one_process(model)
    assert expected["seen#indices#n13"] == list(range(13))
    for actual in results:
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            toy.assert_close({key: actual[key]}, {key: value}, 1e-6)
