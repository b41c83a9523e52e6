"""The forms of input that the command reads or refuses."""

import bz2
import csv
import gzip
import json
import lzma
import random

import h5py
import pytest

from fastnlp_ds.corpus import sources
from fastnlp_ds.data import read_documents, read_table
from fastnlp_ds.files import json_records
from tests.support.corpus import line

DOCUMENTS = ["北京的天安门。\n[1] the end", "{x} café"]
BLANK = "\n\n".join(DOCUMENTS) + "\n"
RECORDS = [{"id": 1, "content": DOCUMENTS[0]}, {"text": ""}, {"text": DOCUMENTS[1]}]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = f'id,Text\n1,"{DOCUMENTS[0]}"\n2,{DOCUMENTS[1]}\n'


@pytest.mark.parametrize(
    ("name", "data", "encoding"),
    [
        ("a.txt", BLANK.encode(), None),
        ("a.txt", "北京的天安门。\n\n [1] the end \n]] 7\n]]\n{x} café".encode(), None),
        ("no suffix", BLANK.replace("\n\n", "\n \u3000\n\n").replace("\n", "\r\n").encode("utf-8-sig"), None),
        ("a.txt", BLANK.replace("\n", "\r").encode("utf-16"), "gb18030"),
        ("a.txt", b"\xfe\xff" + BLANK.encode("utf-16-be"), None),
        ("a.txt", BLANK.encode("gb18030"), "gb18030"),
        ("a.dat", gzip.compress(BLANK.encode("utf-16")), None),
        ("wiki_00", JSONL.replace("\n", "\n\n").encode(), None),
        ("a.jsonl.gz", gzip.compress(JSONL.encode()), None),
        ("a.txt", json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"), None),
        ("a.txt", BLANK.encode("utf-32"), None),
        ("a.txt", BLANK.encode("utf-8-sig"), "gb18030"),
        ("a.txt", BLANK.encode("utf-16-le"), "utf-16-le"),
        ("joined.jsonl", b"".join(row.encode("utf-8-sig") for row in JSONL.splitlines(keepends=True)), None),
        ("one line.jsonl", JSONL.replace("}\n", "}\ufeff", 1).encode(), None),
        ("indented.json", "".join(json.dumps(record, indent=1) for record in RECORDS).encode(), None),
        ("odd.jsonl", JSONL.replace('"id": 1', f'"a": NaN, "b": {10**30}, "c": "\\ud83d"').encode(), None),
        ("odd.json", (json.dumps(RECORDS)[:-1] + ",\n]").replace('"id": 1', f'"a": NaN, "b": {10**30}').encode(), None),
        ("cut.json", json.dumps(RECORDS).replace('"id": 1', '"a": "\\ud83d", "b": "\\ud83d\\ude00"').encode(), None),
        ("lists.jsonl", f'{{"text": ""}}\n{json.dumps(DOCUMENTS[0].splitlines())}\n["{DOCUMENTS[1]}"]'.encode(), None),
        ("a.csv", CSV.encode("utf-8-sig"), None),
        ("a.csv.gz", gzip.compress(f"sep=;\n\n{CSV},\n".replace(",", ";").encode("gb18030")), "gb18030"),
        ("a.tsv", CSV.replace(",", "\t").encode("utf-16"), None),
        ("table.txt", CSV.encode(), None),
        ("one column.csv", CSV.replace("id,", "").replace("1,", "").replace("2,", "").encode(), None),
        ("no cells.csv", BLANK.encode(), None),
        ("strings", json.dumps(DOCUMENTS).encode(), None),
        ("a.json", json.dumps([{"content": " ", "text": text} for text in DOCUMENTS]).encode(), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_documents(tmp_path, name, data, encoding):
    (tmp_path / name).write_bytes(data)
    assert list(read_documents(tmp_path / name, encoding)) == DOCUMENTS


def test_json_records_that_straddle_the_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "_LONGEST_PIECE", 1001)
    chance = random.Random(0)
    texts = [line(chance, chance.choice([5, 500, 60_000])) for _ in range(30)]
    (tmp_path / "a.json").write_text(json.dumps([{"n": 1.5e-7, "ok": True, "text": text} for text in texts], indent=1))
    assert list(read_documents(tmp_path / "a.json")) == texts


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.txt",
            b"ok\n\n" + "北京".encode("gb18030"),
            "a.txt, line 3: this is not utf-8 text. Name its encoding, such as --encoding gb18030",
        ),
        ("a.txt", "ok".encode("utf-16-le"), "line 1: it holds a NUL"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b",}\n', "line 2: this is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: this is not valid JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"body": "b"}\n',
            "line 3: a record needs a string under 'content' or 'text', and this has the keys body",
        ),
        ("a.jsonl", b'{"text": null}\n', "line 1: a record needs"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "line 1: the escape \\ud83d"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n', "line 3: this is not valid JSON. Unterminated list"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "\xff"}]', "line 3: this is not utf-8"),
        ("a.gz", gzip.compress(BLANK.encode())[:-9], "damaged gzip"),
        ("a.docx", b"PK\x03\x04\x14\x00", "an archive"),
        ("a.bz2", bz2.compress(BLANK.encode()), "an archive"),
        ("a.xz", lzma.compress(BLANK.encode()), "an archive"),
        ("a.pdf", b"%PDF-1.1\n1 0 obj\n", "is a PDF"),
        ("a.txt", b"\n \n", "holds no text"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: this is not valid JSON. There is more"),
        ("a.json", b'[{"text":\n"a",\n"b" 1}]', "line 1: this is not valid JSON. Expecting : on line 3"),
        ("a.json", b'{"text": ' + b"[" * 5000 + b"]" * 5000 + b"}", "line 1: a record needs a string"),
        (
            "a.json.gz",
            gzip.compress(json.dumps(["a", "b"] * 3 * 10**3 + ["c" * 5000], indent=1).encode())[:-9],
            "damaged gzip",
        ),
        ("a.csv", b"id,body\n1,the end\n", "It begins with 'id,body'. Name the column of text with --text_column"),
        ("a.csv", b"id,type,body\n1,text,the end\n2,link,the\n", "no header with a text column"),
        ("a.tsv", b"sport\tthe end\n", "no header with a text column"),
        ("a.csv", b'text,id\nthe,1\n"the end,2\nthe,3\n', "line 3: unexpected end of data"),
        ("a.csv", b"id,text\n1,the, end\n", "line 2: it has 3 cells"),
        ("a.json", b'[{"text": "' + b"a" * 10**6, "line 1: this is not valid JSON. Unterminated string"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_file_and_line(prepare, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert message in prepare(tmp_path / name)
    assert "no text" in message or not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("name", "text", "gap"),
    [
        ("a.txt", "{}", "\n"),
        ("a.txt", "{}", " "),
        ("a.txt", "{}", ""),
        ("a.json", '["{}"]', " "),
        ("a.csv", "text\n{}", " "),
    ],
)
def test_a_long_document_is_read_whole_in_parts(tmp_path, monkeypatch, warnings, name, text, gap):
    monkeypatch.setattr(sources, "MAX_DOCUMENT_CHARACTERS", 100)
    whole = gap.join(f"第{number}句。" for number in range(200))
    (tmp_path / name).write_text(text.format(whole))
    parts = list(read_documents(tmp_path / name))
    assert gap.join(parts) == whole and all(80 < len(part) <= 100 and part.endswith("。") for part in parts[:-1])
    assert len(parts) > 10 and (gap != "\n" or "--document_per_line" in warnings[0])


@pytest.mark.parametrize("text", ["北京\n我们\n\nthe\n", "北京\n我们\n]]\nthe"])
def test_each_line_can_be_a_document(prepare, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert list(read_documents(tmp_path / "a.txt", document_per_line=True)) == ["北京", "我们", "the"]
    for flags, rows in (([], 2), (["--document_per_line"], 3), ([], 2)):
        assert len(prepare(tmp_path / "a.txt", *flags)["a.h5"]["input_ids"]) == rows


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("a.csv", 'text,Body\nx,"""the"\ny,"end"""\n', "body"),
        ("a.txt", 'x\t"the\ny\tend"\n', "2"),
        ("a.tsv", '2\t"the\n1\tend"\n', "2"),
        ("a.tsv", '0\t1\nx\t"the\ny\tend"\n', "1"),
        ("a.jsonl", '{"text": "x", "body": "\\"the"}\n{"body": "end\\""}', "body"),
    ],
)
def test_the_column_of_text_can_be_named(prepare, tmp_path, name, text, column):
    (tmp_path / name).write_text(text)
    assert list(read_documents(tmp_path / name, text_column=column)) == ['"the', 'end"']
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/a.txt").write_text('"the\n\nend"')
    assert prepare(tmp_path / name, "--text_column", column) == prepare(tmp_path / "plain", out="expected")
    assert "--text_column" in prepare(tmp_path / name, "--text_column", "nowhere")


@pytest.mark.parametrize(
    ("text", "is_suspect"),
    [
        ("sport\tthe end\nnews\tthe start", True),
        ("id,body\n1,the end", True),
        ("Question, text\nWell, then", False),
        ("Text\nthe end", False),
        ("\tthe end\n\tthe start", False),
        ("# Notes\n| id | text |\n| 1 | the |", False),
    ],
)
def test_text_that_looks_like_a_table_is_read_with_a_warning(tmp_path, warnings, text, is_suspect):
    (tmp_path / "a.txt").write_text(text)
    assert list(read_documents(tmp_path / "a.txt")) == ["\n".join(row.strip() for row in text.split("\n"))]
    assert ["looks like a table" in warning for warning in warnings] == [True] * is_suspect


@pytest.mark.parametrize(
    "text",
    [
        "a\nb\n\nc\n]]\nd\n\ne",
        "]]\na\n\nb",
        "a\n\nb\n]]",
        "a\n\n]]\n\nb",
        "a\n]] closes it\nb",
        "a\n\n]] x\n\n]] y\n\nb",
        "<![CDATA[\n]]>\n\nx\n]]>\n\ny\n]]>",
        "[[File:a\n]]\n\n[[File:b\n]]\n\nc",
        "a\n]]\nb\n\n" * 2 + "c\n\n" * 20 + "d",
    ],
)
def test_a_stray_line_of_brackets_in_prose_is_text(tmp_path, warnings, text):
    (tmp_path / "a.txt").write_text(text + "\n")
    assert list(read_documents(tmp_path / "a.txt")) == text.split("\n\n")
    reader = sources.DocumentReader(tmp_path / "a.txt", encoding=None, document_per_line=False, text_column=None)
    assert not reader.sentence_per_line and "is read as text" in warnings[0]


@pytest.mark.parametrize("form", ["{}\n]]\n{}\n]]\n{}", "{}\n\n]]\n\n" * 3, "]]\n{}\n" * 3, "]] 7\n{}\n\n" * 3])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_lines_of_brackets_divide_documents_that_have_blank_lines(tmp_path, warnings, form, gap):
    (tmp_path / "a.txt").write_text(form.format(f"a{gap}b", "c", f"d{gap}e"))
    assert list(read_documents(tmp_path / "a.txt")) == ["a\nb", "c", "d\ne"]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(("stray", "columns"), [("oops", ["text", "label"]), ("```", ["text"]), ("oops", ["label"])])
def test_a_row_may_end_early_but_not_before_a_wanted_column(tmp_path, delimiter, stray, columns):
    text = "text,label,note\na,x,seen\nb,y\nc,\n \n".replace(",", delimiter)
    (tmp_path / "a.csv").write_text(text)
    assert [row for _, row in read_table(tmp_path / "a.csv", ["text", "label"])] == [["a", "x"], ["b", "y"], ["c", ""]]
    (tmp_path / "a.csv").write_text(text + stray)
    with pytest.raises(ValueError, match=f"line 6: '{stray}' has 1 of the table's 3 cells. Delete it"):
        list(read_table(tmp_path / "a.csv", columns))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,text\n1,"Great\n2,fine\n3,a size of 5"\n'),
        ("a.csv", 'id,text\n1,"Great\n2,said so"\n3,"one, two"\n'),
        ("a.csv", 'id, text\n1, "Great\n2, said so"\n'),
        ("a.csv", 'text;label\n"Great;pos\n\nfine;neg\nso";neg\n"a;b";pos\nc;neg\nd;pos\n'),
        ("a.csv", 'title,text,note\nOne,"Great\nTwo,fine,seen\nThree,so"\n'),
        ("a.csv", 'id,text,label\n1,"Great,pos\n2,so,neg"\n'),
        ("a.csv", 'text\n"Great\nfine\nhe said"\nmore\n'),
        ("a.csv", 'text\n"Great\na size of 5"\nmore\n'),
        ("a.csv", 'text\n"Great\nhe said"\nsaid "no" twice\n'),
        ("a.csv", 'text\n"Great\nfine\nhe said"\n"one, two"\nmore\n'),
        ("a.csv", 'label,text\na,"Great\nb,he said"\nc,"one, two"\nd,more\n'),
        ("a.tsv", 'text\n"Great\nfine\nhe said"\n'),
        ("a.txt", 'text,id\n"Great,1\nfine,2\nso",3\nmore,4\n'),
        ("a.txt", 'text,id\n"Great,1\nfine,2\n'),
    ],
)
def test_a_stray_quotation_mark_joins_no_rows(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="line 2: .*quotation mark"):
        list(read_documents(tmp_path / name))


def test_a_quotation_mark_that_never_closes_in_a_lone_column(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"Great\nfine\n')
    assert list(read_documents(tmp_path / "a.csv")) == ['"Great', "fine"]
    (tmp_path / "a.csv").write_text('text\n"one, two"\n"Great\nfine\n')
    with pytest.raises(ValueError, match="line 3: .*quotation mark"):
        list(read_documents(tmp_path / "a.csv"))


@pytest.mark.parametrize("header", ["text", "id text", "label text", "text label", "id text label"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_texts_of_several_lines_that_a_program_quoted_are_kept(tmp_path, header, quoting):
    texts = ["Hello, you\nWell, then", "好,很好\n1,便宜\n2,好用", "a\nb\nc 5", "one, two", *["plain"] * 100]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, header.split(), extrasaction="ignore", quoting=quoting)
        writer.writeheader()
        writer.writerows({"id": at, "text": text, "label": at % 2} for at, text in enumerate(texts))
    assert list(read_documents(tmp_path / "a.csv")) == texts


def test_a_lone_text_of_two_lines_between_other_cells_is_kept(tmp_path):
    (tmp_path / "a.csv").write_text('name,text,label\nAnn,"Rates\nnow?",fx\n')
    assert list(read_documents(tmp_path / "a.csv")) == ["Rates\nnow?"]


def test_a_released_shard_is_kept_unless_it_took_a_table_for_text(prepare, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text(BLANK)
    (tmp_path / "in/b.csv").write_text(CSV)
    expected = prepare(tmp_path / "in")
    for name in expected:
        with h5py.File(tmp_path / "out" / name, "a") as file:
            description = json.loads(file.attrs["fastnlp_ds"])
            del description["source"]["text_column"], description["source"]["document_per_line"]
            file.attrs["fastnlp_ds"] = json.dumps(description)
            if name == "b.h5":
                file["input_ids"][:] = 0
    assert prepare(tmp_path / "in") == expected and "1 were already finished" in prepare.printed.out
