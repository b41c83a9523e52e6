"""CoNLL files, with a word on each line and a blank line after each sentence."""

import re
import unicodedata
from collections import Counter

from fastnlp_ds import messages
from fastnlp_ds.files.text import Location, TextFile

_SPAN_TAG = re.compile(r"O|[BIMESLUW]-\S+")
_INDEX = re.compile(r"[A-Za-z]*\d+([-.:_]\w+)*[a-z]?")
_COMMENT = re.compile(r"#+( \w[\w .-]*:| ?\w[\w .-]* =) ")

Tagged = tuple[list[str], list[str]]
"""A sentence's words, and their tags."""
_Cells = dict[int, list[str]]
"""The cells of a sentence's lines, by line number."""


def read_conll(
    path: Location, encoding: str | None = None, *, word_column: int | None = None, tag_column: int | None = None
) -> list[Tagged]:
    """The sentences of a CoNLL file, as (words, tags). The tags may be BIO, BIOES, BILOU or BMES.

    :param encoding: of a file without a byte order mark (default: UTF-8).
    :param word_column: from 1. By default it is the first that is not a number or an id.
    :param tag_column: from 1. By default it is the last that holds tags.
    """
    return list(tagged_sentences(TextFile(path, encoding), word_column, tag_column).values())


def tagged_sentences(
    file: TextFile, word_column: int | None, tag_column: int | None, *, any_tags: bool = False
) -> dict[int, Tagged]:
    """The sentences by their first lines.

    :param any_tags: whether they may be parts of speech or the like, in a named column or the second of two.
    """
    lines = [unicodedata.normalize("NFC", line).strip(" \t\n") for _, line in file.lines()]
    sentences = _sentences_of(lines)
    if not sentences:
        raise ValueError(f"{file.path} has no sentences.")
    rows = [cells for sentence in sentences for cells in sentence.values()]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    tag_at = tag_column - 1 if tag_column else _tag_place(rows)
    word_at = word_column - 1 if word_column else _word_place(sentences, width, tag_at)
    if width > 2:
        messages.info(f"{file.path}: words are from column {word_at + 1}, and tags from column {tag_at % width + 1}.")
    tags = {cells[tag_at] for cells in rows if len(cells) > max(1, tag_at, -tag_at)}
    has_spans = any(_SPAN_TAG.fullmatch(tag) for tag in tags - {"O"})
    is_free = any_tags and not has_spans and (tag_column or width == 2)

    def word_and_tag(number: int, cells: list[str]) -> tuple[str, str]:
        has_word = word_at < len(cells) and (len(cells) >= width or not word_at)  # or its cells have moved up
        if not (has_word and len(cells) > max(1, tag_at, -tag_at) and (is_free or _SPAN_TAG.fullmatch(cells[tag_at]))):
            raise file.error(number, f"expected a word and a tag such as O or B-PER, not {lines[number - 1][:60]!r}.")
        return cells[word_at], cells[tag_at]

    pairs = {min(sentence): [word_and_tag(*line) for line in sentence.items()] for sentence in sentences}
    return {line: ([word for word, _ in each], [tag for _, tag in each]) for line, each in pairs.items()}


def _sentences_of(lines: list[str]) -> list[_Cells]:
    """Comments are left out, and so are the lines of CoNLL-U that are no words, such as 2-3 and 8.1."""
    spaced = [re.split(r"[ \t]+", line) for line in lines]
    words = [at for at, line in enumerate(lines) if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    has_tabs = bool(words) and all("\t" in lines[at] for at in words)  # then a word may hold a space
    rows = [[cell.strip(" ") for cell in re.split(r"\t+", line)] for line in lines] if has_tabs else spaced
    widths = {len(rows[at]) for at in words} or {2}
    is_numbered = min(widths) > 2 and all(_INDEX.fullmatch(rows[at][0]) for at in words)
    is_conll_u = widths == {10} and any(rows[at][0] == "1" for at in words)

    sentences: list[_Cells] = [{}]
    for at, line in enumerate(lines):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences.append({})
            continue
        cells = [cell.strip() or cell for cell in (rows[at] if "\t" in line else spaced[at])]
        if line.startswith("#"):  # a comment, unless it has the shape of the other lines
            has_shape = len(cells) in widths or len(cells) == 2
            is_word = any(map(_SPAN_TAG.fullmatch, cells[1:])) or (sentences[-1] and cells[0].strip("#"))
            if is_numbered or _COMMENT.match(line) or not (has_shape and is_word):
                continue
        if not (is_conll_u and re.fullmatch(r"\d+[-.]\d+", cells[0])):
            sentences[-1][at + 1] = cells
    return [sentence for sentence in sentences if sentence]


def _tag_place(rows: list[list[str]]) -> int:
    """The last column that holds tags, counted from the end."""
    places = (at - len(cells) for cells in rows for at in range(1, len(cells)) if _SPAN_TAG.fullmatch(cells[at]))
    counts = Counter(places)
    return max((at for at, count in counts.items() if count > len(rows) / 2), default=-1)


def _word_place(sentences: list[_Cells], width: int, tag_at: int) -> int:
    """The first column before the tags that neither numbers the words nor names their sentence."""
    places = range(min(tag_at, width) if tag_at > 0 else width + tag_at)
    for at in places:
        columns = [[cells[at] for cells in sentence.values() if at < len(cells)] for sentence in sentences]
        are_numbers = [bool(_INDEX.fullmatch(cell)) for column in columns for cell in column]
        names_sentences = max(map(len, columns)) > 1 and all(len(set(column)) <= 1 for column in columns)
        if not (sum(are_numbers) > 0.75 * len(are_numbers) or names_sentences):
            return at
    return max(places, default=0)
