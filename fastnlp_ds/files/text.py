"""Users' files as text. This is the one place where their bytes are decoded."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Location = str | os.PathLike[str]
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_IF_BINARY = "If it is an archive or a binary document, unpack it, or save it as plain text."
_ADVICE = (
    "Name its encoding, such as --encoding gb18030 for Chinese, --encoding cp1252 for English, or --encoding "
    "utf-16-le for UTF-16 without a byte order mark."
)
codecs.register_error("fastnlp_ds.mark", lambda error: ("\udfff", error.end))  # so that an error can name the line


def decoded(binary: Any, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """A buffered stream as text. A byte order mark outranks `encoding`."""
    marked = json.detect_encoding(binary.peek(4))
    return io.TextIOWrapper(binary, marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding, errors)


def known_encoding(name: str | None) -> str:
    """Python's name for an encoding, by default UTF-8. Raises if it has none."""
    try:
        "a".encode(name or "utf-8")  # which also refuses codecs that are not for text
        return codecs.lookup(name or "utf-8").name
    except LookupError:
        raise ValueError(f"Unknown --encoding {name!r}. Try utf-8, gb18030, big5 or cp1252.") from None


def read_lines(path: Location, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a text file, gzipped or not, without their ends.

    :param encoding: of a file without a byte order mark (default: UTF-8). Bytes that do not decode raise a ValueError.
    """
    return (line.removesuffix("\n") for _, line in TextFile(path, encoding).lines())


class TextFile:
    """A text file, gzipped or not, that can be read several times. `bytes_read` follows the reading.

    :param advice: what an error advises when the file does not decode.
    """

    def __init__(self, path: Location, encoding: str | None = None, *, advice: str = _ADVICE) -> None:
        self.path = Path(path)
        self.suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        self.bytes_read = 0
        self._encoding = self._read_as = known_encoding(encoding)
        self._advice = advice
        if not self._encoding.startswith("utf-8"):
            self._refuse_utf_8()

    def lines(self, longest: int = -1) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. One of over `longest` characters comes in several pieces."""
        number = 1
        try:
            with open(self.path, "rb") as raw, decoded(_unzipped(raw), self._encoding, "fastnlp_ds.mark") as text:
                self._read_as = text.encoding
                while line := text.readline(longest):
                    if number == 1 and line.startswith("%PDF-"):  # unlike other binary files, it may well decode
                        raise ValueError(f"{self.path} is a PDF. Save it as plain text.")
                    if found := NOT_TEXT.search(line):
                        name = text.encoding.removesuffix("-sig")
                        wrong = "it holds a NUL, so it is not" if found[0] == "\0" else f"this is not {name}"
                        raise self.error(number, f"{wrong} text. {self._advice} {_IF_BINARY}")
                    self.bytes_read = raw.tell()
                    if kept := line.replace("\ufeff", "").rstrip("\x1a"):  # marks of files that were joined
                        yield number, kept
                    number += line.endswith("\n")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is a damaged gzip file: {error}. Fetch it again.") from None
        except UnicodeError as error:
            raise self.error(number, f"{error}. {self._advice}") from None

    def head(self, size: int) -> str:
        """About the first `size` characters."""
        pieces = []
        for _, piece in self.lines(size):
            pieces.append(piece)
            if (size := size - len(piece)) <= 0:
                break
        return "".join(pieces)

    def error(self, line: int, problem: str) -> ValueError:
        """An error that names this file and a line."""
        return ValueError(f"{self.path}, line {line}: {problem}")

    def _refuse_utf_8(self) -> None:
        """Raise if the stated encoding would garble a UTF-8 file. One --encoding serves all the files of a run."""
        plain = TextFile(self.path)
        try:
            text = plain.head(2**23)
        except ValueError:
            return
        if plain._read_as == "utf-8" and len(text) - len(text.encode("ascii", "ignore")) >= 4:
            raise ValueError(
                f"{self.path} is UTF-8, and would be garbage as {self._encoding}. Give the files of each encoding a "
                f"run of their own, or save them all as UTF-8."
            )


def _unzipped(raw: io.BufferedReader) -> Any:
    return gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
