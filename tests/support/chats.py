"""Messages, and rows of a ChatDataset as text."""

import itertools
import re

from tests.support import lm as tiny

TOKENIZER = tiny.tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(row, tokenizer=TOKENIZER, prefix=""):
    """The row's text, with what is learnt in brackets."""
    ids, labels = row[prefix + "input_ids"].tolist(), row[prefix + "labels"].tolist()
    assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
    runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    return "".join(("〔{}〕" if learnt else "{}").format(tokenizer.decode([t for t, _ in run])) for learnt, run in runs)


def short(text):
    return re.sub(r"<\|im_start\|>(.)\w+\n", r"\1:", text).replace("<|im_end|>", "$").replace("\n", " ").strip()
