"""The user's code saves into the real folder, and the earlier files outlive its failure."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
import torch

from fastnlp_ds.checkpoint.models import rollback, whole_writes

FILES = ("weights", "log", "parts/a", "parts/deep/b")


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(f"old {name}")
    return tmp_path / "out"


def listing(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(".")}


def change_everything(folder):
    (folder / "weights").write_text("new")
    (folder / "parts/new").write_text("new")
    shutil.rmtree(folder / "parts/deep")
    os.rename(folder / "parts/a", folder / "renamed")
    with open(folder / "log", "a") as log:
        log.write("+")


def test_an_error_puts_the_files_back_and_keeps_the_new_ones_aside(folder):
    before = listing(folder)
    with open(folder / "train.log", "w", buffering=1) as log:
        with pytest.raises(ZeroDivisionError), rollback.on_failure(folder, 10**6), whole_writes.within(folder):
            change_everything(folder)
            print("saving", file=log)
            print(1 / 0)
        print("failed", file=log)
    assert listing(folder) == before | {"train.log": b"saving\nfailed\n"}
    assert (folder / rollback.UNFINISHED / "weights").read_text() == "new"
    with rollback.on_failure(folder, 10**6):
        pass
    assert not (folder / rollback.UNFINISHED).exists()


def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_so_does_a_kill(folder):
    def work():
        with rollback.on_failure(folder, 10**6):
            change_everything(folder)
            os.kill(os.getpid(), signal.SIGKILL)

    before, deadline = listing(folder), time.monotonic() + 20
    in_a_process(work)
    while not all((folder / name).exists() for name in FILES) or (folder / "log").read_text().endswith("+"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    time.sleep(0.2)
    assert listing(folder) == before


class KillsTheJob:
    def __reduce__(self):
        for process in (*psutil.Process().children(), psutil.Process()):
            process.kill()


@pytest.mark.parametrize("write", [torch.save, lambda value, path: pickle.dump(value, open(path, "wb"))])  # noqa: SIM115
def test_a_kill_of_all_processes_leaves_no_file_half_written(folder, write):
    def work():
        with rollback.on_failure(folder, 10**6), whole_writes.within(folder):
            write([bytes(10**6), KillsTheJob()], folder / "weights")

    before = listing(folder)
    in_a_process(work)
    assert listing(folder) == before


def write_in_many_ways(folder):
    json.dump({"a": 1}, open(folder / "unclosed.json", "w"))  # noqa: SIM115
    os.rename(folder / "unclosed.json", folder / "config.json")
    with open(folder / "temporary", "w") as file:
        file.write("renamed while open")
        os.replace(folder / "temporary", folder / "final")
    np.save(folder / "array", np.arange(3))
    with open(folder / "weights", "wb") as file:
        file.write(b"flushed")
        file.flush()
        shutil.copy(file.name, folder / "copy")
        file.write(b" and more")
    with open(folder / "by name", "w") as file:
        os.system(f"echo other > '{file.name}'")
    try:
        with open(folder / "parts/a", "w") as file:
            file.write("up to the end")
            raise EOFError
    except EOFError:
        pass
    (folder / "link").symlink_to("log")
    (folder / "log").chmod(0o600)
    (folder / "link").write_text("through a link")
    with pytest.raises(FileNotFoundError, match="missing/file"):
        (folder / "missing/file").write_text("")


def test_what_is_written_is_what_would_be_otherwise(folder):
    shutil.copytree(folder, plain := folder.with_name("plain"))
    write_in_many_ways(plain)
    with rollback.on_failure(folder, 10**6), whole_writes.within(folder):
        write_in_many_ways(folder)
    assert listing(folder) == listing(plain) and sorted(os.listdir(folder)) == sorted(os.listdir(plain))
    assert (folder / "link").is_symlink() and (folder / "log").stat().st_mode == (plain / "log").stat().st_mode
