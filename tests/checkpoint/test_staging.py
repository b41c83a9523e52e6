"""A function that is given a stage leaves what it would have left in the real folder, but only once it has returned."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from fastnlp_ds.checkpoint.staging import staged

FILES = ("weights", "log", "parts/a", "parts/log", "parts/deep/b", "../old/weights", "../old/parts/a", "../../notes")


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("links")))


def prepare(root):
    folder = root / "out/run/last"
    folder.mkdir(parents=True)
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")
    (folder / "newest").symlink_to("weights")
    return folder


def listing(root):
    def content(path):
        if path.is_symlink():
            return os.readlink(path).replace(str(root), "")
        return path.read_text() if path.is_file() else None

    return {path.relative_to(root).as_posix(): content(path) for path in root.rglob("*")}


def append(path):
    with open(path, "a") as file:
        file.write("+")


def start_afresh(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def rotate(folder):
    with suppress(FileNotFoundError):
        os.replace(folder / "weights.1", folder / "weights.2")
    os.replace(folder / "weights", folder / "weights.1")
    (folder / "weights").write_text("rotated")


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def make_a_file_of(path):
    shutil.rmtree(path)
    path.write_text("was a folder")


def make_a_folder_of(path):
    path.unlink()
    path.mkdir()
    (path / "shard").write_text("was a file")


ACTIONS = [
    rotate,
    start_afresh,
    lambda folder: (folder / "weights").write_text("new weights"),
    lambda folder: (folder / f"model-{len(os.listdir(folder))}").write_text("numbered"),
    lambda folder: append(folder / "log"),
    lambda folder: append(folder / "parts/log"),
    lambda folder: append(folder.parent.parent / "notes"),
    lambda folder: os.rename(folder / "parts", folder / "parts.before"),
    lambda folder: os.rename(folder.parent / "old", folder.parent / "older"),
    lambda folder: shutil.rmtree(folder / "parts"),
    lambda folder: shutil.rmtree(folder.parent / "old"),
    lambda folder: shutil.copytree(folder, folder.parent / f"copy of {folder.name}", ignore_dangling_symlinks=True),
    lambda folder: link(folder.parent.parent / "latest", folder),
    lambda folder: link(folder / "newest", (folder / "log").resolve().name),
    lambda folder: make_a_file_of(folder / "parts"),
    lambda folder: make_a_folder_of(folder / "log"),
    lambda folder: Path(f"{folder}.txt").write_text(folder.name),
]


@pytest.mark.parametrize("num_bytes", [0, 25, 10**6])
def test_any_work_on_a_stage_ends_as_in_the_real_folder(tmp_path, num_bytes):
    for seed in range(60):
        plain, real = (prepare(tmp_path / f"{name}{seed}") for name in ("plain", "staged"))
        chance, possible = random.Random(seed), []
        with suppress(OSError):
            for action in chance.sample(ACTIONS, chance.randint(1, 4)):
                shutil.copytree(plain.parents[2], trial := tmp_path / f"trial{seed}-{len(possible)}", symlinks=True)
                action(trial / "out/run/last")
                action(plain)
                possible.append(action)
        with staged(real, num_bytes) as stage:
            for action in possible:
                action(stage.path)
            stage.publish()
        assert listing(real.parents[2]) == listing(plain.parents[2]), (seed, list(map(ACTIONS.index, possible)))


def test_nothing_changes_before_it_is_published_and_its_path_stays_good(tmp_path):
    folder = prepare(tmp_path)
    before = listing(tmp_path)
    with staged(folder, 10**6) as stage:
        for name in FILES[:5]:
            (stage.path / name).write_text("half")
        shutil.rmtree(stage.path.parent / "old")
    assert listing(tmp_path) == before
    with staged(folder, 10**6) as stage:
        stage.publish()
    (stage.path / "late").write_text("by a thread")
    assert (folder / "late").read_text() == "by a thread"
