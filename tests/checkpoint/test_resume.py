"""A run that is stopped and resumed ends with the weights of one that was not."""

import dataclasses
import random
from functools import partial

import numpy as np
import pytest
import torch
from fastNLP import (
    Accuracy,
    BucketedBatchSampler,
    Callback,
    EarlyStopCallback,
    LoadBestModelCallback,
    LRSchedCallback,
    RandomBatchSampler,
    TorchWarmupCallback,
)
from torch import nn
from torch.utils import data

from fastnlp_ds import latest_checkpoint
from tests.support import toy
from tests.support.models import PartlyFrozen
from tests.support.pool import reusable
from tests.support.resuming import (
    Counted,
    Stopped,
    assert_same_run,
    peaked,
    run,
    warm_up_and_clip,
    whole_run,
    with_layout,
)
from tests.support.toy import NVME, NVME_ROWS, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job, Toy


@pytest.mark.parametrize("first", STRATEGIES)
@pytest.mark.parametrize("offset", [1, 3])
@pytest.mark.core(("first", "offset"), [(NVME, 1)])
@pytest.mark.repeats("1-deepspeed_stage_3_offload", "1-deepspeed_stage_1")
def test_resume_under_other_strategies_and_world_sizes(ranks, tmp_path, first, offset):
    """Three legs, each with its own strategy, ranks and accumulation. The first stops inside an accumulation."""
    second, third = (STRATEGIES[(STRATEGIES.index(first) + offset * k) % len(STRATEGIES)] for k in (1, 2))
    rows = NVME_ROWS if NVME in (first, second, third) else 23
    ranks.need_nvme_if(rows == NVME_ROWS)
    job = Job(
        model=PartlyFrozen,
        model_kwargs={"rows": rows},
        optimizer=toy.grouped,
        callbacks=warm_up_and_clip,
        num_samples=48,
    )
    expected = ranks.run(2, whole_run, with_layout(job, STAGE_0, 2, 2))[0][0]
    ranks.run(2, run, with_layout(job, first, 2, 2), tmp_path, stop=3)
    ranks.run(3, run, with_layout(job, second, 3, 1), tmp_path, stop=3)
    other_start = dataclasses.replace(with_layout(job, third, 1, 3), seed=9)
    toy.assert_close(ranks.run(1, run, other_start, tmp_path)[0][0], expected)


@pytest.mark.slow
def test_resume_in_another_precision_keeps_every_digit_of_the_weights(ranks, tmp_path):
    job = Job(optimizer=toy.adamw)
    expected = ranks.run(2, whole_run, job)[0][0]
    ranks.run(2, run, job, tmp_path, stop=5)
    ranks.run(3, load_and_save, Job(strategy=STAGE_3, optimizer=toy.adamw, options={"precision": "bf16"}), tmp_path)
    ranks.run(1, load_and_save, Job(strategy=STAGE_0, optimizer=toy.adamw, options={"precision": "fp16"}), tmp_path)
    toy.assert_close(ranks.run(2, run, job, tmp_path)[0][0], expected)


def load_and_save(job, folder):
    size = {STAGE_3: 3, STAGE_0: 1}[job.strategy]
    trainer = dataclasses.replace(job, batch_size=1 if size == 3 else 4).new_trainer()
    if size == 3:  # three ranks cannot make this global batch, so this leg only carries the tensors over
        trainer.load_checkpoint(latest_checkpoint(folder), resume_training=False)
        trainer.save_checkpoint(folder.with_name(folder.name + "-tensors"))
        return
    trainer.load_checkpoint(latest_checkpoint(folder))
    trainer.load_checkpoint(folder.with_name(folder.name + "-tensors"), resume_training=False)
    trainer.save_checkpoint(folder / "again")


class Noisy(Toy):
    """Draws from every generator, and has buffers that differ between ranks."""

    def __init__(self, **kwargs):
        super().__init__(dropout=0.3, **kwargs)
        self.norm = nn.BatchNorm1d(13)

    def forward(self, words, x):
        noise = random.random() + np.random.rand() if self.training else 0
        return super().forward(words, x + 0.1 * noise)


class Events(Callback):
    def __init__(self):
        self.log = []

    def on_train_batch_end(self, trainer):
        self.log.append(("batch", trainer.global_forward_batches))

    def on_train_epoch_end(self, trainer):
        self.log.append(("epoch", trainer.cur_epoch_idx))

    def on_evaluate_end(self, trainer, results):
        self.log.append(("evaluation", trainer.global_forward_batches, results["acc#acc"]))

    def on_save_checkpoint(self, trainer):
        return {"log": self.log}

    def on_load_checkpoint(self, trainer, states):
        self.log = states["log"]


def schedules(optimizer):
    by_step = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.7)
    by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return [LRSchedCallback(by_step), LRSchedCallback(by_epoch, "epoch"), Events()]


def evaluated(every=-1):
    dev = data.DataLoader(toy.samples(9, seed=1), 2)
    return {"evaluate_dataloaders": dev, "metrics": {"acc": Accuracy()}, "evaluate_every": every}


NOISY = Job(
    model=Noisy, optimizer=toy.adamw, callbacks=schedules, num_samples=20, n_epochs=3, trainer={"accumulation_steps": 3}
)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_3])
@pytest.mark.repeats("deepspeed_stage_3_offload", "deepspeed_stage_1")
def test_with_the_same_layout_a_resume_of_a_resume_is_identical_with_dropout(ranks, tmp_path, strategy):
    job = dataclasses.replace(NOISY, strategy=strategy)
    for stop in (7, 8):
        ranks.run(2, run, job, tmp_path, stop=stop, extras=evaluated)
    assert_same_run(ranks.run(2, run, job, tmp_path, extras=evaluated), ranks.run(2, whole_run, job, extras=evaluated))


@pytest.mark.parametrize("every", [-1, 2])
@pytest.mark.parametrize(
    ("stop", "saver"),
    [
        (3, None),
        (5, None),
        (5, {"last": True}),
        (10, {"last": True}),
        (11, None),
        (6, None),
        (7, {"on_exceptions": Stopped}),
    ],
    ids=[
        "at a step",
        "last batch",
        "epoch end",
        "second epoch end",
        "replay across epochs",
        "evaluation due",
        "exception",
    ],
)
@pytest.mark.core(("stop", "every"), [(11, -1), (7, 2)])
@pytest.mark.keep(("stop", "every"), [(3, 2), (5, -1), (6, 2), (10, -1)])
def test_no_event_is_lost_or_repeated_wherever_the_save_falls(ranks, tmp_path, stop, saver, every):
    """An epoch has 5 batches, and a step 3."""
    extras = partial(evaluated, every)
    ranks.run(2, run, NOISY, tmp_path, stop=stop, saver=saver, extras=extras)
    assert latest_checkpoint(tmp_path)
    assert_same_run(ranks.run(2, run, NOISY, tmp_path, extras=extras), ranks.run(2, whole_run, NOISY, extras=extras))


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.slow
def test_the_loss_scale_and_the_configs_scheduler_carry_over(ranks, tmp_path, strategy):
    config = {
        "fp16": {"initial_scale_power": 18, "loss_scale_window": 3},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4, "total_num_steps": "auto"},
        },
    }
    job = Job(strategy=strategy, options={"precision": "fp16", "config": config}, optimizer=toy.adamw, n_epochs=3)
    ranks.run(2, run, job, tmp_path, stop=8)
    expected = ranks.run(2, whole_run, job)
    assert expected[0][3] != 2**18
    assert_same_run(ranks.run(2, run, job, tmp_path), expected)


def bucketed(samples, batch_size=2):
    return data.DataLoader(samples, batch_sampler=BucketedBatchSampler(samples, list(range(24)), batch_size, 2))


def random_batches(samples, batch_size=2):
    return data.DataLoader(samples, batch_sampler=RandomBatchSampler(samples, batch_size))


def weighted(samples, batch_size=2):
    return data.DataLoader(samples, batch_size, sampler=data.WeightedRandomSampler(range(1, 25), 24))


def with_workers(samples, batch_size=2):
    return data.DataLoader(samples, batch_size, shuffle=True, num_workers=1, multiprocessing_context="fork")


@pytest.mark.parametrize("loader", [bucketed, random_batches, weighted, with_workers])
@pytest.mark.core("loader", [bucketed])
def test_samplers_resume_in_their_own_order_on_any_number_of_ranks(ranks, tmp_path, loader):
    job = Job(loader=loader, n_epochs=3)
    expected = ranks.run(2, whole_run, job)[0][0]
    ranks.run(2, run, job, tmp_path, stop=2)
    ranks.run(2, run, job, tmp_path, stop=4)
    ranks.run(1, run, dataclasses.replace(job, loader=partial(loader, batch_size=4)), tmp_path, stop=8)
    toy.assert_close(ranks.run(2, run, job, tmp_path)[0][0], expected)


@pytest.mark.parametrize(
    ("trainer", "run_kwargs"), [({"use_dist_sampler": False}, {}), ({}, {"num_train_batch_per_epoch": 4})]
)
def test_unsplit_and_shortened_epochs_resume(ranks, tmp_path, trainer, run_kwargs):
    job = Job(model_kwargs={"dropout": 0.2}, trainer=trainer)
    ranks.run(2, run, job, tmp_path, stop=2, **run_kwargs)
    assert_same_run(ranks.run(2, run, job, tmp_path, **run_kwargs), ranks.run(2, whole_run, job, **run_kwargs))


def with_persistent_workers(samples):
    return data.DataLoader(
        samples, 2, shuffle=True, num_workers=1, multiprocessing_context="fork", persistent_workers=True
    )


@pytest.mark.parametrize(("stop", "saver"), [(6, {"last": True}), (8, None)])
@pytest.mark.slow
def test_dropout_carries_over_with_persistent_workers(ranks, tmp_path, stop, saver):
    job = Job(model_kwargs={"dropout": 0.2}, loader=with_persistent_workers, n_epochs=3)
    ranks.run(2, run, job, tmp_path, stop=stop, saver=saver)
    assert_same_run(ranks.run(2, run, job, tmp_path), ranks.run(2, whole_run, job))


def warm_up_in_batches(optimizer):
    return [TorchWarmupCallback(6)]


@pytest.mark.slow
def test_counts_in_micro_batches_keep_their_meaning_under_another_accumulation(ranks, tmp_path):
    job = Job(callbacks=warm_up_in_batches, trainer={"n_batches": 12})
    ranks.run(2, run, job, tmp_path, stop=2)
    halved = dataclasses.replace(job, trainer={"n_batches": 12, "accumulation_steps": 2})
    toy.assert_close(ranks.run(1, run, halved, tmp_path)[0][0], ranks.run(2, whole_run, job)[0][0])


def keep_best(folder, optimizer):
    return [LoadBestModelCallback(save_folder=folder), EarlyStopCallback(patience=6)]


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, STAGE_3])
@pytest.mark.core(("strategy", "in_folder"), [(STAGE_1, True)])
@pytest.mark.repeats("deepspeed_stage_2-False")
def test_the_best_model_so_far_survives_a_resume(ranks, tmp_path, strategy, in_folder):
    best = str(tmp_path / "best") if in_folder else None
    job = Job(strategy=strategy, model=Counted, callbacks=partial(keep_best, best))
    saver = {"every_n_batches": 4, "on_exceptions": None}
    ranks.run(2, run, job, tmp_path / "out", stop=5, saver=saver, extras=peaked)
    resumed = ranks.run(2, run, job, tmp_path / "out", saver={"on_exceptions": None}, extras=peaked)
    assert "After 6 validations" in ranks.outputs[0] and "Global Batch:2." in ranks.outputs[0]
    first_batches = [batches[:2] for _, batches in ranks.run(2, toy.train, Job(model=Counted))]
    for weights, buffers, *_ in resumed:
        assert buffers["steps"] == 2
        toy.assert_close(weights, toy.plain(job, first_batches))


def start_over_from(job, checkpoint):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder)
    trainer.run(resume_from=checkpoint, resume_training=False)
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize("strategy", toy.STAGES)
@pytest.mark.core("strategy", [STAGE_2])
def test_resume_training_false_takes_weights_and_optimizer_state_and_starts_the_data_over(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, optimizer=toy.adamw, n_epochs=1)
    ranks.run(2, run, job, tmp_path, stop=3)
    results = ranks.run(2, start_over_from, job, latest_checkpoint(tmp_path))
    assert len(results[0][1]) == 6
    toy.assert_like_plain([(weights, batches[:3] + batches) for weights, batches in results], job)


@reusable
def batches_after_a_load(job, folder):
    trainer = job.new_trainer()
    trainer.load_checkpoint(latest_checkpoint(folder))
    return [[batch["index"].tolist() for batch in trainer.dataloader] for _ in range(2)]


def test_a_loop_of_ones_own_gets_the_rest_of_the_epoch_and_then_whole_ones(ranks, tmp_path):
    job = Job(loader=toy.in_order, num_samples=16)
    ranks.run(2, run, job, tmp_path, stop=3)
    for rank, (rest, whole) in enumerate(ranks.run(2, batches_after_a_load, job, tmp_path)):
        assert whole == toy.chunks(range(rank, 16, 2), 2) and rest == whole[3:]
