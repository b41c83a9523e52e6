"""Runs that stop as a kill would, and resume."""

import dataclasses
import random

import numpy as np
import torch
from fastNLP import Callback, CheckpointCallback, Metric, TorchGradClipCallback, TorchWarmupCallback
from torch.utils import data

from fastnlp_ds import latest_checkpoint
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_3, Toy


class Stopped(Exception):
    pass


class StopAfter(Callback):
    """Stops as a kill would, some time after the save: at the next batch."""

    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_begin(self, trainer, batch, indices):
        if trainer.global_forward_batches == self.batch:
            raise Stopped


def run(job, folder, stop=None, saver=None, extras=None, **run_kwargs):
    """Resumes from `folder` if it can. With `stop`, saves after that many batches and ends."""
    saver = {"every_n_batches": stop} if saver is None else saver
    checkpoints = [CheckpointCallback(folder, save_object="trainer", **saver)] if folder else []
    job = dataclasses.replace(job, callbacks=lambda optimizer, own=job.callbacks: [*checkpoints, *own(optimizer)])
    trainer = job.new_trainer(StopAfter(stop), **(extras() if extras else {}))
    torch.manual_seed(100 * trainer.driver.global_rank + (1 if folder and latest_checkpoint(folder) else 0))
    random.seed(int(torch.randint(1000, ())))
    np.random.seed(random.randrange(1000))
    try:
        trainer.run(resume_from=folder and latest_checkpoint(folder), **run_kwargs)
    except Stopped:
        return None
    assert stop is None
    logs = [callback.log for callback in trainer.callback_manager.all_callbacks if hasattr(callback, "log")]
    buffers = {name: buffer.clone() for name, buffer in trainer.model.named_buffers()}
    scale = getattr(trainer.driver.model.optimizer, "loss_scale", 1)
    return toy.weights_of(trainer.model), buffers, logs, scale


@reusable
def whole_run(job, **kwargs):
    return run(job, None, **kwargs)


def warm_up_and_clip(optimizer):
    return [TorchWarmupCallback(0.3), TorchGradClipCallback(0.7)]


def with_layout(job, strategy, size, accumulation):
    """The same global batch of 12."""
    trainer = job.trainer | {"accumulation_steps": accumulation}
    return dataclasses.replace(job, strategy=strategy, batch_size=12 // size // accumulation, trainer=trainer)


def assert_same_run(actual, expected):
    for (weights, buffers, logs, scale), wanted in zip(actual, expected, strict=True):
        toy.assert_close((weights, buffers), wanted[:2], 0)
        assert (logs, scale) == wanted[2:]


class Peak(Metric):
    """Best at the second step, and worse ever after."""

    def update(self, steps):
        self.steps = steps

    def get_metric(self):
        return {"score": -abs(self.steps - 2)}


class Counted(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def train_step(self, words, x, target):
        self.steps += 1
        return super().train_step(words, x, target)

    def evaluate_step(self, words, x):
        return {"steps": int(self.steps)}


def peaked():
    metrics = {"peak": Peak(aggregate_when_get_metric=False)}
    return {
        "evaluate_dataloaders": data.DataLoader(toy.samples(4), 2),
        "metrics": metrics,
        "evaluate_every": 1,
        "monitor": "score#peak",
    }


@reusable
def run_and_record(job, folder, stop=None):
    recorder = toy.Recorder()
    own, job.callbacks = job.callbacks, lambda optimizers: [recorder, *own(optimizers)]
    result = run(job, folder, stop)
    return result and result[0], recorder.batches[: stop and stop - stop % job.trainer.get("accumulation_steps", 1)]


def resumed(ranks, folder, job, strategy=STAGE_3):
    """The results of a run on two ranks that is resumed on one under another strategy, and all its batches."""
    batches = toy.joined(ranks.run(2, run_and_record, job, folder, 4))
    later = dataclasses.replace(job, strategy=strategy, batch_size=2 * job.batch_size)
    results = ranks.run(1, run_and_record, later, folder)
    return results[0][0], batches + toy.joined(results)
