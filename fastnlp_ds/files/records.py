"""The records of a file of any usual form: JSON, JSON Lines, CSV, TSV, Parquet, Arrow or plain text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastnlp_ds.files import arrow, tables
from fastnlp_ds.files.json_records import is_json, json_records
from fastnlp_ds.files.text import TextFile

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_LONGEST_TEXT = 2**20  # characters, after which the next line begins another, so that memory is bounded


def read_records(path: Path, keys: Sequence[str], advice: str) -> tuple[str, Iterator[tuple[int, Any]]]:
    """What a file's records are counted in, and each with its number. A plain text's have the key "text".

    :param keys: those that are of use. A table needs one of them in its header, and its other columns hold None.
    :param advice: what an error advises if it has none.
    """
    if arrow.is_arrow(path):
        return "index", arrow.arrow_records(path, keys)
    file = TextFile(path, advice="Save it as UTF-8.")
    head = file.head(2**16)
    if file.suffix not in tables.SUFFIXES and is_json(file, head):
        return "line", json_records(file)
    table = tables.TableReader.find(file, [keys])
    delimiter = tables.evident_delimiter(head)
    if table and (file.suffix in tables.SUFFIXES or table.delimiter == delimiter):
        return "line", table.records(keys)
    if file.suffix in _TEXT_SUFFIXES:
        return "line", _paragraphs(file)
    if file.suffix in tables.SUFFIXES:
        raise ValueError(f"{path} has no header with a known column. It begins with {head[:80]!r}. {advice}")
    if head.strip() and not head.lstrip().startswith(("{", "[")):
        raise ValueError(f"{path} begins with {head[:40]!r}, which is no record. If it is plain text, name it .txt.")
    return "line", json_records(file)


def _paragraphs(file: TextFile) -> Iterator[tuple[int, dict[str, str]]]:
    """The texts between blank lines. An indented line goes on with the text before it, as in a program."""
    lines: list[str] = []
    first = size = 0
    for number, line in file.lines(_LONGEST_TEXT):
        if lines and ((lines[-1].isspace() and not line[0].isspace()) or size >= _LONGEST_TEXT):
            yield first, {"text": "".join(lines).rstrip()}
            lines = []
            size = 0
        if lines or not line.isspace():
            first = first if lines else number
            lines.append(line)
            size += len(line)
    if lines:
        yield first, {"text": "".join(lines).rstrip()}
