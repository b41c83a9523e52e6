"""When a rank fails, the job ends soon, whole, with a non-zero code and with that rank's own error."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
from fastNLP import Callback, CheckpointCallback

from fastnlp_ds import latest_checkpoint
from tests.support.scripts import TORCHRUN, WARM_THEN_COLD
from tests.support.toy import STAGE_3, STAGES, Job, assert_close, train, weights_of

JOB = ["-m", "tests.support.failing"]


def ended(job):
    """The promised 30 s is a bound on a hang, far above what a loaded machine needs."""
    code = job.finish()
    assert time.time() - float(re.search(r"failing at (\S+)", job.output)[1]) < 30, job.output
    return code


@pytest.mark.parametrize(
    ("rank", "where"), [(1, "setup"), (0, "training"), (1, "evaluation"), (1, "saving"), (1, "afterwards")]
)
@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.core("where", ["saving"])
@pytest.mark.repeats("cold-1-evaluation")
def test_a_rank_that_raises_is_the_one_blamed(script, rank, where):
    job = script.start(*JOB, rank, "raise", where)
    assert ended(job) == 1
    assert job.output.count("KeyError: 'the real cause'") == job.output.count("Traceback") == 1, job.output
    assert ("could not save on KeyError" in job.output) == (where in ("training", "saving"))


@pytest.mark.parametrize("script", WARM_THEN_COLD[:1], indirect=True)
@pytest.mark.slow
def test_a_rank_that_can_start_no_thread_still_shows_its_error(script):
    job = script.start(*JOB, 1, "starve", "training")
    assert ended(job) == 1
    assert "KeyError: 'the real cause'" in job.output and "new thread" not in job.output, job.output


@pytest.mark.parametrize(
    ("rank", "where", "message"), [(1, "training", "Rank 1 was killed by SIGKILL"), (0, "saving", "rank 1]")]
)
@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
def test_a_killed_rank_ends_the_job(script, rank, where, message):
    job = script.start(*JOB, rank, "kill", where)
    assert ended(job) != 0
    assert message in job.output and "Traceback" not in job.output, job.output


@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.slow
def test_rank_0_leaving_early_does_not_strand_the_others(script):
    assert ended(script.start(*JOB, 0, "exit", "afterwards")) != 0


@pytest.mark.parametrize(("rank", "how"), [(1, "quit"), (0, "stop"), (0, "quit"), (1, "stop")])
@pytest.mark.parametrize("script", WARM_THEN_COLD[:1], indirect=True)
@pytest.mark.core(("rank", "how"), [(1, "quit")])
def test_a_rank_that_stops_alone_says_so(script, rank, how):
    job = script.start(*JOB, rank, how, "a callback")
    assert ended(job) != 0
    assert f"rank {rank}] This rank stopped alone" in job.output, job.output


@pytest.mark.slow
def test_torchrun_blames_the_rank_that_raised(script):
    job = script.start(*TORCHRUN, "--nproc-per-node=2", *JOB, 1, "raise", "training")
    assert ended(job) == 1
    assert "KeyError: 'the real cause'" in job.output
    assert re.search(r"Root Cause(?s:.*?)rank +: 1 (?s:.*?)exitcode +: 1 ", job.output), job.output


@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.repeats("cold")
def test_a_stuck_collective_ends_at_the_timeout(script):
    job = script.start(*JOB, 1, "hang", "training")
    assert ended(job) == 1
    assert "waiting for more than timeout=2 s" in job.output


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "rank 0 alone"])
@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.slow
def test_ctrl_c_stops_all_ranks(script, send):
    job = script.start(*JOB, 0, "raise", "never")
    job.wait_for("epoch ended")
    send(job.process.pid, signal.SIGINT)
    assert job.finish(timeout=30) != 0
    assert "KeyboardInterrupt" in job.output


class RaiseAt(Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_after_backward(self, trainer):
        if trainer.global_forward_batches == self.batches[trainer.driver.global_rank]:
            raise KeyError


def raise_everywhere_then_go_on(job, folder):
    raiser = RaiseAt([3, 3])
    trainer = job.new_trainer(raiser, CheckpointCallback(folder, save_object="trainer", on_exceptions=KeyError))
    with pytest.raises(KeyError):
        trainer.run()
    raiser.batches = [None, None]
    trainer.run(resume_from=latest_checkpoint(folder))
    return weights_of(trainer.model)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
def test_an_error_on_all_ranks_saves_and_can_be_caught(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, trainer={"accumulation_steps": 2})
    assert_close(ranks.run(2, raise_everywhere_then_go_on, job, tmp_path)[0], ranks.run(2, train, job)[0][0], 0)


class WaitTwice(Callback):
    """When one wait times out, gloo ends the others in different words."""

    def on_after_backward(self, trainer):
        if trainer.driver.global_rank == 1:
            time.sleep(4)
            os._exit(0)
        first, second = (torch.distributed.irecv(torch.zeros(1), 1, tag=tag) for tag in (7, 8))
        with pytest.raises(RuntimeError, match="Timed out waiting"):
            first.wait(timedelta(seconds=0.1))
        second.wait()


def wait_twice(optimizer):
    return [WaitTwice()]


@pytest.mark.slow
def test_a_wait_that_another_waits_timeout_ended_is_explained_too(cpu_ranks):
    error = cpu_ranks.attempt(2, train, Job(callbacks=wait_twice))[0].error
    assert "pair closure" in error and "waiting for more than timeout=" in error, error
