"""Damage is refused on every rank and changes nothing. A failed save leaves the previous checkpoint."""

import functools
import json
import os
import resource
import shutil
import signal
import time

import pytest
import torch
from fastNLP import Accuracy, Callback, CheckpointCallback, Metric, MoreEvaluateCallback
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import verification
from fastnlp_ds.commands.cli import main
from tests.support import toy
from tests.support.checkpoints import FORMAT_1, alter, truncate
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3, STAGES, Job, Toy

JOB = Job(optimizer=toy.adamw, n_epochs=1)


@reusable
def train_and_save(job, folder, *callbacks):
    trainer = job.new_trainer(*callbacks)
    trainer.run()
    trainer.save_checkpoint(folder)
    return toy.weights_of(trainer.model)


@reusable
def refused(job, folder):
    trainer = job.new_trainer()
    before = toy.weights_of(trainer.model)
    with pytest.raises((CheckpointError, ValueError)) as caught:
        trainer.load_checkpoint(folder)
    toy.assert_close(toy.weights_of(trainer.model), before, 0)
    trainer.run()
    return str(caught.value)


@pytest.mark.parametrize("damage", [os.unlink, truncate, alter], ids=lambda damage: damage.__name__)
@pytest.mark.parametrize("pattern", ["*/rank1-0.safetensors", "*/state.json", "manifest.json"])
@pytest.mark.core(
    ("damage", "pattern"),
    [
        (os.unlink, "*/state.json"),
        (truncate, "*/rank1-0.safetensors"),
        (alter, "*/rank1-0.safetensors"),
        (alter, "manifest.json"),
    ],
)
@pytest.mark.keep("pattern", ["manifest.json"])
def test_a_damaged_file_is_named_on_every_rank(ranks, tmp_path, capsys, damage, pattern):
    folder = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "checkpoint")
    (path,) = folder.glob(pattern)
    damage(path)
    first, second = ranks.run(2, refused, JOB, folder)
    assert first == second and str(path) in first
    assert main(["inspect", str(folder)]) == main(["export", str(folder), str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err.count(str(path)) == 2


@reusable
def load_each(folders):
    trainer = JOB.new_trainer()
    for name, folder in folders.items():
        with pytest.raises(CheckpointError, match=f"{name}.*checksum"):
            trainer.load_checkpoint(folder)


def test_the_ranks_verify_every_file_between_them(ranks, tmp_path):
    names = [path.name for path in FORMAT_1.glob("checkpoint/*/*")]
    folders = {name: shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / str(at)) for at, name in enumerate(names)}
    for name, folder in folders.items():
        alter(*folder.glob(f"*/{name}"))
    assert len(folders) == 7
    ranks.run(2, load_each, folders)


class Renamed(Toy):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            Job(optimizer=toy.adamw, model_kwargs={"rows": 46}, strategy=STAGE_3),
            "embedding.weight is (23, 11), not (46, 11)",
        ),
        (Job(optimizer=toy.adamw, model=Renamed), "lacks extra.weight, extra.bias"),
        (Job(), "the state of AdamW, not of SGD"),
        (Job(optimizer=toy.grouped), "groups them differently: head.bias"),
        (Job(optimizer=toy.adamw, num_samples=30), "an epoch of 24 samples, and this dataset has 30"),
    ],
    ids=["shape", "names", "optimizer", "groups", "data"],
)
def test_another_runs_checkpoint_is_refused(ranks, job, message):
    assert all(message in text for text in ranks.run(2, refused, job, FORMAT_1 / "checkpoint"))


def test_a_newer_format_is_refused_and_never_skipped(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "run" / "trainer-last")
    (folder / "manifest.json").write_text(json.dumps({"format": "fastnlp_ds", "version": 3}))
    with pytest.raises(CheckpointError, match="format version 3.*Upgrade"):
        latest_checkpoint(tmp_path)


@reusable
def resume_format_1(job):
    trainer = job.new_trainer()
    trainer.run(resume_from=FORMAT_1 / "checkpoint")
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize(("strategy", "size"), [(STAGE_2, 2), (STAGE_3, 1)])
def test_the_stored_checkpoint_of_format_1_resumes(ranks, strategy, size):
    """It was saved by JOB, at stage 2 on two ranks, after four batches. It must never be written anew."""
    job = Job(strategy=strategy, optimizer=toy.adamw, n_epochs=1, batch_size=4 // size, seed=3)
    toy.assert_close(ranks.run(size, resume_format_1, job)[0], load_file(FORMAT_1 / "final_weights.safetensors"))


def test_inspect_describes_a_checkpoint_and_points_from_a_part_to_the_whole(capsys):
    assert main(["inspect", str(FORMAT_1 / "checkpoint")]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("version 1", "2 rank(s), ZeRO stage 2", "4 optimizer step", "all verified"))
    assert main(["inspect", str(next(FORMAT_1.glob("checkpoint/data-*")))]) == 1
    assert f"Pass its parent, {FORMAT_1 / 'checkpoint'}" in capsys.readouterr().err


def save_onto_a_full_disk(folder):
    trainer = JOB.new_trainer()
    trainer.save_checkpoint(folder)
    trainer.save_model(folder)
    first = toy.weights_of(trainer.model)
    trainer.run()
    messages = []
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for save, failing_rank in ((trainer.save_checkpoint, 1), (trainer.save_model, 0)):
        if trainer.driver.global_rank == failing_rank:  # a limit on file size stands in for the full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))
        with pytest.raises(CheckpointError, match="Cannot write .*: File too large") as caught:
            save(folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        messages.append(str(caught.value))
    toy.assert_close(torch.load(folder / "fastnlp_model.pkl.tar"), first, 0)
    trainer.load_checkpoint(folder)
    toy.assert_close(toy.weights_of(trainer.model), first, 0)
    return messages


def test_a_failed_save_keeps_the_previous_one_and_leaves_nothing_behind(ranks, tmp_path):
    first, second = ranks.run(2, save_onto_a_full_disk, tmp_path)
    assert first == second
    assert len(list(tmp_path.iterdir())) == 3


def save_below_an_unreadable_folder(home):
    """Simulated, since root may read any folder."""

    def guarded(path, *args, real=os.open, **kwargs):
        if str(path) == str(home):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, *args, **kwargs)

    os.open = guarded
    train_and_save(JOB, home / "user/out")


def test_a_save_needs_no_right_to_list_the_folders_above_it(ranks, tmp_path):
    ranks.run(2, save_below_an_unreadable_folder, tmp_path)
    assert verification.read_verified(tmp_path / "user/out")["run"]["steps"] == 6


def die_while_overwriting(folder, syncs_before_death):
    trainer = JOB.new_trainer()
    trainer.save_checkpoint(folder)
    trainer.run()
    calls, sync = iter(range(100)), os.fsync
    if trainer.driver.global_rank == 0:
        os.fsync = lambda file: os._exit(9) if next(calls) == syncs_before_death else sync(file)
    trainer.save_checkpoint(folder)


@pytest.mark.parametrize(("syncs_before_death", "steps"), [(0, 0), (2, 0), (5, 0), (6, 6)])
@pytest.mark.core("syncs_before_death", [5, 6])
def test_a_death_while_overwriting_leaves_one_whole_checkpoint(ranks, tmp_path, syncs_before_death, steps):
    assert ranks.attempt(2, die_while_overwriting, tmp_path, syncs_before_death)[0].code == 9
    assert verification.read_verified(tmp_path)["run"]["steps"] == steps
    ranks.run(2, train_and_save, JOB, tmp_path)
    assert len(list(tmp_path.glob("data-*"))) == 1


def save_through_callbacks(strategy, folder):
    dev = {"dataloaders": DataLoader(toy.samples(5), 2), "metrics": {"more": Accuracy()}}
    callbacks = [
        CheckpointCallback(folder / "a", every_n_epochs=1, every_n_batches=5, last=True, save_object="trainer"),
        CheckpointCallback(folder / "b", topk=2, monitor="acc#acc", save_object="trainer"),
        CheckpointCallback(folder / "c", last=True),
        MoreEvaluateCallback(**dev, folder=folder / "d", topk=1, topk_monitor="acc#more", progress_bar=None),
    ]
    job = Job(strategy=strategy)
    trainer = job.new_trainer(
        *callbacks, evaluate_dataloaders=dev["dataloaders"], metrics={"acc": Accuracy()}, evaluate_every=3
    )
    trainer.run()
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
def test_fastnlps_saving_callbacks_use_one_folder_for_all_ranks(ranks, tmp_path, strategy):
    weights = ranks.run(2, save_through_callbacks, strategy, tmp_path)[0]
    (run,) = (tmp_path / "a").iterdir()
    names = ["epoch_0-batch_5", "epoch_1", "epoch_1-batch_10", "epoch_2", "last"]
    assert sorted(path.name for path in run.iterdir()) == [f"trainer-{name}" for name in names]
    assert latest_checkpoint(tmp_path / "a") == str(run / "trainer-last")
    assert [len(verification.read_verified(path)["aliases"]) for path in tmp_path.glob("b/*/*")] == [0, 0]
    assert len(list(tmp_path.glob("d/*/*/fastnlp_model.pkl.tar"))) == 1
    toy.assert_close(torch.load(*tmp_path.glob("c/*/model-last/fastnlp_model.pkl.tar")), weights, 0)
    with pytest.raises(CheckpointError, match='save_object="trainer"'):
        latest_checkpoint(tmp_path / "c")


def test_latest_checkpoint_says_what_it_skipped(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("fastnlp_ds.messages.warn", warnings.append)
    assert latest_checkpoint(tmp_path / "not yet") is None and latest_checkpoint(tmp_path) is None
    whole, cut, unfinished = (
        shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "run" / f"trainer-{n}") for n in "abc"
    )
    truncate(next(cut.glob("*/rank0-0.safetensors")))
    (unfinished / "manifest.json").unlink()
    assert latest_checkpoint(tmp_path) == str(whole)
    assert [line.split(":")[0] for line in warnings] == [f"Skipped {cut}", f"Skipped {unfinished}"]


class Memo:
    def __init__(self):
        self.values = torch.arange(3)


class Remembering(Callback):
    memo = None

    def on_save_checkpoint(self, trainer):
        return {"memo": Memo()}

    def on_load_checkpoint(self, trainer, states):
        self.memo = states["memo"]


def load_own_class(folder):
    callback = Remembering()
    trainer = JOB.new_trainer(callback)
    trainer.save_checkpoint(folder)
    with pytest.raises(CheckpointError, match=r"add_safe_globals\(\[Memo\]\)"):
        trainer.load_checkpoint(folder)
    trainer.load_model(folder)
    with torch.serialization.safe_globals([Memo]):
        trainer.load_checkpoint(folder)
    return callback.memo.values.tolist()


def test_the_users_own_classes_load_only_once_trusted(ranks, tmp_path):
    assert ranks.run(2, load_own_class, tmp_path) == [[0, 1, 2]] * 2
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}


class ReturnsASet(Metric):
    def update(self, pred):
        pass

    def get_metric(self):
        return {"score": 1.0, "labels": {"a"}}


@reusable
def keep_results_that_json_refuses(folder):
    saver = CheckpointCallback(folder, topk=2, monitor="score#m")
    JOB.new_trainer(
        saver, evaluate_dataloaders=toy.in_order(toy.samples(4)), metrics={"m": ReturnsASet()}, n_epochs=2
    ).run()


def test_an_error_on_rank_0_that_fastnlp_catches_leaves_the_ranks_in_step(ranks, tmp_path):
    ranks.run(2, keep_results_that_json_refuses, tmp_path, timeout=40)
    assert len(list(tmp_path.glob("*/*/fastnlp_model.pkl.tar"))) == 2


def save_by_a_function(folder):
    def write(place, text, then=lambda: None):
        (place / "weights").write_text(text)
        with open(place / "log", "a") as log:
            log.write(text)
        assert place == folder
        then()

    trainer = JOB.new_trainer()
    for text in "ab":
        trainer.save_model(folder, model_save_fn=functools.partial(write, text=text))
    with pytest.raises(ZeroDivisionError):
        trainer.save_model(folder, model_save_fn=functools.partial(write, text="c", then=lambda: 1 / 0))
    trainer.driver.barrier()
    assert sorted(os.listdir(folder)) == [".unfinished", "log", "weights"]
    trainer.driver.barrier()
    trainer.save_checkpoint(folder, model_save_fn=functools.partial(write, text="d", then=lambda: os._exit(9)))


def test_the_files_of_model_save_fn_appear_whole_or_not_at_all(ranks, tmp_path):
    outcome = ranks.attempt(2, save_by_a_function, tmp_path / "model")[0]
    assert outcome.code == 9, outcome.error
    deadline, files = time.monotonic() + 20, [tmp_path / "model" / name for name in ("weights", "log")]
    while [file.exists() and file.read_text() for file in files] != ["b", "ab"]:  # another process puts them back
        assert time.monotonic() < deadline
        time.sleep(0.05)


@reusable
def save_by_a_function_over_a_model(folder):
    trainer = JOB.new_trainer()
    trainer.save_model(folder)
    trainer.run()
    expected, model = toy.weights_of(trainer.model), trainer.model
    trainer.save_model(folder, model_save_fn=lambda place: torch.save(model.state_dict(), place / "pytorch_model.bin"))
    assert trainer.load_model(folder) == ([], [])
    toy.assert_close(toy.weights_of(model), expected, 0)


def test_what_model_save_fn_writes_outranks_an_older_model(ranks, tmp_path):
    ranks.run(2, save_by_a_function_over_a_model, tmp_path)
