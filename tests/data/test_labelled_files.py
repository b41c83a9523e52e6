"""Labelled tables and CoNLL files, as people save them."""

from argparse import Namespace

import datafiles
import pytest

from fastnlp_ds import messages
from fastnlp_ds.data import read_conll, read_labelled

PAIRS = [('Card, "lost"', "card"), ("我的卡丢了", "card"), ("Rates?", "fx")]
CSV = 'text,label\n"Card, ""lost""",card\n我的卡丢了,card\nRates?,fx\n'


def read_table(path, text_column=None, label_column=None, encoding=None):
    return read_labelled([path], encoding, text_column=text_column, label_column=label_column)[0]


@pytest.fixture
def logged(monkeypatch):
    lines = []
    monkeypatch.setattr(messages, "_log", lambda _, line: lines.append(line))
    return lines


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.encode("utf-16"),
        ("Survey of May\n\n" + CSV + ",\n,\n").encode(),
        'Label;Text\ncard;"Card, ""lost"""\ncard;我的卡丢了\nfx;Rates?'.encode(),
        'id\ttext\tcategory\n1\tCard, "lost"\tcard\n2\t我的卡丢了\tcard\n3\tRates?\tfx\n'.encode(),
        CSV.replace("Card, ", "Card,\n").encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    assert read_table(tmp_path / "a.csv") == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\n,x\n", "no text under 'text'"),
        ("a,b\n1,2\n", "no header with a text column"),
        ("text,label\nfine,x\none, two,x\n", "line 3: it has 3 cells"),
        ("text,label\nunlabelled,\n", "line 2: 'unlabelled' has no label"),
        ("```csv\ntext,label\nfine,x\n```\n", "line 4: '```' has 1 of the table's 2 cells"),
        ('text,label\n"open,x\nnext,y\n', "line 2"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "a.csv")


def test_conll_sentences_end_at_blank_lines_and_lone_tabs(tmp_path):
    (tmp_path / "a").write_text("-DOCSTART- -X- O\n\n# id = 1\nNew NNP B-LOC\nYork\tI-LOC\n\t\n#\tO\n")
    assert read_conll(tmp_path / "a") == [(["New", "York"], ["B-LOC", "I-LOC"]), (["#"], ["O"])]
    (tmp_path / "a").write_text("New B-LOC\nYork\n")
    with pytest.raises(ValueError, match="line 2"):
        read_conll(tmp_path / "a")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_another_encoding_is_never_guessed(tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode("gbk"))
    with pytest.raises(ValueError, match="a.csv, line 3: .*--encoding"):
        read_table(tmp_path / "a.csv")
    assert read_table(tmp_path / "a.csv", encoding="gbk") == PAIRS


@pytest.mark.parametrize("row", ["{0}\t{1}\n", "{1}\t{0}\n", "7\t{0}\t{1}\t\n"])
@pytest.mark.parametrize("last", ['a size of 5"', 'said "no" twice', '"Yes" he said'])
def test_a_quotation_mark_joins_no_rows_of_a_tsv(saved, row, last):
    pairs = [('"Great film', "pos"), ("fine", "neg"), (last, "pos")]
    assert read_table(saved("".join(row.format(*pair) for pair in [("text", "label"), *pairs]))) == pairs


def test_a_tsv_that_a_spreadsheet_quoted(saved):
    text = 'id\tlabel\ttext\n1\tpos\t"one\n\ttwo ""2"""\n2\tneg\t"a\tb"\n'
    assert read_table(saved(text)) == [('one two "2"', "pos"), ("a b", "neg")]


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"Great,pos\nok,neg\n5",neg\nfine,pos',
        'label,text\nneg,"Great\npos,5"\npos,ok',
        'text,label,id\n"I said,pos,1\n5",neg,2\nok,pos,3',
    ],
)
def test_a_quotation_mark_that_joins_rows_of_a_csv_is_refused(saved, text):
    with pytest.raises(ValueError, match="line 2: a quotation mark opens here"):
        read_table(saved(text))


@pytest.mark.parametrize("labels", ["01", ("pos", "neg")])
@pytest.mark.parametrize(
    "row",
    [
        ",Total,6",
        "Total,,6",
        "Total,6,6",
        ",6,Total",
        ",合计：,6",
        ",Summe,6",
        ",TOTAL,",
        ",Average rating,0.6",
        ",,(class)",
        ",Average,0.5",
        ",Total,6 rows",
    ],
)
def test_a_row_of_totals_is_no_class(saved, logged, labels, row):
    pairs = [(text, label) for text in ("good", "total", "12") for label in labels]
    text = "id,text,label\n" + "".join(f"1,{text},{label}\n" for text, label in pairs)
    assert read_table(saved(text + row)) == pairs and "line 8" in logged[0]


def test_a_rare_class_in_the_last_row_stays_and_is_named(saved, logged):
    assert read_table(saved("text,label\na,0\nb,1\nc,2")) == [("a", "0"), ("b", "1"), ("c", "2")]
    assert "'2' (line 4)" in logged[0]


def test_a_label_is_one_class_however_it_is_spelt(saved):
    def read(train, test):
        files = [
            saved("text;label\n" + "".join(f"x;{label}\n" for label in labels.split()), name)
            for name, labels in (("train", train), ("test", test))
        ]
        args = Namespace(train=files[0], test=files[1], text_column=None, label_column=None, encoding=None)
        _, tested, labels = datafiles.labelled_texts(args)
        return [label for _, label in tested], labels

    assert read("1 1.0 0 -1.00 10", "1,0 01 -1 1.0E+00 １") == (["1", "1", "-1", "1", "1"], ["-1", "0", "1", "10"])
    assert read("True True FALSE a A", "TRUE") == (["True"], ["A", "FALSE", "True", "a"])
    for train, message in (("1.1 1.10", "are one number"), ("1 #N/A", "line 3: 'x' has no label")):
        with pytest.raises(ValueError, match=message):
            read(train, "1")


def test_a_table_without_a_header_is_read_by_numbers(saved):
    assert read_table(saved("1\tgood\n2\tbad\n"), "2", "1") == [("good", "1"), ("bad", "2")]
    assert read_table(saved("label\ttext\n1\tgood\n"), "2", "1") == [("good", "1")]


SENTENCES = [(["Berlin", "in", "1990"], ["B-LOC", "O", "O"]), (["#", "#1"], ["O", "B-X"])]


@pytest.mark.parametrize("gap", ["\t", " "])
@pytest.mark.parametrize(
    "row",
    [
        "{word} {tag}",
        "{number} {word} {tag}",
        "{word} NN B-NP {tag}",
        "doc{sentence} {number} {word} NN {tag}",
        "{sentence}-{number} {word} {tag}",
        "{number} {word} {tag} - -",
        "t{number} {word} {tag}",
    ],
)
@pytest.mark.parametrize(
    "comment", ["", "# text = Vitamin B-12", "# label: O", "# the plan that is now called B-2", "#"]
)
def test_conll_columns_and_comments(saved, gap, row, comment):
    lines = []
    for sentence, (words, tags) in enumerate(SENTENCES):
        cells = enumerate(zip(words, tags, strict=True), 1)
        rows = [row.format(sentence=sentence, number=number, word=word, tag=tag) for number, (word, tag) in cells]
        lines += [comment, *(each.replace(" ", gap) for each in rows), ""]
    assert read_conll(saved("\n".join(lines))) == SENTENCES


def test_conll_words_with_spaces_and_chosen_columns(saved):
    path = saved("1\tNew York\tB-LOC\tB-ORG\n2\tTimes\tO\tI-ORG\n")
    assert read_conll(path) == [(["New York", "Times"], ["B-ORG", "I-ORG"])]
    assert read_conll(path, word_column=1, tag_column=3) == [(["1", "2"], ["B-LOC", "O"])]
    with pytest.raises(ValueError, match="line 2"):
        read_conll(saved("a\tO\n#tag\tPER\n"))


def test_the_example_reads_bilou_tags_as_bioes(saved):
    ((_, tags),) = datafiles.read_conll(saved("a B-LOC\nb I-LOC\nc L-LOC\nd O\ne U-PER\n"))
    assert tags == ["B-LOC", "I-LOC", "E-LOC", "O", "S-PER"]


@pytest.mark.parametrize("text", ["1\tBerlin\tB-LOC\n2\t\tO\n3\tis\tO\n", "1 北 B-LOC\n2   O\n3 京 I-LOC\n"])
def test_a_numbered_line_without_a_word_is_named(saved, text):
    with pytest.raises(ValueError, match="line 2"):
        read_conll(saved(text))


def test_a_column_without_names_is_still_the_tags_and_a_hashtag_is_a_word(saved):
    assert read_conll(saved("EU NNP B-NP O\n#Breaking: VBZ B-VP O\n")) == [(["EU", "#Breaking:"], ["O", "O"])]
