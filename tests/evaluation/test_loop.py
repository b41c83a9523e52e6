"""Evaluation counts every sample once, at any size and stage, and never hangs."""

import pytest
import torch
from fastNLP import Accuracy, EarlyStopCallback, Evaluator, RawTextCallback, RichCallback, TqdmCallback
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds.devices.accelerator import Accelerator
from tests.support import toy
from tests.support.evaluation import DOES_NOT_FIT, Indices, Scored, assert_same_results, loaders, metrics
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGE_0, STAGE_2, STAGE_3, STRATEGIES, Job, Toy


@reusable
def evaluate(job):
    options = {"strategy": job.strategy} | job.options
    evaluator = Evaluator(job.new_model(), loaders(), metrics(), driver="torch", deepspeed_kwargs=options, verbose=0)
    evaluator.run()
    return evaluator.run()


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.parametrize(
    ("strategy", "config"), [*((s, None) for s in STRATEGIES), (STAGE_3, DOES_NOT_FIT), (NVME, DOES_NOT_FIT)], ids=str
)
@pytest.mark.core(("strategy", "config"), [(STAGE_2, None), (STAGE_3, DOES_NOT_FIT)])
def test_a_standalone_evaluator(ranks, strategy, config):
    job = Job(strategy=strategy, model=Scored, options={"config": config})
    assert_same_results(ranks.run(3, evaluate, job), job.new_model())


@reusable
def train_and_evaluate(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, evaluate_dataloaders=loaders(), metrics=metrics(), evaluate_every=5)
    trainer.run()
    later = Evaluator(trainer.model, loaders(), metrics(), driver="deepspeed", verbose=0)
    assert later.driver.model is trainer.driver.model
    return toy.weights_of(trainer.model), recorder.batches, trainer.evaluator.run(), later.run()


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.parametrize(
    ("strategy", "config"),
    [(STAGE_0, None), (STAGE_2, None), (STAGE_3, None), (STAGE_3, DOES_NOT_FIT), (NVME, None)],
    ids=str,
)
@pytest.mark.slow
def test_evaluating_in_the_middle_of_an_accumulation_disturbs_nothing(ranks, strategy, config):
    job = Job(strategy=strategy, model=Scored, options={"config": config}, trainer={"accumulation_steps": 2})
    results = ranks.run(2, train_and_evaluate, job)
    toy.assert_like_plain(results, job)
    model = job.new_model()
    model.load_state_dict(results[0][0])
    assert_same_results([part for result in results for part in result[2:]], model)


class Looping(Toy):
    """Like generation, it runs the head as often as its batch asks."""

    def evaluate_step(self, words, x, index):
        features = self.features(words, x)
        return {"pred": sum(self.head(features) for _ in range(1 + int(index[0]) % 3))}


def evaluate_a_loop(free_bytes):
    Accelerator.free_bytes = lambda *_: free_bytes  # a simulated device size
    torch.manual_seed(0)
    options = {"strategy": STAGE_3}
    evaluator = Evaluator(Looping(), DataLoader(toy.samples(7), 2), {"i": Indices()}, deepspeed_kwargs=options)
    try:
        return evaluator.run()["seen#i"], toy.num_held([evaluator.model.head.weight])
    except RuntimeError as error:
        return str(error)


def test_stage_3_gathers_once_when_the_weights_fit_so_ranks_may_differ(ranks):
    assert ranks.run(2, evaluate_a_loop, 10**9) == [(list(range(7)), 0)] * 2


def test_stage_3_names_what_cannot_keep_step_when_the_weights_do_not_fit(ranks):
    for message in ranks.run(2, evaluate_a_loop, 1000):
        assert "one reached the end of a pass while another reached the forward of 'head'" in message


class Normalised(Toy):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(13)


def evaluate_with_batch_norm():
    trainer = Job(model=Normalised).new_trainer(
        evaluate_dataloaders=DataLoader(toy.samples(9), 2), metrics={"a": Accuracy()}
    )
    trainer.run()
    return trainer.model.norm.running_mean


def test_all_ranks_evaluate_with_the_same_running_statistics(ranks):
    first, second = ranks.run(2, evaluate_with_batch_norm)
    assert first.abs().sum() > 0 and torch.equal(first, second)


def stop_early(strategy, progress):
    stop = EarlyStopCallback(monitor=lambda results: 0.5, patience=2)
    dev = DataLoader(toy.samples(5), 2)
    trainer = Job(strategy=strategy).new_trainer(
        stop, progress(), evaluate_dataloaders=dev, metrics={"a": Accuracy()}, evaluate_every=2, progress_bar="auto"
    )
    trainer.run()
    return trainer.global_forward_batches


@pytest.mark.parametrize("progress", [RichCallback, RawTextCallback, TqdmCallback])
@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.core(("strategy", "progress"), [(STAGE_3, RichCallback)])
def test_early_stopping_and_progress_print_once(ranks, strategy, progress):
    assert ranks.run(2, stop_early, strategy, progress) == [6, 6]
    assert ranks.outputs[0].count("Eval. results") == 3
    assert ranks.outputs[0].count("Catch early stop") == 1
    assert ranks.outputs[1] == ""
