"""Resuming with samplers and callbacks of the user's own, which keep a state."""

import random
from functools import partial

import numpy as np
import pytest
from fastNLP import Callback, TorchWarmupCallback
from torch.utils import data

from fastnlp_ds import latest_checkpoint
from tests.support import toy
from tests.support.resuming import run
from tests.support.toy import Job


class Reshuffling:
    """Each pass starts from the last one's order, and draws from a generator of its own too."""

    def __init__(self, count, batch_size=None):
        self.indices, self.generator, self.size = list(range(count)), np.random.default_rng(1), batch_size

    def __len__(self):
        return len(self.indices) // (self.size or 1)

    def __iter__(self):
        random.shuffle(self.indices)
        self.generator.shuffle(self.indices)
        if self.size is None:
            return iter(self.indices)
        batches = [self.indices[at : at + self.size] for at in range(0, len(self.indices), self.size)]
        return iter(sorted(batches))


def reshuffled(samples):
    return data.DataLoader(samples, 2, sampler=Reshuffling(len(samples)))


def in_batches(size, samples):
    return data.DataLoader(samples, batch_sampler=Reshuffling(len(samples), size))


@pytest.mark.parametrize("loader", [reshuffled, partial(in_batches, 2)], ids=["samples", "batches"])
@pytest.mark.core("loader", [reshuffled])
def test_a_sampler_with_a_state_resumes_exactly(ranks, tmp_path, loader):
    job = Job(loader=loader, n_epochs=3)
    for stop in (2, 14):
        ranks.run(2, run, job, tmp_path, stop=stop)
    toy.assert_close(ranks.run(2, run, job, tmp_path)[0][0], ranks.run(2, run, job, None)[0][0], 0)


def test_a_sampler_whose_order_has_changed_is_reported(ranks, tmp_path):
    ranks.run(2, run, Job(loader=partial(in_batches, 4)), tmp_path, stop=1)
    ranks.run(2, run, Job(loader=partial(in_batches, 2), trainer={"accumulation_steps": 2}), tmp_path)
    assert ranks.outputs[0].count("Your Reshuffling gives another order") == 1


class EachEpoch(Callback):
    def __init__(self):
        self.log = []

    def on_train_epoch_begin(self, trainer):
        self.set_up = True
        self.log.append(trainer.cur_epoch_idx)
        trainer.optimizers.param_groups[0]["lr"] *= 0.5

    def on_train_batch_end(self, trainer):
        assert self.set_up

    def on_save_checkpoint(self, trainer):
        return self.log

    def on_load_checkpoint(self, trainer, states):
        self.log = states


def each_epoch(optimizer):
    return [EachEpoch()]


def test_an_epoch_begins_once_although_it_is_resumed(ranks, tmp_path):
    job = Job(callbacks=each_epoch, n_epochs=3)
    ranks.run(2, run, job, tmp_path, stop=8)
    resumed = ranks.run(2, run, job, tmp_path)[0]
    toy.assert_close(resumed[0], ranks.run(2, run, job, None)[0][0], 0)
    assert resumed[2] == [[0, 1, 2]]


def warm_up(optimizer):
    return [TorchWarmupCallback(0.5)]


class Rates(Callback):
    def __init__(self):
        self.rates = []

    def on_after_optimizers_step(self, trainer, optimizers):
        self.rates.append(trainer.optimizers.param_groups[0]["lr"])


def rates_of_two_runs(job, folder):
    first, second = Rates(), Rates()
    trainer = job.new_trainer(first)
    trainer.run()
    trainer.save_checkpoint(folder)
    job.new_trainer(second).run(resume_from=latest_checkpoint(folder), resume_training=False)
    return first.rates, second.rates


def test_a_new_run_from_a_checkpoint_has_its_own_schedule(ranks, tmp_path):
    first, second = ranks.run(1, rates_of_two_runs, Job(callbacks=warm_up, n_epochs=1), tmp_path)[0]
    assert first == second and max(first) == pytest.approx(0.1)
