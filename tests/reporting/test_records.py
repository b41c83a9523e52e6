"""A run's curves in JSON Lines, TensorBoard and a function, also over a resume."""

import json

import pytest
from fastNLP import Accuracy, CheckpointCallback, MoreEvaluateCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.callbacks import ThroughputCallback
from fastnlp_ds.reporting.records import Records
from tests.support import toy
from tests.support.resuming import StopAfter, Stopped
from tests.support.toy import STAGE_0, STAGE_3, Job


class Telling(toy.Toy):
    def train_step(self, words, x, target):
        return super().train_step(words, x, target) | {"mean_x": x.mean(), "step": 7}


def watched(job, folder, stop=None, more=False):
    """What the function got. A checkpoint is saved every six batches, and an evaluation runs every three."""
    logged = []
    watch = ThroughputCallback(
        2, jsonl=folder / "log.jsonl", tensorboard=folder / "tb", log=lambda values, step: logged.append((step, values))
    )
    dev, saver = toy.in_order(toy.samples(7)), CheckpointCallback(folder, every_n_batches=6, save_object="trainer")
    second = [MoreEvaluateCallback(dev, {"more": Accuracy()}, evaluate_every=6)] * more
    options = {"evaluate_dataloaders": dev, "metrics": {"dev": Accuracy()}, "evaluate_every": 3}
    trainer = job.new_trainer(watch, saver, StopAfter(stop), *second, **options)
    try:
        trainer.run(resume_from=latest_checkpoint(folder))
    except Stopped:
        return logged, None
    return logged, trainer.evaluator.run()["acc#dev"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def curve(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tb")).Reload().Scalars(tag)]


STEPS = [2, 3, 4, 6, 8, 9, 10, 12]


def test_every_output_gets_the_means_and_the_results(ranks, tmp_path):
    (logged, accuracy), (others, _) = ranks.run(
        2, watched, Job(model=Telling, loader=toy.in_order), tmp_path, more=True
    )
    written = records(tmp_path / "log.jsonl")
    assert [record["step"] for record in written] == [step for step, _ in logged] == STEPS and others == []
    assert written[0]["mean_x"] == pytest.approx(toy.collate(toy.samples(24), range(8))["x"].mean().item(), abs=1e-6)
    assert written[0]["train/step"] == 7 and written[-1]["eval/acc#dev"] == written[-1]["eval2/acc#more"] == accuracy
    for key, tag, steps in [
        ("loss", "train/loss", STEPS),
        ("mean_x", "train/mean_x", STEPS),
        ("eval/acc#dev", "eval/acc#dev", [3, 6, 9, 12]),
        ("eval2/acc#more", "eval2/acc#more", [6, 12]),
    ]:
        points = [(record["step"], record[key]) for record in written if key in record]
        assert [step for step, _ in points] == steps
        assert [(step, values[key]) for step, values in logged if key in values] == points
        assert curve(tmp_path, tag) == [(step, pytest.approx(value)) for step, value in points]


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_3])
@pytest.mark.parametrize("stop", [6, 7, 11])
@pytest.mark.core(("strategy", "stop"), [(STAGE_0, 11)])
def test_a_resumed_run_continues_its_curves_with_no_step_twice(ranks, tmp_path, strategy, stop):
    job, whole, cut = Job(strategy=strategy), tmp_path / "whole", tmp_path / "cut"
    ranks.run(2, watched, job, whole)
    logged = ranks.run(2, watched, job, cut, stop)[0][0] + ranks.run(2, watched, job, cut)[0][0]
    expected, written = records(whole / "log.jsonl"), records(cut / "log.jsonl")
    assert [step for step, _ in logged] == [record["step"] for record in written] == STEPS
    for key, tag in (("loss", "train/loss"), ("eval/acc#dev", "eval/acc#dev")):
        values = [record.get(key) for record in expected]
        assert [record.get(key) for record in written] == [numbers.get(key) for _, numbers in logged] == values
        assert curve(cut, tag) == curve(whole, tag)
    assert len({record["run"] for record in written}) == 1


def test_a_resume_keeps_other_runs_records_and_loses_none_of_its_own(tmp_path):
    lines = [json.dumps({"step": step, "run": run}) + "\n" for run in "ab" for step in (1, 2, 3)]
    (tmp_path / "log").write_text("".join(lines) + '{"step": 4, "r')
    Records(tmp_path / "log", None, None, str).open("b", 2, None)
    assert (tmp_path / "log").read_text() == "".join(lines[:4])
    assert (tmp_path / "log.undone").read_text() == lines[5] + '{"step": 4, "r\n'


def test_a_function_that_cannot_take_a_record_is_refused_at_once():
    with pytest.raises(TypeError, match=r"log\(numbers, step=step\)"):
        ThroughputCallback(log=[].append)


def failing(job):
    with pytest.raises(Exception, match="the tracker is down"):
        job.new_trainer(ThroughputCallback(1, log=down)).run()


def down(numbers, step):
    raise ConnectionError("the tracker is down")


@pytest.mark.slow
def test_an_error_of_the_function_reaches_every_rank(ranks):
    ranks.run(2, failing, Job())
