"""Input files as a stream of documents, whatever their format, compression and encoding."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from .. import messages

MAX_DOCUMENT_CHARACTERS = 4_000_000
_BOMS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = re.compile(
    rb"\x89PNG|\xff\xd8\xff|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|%PDF-|PAR1\x15|\xd0\xcf\x11\xe0"
)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")
_UNDECODABLE = "\udfff"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
codecs.register_error("fastnlp_ds.mark", lambda error: (_UNDECODABLE, error.end))


def _is_utf_8(start: bytes) -> bool:
    """Beyond chance. GB18030 and cp1252 decode most UTF-8 without an error."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return len(text) - len(text.encode("ascii", "ignore")) >= 4


class Source:
    """Reads one input file. `sentence_per_line` and `bytes_read` follow the reading.

    :param encoding_advice: what an error advises in place of the command's --encoding.
    """

    def __init__(self, path: Path, encoding: str | None = None, *, encoding_advice: str = "") -> None:
        self.path, self._stated_encoding, self._advice = path, encoding, encoding_advice
        self._encoding = encoding or "utf-8"
        self.sentence_per_line = False
        self.bytes_read = 0

    def documents(self) -> Iterator[str]:
        """Yield each document that is not empty as its lines, stripped and joined by newlines."""
        with self._opened() as (_, text):
            head = text.read(MAX_DOCUMENT_CHARACTERS + 3)
        is_json = Path(self.path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES
        is_json = is_json or bool(_LOOKS_LIKE_JSON.match(head))
        self.sentence_per_line = not is_json and (head.startswith("]]") or "\n]]" in head)
        del head
        with self._opened() as (raw, text):
            for lines in self._records(text) if is_json else self._paragraphs(text):
                self.bytes_read = raw.tell()
                if document := "\n".join(filter(None, (line.replace("\ufeff", "").strip() for line in lines))):
                    yield document

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yield each record of a JSON or JSON Lines file, with its first line."""
        with self._opened() as (_, text):
            yield from _JsonValues(self, text)

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, TextIO]]:
        try:
            with self._decoding() as opened:
                yield opened
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is a damaged gzip file: {error}. Fetch it again.") from None
        except UnicodeError as error:
            advice = self._advice or "Name its byte order, as in --encoding utf-16-le."
            raise ValueError(f"{self.path}, line 1: {error}. {advice}") from None

    @contextmanager
    def _decoding(self) -> Iterator[tuple[BinaryIO, TextIO]]:
        with open(self.path, "rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = binary.peek(4096)
            if _OTHER_FORMATS.match(start) or start[257:262] == b"ustar":
                raise ValueError(
                    f"{self.path} is an archive or a binary document. Unpack it, or save it as plain text."
                )
            by_bom = next((name for bom, name in _BOMS.items() if start.startswith(bom)), None)
            self._encoding = by_bom or self._stated_encoding or "utf-8"
            if not self._encoding.startswith("utf-8") and not by_bom and _is_utf_8(binary.read(2**24)):
                raise ValueError(
                    f"{self.path} is UTF-8, and would be garbage as {self._encoding}. Prepare the files of each "
                    f"encoding in a run of their own."
                )
            binary.seek(0)
            with io.TextIOWrapper(binary, self._encoding, errors="fastnlp_ds.mark") as text:
                yield raw, text

    def _check(self, text: str, first_line: int) -> None:
        if found := _NOT_TEXT.search(text):
            place = f"{self.path}, line {first_line + text.count(chr(10), 0, found.start())}"
            if found[0] == "\0":
                advice = self._advice or "If it is UTF-16 without a byte order mark, pass --encoding utf-16-le."
                raise ValueError(f"{place}: it holds a NUL, so it is not text. {advice}")
            advice = "Name its encoding, such as --encoding gb18030 for Chinese or --encoding cp1252 for English."
            raise ValueError(
                f"{place}: this is not {self._encoding.removesuffix('-sig')} text. {self._advice or advice}"
            )

    def _too_long(self, line: int) -> ValueError:
        return ValueError(
            f"{self.path}, line {line}: the document that starts here has over {MAX_DOCUMENT_CHARACTERS:,} characters. "
            f"Split it: with a line of ]] if the file has those, else with a blank line or into several JSON records."
        )

    def _paragraphs(self, text: TextIO) -> Iterator[list[str]]:
        lines: list[str] = []
        first, size, warned = 1, 0, False
        for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), start=1):
            self._check(line, number)
            if line.startswith("]]") and not warned and bool(line[2:].strip()) == self.sentence_per_line:
                warned = True
                fate = "ends a document, and its text is dropped" if self.sentence_per_line else "is read as text"
                messages.warn(f"{self.path}, line {number}: this line of ]] {fate}, as with later ones.")
            if line.startswith("]]") if self.sentence_per_line else line.isspace():
                yield lines
                lines, first, size = [], number + 1, 0
                continue
            lines.append(line)
            size += len(line)
            if size > MAX_DOCUMENT_CHARACTERS:
                raise self._too_long(first)
        yield lines

    def _records(self, text: TextIO) -> Iterator[list[str]]:
        for line, record in _JsonValues(self, text):
            content = record.get("content") if type(record) is dict else record
            if type(record) is dict and (not content or (isinstance(content, str) and content.isspace())):
                content = record.get("text", content)
            parts = [content] if isinstance(content, str) else content
            if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
                keyless = type(record) is dict and record.keys().isdisjoint(("content", "text"))
                found = f"has the keys {', '.join(record)[:80]}" if keyless else f"is {content!r:.40}"
                raise ValueError(
                    f"{self.path}, line {line}: a record needs a string under 'content' or 'text', and this {found}."
                )
            joined = "\n".join(parts)
            if len(joined) > MAX_DOCUMENT_CHARACTERS:
                raise self._too_long(line)
            if bad := _NOT_TEXT.search(joined):
                raise ValueError(f"{self.path}, line {line}: the escape \\u{ord(bad[0]):04x} is not text. Remove it.")
            yield joined.replace("\r", "\n").split("\n")


class _JsonValues:
    """The items of one array, or values that follow each other. Unlike a streaming library, it knows their lines."""

    def __init__(self, source: Source, text: TextIO) -> None:
        self._source, self._text, self._decoder = source, text, json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self._line, self._value()
            return
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._line, self._value()
            if self._peek() not in (",", "]"):
                raise self._broken(self._line, "Expecting ',' or ']'")
            self._advance(self._at + (self._peek() == ","))
        self._advance(self._at + 1)
        if self._peek():
            raise self._broken(self._line, "There is more after the array")

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(max(2**18, len(rest)))
        self._source._check(more, self._line + rest.count("\n"))
        self._buffer, self._at = rest + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._buffer.count("\n", self._at, to), to

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_BETWEEN_RECORDS.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._broken(self._line, "It is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_off and len(self._buffer) - self._at > 8 * MAX_DOCUMENT_CHARACTERS:  # an escape takes six
                    raise self._source._too_long(self._line) from None
                if not (cut_off and self._read_more()):
                    raise self._broken(line, error.msg.removesuffix(" at")) from None
            else:
                self._advance(end)
                return value

    def _broken(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self._source.path}, line {line}: this is not valid JSON. {problem}.")
