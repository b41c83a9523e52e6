"""Two jobs in one folder: the second is refused, and even if it is not, nothing that a manifest names is lost."""

import concurrent.futures
import json
import os
import random
import shutil
import signal
import threading
import time

import pytest
from fastNLP import Callback, CheckpointCallback

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.checkpoint import claims
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest, verification
from fastnlp_ds.files import atomic
from tests.support.toy import Job


class Waits(Callback):
    def __init__(self, note):
        self.note = note

    def on_train_epoch_begin(self, trainer):
        if trainer.cur_epoch_idx == 1 and self.note:
            self.note.write_text(str(os.getpid()))
            time.sleep(100)


class SavesItself(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_epoch_end(self, trainer):
        trainer.save_checkpoint(self.folder / "last")


def train(folder, by_hand, note=None):
    saver = SavesItself(folder) if by_hand else CheckpointCallback(folder, last=True, save_object="trainer")
    Job(num_samples=4).new_trainer(saver, Waits(note)).run(resume_from=latest_checkpoint(folder))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.core("by_hand", [False])
def test_a_second_job_is_refused_until_the_first_is_killed(ranks, tmp_path, by_hand):
    folder, note = tmp_path / "out", tmp_path / "pid"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first = threads.submit(ranks.attempt, 1, train, folder, by_hand, note)
        while not (first.done() or (note.exists() and note.read_text())):
            time.sleep(0.05)
        try:
            outcomes = ranks.attempt(2, train, folder, by_hand)
        finally:
            os.kill(int(note.read_text()), signal.SIGKILL)
    assert all(f"Another job is saving into {folder}" in outcome.error for outcome in outcomes)
    assert f"process {note.read_text()} on" in outcomes[1].error
    assert verification.read_verified(next(folder.rglob(manifest.NAME)).parent)["run"]["epoch"] == 1
    ranks.run(1, train, folder, by_hand)
    assert "Waiting" not in ranks.outputs[0] and not list(folder.rglob(claims.NAME))


def test_a_job_on_another_host_holds_its_folder_for_as_long_as_it_lives(tmp_path, monkeypatch):
    """The other host is simulated, by its name in the claim."""
    monkeypatch.setattr(claims, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(claims, "_BEAT_SECONDS", 0.05)
    path, theirs, ours = tmp_path / claims.NAME, claims.Claims(), claims.Claims()
    with theirs.held(), ours.held():
        with monkeypatch.context() as other_host:
            other_host.setattr("platform.node", lambda: "node7")
            other_host.setenv("SLURM_JOB_ID", "41")
            theirs.claim(tmp_path)
        with pytest.raises(CheckpointError, match="on node7, Slurm job 41"):
            ours.claim(tmp_path)
        theirs._files.clear()  # as when it dies
        ours.claim(tmp_path)
        assert json.loads(path.read_text())["host"] != "node7"
    assert not path.exists()


def save(folder, data, pause):
    manifest.begin(folder, data)
    pause()
    try:
        (folder / data / "file").write_bytes(b"x")
        pause()
        manifest.commit(folder, {"data": data, "tensors": {}, "saved_at_ns": 1})
    except (OSError, CheckpointError):
        return manifest.discard(folder, data)
    for other in list(folder.glob(manifest.DATA_FOLDER)):
        pause()
        if other.name != data:
            manifest.discard(folder, other.name)


@pytest.mark.parametrize("seed", range(3))
def test_commits_that_race_always_leave_a_whole_checkpoint(tmp_path, monkeypatch, seed):
    chance, remove = random.Random(seed), shutil.rmtree

    def pause():
        time.sleep(chance.random() / 500)

    monkeypatch.setattr(shutil, "rmtree", lambda *args, **kwargs: pause() or remove(*args, **kwargs))
    for turn in range(20):
        names = [f"data-{turn * 3 + job:012x}" for job in range(3)]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(lambda data: save(tmp_path, data, pause), names))
        data = manifest.read(tmp_path)["data"]
        assert data in names and (tmp_path / data / "file").exists()


def test_two_writers_of_one_file_never_mix(tmp_path):
    both = threading.Barrier(2)

    def write(content):
        with atomic.replacing(tmp_path / "model") as file:
            both.wait()
            file.write(content)
            file.flush()
            both.wait()

    abandoned = tmp_path / ".0123456789ab.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(write, [b"aaaa", b"bb"]))
    assert (tmp_path / "model").read_bytes() in (b"aaaa", b"bb") and os.listdir(tmp_path) == ["model"]
