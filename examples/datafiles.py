"""The examples' data: labelled tables, tagged sentences, and the standard library's docstrings."""

import ast
import random
import re
import sysconfig
from contextlib import contextmanager
from pathlib import Path

from fastnlp_ds import data

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
AS_BIOES = {"L": "E", "U": "S", "W": "S"}


class DataError(ValueError):
    pass


@contextmanager
def reading():
    """Turn what a reader raises into a DataError."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ValueError as error:
        raise DataError(str(error)) from None


def read_conll(path, encoding=None, word_column=None, tag_column=None):
    """The sentences of a CoNLL file, as (words, tags). BILOU tags become BIOES tags, which mean the same."""
    with reading():
        sentences = data.read_conll(path, encoding, word_column=word_column, tag_column=tag_column)
    return [(words, [AS_BIOES.get(tag[0], tag[0]) + tag[1:] for tag in tags]) for words, tags in sentences]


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
    files = [path for path in (args.train, args.test) if path]
    with reading():
        parts = data.read_labelled(files, args.encoding, text_column=args.text_column, label_column=args.label_column)
    rows = parts[0] if args.train else docstrings()
    train, test = parts if args.test else split(rows)
    labels = sorted({label for _, label in rows})
    if len(labels) < 2 or not test:
        raise DataError(f"{args.train} is too small: it needs two labels, and five rows without --test.")
    if unseen := sorted({label for _, label in test} - set(labels)):
        raise DataError(f"{args.test} has labels that {args.train} lacks: {unseen[:5]}. Check their spelling.")
    return train, test, labels


def words(text):
    """In lower case. Each Chinese character and each mark is a word."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+|\S", text.lower())
