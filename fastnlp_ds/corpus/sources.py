"""Input files as a stream of documents, whatever their form."""

import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator

from fastnlp_ds import messages
from fastnlp_ds.files import tables
from fastnlp_ds.files.json_records import is_json, json_records
from fastnlp_ds.files.text import NOT_TEXT, Location, TextFile

MAX_DOCUMENT_CHARACTERS = 4_000_000
_TEXT_COLUMNS = ("text", "content", "文本", "内容")
_HAS_CELLS = re.compile(r'[\t,;|]|^"', re.MULTILINE)
_NAME_THE_COLUMN = "Name the column of text with --text_column, or give its number from 1 if the table has no header."
_DIVIDER = re.compile(r"\]\](?![^\w\s])")  # unlike the ]]> of XML or the ]], of code
_MOST_PARAGRAPHS = 50  # in the mean document between lines of ]]
_END_OF_DOCUMENT = None
Lines = Iterator[str | None]


def read_documents(
    path: Location, encoding: str | None = None, *, document_per_line: bool = False, text_column: str | None = None
) -> Iterator[str]:
    """Yield the documents of a text, JSON, JSON Lines, CSV or TSV file, as `fastnlp-ds prepare` reads them.

    :param encoding: of a file without a byte order mark (default: UTF-8).
    :param document_per_line: make each line of a text file a document. By default a blank line ends one.
    :param text_column: the column of a table, or the key of a JSON record (default: content or text).
    """
    return DocumentReader(path, encoding, document_per_line, text_column).documents()


class DocumentReader:
    """Finds the form of one input file, and reads its documents. It takes the arguments of `read_documents`."""

    def __init__(self, path: Location, encoding: str | None, document_per_line: bool, text_column: str | None) -> None:
        self.file = TextFile(path, encoding)
        self._document_per_line = document_per_line
        self._column = text_column
        head = self.file.head(MAX_DOCUMENT_CHARACTERS + 3)
        self._is_json = is_json(self.file, head)
        self.table = None if self._is_json else self._find_table(head)
        self.sentence_per_line = not (self._is_json or self.table) and _is_divided_by_brackets(head)

    def documents(self) -> Iterator[str]:
        """Yield each document that is not empty as its lines, stripped and joined by newlines.

        One of over MAX_DOCUMENT_CHARACTERS comes in several parts, so that memory is bounded.
        """
        if self._is_json:
            lines = _lines_of(self._texts_of_records())
        else:
            lines = _lines_of(text for _, (text,) in self.table.rows()) if self.table else self._lines_of_plain_text()
        held: list[str] = []
        size = 0
        for line in lines:
            if held and (line is _END_OF_DOCUMENT or size + len(line) > MAX_DOCUMENT_CHARACTERS):
                yield "\n".join(held)
                held = []
                size = 0
            if line and len(line) > MAX_DOCUMENT_CHARACTERS:
                yield from filter(None, _cut_long_line(line))
            elif line and (text := line.strip()):
                held.append(text)
                size += len(line)

    def _find_table(self, head: str) -> tables.TableReader | None:
        """The file as a table, or None if it is running text. Raises for a table whose column of text is unknown."""
        columns = [self._column or _TEXT_COLUMNS]
        has_suffix = self.file.suffix in tables.SUFFIXES
        table = tables.TableReader.find(self.file, columns)
        delimiter = tables.evident_delimiter(head)
        if table and (has_suffix or delimiter == table.delimiter or (self._column and table.header_line)):
            return table
        if (has_suffix and _HAS_CELLS.search(head)) or (self._column and delimiter):
            advice = f"{_NAME_THE_COLUMN} If it is running text, rename it to .txt."
            raise tables.no_such_columns(self.file, columns, advice if has_suffix else _NAME_THE_COLUMN)
        if delimiter:
            messages.warn_once(
                f"{self.file.path} looks like a table with {delimiter!r} between its cells, and is read as running "
                f"text. {_NAME_THE_COLUMN}"
            )
        elif self._column:
            messages.warn_once(f"{self.file.path} has no column {self._column!r}, and is read as running text.")
        return None

    def _lines_of_plain_text(self) -> Lines:
        size = 0
        warned = False
        for number, line in self.file.lines():
            if line.startswith("]]") and not warned and (line[2:].strip() or not self.sentence_per_line):
                warned = True
                fate = "ends a document, and its text is dropped" if self.sentence_per_line else "is read as text"
                messages.warn(f"{self.file.path}, line {number}: this line of ]] {fate}, as with later ones.")
            is_break = line.startswith("]]") if self.sentence_per_line else line.isspace()
            if not is_break:
                yield line
                size += len(line)
            if is_break or self._document_per_line:
                yield _END_OF_DOCUMENT
                size = 0
            elif size > MAX_DOCUMENT_CHARACTERS > len(line):
                messages.warn_once(
                    f"{self.file.path} has a document of over {MAX_DOCUMENT_CHARACTERS:,} characters, which is read in "
                    f"parts. If each line is a document, pass --document_per_line."
                )
        yield _END_OF_DOCUMENT

    def _texts_of_records(self) -> Iterator[str]:
        keys = (self._column,) if self._column else ("content", "text")
        for line, record in json_records(self.file):
            content = record
            if type(record) is dict:
                found = [record[key] for key in keys if key in record] or [None]
                content = next((each for each in found if (each.strip() if type(each) is str else each)), found[-1])
            parts = [content] if isinstance(content, str) else content
            if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
                problem = f"a record needs a string under {' or '.join(map(repr, keys))}, and this"
                if type(record) is dict and record.keys().isdisjoint(keys):
                    problem = f"{problem} has the keys {', '.join(record)[:80]}. Name the right one with --text_column"
                else:
                    problem = f"{problem} is {reprlib.repr(content):.40}"
                raise self.file.error(line, f"{problem}.")
            text = "\n".join(parts)
            if bad := NOT_TEXT.search(text):
                raise self.file.error(line, f"the escape \\u{ord(bad[0]):04x} is not text. Remove it.")
            yield text.replace("\ufeff", "").replace("\r", "\n")


def _is_divided_by_brackets(head: str) -> bool:
    """Whether lines of ]] end a text's documents. Prose, whose documents end at blank lines, may have a stray one."""
    if not head.startswith("]]") and "\n]]" not in head:
        return False
    kinds = []
    open_brackets = 0
    for line in head.split("\n"):
        if _DIVIDER.match(line) and open_brackets < 2:
            kinds.append("titled" if line[2:].strip() else "bare")
            open_brackets = 0
        else:
            kinds.append("text" if line.strip() else "blank")
            open_brackets = max(open_brackets + line.count("[") - line.count("]"), 0) if line.strip() else 0
    runs = [kind for kind, _ in itertools.groupby(kinds)]
    filled = [kind for kind in runs if kind != "blank"]
    num_bare = kinds.count("bare")
    num_dividers = kinds.count("bare") + kinds.count("titled")
    if num_dividers < 2:
        return num_bare == 1 and "blank" not in runs[1:-1]
    num_breaks = sum(three == ("text", "blank", "text") for three in zip(runs, runs[1:], runs[2:], strict=False))
    if num_bare < 2:  # the text of a divider is dropped, so this takes more evidence
        return num_dividers > (num_breaks if num_dividers > 2 else runs[1:-1].count("blank"))
    is_at_an_end = filled[0] == "bare" or (filled[-1] == "bare" and len(head) <= MAX_DOCUMENT_CHARACTERS)
    return num_breaks <= num_bare * (_MOST_PARAGRAPHS if is_at_an_end else min(num_bare + 1, _MOST_PARAGRAPHS))


def _lines_of(texts: Iterable[str]) -> Lines:
    for text in texts:
        yield from text.split("\n")
        yield _END_OF_DOCUMENT


def _cut_long_line(line: str) -> Iterator[str]:
    """Cut a line that is longer than a document may be, after a space or a Chinese full stop where it has one."""
    start = 0
    while start < len(line):
        stop = start + MAX_DOCUMENT_CHARACTERS
        if stop < len(line):
            stop = max(line.rfind(mark, start, stop) for mark in " 。") + 1 or stop
        yield line[start:stop].strip()
        start = stop
