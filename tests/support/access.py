"""Training with callbacks that touch whole tensors, against the same script without DeepSpeed."""

from dataclasses import replace

import torch

from tests.support import spread, toy
from tests.support.pool import reusable


@reusable
def train(job, kinds):
    recorder, made = toy.Recorder(), [kind() for kind in kinds]
    trainer = job.new_trainer(recorder, *made)
    trainer.run()
    return spread.whole_weights(trainer), recorder.batches, [each.log for each in made]


def assert_like_script(results, job, kinds, tolerance=1e-5):
    made = [kind() for kind in kinds]
    own = job.callbacks
    toy.assert_like_script(results, replace(job, callbacks=lambda each: [*own(each), *made]), tolerance)
    for found, callback in zip(results[0][2], made, strict=True):
        torch.testing.assert_close(found, callback.log, atol=tolerance, rtol=5 * tolerance)


def check(ranks, size, job, *kinds, tolerance=1e-5):
    assert_like_script(ranks.run(size, train, job, kinds), job, kinds, tolerance)
