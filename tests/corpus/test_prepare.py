"""The command's runs: split, repeated or killed."""

import json
import os
import random
import shutil
import signal
import time

import h5py
import pytest

from fastnlp_ds.corpus import prepare as preparing
from fastnlp_ds.corpus import workers
from tests.support.corpus import line, read_shards


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_WINDOW_CHARACTERS", 500)
    chance = random.Random(0)
    for name in ("0.txt", "2.txt", "10.txt", "更多/a b.txt", "x.md", "x.txt", ".hidden"):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text("".join(f"{line(chance)}\n{line(chance)}\n]]\n" for _ in range(20)))
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--server_num", 2], "pass --server_index"),
        (["--server-num", 2, "--server-index", 2], "from 0 to 1"),
        (["--seq_len", 2], "at least 3"),
        (["--worker", 0], "at least 1"),
        (["--encoding", "gb"], "Unknown --encoding"),
        (["--encoding", "gb18030"], "is UTF-8, and would be garbage as gb18030"),
        (["--tokenizer_path", "./nowhere"], "no tokenizer at"),
        (["--input_path", "nowhere"], "no input at"),
    ],
)
def test_bad_flags(prepare, corpus, flags, message):
    assert message in prepare(corpus, *flags)


def test_the_layout_is_the_old_scripts(prepare, corpus, tmp_path):
    shards = prepare(corpus, "--backend", "python", "--max-predictions-per-seq", 2)
    assert (
        set(shards)
        == {"0.h5", "2.h5", "10.h5", "更多__a b.h5", "x.md.h5", "x.txt.h5"}
        == set(os.listdir(tmp_path / "out"))
    )
    with h5py.File(tmp_path / "out/0.h5") as file:
        for name in ("input_ids", "input_mask", "segment_ids", "masked_lm_positions"):
            assert (file[name].dtype, file[name].shape[1], file[name].compression) == ("int32", 32, "gzip")
        assert not file["segment_ids"][:].any() and (file["masked_lm_positions"][:] != -1).sum(1).max() == 2


def test_workers_and_servers_change_nothing_and_the_seed_does(prepare, corpus, monkeypatch):
    expected = prepare(corpus)
    assert prepare(corpus, "--worker", 3, out="workers") == expected != prepare(corpus, "--seed", 1, out="seed")
    assert len(prepare(corpus, "--server_num", 3, "--server_index", 2, out="servers")) == 2
    for variables in ({"SLURM_PROCID": "1", "SLURM_NTASKS": "3"}, {"RANK": "0", "WORLD_SIZE": "3"}):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            shards = prepare(corpus, "--server_num", 3, out="servers")
    assert shards == expected


def test_a_rerun_does_only_what_is_missing_or_stale_and_mixes_nothing(prepare, corpus, tmp_path, tokenizers):
    expected, summary = prepare(corpus), prepare.printed.out.splitlines()[1:]
    (tmp_path / "out/0.h5").write_bytes(b"")
    os.utime(corpus / "2.txt")
    assert prepare(corpus) == expected and "5 were already finished" in prepare.printed.out
    assert prepare.printed.out.splitlines()[1:] == summary
    (corpus / "2.txt").write_text((corpus / "2.txt").read_text().replace("the", "The").replace("北京", "我们"))
    assert [name for name, shard in prepare(corpus).items() if shard != expected[name]] == ["2.h5"]
    assert "was made with --seed 0, and shards of different" in prepare(corpus, "--seed", 1)
    assert "another tokenizer" in prepare(corpus, "--tokenizer_path", tokenizers["bpe"])
    with h5py.File(tmp_path / "out/0.h5", "a") as file:
        file.attrs.clear()
    assert "made by another program" in prepare(corpus)


def test_no_shard_is_overwritten_by_another_file_or_left_as_a_duplicate(prepare, corpus, tmp_path):
    expected = prepare(corpus)
    (tmp_path / "0.txt").write_text("我们")
    assert "would overwrite it" in prepare(tmp_path / "0.txt")
    corpus = corpus.rename(tmp_path / "moved")
    (corpus / "更多的").symlink_to(corpus / "更多")
    assert prepare(corpus) == expected and "6 were already finished" in prepare.printed.out
    (corpus / "2.txt").rename(corpus / "3.txt")
    assert "2.h5 holds the text of" in prepare(corpus)
    (corpus / "3.txt").unlink()
    assert prepare(corpus) == expected and "beside 1 from other input" in prepare.printed.out
    with h5py.File(tmp_path / "out/0.h5", "w") as file:
        file["embeddings"] = [1]
    assert "made by another program" in prepare(corpus)


def test_input_that_would_hang_or_lose_text_is_named(prepare, tmp_path, monkeypatch, warnings):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in prepare(tmp_path / "pipe")
    (tmp_path / "late.txt").write_text("the end\n" * 2000 + "北京天安门")
    assert "is UTF-8" in prepare(tmp_path / "late.txt", "--encoding", "gb18030")
    (tmp_path / "a.txt").write_text("the\n]]\nthe\n]] the end\n")
    prepare(tmp_path / "a.txt")
    assert ["line 4: this line of ]] ends a document, and its text is dropped" in text for text in warnings] == [True]
    for name, value in {"ARRAY_TASK_ID": 3, "ARRAY_TASK_MIN": 3, "ARRAY_TASK_COUNT": 1, "PROCID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "pass --server_index" in prepare(tmp_path / "a.txt", "--server_num", 4)


def test_a_tokenizers_added_tokens_and_prefix_count(prepare, tmp_path, tokenizers):
    (tmp_path / "a.txt").write_text("covid19")
    folder = shutil.copytree(tokenizers["bpe"], tmp_path / "tokenizer")
    prepare(tmp_path / "a.txt", "--tokenizer_path", folder)
    for config in ({"add_prefix_space": True}, {"added_tokens_decoder": {"999": {"content": "covid19"}}}):
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        assert "another tokenizer" in prepare(tmp_path / "a.txt", "--tokenizer_path", folder)
    assert sum(prepare(tmp_path / "a.txt", "--tokenizer_path", folder, out="new")["a.h5"]["input_mask"][0]) == 3


@pytest.mark.slow
def test_a_killed_run_leaves_no_shard_and_no_process_and_loads_no_torch(cpu_script, tokenizers, tmp_path):
    chance = random.Random(0)
    (tmp_path / "a.txt").write_text("\n\n".join(line(chance, 300) for _ in range(50)) * 60)
    flags = [
        "prepare",
        "--tokenizer_path",
        tokenizers["bpe"],
        "--input_path",
        "a.txt",
        "--output_path",
        "out",
        "--worker",
        2,
    ]
    job = cpu_script.start("-m", "fastnlp_ds", *flags, "--dupe_factor", 20)
    while not any(tmp_path.glob("out/.a.*.partial")):
        assert job.process.poll() is None, job.output
        time.sleep(0.02)
    job.process.send_signal(signal.SIGKILL)
    job.finish(timeout=30)
    assert read_shards(tmp_path / "out") == {}
    imports = cpu_script.run("-Ximporttime", "-m", "fastnlp_ds", *flags)
    assert "h5py" in imports and "100% of" in imports and os.listdir(tmp_path / "out") == ["a.h5"]
    assert not {"torch", "transformers"} & {row.split("|")[-1].strip() for row in imports.splitlines()}


def test_no_window_follows_one_whose_worker_failed(monkeypatch):
    def work(window):
        if window == 1:
            raise ValueError("unreadable")
        return window

    monkeypatch.setattr(workers, "Worker", lambda *_: work)
    given = []
    with pytest.raises(ValueError, match="unreadable"):
        for window, _ in workers.results(range(20), None, None, 2):
            given.append(window)
    assert given == [0]
