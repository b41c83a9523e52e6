"""ChatDataset: files and folders of each form, the names of columns, all cores, and the cache."""

import csv
import gzip
import json
import multiprocessing
import os
import pickle
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from fastnlp_ds import lm
from fastnlp_ds.lm.data import cache, rows
from tests.support import lm as tiny
from tests.support.chats import TOKENIZER, assistant, short, shown, user


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNLP_DS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def texts(*args, **kwargs):
    return [short(shown(row)) for row in lm.ChatDataset(args[0], TOKENIZER, *args[1:], **kwargs)]


RECORDS = [{"prompt": "p" * p, "completion": "c" * c} for p, c in ((1, 1), (2, 20), (20, 2), (2, 0))]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS)).encode(), (2, 3, 4)),
        ("a.json", json.dumps(RECORDS, indent=1).encode("utf-16"), (6, 10, 14)),
        (
            "a.jsonl.gz",
            gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"), mtime=0),
            (3, 5, 7),
        ),
    ],
    ids=["lines", "array", "gzip"],
)
def test_a_file_is_read_and_what_was_cut_or_dropped_is_reported(tmp_path, said, name, content, lines):
    (tmp_path / name).write_bytes(content)
    dataset = pickle.loads(pickle.dumps(lm.ChatDataset(tmp_path / name, TOKENIZER, max_length=6)))
    assert [shown(row) for row in dataset] == ["<s>p〔c</s>〕", "<s>pp〔ccc〕"]
    assert (dataset.num_cut, dataset.num_dropped, dataset.lengths.tolist()) == (1, 2, [4, 6])
    assert dataset.num_lost_tokens == 18 + 24
    report = (
        r"1 were cut to max_length=6 \(line {}\).*no answer begins.*\(line {}\).*have no answer to learn \(line {}\)"
    )
    assert re.search(report.format(*lines), said[0])


def as_table(path, records, **dialect):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows([[*records[0]], *(each.values() for each in records)])


def as_saved_dataset(path, records):
    """In the layout of `save_to_disk`, with a file for each record."""
    (path / "train").mkdir(parents=True)
    names = [f"{-number}.arrow" for number in range(len(records))]
    for name, record in zip(names, records, strict=True):
        table = pyarrow.Table.from_pylist([record])
        with pyarrow.ipc.new_stream(str(path / "train" / name), table.schema) as writer:
            writer.write(table)
    (path / "train/state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (path / "dataset_dict.json").write_text('{"splits": ["train"]}')


def as_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


WRITERS = {
    "a.csv": as_table,
    "semicolons.csv": lambda path, records: as_table(path, records, delimiter=";"),
    "tabs.txt": lambda path, records: as_table(path, records, delimiter="\t"),
    "lines.txt": lambda path, records: path.write_text("\n".join(map(json.dumps, records))),
    "a.parquet": as_parquet,
    "folder": as_saved_dataset,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_form_of_file_gives_its_records_by_the_users_names(tmp_path, name):
    records = [{"Q": 'a,"b"', "A": " 007", "text": "x", "ok": True}, {"Q": "c\nd", "A": "NA", "text": "", "ok": True}]
    WRITERS[name](tmp_path / name, [*records, {"Q": "e", "A": "bad", "text": "", "ok": False}])
    columns = {"question": "Q", "answer": "A", "kto_tag": "ok"}
    assert texts(tmp_path / name, columns=columns) == ['u:a,"b"$ a:〔 007$〕', "u:c d$ a:〔NA$〕"]
    with pytest.raises(ValueError, match="has no column 'B'"):
        texts(tmp_path / name, columns=columns | {"answer": "B"})


def test_a_named_column_outranks_those_of_other_forms():
    record = {"messages": [user("q"), assistant("a")], "body": "t", "output": "o", "tools": "[{}]"}
    assert texts([record], columns={"text": "body"}) == ["<s>〔t</s>〕"]
    assert texts([record], columns={"question": "body", "tools": None}) == ["u:t$ a:〔o$〕"]
    with pytest.raises(ValueError, match="no place for 'body' as the answer"):
        texts([{"text": "q", "body": "a"}], columns={"answer": "body"})
    with pytest.raises(ValueError, match="Our key comes first, as in {'text': 'body'}"):
        texts([record], columns={"body": "text"})


def test_a_tables_cells_may_hold_messages_as_json_and_not_as_python_writes_them(tmp_path):
    record = {"prompt": [{"content": "q", "role": "user"}], "completion": {"content": "a", "role": "assistant"}}
    as_table(tmp_path / "a.csv", [{key: json.dumps(value) for key, value in record.items()}])
    assert texts(tmp_path / "a.csv") == ["u:q$ a:〔a$〕"]
    as_table(tmp_path / "a.csv", [record])
    with pytest.raises(ValueError, match="line 2: 'prompt' is not valid JSON"):
        texts(tmp_path / "a.csv")


def test_shards_and_tables_in_memory_are_one_dataset(tmp_path):
    records = [{"prompt": "q", "completion": "a", "system": system} for system in (None, "s")]
    (tmp_path / "shards").mkdir()
    for number, record in enumerate(records):
        as_parquet(tmp_path / f"shards/train-{number:05}-of-00002.parquet", [record])
    expected = ["u:q$ a:〔a$〕", "s:s$ u:q$ a:〔a$〕"]
    assert texts(tmp_path / "shards") == texts(pyarrow.Table.from_pylist(records)) == expected
    as_parquet(tmp_path / "shards/test-00000-of-00001.parquet", records)
    with pytest.raises(ValueError, match="Give a list of the files"):
        texts(tmp_path / "shards")


def test_values_that_arrow_holds_as_json_are_parsed(tmp_path):
    kind = pyarrow.list_(pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.json_()}))
    turns = [user('"q"'), assistant('[{"type": "text", "text": "a"}]')]
    pyarrow.parquet.write_table(pyarrow.table({"messages": pyarrow.array([turns]).cast(kind)}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == ["u:q$ a:〔a$〕"]


def test_a_list_of_files_is_read_in_order_and_the_report_names_each(tmp_path, said):
    (tmp_path / "a.txt").write_text("\ndef f():\n\n    pass\n\n\nNext.\n")
    as_parquet(tmp_path / "b.parquet", [{"text": "b"}, {"text": None}])
    dataset = lm.ChatDataset([tmp_path / "a.txt", str(tmp_path / "b.parquet")], TOKENIZER)
    assert [shown(row)[4:-5] for row in dataset] == ["def f():\n\n    pass", "Next.", "b"]
    assert "b.parquet, index 1)" in said[0]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "x,y\n1,2\n", "no header with a known column.*columns="),
        ("a.csv", "text,text\n1,2\n", "line 1: two columns are named 'text'"),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.dat", "Once upon a time", "name it .txt"),
        ("folder/a.json", "{}", "Give a list of the files"),
        ("folder/dataset_dict.json", '{"splits": ["train", "test"]}', "several splits.*folder/test"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_fix(tmp_path, name, content, problem):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name.split('/')[0]}.*{problem}"):
        texts(tmp_path / name.split("/")[0])


def test_workers_make_the_rows_of_one_process_and_name_the_first_bad_record(monkeypatch):
    records = [{"question": number, "answer": "a" * (number % 40)} for number in range(700)]
    alone = texts(records, 50)
    monkeypatch.setattr(rows, "_BYTES_FOR_A_WORKER", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    make, parent = rows._RowMaker.__call__, os.getpid()
    monkeypatch.setattr(rows._RowMaker, "__call__", lambda *args: None if os.getpid() == parent else make(*args))
    assert texts([*records, {"text": ""}], 50) == alone
    with pytest.raises(ValueError, match="index 300: it has the keys x"):
        texts([*records[:300], {"x": 1}, *records, {"y": 1}])


@pytest.fixture
def num_made(monkeypatch, tmp_path):
    """How often any process has tokenized."""
    log = tmp_path / "made"

    def counted(*args):
        with open(log, "a") as file:
            file.write("x")
        return rows.write_rows(*args)

    monkeypatch.setattr(cache, "write_rows", counted)
    return lambda: len(log.read_text())


def test_one_of_several_processes_tokenizes(num_made, kept):
    records = [{"question": number, "answer": "a"} for number in range(1000)]
    others = [
        multiprocessing.get_context("fork").Process(target=lm.ChatDataset, args=(records, TOKENIZER)) for _ in range(3)
    ]
    for process in others:
        process.start()
    assert len(lm.ChatDataset(records, TOKENIZER)) == 1000
    for process in others:
        process.join()
    assert [process.exitcode for process in others] == [0] * 3 and num_made() == 1
    assert [oct(path.stat().st_mode)[-3:] for path in kept.iterdir()] == ["600"]


def test_the_cache_is_keyed_by_all_that_changes_the_rows(tmp_path, num_made, said):
    path = tmp_path / "a.jsonl"
    path.write_text('{"question": "q", "answer": "a", "input": "i"}\n{"text": ""}')
    first = texts(path)
    tokenizer = tiny.tokenizer()
    tokenizer("a", truncation=True, max_length=1)
    lm.ChatDataset(path, tokenizer)
    assert texts(path) == first and num_made() == 1 and said == said[:1] * 3
    before = path.stat()
    changes = [
        lambda: path.write_text(path.read_text().replace('"a"', '"b"')) and os.utime(path, ns=(0, before.st_mtime_ns)),
        lambda: tokenizer.add_tokens(["new"]),
        lambda: setattr(tokenizer, "eos_token", "<|im_end|>"),
        lambda: setattr(tokenizer, "chat_template", "." + tiny.CHATML),
        lambda: settings.update(max_length=99),
        lambda: settings.update(columns={"input": None}),
        lambda: settings.update(chat_template_kwargs={"a": 1}),
        lambda: settings.update(prompts_only=True),
    ]
    settings = {}
    for count, change in enumerate(changes, 2):
        change()
        lm.ChatDataset(path, tokenizer, **settings)
        assert num_made() == count


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time(kept, monkeypatch):
    expected = texts([{"text": "abc"}])
    (file,) = kept.iterdir()
    for size in (0, 12, 40, file.stat().st_size - 1):
        os.truncate(file, size)
        assert texts([{"text": "abc"}]) == expected
    monkeypatch.setenv("FASTNLP_DS_CACHE", str(file))
    assert texts([{"text": "abc"}]) == expected


def test_the_cache_drops_its_oldest_files_but_none_that_is_in_use(kept, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 2)
    held = lm.ChatDataset([{"text": "held"}], TOKENIZER)
    (own,) = kept.iterdir()
    os.utime(own, (0, 0))
    for number in range(5):
        texts([{"text": str(number)}])
    assert len(list(kept.iterdir())) == 3 and own.exists() and shown(held[0]) == "<s>〔held</s>〕"


@pytest.mark.slow
def test_a_record_costs_a_few_bytes_of_memory():
    peaks = []
    for count in (599, 600, 3600):
        tracemalloc.start()
        lm.ChatDataset(({"text": f"{number:40}"} for number in range(count)), TOKENIZER)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3000 * 50
