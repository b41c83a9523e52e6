import signal

import pytest
import torch
from fastNLP import LoadBestModelCallback
from torch.utils.data import DataLoader

from fastnlp_ds import latest_checkpoint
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
