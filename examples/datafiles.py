"""The examples' readers: tables as spreadsheets save them, CoNLL files, and the standard library's docstrings."""

import ast
import codecs
import csv
import io
import json
import random
import re
import sysconfig
import unicodedata
from pathlib import Path

import charset_normalizer

TEXT_COLUMNS = ("text", "sentence", "content", "review", "question", "query", "utterance", "文本", "句子", "内容")
LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "标签", "类别")
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")


class DataError(ValueError):
    pass


def read_text(path, encoding=None):
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path} is a workbook or an archive. Save it as plain text, such as 'CSV UTF-8'.")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise DataError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or gb18030.") from None
    except UnicodeDecodeError as error:
        guess = None if encoding else charset_normalizer.from_bytes(data, cp_isolation=["cp1252", "gb18030"]).best()
        if guess is None or data.startswith(codecs.BOM_UTF8):
            line = data.count(b"\n", 0, error.start) + 1
            raise DataError(f"{path}, line {line}: this is not {error.encoding} text. Pass --encoding.") from None
        print(f"{path} is not UTF-8, so it is read as {guess.encoding}. Pass --encoding if that is wrong.")
        text = str(guess)
    text = unicodedata.normalize("NFC", text).replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _clean(cell):
    return " ".join(cell.replace("\u200b", "").split())


def read_table(path, text_column=None, label_column=None, encoding=None):
    """The (text, label) pairs of a CSV or TSV file. Its header may follow a few lines of title."""
    csv.field_size_limit(2**31 - 1)
    lines = read_text(path, encoding).split("\n")
    found = _find_header(lines, text_column, label_column)
    if found is None:
        first = next((line for line in lines if line.strip()), "")
        raise DataError(
            f"{path} has no header with a text column and a label column. It begins with {first[:80]!r}. "
            f"Add a header line such as 'text,label', or pass --text-column and --label-column."
        )
    start, delimiter, header, (text_at, label_at) = found
    body = "\n".join(lines[start + 1 :])
    # A tab-separated file that no spreadsheet wrote quotes nothing, and its quotation marks are part of the text.
    cells = [cell for line in lines[start + 1 :] for cell in line.split("\t")] if delimiter == "\t" else []
    unquoted = any(re.match(r'"[^"]*"[^"]', cell) for cell in cells) or (body.count('"') % 2 == 1 and bool(cells))
    quoting = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(body), delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t", strict=True
    )
    pairs, line = [], start + 2
    try:
        for row in reader:
            row = [_clean(cell) for cell in row]
            if any(row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}. Put the text in double quotes")
            row += [""] * (len(header) - len(row))
            if any(row) and [cell.lower() for cell in row[: len(header)]] != header:
                if not row[label_at]:
                    raise csv.Error(f"{row[text_at][:40]!r} has no {header[label_at]}. Add one, or delete the row")
                pairs.append((row[text_at], row[label_at]))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}.") from None
    if not any(text for text, _ in pairs):
        raise DataError(f"{path} has a header, and no text under {header[text_at]!r}.")
    return pairs


def _find_header(lines, text_column, label_column):
    wanted = [
        [_clean(given).lower()] if given else usual
        for given, usual in ((text_column, TEXT_COLUMNS), (label_column, LABEL_COLUMNS))
    ]
    for start, line in enumerate(lines[:20]):
        for delimiter in "\t,;|":
            header = [
                _clean(cell).lower()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"))
            ]
            places = [next((header.index(name) for name in names if name in header), None) for names in wanted]
            if None not in places:
                return start, delimiter, header, places
    return None


def read_conll(path, encoding=None):
    """Sentences as (words, tags). A line has a word first and its tag last, and a blank line ends a sentence."""
    sentences = [([], [])]
    for number, line in enumerate(read_text(path, encoding).split("\n"), start=1):
        cells = re.split(r"[ \t]+", line.strip(" \t")) if line.strip() else []
        tagged = len(cells) > 1 and re.fullmatch(r"O|[BIMES]-\S+", cells[-1].strip())
        if not cells or cells[0] == "-DOCSTART-":
            sentences.append(([], []))
        elif tagged:
            sentences[-1][0].append(cells[0])
            sentences[-1][1].append(cells[-1].strip())
        elif not line.startswith("#"):
            raise DataError(f"{path}, line {number}: expected a word and a tag such as O or B-PER, not {line[:60]!r}.")
    sentences = [sentence for sentence in sentences if sentence[0]]
    if not sentences:
        raise DataError(f"{path} has no sentences.")
    return sentences


def docstrings():
    """(docstring, package) pairs from this Python's standard library, each text once, in a fixed shuffled order."""
    pairs = {}
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" not in file.parts[-3:]:
                for node in ast.walk(ast.parse(file.read_bytes())):
                    text = isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node)
                    if text and len(text.split()) >= 5:
                        pairs.setdefault(" ".join(text.split()), package)
    return random.Random(0).sample(list(pairs.items()), len(pairs))


def split(rows, held_out=None):
    """The rows to train on, and those to test on: a fifth, unless `held_out` gives their number."""
    rows, held_out = random.Random(0).sample(rows, len(rows)), held_out or len(rows) // 5
    return rows[held_out:], rows[:held_out]


def labelled_texts(args):
    """The (text, label) pairs to train and to test on, and the labels."""

    def read(path):
        return read_table(path, args.text_column, args.label_column, args.encoding)

    rows = read(args.train) if args.train else docstrings()
    train, test = (rows, read(args.test)) if args.test else split(rows)
    labels = sorted({label for _, label in rows})
    if len(labels) < 2 or not test:
        raise DataError(f"{args.train} is too small: it needs two labels, and five rows without --test.")
    if unseen := sorted({label for _, label in test} - set(labels)):
        raise DataError(f"{args.test} has labels that {args.train} lacks: {unseen[:5]}. Check their spelling.")
    return train, test, labels


def words(text):
    """In lower case. Each Chinese character and each mark is a word."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+|\S", text.lower())
