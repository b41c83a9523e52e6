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
import glob, io, logging, shutil, sqlite3, tempfile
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
sqlite3.connect("file:by%20uri.db?mode=rwc", uri=True).execute("create table runs (name)")
print(sqlite3.connect("file:by uri.db?mode=ro", uri=True).execute("select * from runs").fetchall())
os.remove("by uri.db")
with io.FileIO("raw.txt", "w") as file, open("log.txt", "rb") as other:
    print(file.write(b"raw"), isinstance(other.raw, io.FileIO))
os.mkfifo("pipe")
Path("linked/c.txt").write_text("c")
os.symlink(os.path.abspath("target/d.txt"), "shortcut")
print(Path("target/c.txt").read_text(), Path("shortcut").read_text(), Path("shortcut").write_text("other"))
os.rename("linked", "relinked")
print(os.readlink("relinked"), Path("relinked/d.txt").read_text())
os.remove("relinked")
sys.dont_write_bytecode = True
Path("new/written.py").write_text("x = 1")
import new.written
print(new.written.x)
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
torch.jit.script(torch.nn.ReLU()).save("data.txt")
torch.jit.save(torch.jit.trace(torch.neg, torch.ones(1)), "log.txt")
print([torch.jit.load(name)(torch.ones(1)) for name in ("data.txt", "log.txt")])
pieces = tokenizers.ByteLevelBPETokenizer()
pieces.train_from_iterator(["a b c"], show_progress=False)
pieces.save_model("kept")
for read in (tokenizers.ByteLevelBPETokenizer, tokenizers.ByteLevelBPETokenizer.from_file):
    print(read("kept/vocab.json", "kept/merges.txt").encode("a").ids)
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "source", [BY_PYTHON, pytest.param(BY_LIBRARIES, marks=pytest.mark.soak)], ids=["own", "other"]
)
def test_a_script_prints_the_same_and_changes_nothing(tmp_path, source):
    folder = tmp_path / "project"
    for name in ("log.txt", "data.txt", "replaced.txt", "old/run/model.txt", "kept/model.txt", "target/d.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name}\n")
    (folder / "empty").mkdir()
    (folder / "linked").symlink_to("target")
    before = contents(folder)

    def output(*arguments):
        command = [sys.executable, "-c", INSTALL + source, *arguments]
        return subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, text=True)

    private = output(tmp_path / "private")
    assert contents(folder) == before
    assert private == output() and contents(folder) != before
