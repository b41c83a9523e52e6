"""Frozen weights are written once, and each checkpoint is still whole by itself."""

import os
import shutil
from pathlib import Path

import pytest
from fastNLP import Callback, CheckpointCallback

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.checkpoint.errors import CheckpointError
from tests.support import toy
from tests.support.checkpoints import alter, truncate
from tests.support.models import PartlyFrozen
from tests.support.pool import reusable
from tests.support.resuming import run
from tests.support.toy import NVME, STAGE_0, STAGE_2, STAGE_3, Job


def job_for(strategy=STAGE_3, **options):
    return Job(strategy=strategy, model=PartlyFrozen, optimizer=toy.adamw, options=options, n_epochs=1)


def inodes(folder):
    """For each checkpoint in order, those of its frozen files."""
    return [sorted(path.stat().st_ino for path in each.glob("*/*-frozen-*")) for each in sorted(folder.glob("*/*"))]


@reusable
def run_and_save(job, folder, stop=None):
    return run(job, folder, stop, saver={"every_n_batches": 2})


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3, NVME])
@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.core(("strategy", "in_background"), [(STAGE_2, True)])
def test_checkpoints_share_frozen_files_also_across_a_restart(ranks, tmp_path, strategy, in_background):
    job = job_for(strategy, async_save=in_background)
    ranks.run(2, run_and_save, job, tmp_path / "run", 4)
    expected = ranks.run(2, run_and_save, job, tmp_path / "run")[0][0]
    first, *others = inodes(tmp_path / "run")
    assert first and others == [first, first]
    shutil.copytree(sorted(tmp_path.glob("run/*/*"))[1], tmp_path / "copy/launch/trainer-4")
    shutil.rmtree(tmp_path / "run")
    toy.assert_close(ranks.run(2, run_and_save, job, tmp_path / "copy")[0][0], expected, 0)


class Meddles(Callback):
    def __init__(self, what, folder):
        self.what, self.folder = what, folder

    def on_train_batch_begin(self, trainer, batch, indices):
        if trainer.global_forward_batches == 2 and self.what == "edits":
            trainer.model.table.weight.data.add_(1)
        if trainer.global_forward_batches == 2 and self.what == "damages" and trainer.driver.global_rank == 0:
            for path in self.folder.glob("*/*/*/*-frozen-*"):
                alter(path)


def no_links(*_):
    raise PermissionError(1, "Operation not permitted")


def meddle(what, folder):
    os.link = no_links if what == "has no links" else os.link
    saver = CheckpointCallback(folder, every_n_batches=2, save_object="trainer")
    trainer = job_for().new_trainer(saver, Meddles(what, folder))
    trainer.run()
    weights = toy.weights_of(trainer.model)
    trainer.load_checkpoint(sorted(folder.glob("*/*"))[-1])
    toy.assert_close(toy.weights_of(trainer.model), weights, 0)


@pytest.mark.parametrize("what", ["edits", "damages", "has no links"])
def test_a_file_is_written_anew_unless_the_earlier_is_right_and_can_be_linked(ranks, tmp_path, what):
    ranks.run(2, meddle, what, tmp_path)
    first, second, third = inodes(tmp_path)
    assert set(first).isdisjoint(second) and (second == third) == (what != "has no links")
    assert ("is damaged" in ranks.outputs[0]) == (what == "damages")


@reusable
def rescue(folder):
    trainer, path = job_for().new_trainer(), sorted(folder.glob("*/*"))[-1]
    with pytest.raises(CheckpointError, match=r"frozen weights.*trainable_only=True") as caught:
        trainer.run(resume_from=latest_checkpoint(folder))
    assert str(path) in str(caught.value)
    trainer.load_model(path, trainable_only=True)
    trainer.load_checkpoint(path, trainable_only=True)
    trainer.run()
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize("damage", [alter, truncate], ids=lambda damage: damage.__name__)
def test_damage_to_a_shared_file_is_an_error_and_the_rest_loads_over_the_base(ranks, tmp_path, damage):
    ranks.run(2, run_and_save, job_for(), tmp_path, 4)
    damage(next(Path(latest_checkpoint(tmp_path)).glob("*/rank1-frozen-*")))
    toy.assert_close(ranks.run(2, rescue, tmp_path)[0], ranks.run(2, run_and_save, job_for(), None)[0][0], 0)
