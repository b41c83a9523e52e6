"""The records of a JSON or JSON Lines file, one at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import json_stream
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from fastnlp_ds.files.text import TextFile

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_LONGEST_PIECE = 2**20
_HALF_AN_EMOJI = re.compile(r"(?<!\\)\\u[dD][89abAB]\w\w(?=[^\\]|\\[^u]|\\u[^dD])")
_COMMA = (TokenType.OPERATOR, ",")
_END_OF_ARRAY = (TokenType.OPERATOR, "]")


def is_json(file: TextFile, head: str) -> bool:
    """Whether a file that begins with `head` is named as JSON, or looks like it."""
    return file.suffix in _SUFFIXES or bool(_LOOKS_LIKE_JSON.match(head))


def json_records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the items of one array, or the values that follow each other, each with its first line."""
    pieces = file.lines(_LONGEST_PIECE)
    is_first = True
    for number, piece in pieces:
        if (record := _whole_record(piece)) is not None:
            is_first = False
            yield number, record
        elif piece.strip():
            is_array = is_first and piece.lstrip().startswith("[")
            yield from _SpanningRecords(file, itertools.chain([(number, piece)], pieces), is_array=is_array)


def _whole_record(line: str) -> Any:
    """The object that a line of JSON Lines holds, or None for any other line."""
    try:
        return json.loads(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None


class _SpanningRecords:
    """Records that span or share lines. json-stream gets a line at a time, so that each record's line is known."""

    def __init__(self, file: TextFile, pieces: Iterator[tuple[int, str]], *, is_array: bool) -> None:
        self._file = file
        self._pieces = pieces
        self._is_array = is_array
        self._line = 0
        self._unreadable: Exception | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        start = 0
        try:
            values = json_stream.load_many(self._text(), tokenizer=_tokens_without_last_comma)
            for value in values:
                for record in value if self._is_array else [value]:
                    start = self._line
                    yield start, json_stream.to_standard_types(record)
                    start = 0
                if self._is_array and list(itertools.islice(values, 1)):
                    raise ValueError("There is more after the array")
        except (ValueError, OSError) as error:
            problem = re.sub(r" at index \d+$", "", str(error))
            if 0 < start < self._line:
                problem += f" on line {self._line}"
            broken = self._file.error(start or self._line, f"this is not valid JSON. {problem}.")
            raise self._unreadable or broken from None

    def _text(self) -> Iterator[str]:
        try:
            for number, piece in self._pieces:
                self._line = number
                yield _HALF_AN_EMOJI.sub(r"\\ufffd", piece)  # which the library would refuse, in any field
        except (ValueError, OSError) as error:
            self._unreadable = error  # the library would reword it
            raise


def _tokens_without_last_comma(stream: Any) -> Iterator[tuple[int, Any]]:
    """The library's tokens, without a comma that follows an array's last item."""
    tokens = default_tokenizer(stream)
    for token in tokens:
        if token == _COMMA and (token := next(tokens, _COMMA)) != _END_OF_ARRAY:
            yield _COMMA
        yield token
