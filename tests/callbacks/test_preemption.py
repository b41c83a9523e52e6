import dataclasses
import os
import signal
import time

import pytest
import torch
from fastNLP import Accuracy, Callback, EarlyStopCallback, LoadBestModelCallback, MoreEvaluateCallback
from fastNLP.core.utils.exceptions import EarlyStopException
from torch.utils.data import DataLoader

from fastnlp_ds import latest_checkpoint, messages
from fastnlp_ds.callbacks import PreemptionCallback
from tests.support import toy
from tests.support.preemption import JOB, run
from tests.support.resuming import Counted, peaked
from tests.support.scripts import TORCHRUN, WARM_THEN_COLD
from tests.support.toy import STAGE_2, Job


def with_a_worker(samples):
    return DataLoader(samples, 2, shuffle=True, num_workers=1, multiprocessing_context="fork")


@pytest.mark.parametrize(
    ("number", "rank", "loader"),
    [(signal.SIGUSR1, 0, None), (signal.SIGTERM, 1, None), (signal.SIGTERM, 0, with_a_worker)],
)
@pytest.mark.core(("rank", "loader"), [(1, None)])
def test_a_signal_to_one_rank_saves_and_stops_all(ranks, tmp_path, number, rank, loader):
    job = Job(**vars(JOB) | {"loader": loader, "options": {"async_save": rank == 1}})
    assert [outcome.code for outcome in ranks.attempt(2, run, job, tmp_path / "a", int(number), rank)] == [75, 75]
    assert latest_checkpoint(tmp_path / "a").endswith("batch_3-preempted")
    assert "Preempted: saved" in ranks.outputs[0] and "exception" not in "".join(ranks.outputs).lower()
    toy.assert_close(ranks.run(2, run, job, tmp_path / "a"), ranks.run(2, run, job, tmp_path / "b"), 0)


def keep_best(optimizer):
    return [LoadBestModelCallback()]


def test_the_best_model_so_far_is_kept(ranks, tmp_path):
    job = Job(strategy=STAGE_2, model=Counted, callbacks=keep_best)
    assert ranks.attempt(2, run, job, tmp_path / "a", int(signal.SIGTERM), 1, peaked)[0].code == 75
    resumed = ranks.run(2, run, job, tmp_path / "a", extras=peaked)
    assert "Global Batch: 2)" in ranks.outputs[0]
    toy.assert_close(resumed, ranks.run(2, run, job, tmp_path / "b", extras=peaked), 0)


SCRIPT = """
    import os, torch, fastnlp_ds
    from tests.support.preemption import JOB, run

    first = fastnlp_ds.latest_checkpoint("out") is None
    torch.save(run(JOB, "out", 15, 1 if first else None, device=[0, 1]), f"weights{os.environ['RANK']}.pt")
"""


@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.slow
def test_a_self_launched_job_exits_75(script, ranks, tmp_path):
    script.write(SCRIPT)
    job = script.start("train.py")
    assert job.finish() == 75 and "Traceback" not in job.output, job.output
    toy.assert_close(ranks.run(2, run, JOB, tmp_path / "out")[0], ranks.run(2, run, JOB, tmp_path / "whole")[0], 0)


@pytest.mark.slow
def test_torchrun_restarts_by_itself(script, ranks, tmp_path):
    script.write(SCRIPT)
    output = script.run(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "train.py")
    assert output.count("Preempted: saved") == 1
    toy.assert_close(torch.load(tmp_path / "weights0.pt"), ranks.run(2, run, JOB, tmp_path / "whole")[0], 0)


class Evaluated(toy.Toy):
    """It signals its own process in the third batch of an evaluation, after which each batch takes a while."""

    signals_at, num_batches, is_slow = None, 0, False

    def evaluate_step(self, words, x):
        self.num_batches += 1
        if self.num_batches == self.signals_at:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1 * self.is_slow)
        return super().evaluate_step(words, x)


class Results(Callback):
    def __init__(self):
        self.log = []

    def on_evaluate_end(self, trainer, results):
        self.log.append((trainer.global_forward_batches, results["acc#acc"]))

    def on_save_checkpoint(self, trainer):
        return {"log": self.log}

    def on_load_checkpoint(self, trainer, states):
        self.log = states["log"]


class SwapsWeights(Callback):
    def on_evaluate_begin(self, trainer):
        self.kept = trainer.model.head.weight.data.clone()
        trainer.model.head.weight.data.neg_()

    def on_evaluate_end(self, trainer, results):
        trainer.model.head.weight.data.copy_(self.kept)


class Decays(Callback):
    """It shows a hook that is called twice, or not at all."""

    def on_train_epoch_end(self, trainer):
        trainer.optimizers.param_groups[0]["lr"] *= 0.5


class EvaluatesItself(Results):
    def on_train_epoch_end(self, trainer):
        self.log.append((0, trainer.evaluator.run()["acc#acc"]))


def run_with_evaluations(job, folder, where, rank=None):
    model, dev = job.new_model(), DataLoader(toy.samples(200), 1)
    more = {"topk": 5, "topk_monitor": "acc#m", "folder": folder / "more", "num_eval_sanity_batch": 0, "verbose": 0}
    own = {
        "swapped": lambda: SwapsWeights(),
        "more": lambda: MoreEvaluateCallback(dev, {"m": Accuracy()}, progress_bar=None, **more),
        "callback": lambda: EvaluatesItself(),
    }.get(where, Callback)()
    callbacks = [Decays(), own, Decays(), results := Results(), PreemptionCallback(folder / "run")]
    evaluation = {
        "evaluate_dataloaders": dev,
        "metrics": {"acc": Accuracy()},
        "evaluate_every": 3 if where == "step" else -1,
    }
    trainer = job.new_trainer(*callbacks, model=model, **evaluation)
    model.signals_at, model.is_slow = 3 if rank == trainer.driver.global_rank else None, rank is not None
    if where == "callback" and rank is not None:  # as the scheduler's SIGKILL does
        messages.warn = lambda text: print(text, model.num_batches, flush=True) or os._exit(9)
    try:
        trainer.run(resume_from=latest_checkpoint(folder / "run"), num_eval_sanity_batch=-(where == "sanity"))
    finally:
        assert rank is None or model.num_batches < 60
    names = sorted(path.name for path in folder.glob("more/*/*"))
    return toy.weights_of(model), results.log, getattr(own, "log", None), names


@pytest.mark.parametrize("where", ["epoch", "step", "swapped", "more", "callback", "sanity"])
@pytest.mark.core("where", ["epoch"])
@pytest.mark.repeats("step", "more")
def test_an_evaluation_is_broken_off_and_the_resumed_run_does_it(ranks, tmp_path, where):
    job = dataclasses.replace(JOB, model=Evaluated, num_samples=16)
    outcomes = ranks.attempt(2, run_with_evaluations, job, tmp_path / "a", where, 1)
    assert outcomes[0].code == (9 if where == "callback" else 75) and "Preempted" in outcomes[0].output, outcomes
    assert (latest_checkpoint(tmp_path / "a/run") is None) == (where == "sanity")
    resumed, whole = (ranks.run(2, run_with_evaluations, job, tmp_path / name, where)[0] for name in "ab")
    toy.assert_close(resumed[0], whole[0], 0)
    assert not list(tmp_path.glob("b/run/*/*")) and (where == "sanity" or latest_checkpoint(tmp_path / "a/run"))
    assert resumed[1:] == whole[1:] and len(whole[1]) == 2


class EvaluatesAtTheEnd(Callback):
    def __init__(self, folder, rank, stops):
        self.folder, self.rank, self.stops = folder, rank, stops

    def on_evaluate_end(self, trainer, results):
        if self.stops and trainer.cur_epoch_idx == 2:
            raise EarlyStopException("enough")

    def on_train_end(self, trainer):
        model, self.latest = trainer.model, latest_checkpoint(self.folder)
        model.num_batches, model.is_slow = 0, self.rank is not None
        model.signals_at = 3 if self.rank == trainer.driver.global_rank else None
        self.result = trainer.evaluator.run(), trainer.global_forward_batches


def run_to_a_last_evaluation(folder, ending, rank=None):
    job = dataclasses.replace(JOB, model=Evaluated, num_samples=8)
    last = EvaluatesAtTheEnd(folder, rank, ending == "own stop")
    results, worse = Results(), {"monitor": lambda _: len(results.log), "larger_better": False}
    callbacks = [results, LoadBestModelCallback(**worse), PreemptionCallback(folder), last]
    callbacks += [EarlyStopCallback(**worse, patience=1)] * (ending == "early stop")
    evaluation = {"evaluate_dataloaders": DataLoader(toy.samples(120), 1), "metrics": {"acc": Accuracy()}}
    trainer = job.new_trainer(*callbacks, **evaluation, n_epochs=3)
    try:
        trainer.run(resume_from=latest_checkpoint(folder))
    finally:
        assert rank is None or trainer.model.num_batches < 50
    assert last.latest is None or os.path.exists(last.latest)
    return toy.weights_of(trainer.model), last.result, results.log


@pytest.mark.parametrize("ending", ["last epoch", "early stop", "own stop"])
@pytest.mark.slow
@pytest.mark.repeats("own stop")
def test_so_is_one_in_on_train_end(ranks, tmp_path, ending):
    assert [each.code for each in ranks.attempt(2, run_to_a_last_evaluation, tmp_path / "a", ending, 1)] == [75, 75]
    assert latest_checkpoint(tmp_path / "a").endswith("before-end")
    resumed, whole = (ranks.run(2, run_to_a_last_evaluation, tmp_path / name, ending)[0] for name in "ab")
    toy.assert_close(resumed[0], whole[0], 0)
    assert resumed[1:] == whole[1:] and len(whole[2]) == 2 + (ending == "last epoch")
    assert latest_checkpoint(tmp_path / "b") is None
