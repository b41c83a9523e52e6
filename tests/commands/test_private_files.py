"""A script under the check sees its own writes, and its folders do not."""

import subprocess
import sys

import pytest

from tests.support.pool import ENVIRONMENT

INSTALL = """
import os, pathlib, sys
from fastnlp_ds.commands.check import private_files
if sys.argv[1:]:
    private_files.install(pathlib.Path(sys.argv[1]), writable=pathlib.Path(sys.argv[1]))
"""
BY_PYTHON = """
import glob, logging, shutil, sqlite3, tempfile
from pathlib import Path

os.makedirs("new/deep")
Path("new/deep/a.txt").write_text("a")
logging.FileHandler("log.txt").stream.write("later\\n")
logging.shutdown()
shutil.copytree("old", "backup")
shutil.rmtree("old")
shutil.rmtree("missing", ignore_errors=True)
os.mkdir("old")
Path("old/b.txt").touch()
shutil.copy2("data.txt", "new")
os.rename("data.txt", "renamed.txt")
os.rename("kept", "moved")
with tempfile.NamedTemporaryFile("w", dir="new", delete=False) as file:
    file.write("whole")
os.replace(file.name, "replaced.txt")
with tempfile.TemporaryDirectory(dir=".") as folder:
    Path(folder, "x").touch()
os.symlink("renamed.txt", "link")
os.remove("link")
sqlite3.connect("runs.db").execute("create table runs (name)")
os.unlink("runs.db")
for attempt in (lambda: open("log.txt", "x"), lambda: os.mkdir("new"), lambda: os.rmdir("new"),
                lambda: open("no/a", "w"), lambda: os.remove("data.txt"), lambda: open("old/run/model.txt"),
                lambda: os.mkdir("empty")):
    try:
        attempt()
    except OSError as error:
        print(type(error).__name__)
print(sorted(glob.glob("**", recursive=True)), sorted(os.listdir()), sorted((a, sorted(c)) for a, _, c in os.walk(".")))
print({str(path): path.read_text() for path in sorted(Path().rglob("*.txt"))})
"""
BY_LIBRARIES = """
import h5py, numpy, safetensors.torch, tokenizers, torch

os.mkdir("new")
torch.save(torch.ones(2), "replaced.txt")
safetensors.torch.save_file({"a": torch.ones(1)}, "new/a")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("new/b")
numpy.save("new/c", [3])
with h5py.File("new/d", "w") as file:
    file["a"] = 4
print(torch.load("replaced.txt", mmap=True), safetensors.torch.load_file("new/a"), numpy.load("new/c.npy"))
print(tokenizers.Tokenizer.from_file("new/b").get_vocab(), h5py.File("new/d")["a"][()])
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "source", [BY_PYTHON, pytest.param(BY_LIBRARIES, marks=pytest.mark.soak)], ids=["own", "other"]
)
def test_a_script_prints_the_same_and_changes_nothing(tmp_path, source):
    folder = tmp_path / "project"
    for name in ("log.txt", "data.txt", "replaced.txt", "old/run/model.txt", "kept/model.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name}\n")
    (folder / "empty").mkdir()
    before = contents(folder)

    def output(*arguments):
        command = [sys.executable, "-c", INSTALL + source, *arguments]
        return subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, text=True)

    private = output(tmp_path / "private")
    assert contents(folder) == before
    assert private == output() and contents(folder) != before
