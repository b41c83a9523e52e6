"""A metric of any kind gives one process's result, and only those that add up are updated on every rank."""

import gc
import os
from collections import defaultdict

import fastNLP
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from fastNLP import Accuracy, ClassifyFPreRecMetric, Evaluator, Metric, TransformersAccuracy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from fastnlp_ds import lm
from fastnlp_ds.evaluation.metrics.additive import additive_state
from tests.support import evaluation, toy
from tests.support.evaluation import DOES_NOT_FIT, Scored
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3, Job

SEEN = []


class Total(Metric):
    def __init__(self):
        super().__init__()
        self.register_element("total", 3, aggregate_method="sum")
        self.power = 2

    def update(self, index):
        self.total += self.of(index)

    def of(self, index):
        return torch.sum(index**self.power).item()

    def get_metric(self):
        return {"total": self.total.get_scalar()}


class Assigns(Total):
    def update(self, index):
        self.total = self.of(index)


class Largest(Total):
    def update(self, index):
        self.total += max(self.of(index) - self.total.get_scalar(), 0)


class Late(Total):
    steps = 0

    def reset(self):
        self.steps = 0

    def update(self, index):
        self.steps += 1
        if self.steps > 3:
            super().update(index)


class Leaks(Total):
    def of(self, index):
        SEEN.append(index)
        return len(SEEN)

    def reset(self):
        SEEN.clear()


class Plain(Metric):
    def reset(self):
        self.sum = self.count = 0

    def update(self, x):
        self.sum = self.sum + x.sum(0)
        self.count += len(x)

    def get_metric(self):
        return {"mean": (self.sum / self.count).tolist(), "count": self.count}


class Viewed(Metric):
    def reset(self):
        self.counts = torch.zeros(2)
        self.samples, self.batches = self.counts

    def update(self, index):
        self.samples += len(index)
        self.batches += 1

    def get_metric(self):
        return {"counts": self.counts.tolist()}


class Noted(Total):
    def reset(self):
        self.notes = []

    def note(self, index):
        self.notes += index.tolist()

    def get_metric(self):
        return {"notes": self.notes}


class ReadsModel(Metric):
    """It reads what a hook has left on a layer."""

    def __init__(self, model):
        super().__init__()
        self.layer = model.head
        model.head.register_forward_hook(lambda layer, _, output: setattr(layer, "last", output))

    def reset(self):
        self.total = 0.0

    def update(self, index):
        self.total += float(self.layer.last.square().sum() * index[0])

    def get_metric(self):
        return {"total": self.total / 1000}


class Calls(Accuracy):
    """Keeps every call, and combines the ranks in each way that there is."""

    def __init__(self, path=None):
        super().__init__()
        self.path, self.history = path, []

    def reset(self):
        self.calls = []

    def update(self, pred, target, index):
        super().update(pred, target)
        self.calls.append(index.tolist())
        self.device = pred.device

    def get_metric(self):
        count = torch.tensor(float(len(self.calls)), device=self.device)
        parts = [self.calls]
        if dist.is_initialized():
            dist.barrier()
            dist.all_reduce(count)
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, self.calls)
            dist.all_gather_into_tensor(counts := count.new_zeros(len(parts)), count[None])
            count = counts.sum()
        self.history.append(self.calls)
        if self.path:
            with open(self.path, "a") as file:
                print(self.calls, file=file)
        results = defaultdict(lambda: 0, super().get_metric())
        results.update(calls=self.all_gather_object(parts), count=count.item())
        return results


class Joined(torchmetrics.CatMetric):
    def update(self, index):
        super().update(index.float())


class Highest(torchmetrics.MaxMetric):
    def update(self, index):
        super().update(index.float())


def adding():
    known = evaluation.metrics()
    del known["indices"]
    return known | {"total": Total(), "plain": Plain(), "viewed": Viewed(), "highest": Highest()}


def ordered(path=None):
    kinds = Assigns, Largest, Late, Leaks, Joined, Noted
    return {kind.__name__: kind() for kind in kinds} | {"calls": Calls(path)}


def test_which_metrics_add_up():
    others = TransformersAccuracy(), ClassifyFPreRecMetric(), lm.Perplexity(), torchmetrics.MeanSquaredError()
    for metric in (*adding().values(), *others):
        metric.reset()
        assert additive_state(metric), metric
    by_sample = torchmetrics.Accuracy("binary", multidim_average="samplewise")
    for metric in (*ordered().values(), by_sample, torchmetrics.PearsonCorrCoef(), torchmetrics.RunningMean()):
        metric.reset()
        assert additive_state(metric) is None, metric


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.samples if info is None else [self.samples[:3], self.samples[3:]][info.id])


def loaders():
    samples = toy.samples(21)
    return {
        "few": DataLoader(samples[:2], 2),
        "many": DataLoader(toy.samples(150), 1),
        "shuffled": DataLoader(samples, 2, sampler=fastNLP.RandomSampler(samples)),
        "stream": DataLoader(Stream(samples), 2),
        "workers": DataLoader(Stream(samples), 2, num_workers=2, multiprocessing_context="fork"),
    }


def uneven_step(evaluator, batch):
    """Runs the model, and updates a metric directly, as often as the batch says."""
    for _ in range(int(batch["index"][0]) % 3):
        evaluator.evaluate_step(batch)
        evaluator.metrics["Joined"].update(-batch["index"])
    evaluator.metrics["Noted"].note(batch["index"])
    evaluator.update(batch, evaluator.evaluate_step(batch))


def feeds_by_hand(evaluator, batch):
    evaluator.metrics["noted"].notes.append(len(batch["index"]))


@reusable
def evaluate(path, options, step):
    model = Job(model=Scored).new_model()
    metrics = adding() | ordered(path) | {"reads": ReadsModel(model)}
    given = {"deepspeed_kwargs": options, "evaluate_batch_step_fn": step, "verbose": 0, "progress_bar": None}
    evaluator = Evaluator(model, {}, metrics, **given)
    history = metrics["calls"].history
    evaluator.dataloaders = {name: each for name, each in loaders().items() if not (step and name == "many")}
    return evaluator.run(), history


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.parametrize(("strategy", "config", "step"), [(STAGE_2, None, None), (STAGE_3, DOES_NOT_FIT, uneven_step)])
@pytest.mark.core(("strategy", "config", "step"), [(STAGE_2, None, None)])
def test_any_metric(ranks, tmp_path, strategy, config, step):
    expected = evaluate(tmp_path / "one", None, step)
    for actual in ranks.run(3, evaluate, tmp_path / "all", {"strategy": strategy, "config": config}, step):
        toy.assert_close(actual, expected)
    assert (tmp_path / "all").read_text() == (tmp_path / "one").read_text()
    assert "aggregate" not in ranks.outputs[0]


def few():
    return {"acc": Accuracy(), "total": Total(), "calls": Calls(), "joined": Joined()}


def expected_of(model, count=7):
    return Evaluator(model, DataLoader(toy.samples(count), 2), few(), verbose=0).run()


class Fails(Metric):
    def update(self, index):
        if 5 in index:
            raise KeyError("five")
        self.last = index


class CallsModel(Metric):
    def update(self, words, x):
        self.model(words, x)


@reusable
def evaluate_in_other_ways():
    model, samples, rank = Job().new_model(), toy.samples(7), int(os.environ["RANK"])
    own_batches = toy.chunks(range(7), 2)[rank::2]
    unsplit = {
        "same": DataLoader(samples, 2),
        "same stream": DataLoader(Stream(samples), 2),
        "own batches": DataLoader(samples, batch_sampler=own_batches),
        "own data": DataLoader([samples[index] for batch in own_batches for index in batch], 2),
    }
    evaluator = Evaluator(model, DataLoader(samples, 2), few(), verbose=0, deepspeed_kwargs={})
    driver = evaluator.driver
    results = [Evaluator(model, each, few(), driver, use_dist_sampler=False).run() for each in unsplit.values()]
    halves = DataLoader(samples[:6], 2, sampler=DistributedSampler(samples[:6], 2, rank))
    assert Evaluator(model, halves, few(), driver, use_dist_sampler=False).run()["total#total"] == 58

    evaluator.reset()
    for batch in map(evaluator.move_data_to_device, evaluator.dataloaders[None]):
        with torch.no_grad():
            evaluator.update(batch, evaluator.evaluate_step(batch))
    by_hand = evaluator.get_metric()
    assert by_hand["total"] == evaluator.get_metric()["total"] == {"total": results[0]["total#total"]}
    assert by_hand["calls"]["calls"] == results[0]["calls#calls"]

    with pytest.raises(KeyError, match="five"):
        Evaluator(model, DataLoader(samples, 2), {"fails": Fails()}, driver).run()
    with pytest.raises(RuntimeError, match=r"changes Noted.notes outside its update"):
        Evaluator(model, DataLoader(samples, 2), {"noted": Noted()}, driver, evaluate_batch_step_fn=feeds_by_hand).run()
    metric = CallsModel()
    metric.model = Job().new_model()
    options = {"strategy": STAGE_3, "config": DOES_NOT_FIT}
    with pytest.raises(RuntimeError, match="A metric calls the model"):
        Evaluator(metric.model, DataLoader(samples, 2), {"m": metric}, deepspeed_kwargs=options).run()
    return results


@pytest.mark.slow
def test_unsplit_data_a_loop_by_hand_and_an_error(ranks):
    for results in ranks.run(2, evaluate_in_other_ways):
        toy.assert_close(results, [expected_of(Job().new_model())] * 4)


def evaluate_after_training(strategy):
    def evaluated(**kwargs):
        return Evaluator(model, DataLoader(toy.samples(7), 2), metrics, verbose=0, **kwargs).run()

    metrics, leads = few(), os.environ["RANK"] == "0"
    trainer = Job(strategy=strategy, n_epochs=1, num_samples=8).new_trainer()
    trainer.run()
    model = trainer.model
    results = [evaluated(), evaluated(driver="torch", device=0)]
    if leads:
        results.append(evaluated(device="cpu"))
    trainer.driver.barrier()
    weights = toy.weights_of(model)
    trainer.driver.close()
    whole = Evaluator(model, trainer.dataloader, {"plain": Plain()}, verbose=0, driver="torch", device=0).run()
    assert whole["count#plain"] == 8
    results += [evaluated(), evaluated(driver="torch", device=[0, 1])]
    if leads:
        results.append(evaluated(device=0))
    dist.barrier()

    Job(strategy=strategy, n_epochs=1, num_samples=8, optimizer=resting).new_trainer(model=model).run()
    if leads:
        results.append(evaluated())
    dist.barrier()
    gc.collect()
    if leads and strategy == STAGE_2:
        toy.assert_close(evaluated(), results[0])
    dist.barrier()
    return weights, [*results, evaluated()]


def resting(model):
    return torch.optim.SGD(model.parameters(), lr=0)


@pytest.mark.parametrize("strategy", [pytest.param(STAGE_2, marks=pytest.mark.soak), STAGE_3])
@pytest.mark.slow
def test_a_plain_evaluator_after_training(ranks, strategy):
    for (weights, results), count in zip(ranks.run(2, evaluate_after_training, strategy), (8, 5), strict=True):
        model = Job().new_model()
        model.load_state_dict(weights)
        toy.assert_close(results, [expected_of(model)] * count)
