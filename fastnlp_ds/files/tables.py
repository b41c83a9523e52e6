"""CSV and TSV files, as spreadsheets and programs save them."""

import csv
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import messages
from .text import Location, TextFile

Column = str | Sequence[str]
_DELIMITERS = "\t,;|"
_FIRST_LINES = 20


def read_table(
    path: Location, columns: Sequence[Column], encoding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row of a CSV or TSV file as its line number and its cells in the given columns.

    :param columns: for each, its name in the header, or a list of the names that it may have. In a file without a
        header, its number from "1".
    :param encoding: of a file without a byte order mark (default: UTF-8).
    """
    file = TextFile(path, encoding)
    if (table := Table.find(file, columns)) is None:
        raise no_such_columns(file, columns, "Add a header line, or give the columns' names or their numbers from 1.")
    return table.rows()


def no_such_columns(file: TextFile, columns: Sequence[Column], advice: str) -> ValueError:
    """The error for a table that lacks these columns."""
    first = next((line.strip() for _, line in file.lines(80) if line.strip()), "")
    wanted = " and ".join(f"a {_names(column)[0]} column" for column in columns)
    return ValueError(f"{file.path} has no header with {wanted}. It begins with {first!r}. {advice}")


def evident_delimiter(head: str) -> str | None:
    """The mark that divides each of a text's first rows into the same number of cells, if one does."""
    lines = head[: 2**16].splitlines(keepends=True)[: -1 if len(head) > 2**16 else None]
    for delimiter, quoted in [("\t", False), *((mark, True) for mark in _DELIMITERS)]:
        reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
        rows = list(itertools.islice(filter(None, reader), _FIRST_LINES))
        is_even = len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
        is_prose = all(cell.startswith(" ") or not cell for row in rows for cell in row[1:])
        if is_even and not is_prose and any(row[0].strip() for row in rows):
            return delimiter
    return None


@dataclass(frozen=True)
class Table:
    """Where some columns lie in a file. `header_line` is 0 if it has no header."""

    file: TextFile
    delimiter: str
    header_line: int
    names: list[str]
    places: list[int]

    @staticmethod
    def find(file: TextFile, columns: Sequence[Column]) -> "Table | None":
        """Look for the columns in a header, which may follow a few lines of title, or else by their numbers."""
        head, wanted = file.head(2**16), [_names(column) for column in columns]
        lines = [(number, line) for number, line in enumerate(head.split("\n"), 1) if line.strip()][:_FIRST_LINES]
        by_number = all(names[0].isdecimal() for names in wanted)
        for (number, line), delimiter in itertools.product(lines, _DELIMITERS):
            header = [_name(cell) for cell in next(_reader([line], delimiter))]
            places = [next((header.index(name) for name in names if name in header), -1) for names in wanted]
            is_first = number == lines[0][0]
            can_be_header = is_first and "".join(header).isdecimal() if by_number else is_first or len(header) > 1
            if len(wanted) == 1 and -1 not in places:  # a lone name may well be a cell, below a row that is as wide
                above = (next(_reader([earlier], delimiter)) for at, earlier in lines if at < number)
                can_be_header &= all(_num_filled(row) < _num_filled(header) for row in above)
            if can_be_header and -1 not in places:
                return Table(file, delimiter, number, header, places)
        if by_number and lines:
            delimiter = evident_delimiter(head) or next((mark for mark in _DELIMITERS if mark in lines[0][1]), "\t")
            width, places = len(next(_reader([lines[0][1]], delimiter))), [int(names[0]) - 1 for names in wanted]
            if all(0 <= place < width for place in places):
                return Table(file, delimiter, 0, [""] * width, places)
        return None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line and its cells in the columns. Empty rows and repeats of the header are left out."""
        csv.field_size_limit(2**31 - 1)
        width = len(self.names)
        for line, row, _ in self._parsed(quoted=self.delimiter != "\t" or self._quotes_cells()):
            if isinstance(row, csv.Error):
                raise self.file.error(line, f"{row}. Check the quotation marks of the row that starts here.")
            if any(cell.strip() for cell in row[width:]):
                problem = f"it has {len(row)} cells, and the first row {width}. Put the text in double quotes."
                raise self.file.error(line, problem)
            row += [""] * (width - len(row))
            is_header = _name(row[0]) == self.names[0] and list(map(_name, row[:width])) == self.names
            if any(cell.strip() for cell in row) and not is_header:
                yield line, [row[place] for place in self.places]

    def _parsed(self, *, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error, list[str]]]:
        """Each row's first line, its cells or what is wrong with it, and the lines that it was made from."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for number, line in self.file.lines():
                if number > self.header_line:
                    taken.append(line)
                    yield line

        first = self.header_line + 1
        try:
            for row in _reader(lines(), self.delimiter, quoted=quoted, strict=True):
                yield first, row, taken
                first += len(taken)
                taken.clear()
        except csv.Error as error:
            yield first, error, taken

    def _quotes_cells(self) -> bool:
        """Whether a TSV file quotes as spreadsheets do. In most that programs write, a quotation mark is just text."""
        for line, row, lines in self._parsed(quoted=True):
            if isinstance(row, csv.Error):
                return False
            if any("\t" in cell for cell in row):
                widths = [each.rstrip().count("\t") + 1 for each in lines if each.strip()]
                if all(max(*self.places, 1) < width <= len(self.names) for width in widths):
                    messages.warn(
                        f"{self.file.path}, line {line}: a quotation mark opens in one cell and closes in another, so "
                        f"the file's quotation marks are read as text, and each line as a row."
                    )
                    return False
        return True


def _reader(lines: Iterable[str], delimiter: str, *, quoted: bool = True, strict: bool = False) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t", strict=strict)


def _num_filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _names(column: Column) -> list[str]:
    return [_name(name) for name in ([column] if isinstance(column, str) else column)]


def _name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").lower().split())
