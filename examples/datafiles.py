"""The examples' data: labelled tables, tagged sentences, and the standard library's docstrings."""

import ast
import random
import re
import sysconfig
import unicodedata
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from fastnlp_ds import data

import conll

TEXT_COLUMNS = ("text", "sentence", "content", "review", "question", "query", "utterance", "文本", "句子", "内容")
LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "标签", "类别")
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
NO_LABEL = re.compile(r"|NaN|#N/A|#[A-Z/0]+[!?]")
TOTAL = re.compile(
    r"((grand |sub-?)?totals?( rows| count)?|sum|count|average|mean|[合总小共]计|总数|汇总|平均值?)[\W\d]*(rows|条)?",
    re.IGNORECASE,
)


class DataError(ValueError):
    pass


@contextmanager
def reading(path):
    """Turn what a reader raises into a DataError."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DataError(str(error)) from None


def clean(cell):
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").split())


def read_table(path, text_column=None, label_column=None, encoding=None):
    """The (text, label) pairs of a CSV or TSV file, without its rows of totals."""
    with reading(path):
        cells = list(data.read_table(path, [text_column or TEXT_COLUMNS, label_column or LABEL_COLUMNS], encoding))
    rows = {
        line: (clean(text), re.sub(r"^([-+]?\d+)(\.0+|,00?)$", r"\1", clean(label))) for line, (text, label) in cells
    }
    if not any(text for text, _ in rows.values()):
        raise DataError(f"{path} has a header, and no text under {text_column or 'text'!r}.")
    first = min(rows)
    if rows[first][0].lower() in TEXT_COLUMNS and rows[first][1].lower() in LABEL_COLUMNS:
        del rows[first]  # the header, when the columns were given by number
    for line in totals(rows):
        print(f"{path}, line {line}: {' '.join(rows.pop(line)).strip()!r} is left out as a row of totals or units.")
    for line, (text, label) in rows.items():
        if NO_LABEL.fullmatch(label):
            raise DataError(f"{path}, line {line}: {text[:40]!r} has no label. Add one, or delete the row.")
    counts = Counter(label for _, label in rows.values())
    lone = [f"{label!r} (line {line})" for line, (_, label) in rows.items() if counts[label] == 1]
    if lone:
        print(f"{path}: {len(lone)} of {len(counts)} labels have only one row. Check {', '.join(lone[-5:])}.")
    return list(rows.values())


def totals(rows):
    """The lines of the rows that sum up others. Their label is one that no ordinary row has."""

    def is_ordinary(text, label):
        has_words = text and not NUMBER.fullmatch(text)
        return not TOTAL.fullmatch(text) and (has_words or (text and not TOTAL.fullmatch(label)))

    ordinary = {line: label for line, (text, label) in rows.items() if is_ordinary(text, label)}
    last = max(rows, default=0)
    others = [label for line, (_, label) in rows.items() if line != last]
    if last in ordinary and (counts_up(ordinary[last], others) or TOTAL.match(rows[last][0])):
        del ordinary[last]
    classes = set(ordinary.values())
    return [
        line
        for line, (text, label) in rows.items()
        if label not in classes and (not (label and text) or TOTAL.fullmatch(label) or re.search(r"\d", label))
    ]


def counts_up(label, others):
    """Whether a label is the count or the sum of the others, and lies well beyond them."""
    numbers = [Decimal(other) for other in others if NUMBER.fullmatch(other)]
    is_beyond = NUMBER.fullmatch(label) and Decimal(label) > max(numbers, default=0) + 1
    return is_beyond and Decimal(label) in (len(others), sum(numbers))


def one_spelling(labels):
    """The commonest spelling of each label. Labels that differ only in case or width, or as 01 and 1 do, are one."""
    commonest, chosen = {}, {}
    for label, _ in Counter(labels).most_common():
        plain = unicodedata.normalize("NFKC", label)
        key = Decimal(plain) if NUMBER.fullmatch(plain) else plain.casefold() if len(plain) > 1 else plain
        chosen[label] = commonest.setdefault(key, label)
        if chosen[label] != label:
            if NUMBER.fullmatch(plain) and key % 1:
                raise DataError(
                    f"The labels {label} and {chosen[label]} are one number. Spell them alike, or rename one."
                )
            print(f"The label {label!r} is read as {chosen[label]!r}.")
    return chosen


def read_conll(path, encoding=None, word_column=None, tag_column=None):
    """The sentences of a CoNLL file, as (words, tags)."""
    with reading(path):
        return conll.read(path, encoding, word_column, tag_column)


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
    tested = read(args.test) if args.test else []
    spelling = one_spelling(label for _, label in rows + tested)
    rows, tested = ([(text, spelling[label]) for text, label in part] for part in (rows, tested))
    train, test = (rows, tested) if args.test else split(rows)
    labels = sorted({label for _, label in rows})
    if len(labels) < 2 or not test:
        raise DataError(f"{args.train} is too small: it needs two labels, and five rows without --test.")
    if unseen := sorted({label for _, label in test} - set(labels)):
        raise DataError(f"{args.test} has labels that {args.train} lacks: {unseen[:5]}. Check their spelling.")
    return train, test, labels


def words(text):
    """In lower case. Each Chinese character and each mark is a word."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+|\S", text.lower())
