from functools import partial

import pytest

from tests.support import toy
from tests.support.refusals import refused
from tests.support.resuming import run
from tests.support.streams import streamed
from tests.support.toy import Job


def empty(samples, loader=toy.in_order):
    return loader([])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job(loader=empty), "has no batch"),
        (Job(loader=empty, trainer={"n_batches": 3}), "has no batch"),
        (Job(loader=partial(toy.in_order, drop_last=True), num_samples=3), "drop_last drops all 3 samples"),
        (Job(trainer={"accumulation_steps": 13}), "has 12 batch.* accumulation_steps=13"),
        (Job(loader=partial(empty, loader=streamed), trainer={"n_batches": 3}), "gave no batch"),
        (Job(loader=streamed, trainer={"accumulation_steps": 13}), "has 12 batch.* accumulation_steps=13"),
    ],
)
def test_a_run_that_cannot_take_a_step_is_an_error(ranks, job, message):
    ranks.run(2, refused, job, message)


def test_no_epochs_and_a_finished_run_succeed(ranks, tmp_path):
    weights, batches = ranks.run(2, toy.train, Job(n_epochs=0, trainer={"accumulation_steps": 13}))[0]
    assert not batches
    toy.assert_close(weights, toy.weights_of(Job().new_model()), 0)
    first, again = (ranks.run(2, run, Job(), tmp_path, saver={"last": True})[0][0] for _ in range(2))
    toy.assert_close(again, first, 0)


@pytest.mark.parametrize(("steps", "count"), [(5, 1), (4, 0)])
def test_batches_that_are_left_over_get_one_warning(ranks, steps, count):
    ranks.run(2, toy.train, Job(trainer={"accumulation_steps": steps}))
    assert "".join(ranks.outputs).count("The last 2 batch(es)") == count
