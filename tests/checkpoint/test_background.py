"""Saving while training goes on."""

import atexit
import dataclasses
import os
import sys
import time

import pytest
import torch.distributed as dist
from fastNLP import Callback, CheckpointCallback

from fastnlp_ds import estimate_memory, latest_checkpoint
from fastnlp_ds.checkpoint import background
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import files, manifest, verification
from fastnlp_ds.distributed.failure import supervisor
from tests.support import spread, toy
from tests.support.checkpoints import check_both_ways
from tests.support.models import PartlyFrozen
from tests.support.pool import reusable
from tests.support.resuming import run
from tests.support.toy import NVME, STAGE_0, STAGE_2, STAGE_3, STRATEGIES, Job

ASYNC = Job(optimizer=toy.adamw, options={"async_save": True}, n_epochs=1)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("model", [PartlyFrozen, spread.WithTable])
@pytest.mark.core(("strategy", "model"), [(STAGE_0, spread.WithTable), (STAGE_3, PartlyFrozen)])
def test_training_goes_on_and_the_checkpoint_is_that_of_the_call(ranks, tmp_path, strategy, model):
    options = ASYNC.options | {"precision": "fp32" if strategy == NVME else "bf16"}
    job = Job(strategy=strategy, model=model, optimizer=toy.adamw, options=options, n_epochs=1)
    check_both_ways(ranks, 2, job, tmp_path)


def test_a_run_resumes_from_it_exactly(ranks, tmp_path):
    job = dataclasses.replace(ASYNC, model_kwargs={"dropout": 0.2})
    ranks.run(2, run, job, tmp_path, 3)
    toy.assert_close(ranks.run(2, run, job, tmp_path)[0][0], ranks.run(2, run, job, None)[0][0], 0)


def fail_writes_on_rank_1():
    def fail(*_):
        raise OSError(28, "No space left on device")

    write, files._write = files._write, fail if os.environ["RANK"] == "1" else files._write
    return lambda: setattr(files, "_write", write)


def meet_a_full_disk(folder):
    trainer = ASYNC.new_trainer(CheckpointCallback(folder / "run", last=True, save_object="trainer"))
    trainer.save_checkpoint(folder / "first")
    trainer.load_checkpoint(folder / "first")
    before, repair = sorted((folder / "first").rglob("*")), fail_writes_on_rank_1()
    for raises in (lambda: trainer.save_checkpoint(folder / "next"), lambda: trainer.load_model(folder / "first")):
        trainer.save_checkpoint(folder / "first")
        with pytest.raises(CheckpointError, match="background is lost.*No space left"):
            raises()
    assert sorted((folder / "first").rglob("*")) == before
    with pytest.raises(CheckpointError, match="background is lost"):
        trainer.run()
    repair()
    trainer.save_checkpoint(folder / "before a group")
    assert trainer.driver.global_rank or latest_checkpoint(folder).endswith("before a group")
    dist.new_group([0, 1], backend="gloo")  # in which rank 1 waits in the store for rank 0
    trainer.save_checkpoint(folder / "at exit")


def test_a_failed_write_is_raised_on_all_ranks_and_the_exit_waits(ranks, tmp_path):
    ranks.run(2, meet_a_full_disk, tmp_path)
    assert verification.read_verified(tmp_path / "at exit")["run"]["steps"] == 6


def fail_at_exit(folder):
    fail_writes_on_rank_1()
    ASYNC.new_trainer().save_checkpoint(folder)


def test_a_write_that_fails_as_the_script_ends_fails_the_job(ranks, tmp_path):
    for outcome in ranks.attempt(2, fail_at_exit, tmp_path):
        assert outcome.code == 1 and "background is lost" in outcome.output


def keep_the_best_despite_a_full_disk(folder):
    saver = CheckpointCallback(folder, topk=1, monitor="score", save_object="trainer")
    trainer = ASYNC.new_trainer(saver)
    saver.on_evaluate_end(trainer, {"score": 1.0})
    assert latest_checkpoint(folder).endswith("score_1.0")
    fail_writes_on_rank_1()
    saver.on_evaluate_end(trainer, {"score": 2.0})
    with pytest.raises(CheckpointError, match="background is lost"):
        trainer.driver.close()


def test_top_k_deletes_nothing_for_a_save_that_fails(ranks, tmp_path):
    ranks.run(2, keep_the_best_despite_a_full_disk, tmp_path)
    assert latest_checkpoint(tmp_path).endswith("score_1.0")


def save_without_room(folder):
    if os.environ["RANK"] == "1":
        background.free_host_bytes = lambda: 100
    ASYNC.new_trainer().save_checkpoint(folder)
    return (folder / manifest.NAME).exists()


def test_without_room_it_saves_in_the_foreground(ranks, tmp_path):
    assert ranks.run(2, save_without_room, tmp_path) == [True, True]
    assert "Training waits for such checkpoints" in ranks.outputs[0]


@reusable
def bytes_copied(job, folder):
    trainer = job.new_trainer()
    trainer.run()
    for name in "ab":
        trainer.save_checkpoint(folder / name)
    saves = Background.of(trainer.driver.runtime.job)
    held = sum(buffer.nbytes for buffer in saves._buffers.values())
    saves.wait(free_memory=True)
    return held


def test_the_estimate_counts_the_one_copy(ranks, tmp_path):
    job = dataclasses.replace(ASYNC, model=PartlyFrozen, model_kwargs={"rows": 23_000})
    arguments = {"model": job.new_model(), "devices": 2, "accelerator": "cuda"}
    without, counted = (estimate_memory(**arguments, async_save=flag)[STAGE_2] for flag in (False, True))
    held = sum(ranks.run(2, bytes_copied, job, tmp_path)) / 2
    assert counted.host_bytes - without.host_bytes == pytest.approx(held, rel=0.02)


class LeavesAlone(Callback):
    def __init__(self, folder, rank, how):
        self.folder, self.rank, self.how = folder, rank, how

    def on_train_batch_end(self, trainer):
        write, rank = files._write, trainer.driver.global_rank
        files._write = lambda *args: time.sleep(2 if self.how != "is killed" else 100 * rank) or write(*args)
        trainer.save_checkpoint(self.folder)
        if rank == self.rank:
            sys.exit(3) if self.how == "exits" else 1 / 0 if self.how == "raises" else os._exit(9)


def leave_alone(folder, rank, how):
    supervisor._AGREEMENT_SECONDS, supervisor._GRACE_SECONDS, background._SILENT_SECONDS = 0.2, 0.5, 1.5
    try:
        ASYNC.new_trainer(LeavesAlone(folder, rank, how)).run()
    finally:
        atexit._run_exitfuncs()


@pytest.mark.parametrize(("rank", "how"), [(1, "exits"), (0, "raises"), (1, "is killed")])
@pytest.mark.core("how", ["exits"])
def test_a_rank_that_leaves_alone_finishes_the_save_if_it_can(ranks, tmp_path, rank, how):
    outcomes = ranks.attempt(2, leave_alone, tmp_path, rank, how, timeout=60)
    assert all(outcome.code > 0 for outcome in outcomes)
    if how == "is killed":
        assert "Rank 1 ended before its part was written" in outcomes[0].output and not list(tmp_path.iterdir())
    else:
        assert verification.read_verified(tmp_path)["run"]["steps"] == 1
