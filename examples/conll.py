"""The tagger's data: CoNLL files, with a word on each line and a blank line after each sentence."""

import re
import unicodedata
from collections import Counter

from fastnlp_ds import data


TAG = re.compile(r"O|[BIMESLUW]-\S+")
AS_BIOES = {"L": "E", "U": "S", "W": "S"}
INDEX = re.compile(r"[A-Za-z]*\d+([-.:_]\w+)*[a-z]?")
COMMENT = re.compile(r"#+( \w[\w .-]*:| ?\w[\w .-]* =) ")


def read(path, encoding=None, word_column=None, tag_column=None):
    """Sentences as (words, tags). BILOU tags become BIOES tags, which mean the same.

    Columns count from 1. By default the word is the first that is not a number or an id, and the tag is the last
    that holds tags.
    """
    lines = [unicodedata.normalize("NFC", line).strip(" \t") for line in data.read_lines(path, encoding)]
    sentences = sentences_of(lines)
    if not sentences:
        raise ValueError(f"{path} has no sentences.")
    rows = [cells for sentence in sentences for cells in sentence.values()]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    tag_at = tag_column - 1 if tag_column else tag_place(rows)
    word_at = word_column - 1 if word_column else word_place(sentences, width, tag_at)
    if width > 2:
        chosen = f"words from column {word_at + 1} and tags from column {tag_at % width + 1}"
        print(f"{path}: reading {chosen}. --word-column and --tag-column choose others.")

    def word_and_tag(number, cells):
        has_word = word_at < len(cells) and (len(cells) >= width or not word_at)  # or its cells have moved up
        if not (has_word and 1 < len(cells) > max(tag_at, -tag_at) and TAG.fullmatch(cells[tag_at])):
            shown = lines[number - 1][:60]
            raise ValueError(f"{path}, line {number}: expected a word and a tag such as O or B-PER, not {shown!r}.")
        letter, name = cells[tag_at][0], cells[tag_at][1:]
        return cells[word_at], AS_BIOES.get(letter, letter) + name

    pairs = [[word_and_tag(number, cells) for number, cells in sentence.items()] for sentence in sentences]
    return [([word for word, _ in each], [tag for _, tag in each]) for each in pairs]


def sentences_of(lines):
    """Each sentence as its lines' cells, by line number. Comments are left out."""
    spaced = [re.split(r"[ \t]+", line) for line in lines]
    words = [at for at, line in enumerate(lines) if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    has_tabs = bool(words) and all("\t" in lines[at] for at in words)  # then a word may hold a space
    rows = [[cell.strip(" ") for cell in re.split(r"\t+", line)] for line in lines] if has_tabs else spaced
    widths = {len(rows[at]) for at in words} or {2}
    is_numbered = min(widths) > 2 and all(INDEX.fullmatch(rows[at][0]) for at in words)

    sentences = [{}]
    for at, line in enumerate(lines):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences.append({})
            continue
        cells = [cell.strip() or cell for cell in (rows[at] if "\t" in line else spaced[at])]
        if line.startswith("#"):  # a comment, unless it has the shape of the other lines
            has_shape = len(cells) in widths or len(cells) == 2
            is_word = any(map(TAG.fullmatch, cells[1:])) or (sentences[-1] and cells[0].strip("#"))
            if is_numbered or COMMENT.match(line) or not (has_shape and is_word):
                continue
        sentences[-1][at + 1] = cells
    return [sentence for sentence in sentences if sentence]


def tag_place(rows):
    """The last column that holds tags, counted from the end."""
    counts = Counter(at - len(cells) for cells in rows for at in range(1, len(cells)) if TAG.fullmatch(cells[at]))
    return max((at for at, count in counts.items() if count > len(rows) / 2), default=-1)


def word_place(sentences, width, tag_at):
    """The first column before the tags that neither numbers the words nor names their sentence."""
    places = range(min(tag_at, width) if tag_at > 0 else width + tag_at)
    for at in places:
        columns = [[cells[at] for cells in sentence.values() if at < len(cells)] for sentence in sentences]
        are_numbers = [bool(INDEX.fullmatch(cell)) for column in columns for cell in column]
        names_sentences = max(map(len, columns)) > 1 and all(len(set(column)) <= 1 for column in columns)
        if not (sum(are_numbers) > 0.75 * len(are_numbers) or names_sentences):
            return at
    return max(places, default=0)
