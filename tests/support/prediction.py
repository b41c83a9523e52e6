"""Predictions on ranks against those of one process, for every kind of dataloader."""

from functools import partial

import fastNLP
import pytest
import torch
from fastNLP import Accuracy, Evaluator
from fastNLP.core.dataloaders import OverfitDataLoader
from torch.utils import data

from tests.support import toy
from tests.support.pool import reusable
from tests.support.streams import FORK, streamed
from tests.support.toy import Toy


class Ragged(Toy):
    def evaluate_step(self, index, words, x):
        scores = self(words, x)
        spans = [list(range(at % 3)) for at in index.tolist()]
        padded = words[:, : 1 + int(index.max()) % 4]
        return {"pred": scores, "index": index, "spans": spans, "more": {"padded": padded}, "mean": scores.mean()}


def shuffled(samples):
    return data.DataLoader(samples, 2, shuffle=True, generator=torch.Generator().manual_seed(3))


def of_fastnlp(samples):
    sampler = fastNLP.BucketedBatchSampler(samples, list(range(len(samples))), 2, 2)
    return fastNLP.TorchDataLoader(samples, batch_sampler=sampler, collate_fn=data.default_collate)


def cached(samples):
    return OverfitDataLoader(data.DataLoader(samples, 2), -1)


def ready(samples):
    return data.DataLoader(list(data.DataLoader(samples, 2)), None)


LOADERS = [toy.in_order, shuffled, of_fastnlp, cached, ready, streamed, partial(streamed, **FORK)]


class Counting(Accuracy):
    count = 0

    def update(self, pred, target):
        self.count += len(target)
        super().update(pred, target)


def expected_of(model, loader):
    rows = []
    for batch in loader:
        outputs = model.evaluate_step(batch["index"], batch["words"], batch["x"])
        for at in range(len(batch["index"])):
            own = {key: outputs[key][at] for key in ("pred", "index", "spans")}
            rows.append(own | {"more": {"padded": outputs["more"]["padded"][at]}, "mean": outputs["mean"]})
    return rows


@reusable
def predict_and_count(job, standalone, loaders=LOADERS):
    """With every loader, and with fewer samples than ranks."""
    model, plain = job.new_model(), job.new_model()
    if standalone:
        options = {"strategy": job.strategy} | job.options
        driver = Evaluator(model, toy.in_order([]), driver="torch", deepspeed_kwargs=options).driver
    else:
        trainer = job.new_trainer(model=model)
        trainer.run()
        driver = trainer.driver
        plain.load_state_dict(toy.weights_of(model))
    for loader in loaders:
        for count in (1, 11):
            samples = toy.samples(count, seed=1)
            expected = expected_of(plain, loader(samples))
            toy.assert_close(driver.predict(loader(samples)), expected)
            right = sum(row["pred"].argmax() == samples[row["index"]]["target"] for row in expected)
            result = Evaluator(model, loader(samples), {"a": (metric := Counting())}, driver, progress_bar="rich").run()
            assert result["acc#a"] == pytest.approx(int(right) / count, abs=1e-5)
            assert metric.count == count
    assert driver.predict(toy.in_order([])) == []
    other = Evaluator(
        model, toy.in_order(toy.samples(5)), driver=driver, evaluate_fn=None if standalone else "train_step"
    )
    assert [row["index"] for row in driver.predict(other.dataloaders[None])] == list(range(5))
