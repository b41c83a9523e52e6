from collections import UserDict
from functools import partial
from types import MappingProxyType

import fastNLP
import pytest
import torch
from fastNLP import Accuracy, Evaluator
from fastNLP.core.dataloaders import OverfitDataLoader
from torch.utils import data

from tests.data.test_streams import FORK, Shuffled, own_share, streamed
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job, Toy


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
            assert sum(driver.all_gather(metric.count)) == count
    assert driver.predict(toy.in_order([])) == []
    other = Evaluator(
        model, toy.in_order(toy.samples(5)), driver=driver, evaluate_fn=None if standalone else "train_step"
    )
    assert [row["index"] for row in driver.predict(other.dataloaders[None])] == list(range(5))


IN_STEP = {"config": {"zero_optimization": {"stage3_max_live_parameters": 10}}}


@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize(("strategy", "options"), [*((stage, {}) for stage in toy.STAGES), (STAGE_3, IN_STEP)])
@pytest.mark.core(("strategy", "options", "standalone"), [(STAGE_3, IN_STEP, False), (STAGE_0, {}, True)])
def test_predictions_and_metrics_are_one_processs(ranks, strategy, options, standalone):
    ranks.run(2, predict_and_count, Job(strategy=strategy, options=options, model=Ragged, n_epochs=1), standalone)


class TimeMajor(Toy):
    def evaluate_step(self, words):
        return {"tags": words.T}


@reusable
def misuse():
    trainer = Job(model=TimeMajor).new_trainer()
    trainer.model.eval()
    with pytest.raises(ValueError, match=r"\['tags'\] is 4 entries for a batch of 2"):
        trainer.driver.predict(toy.in_order(toy.samples(2)))
    assert not trainer.model.training
    with pytest.raises(ValueError, match="different samples from the stream"):
        trainer.driver.predict(own_share(toy.samples(24)))


def test_what_cannot_be_told_apart_is_an_error_on_every_rank(ranks):
    ranks.run(2, misuse)


def read_only(fields):
    return MappingProxyType(fields)


def renamed(samples, kind):
    return kind({f"the {key}": value for key, value in data.default_collate(samples).items()})


@reusable
def with_mappings(kind):
    names = {f"the {key}": key for key in toy.samples(1)[0]}
    loader = partial(toy.in_order, collate_fn=partial(renamed, kind=kind))
    job = Job(strategy=STAGE_1, model=Ragged, loader=loader, n_epochs=1)
    trainer = job.new_trainer(input_mapping=names)
    trainer.run()
    rows = trainer.driver.predict(streamed(toy.samples(5), Shuffled, collate_fn=partial(renamed, kind=kind)))
    assert sorted(int(row["index"]) for row in rows) == list(range(5))
    return (toy.weights_of(trainer.model),)


@pytest.mark.parametrize("kind", [UserDict, read_only])
def test_the_trainers_input_mapping_applies_to_any_mapping(ranks, kind):
    job = Job(strategy=STAGE_2, n_epochs=1)
    toy.assert_like_big_batches(ranks.run(2, with_mappings, kind), job, toy.chunks(range(24), 4))
