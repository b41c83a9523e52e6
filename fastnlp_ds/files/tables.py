"""CSV and TSV files, as spreadsheets and programs save them."""

import csv
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.files.text import Location, TextFile

ColumnNames = str | Sequence[str]
SUFFIXES = (".csv", ".tsv")
_DELIMITERS = "\t,;|"
_FIRST_LINES = 20
_MOST_LABELS = 1000
_CSV_MARK = re.compile("[,;|]")
_MANY_LONG_ROWS = 3  # more than stray marks make, without one that fails to pair up
_MARKDOWN_FENCE = re.compile(r"\s*(```|~~~)[`~\w]*\s*")
_STRAY_QUOTE = (
    "a quotation mark opens here, and closes on line {last}, so these rows would be one. If it is part of the text, "
    "write it twice and put the text in quotes. If this is one text, remove its line breaks."
)


class Cell(str):
    """The text of a cell, which may stand for a list or an object."""


def read_table(
    path: Location, columns: Sequence[ColumnNames], encoding: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row of a CSV or TSV file as its line number and its cells in the given columns.

    :param columns: for each, its name in the header, or a list of the names that it may have. In a file without a
        header, its number from "1".
    :param encoding: of a file without a byte order mark (default: UTF-8).
    """
    file = TextFile(path, encoding)
    if (table := TableReader.find(file, columns)) is None:
        raise no_such_columns(file, columns, "Add a header line, or give the columns' names or their numbers from 1.")
    return table.rows()


def no_such_columns(file: TextFile, columns: Sequence[ColumnNames], advice: str) -> ValueError:
    """The error for a table that lacks these columns."""
    first = next((line.strip() for _, line in file.lines(80) if line.strip()), "")
    wanted = " and ".join(f"a {_possible_names(column)[0]} column" for column in columns)
    return ValueError(f"{file.path} has no header with {wanted}. It begins with {first!r}. {advice}")


def first_row(file: TextFile) -> list[str]:
    """The cells of a table's first line, which may well be its header."""
    head = file.head(2**16)
    lines = [line for line in head.split("\n") if line.strip()]
    return next(_cells(lines[:1], evident_delimiter(head) or ","), [])


def evident_delimiter(head: str) -> str | None:
    """The mark that divides each of a text's first rows into the same number of cells, if one does."""
    lines = head[: 2**16].splitlines(keepends=True)[: -1 if len(head) > 2**16 else None]
    balanced = [line.replace('"', "") if line.count('"') % 2 else line for line in lines]  # without stray marks
    readings = [(each, mark, True) for each in (lines, balanced) for mark in _DELIMITERS]
    for source, delimiter, quoted in [(lines, "\t", False), *readings]:
        reader = csv.reader(source, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
        rows = list(itertools.islice(filter(None, reader), _FIRST_LINES))
        is_even = len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
        is_prose = all(cell.startswith(" ") or not cell for row in rows for cell in row[1:])
        if is_even and not is_prose and any(row[0].strip() for row in rows):
            return delimiter
    return None


@dataclass(frozen=True)
class TableReader:
    """Where some columns lie in a file. `header_line` is 0 if it has no header."""

    file: TextFile
    delimiter: str
    header_line: int
    names: list[str]
    places: list[int]
    keeps_text: bool = (
        False  # as written: spaces that begin a cell, unless the header has them, and a lone cell's lines
    )

    @staticmethod
    def find(file: TextFile, columns: Sequence[ColumnNames]) -> "TableReader | None":
        """Look for the columns in a header, which may follow a few lines of title, or else by their numbers."""
        head = file.head(2**16)
        wanted = [_possible_names(column) for column in columns]
        lines = [(number, line) for number, line in enumerate(head.split("\n"), 1) if line.strip()][:_FIRST_LINES]
        by_number = all(names[0].isdecimal() for names in wanted)
        for (number, line), delimiter in itertools.product(lines, _DELIMITERS):
            header = [_normalized(cell) for cell in next(_cells([line], delimiter))]
            places = [next((header.index(name) for name in names if name in header), -1) for names in wanted]
            is_first = number == lines[0][0]
            can_be_header = is_first and "".join(header).isdecimal() if by_number else is_first or len(header) > 1
            if len(wanted) == 1 and -1 not in places:  # a lone name may well be a cell, below a row that is as wide
                above = (next(_cells([earlier], delimiter)) for at, earlier in lines if at < number)
                can_be_header &= all(_num_filled(row) < _num_filled(header) for row in above)
            if can_be_header and -1 not in places:
                return TableReader(file, delimiter, number, header, places)
        if by_number and lines:
            delimiter = evident_delimiter(head) or next((mark for mark in _DELIMITERS if mark in lines[0][1]), "\t")
            width = len(next(_cells([lines[0][1]], delimiter)))
            places = [int(names[0]) - 1 for names in wanted]
            if all(0 <= place < width for place in places):
                return TableReader(file, delimiter, 0, [""] * width, places)
        return None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line and its cells in the columns. Empty rows and repeats of the header are left out.

        A row may end early, as some programs leave out empty cells at its end, but not before a wanted column.
        """
        csv.field_size_limit(2**31 - 1)
        width = len(self.names)
        for line, row, lines in self._parse_rows(quoted=self.delimiter != "\t" or self._quotes_cells()):
            if isinstance(row, csv.Error):
                raise self.file.error(line, f"{row}. Check the quotation marks of the row that starts here.")
            if len(lines) > 1 and self._joins_rows(line, row):
                raise self.file.error(line, _STRAY_QUOTE.format(last=line + len(lines) - 1))
            if any(cell.strip() for cell in row[width:]):
                problem = f"it has {len(row)} cells, and the first row {width}. Put the text in double quotes."
                raise self.file.error(line, problem)
            whole = row + [""] * (width - len(row))
            is_header = _normalized(whole[0]) == self.names[0] and list(map(_normalized, whole[:width])) == self.names
            if is_header or not _num_filled(row):
                continue
            if len(row) <= max(self.places) or (len(row) == 1 < width and _MARKDOWN_FENCE.fullmatch(row[0])):
                raise self.file.error(
                    line,
                    f"{lines[0].strip()[:40]!r} has {len(row)} of the table's {width} cells. Delete it if it is no "
                    f"row. Otherwise add the missing cells, each after a {self.delimiter!r}, or put a text of several "
                    f"lines in double quotes.",
                )
            yield line, [row[place] for place in self.places]

    def records(self, keys: Iterable[str]) -> Iterator[tuple[int, dict[str, str | None]]]:
        """Yield each row's line, and its cells under those `keys` that are in the header. Other columns hold None."""
        wanted = {key: _normalized(key) for key in keys if _normalized(key) in self.names}
        if twice := [name for name in wanted.values() if self.names.count(name) > 1]:
            raise self.file.error(self.header_line, f"two columns are named {twice[0]!r}. Rename one.")
        others = dict.fromkeys(name for name in self.names if name and name not in wanted.values())
        reader = replace(self, places=[self.names.index(name) for name in wanted.values()], keeps_text=True)
        for line, cells in reader.rows():
            yield line, others | dict(zip(wanted, map(Cell, cells), strict=True))

    def _parse_rows(self, *, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error, list[str]]]:
        """Each row's first line, its cells or what is wrong with it, and the lines that it was made from."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for number, line in self.file.lines():
                if number > self.header_line:
                    taken.append(line)
                    yield line

        first = self.header_line + 1
        keeps_spaces = self.keeps_text and not self._has_spaces_between_cells
        try:
            for row in _cells(lines(), self.delimiter, quoted=quoted, strict=True, keeps_spaces=keeps_spaces):
                yield first, row, taken
                first += len(taken)
                taken.clear()
        except csv.Error as error:
            yield first, error, taken

    def _quotes_cells(self) -> bool:
        """Whether a TSV file quotes as spreadsheets do. In most that programs write, a quotation mark is just text."""
        for line, row, lines in self._parse_rows(quoted=True):
            if isinstance(row, csv.Error):
                return len(self.names) == 1 and self.file.suffix == ".csv" and self._habits.quotes_at_need
            if not any("\t" in cell for cell in row):
                continue
            if _holds_for_most([self._is_as_wide_as_a_row(each.split("\t")) for each in lines if each.strip()]):
                messages.warn(
                    f"{self.file.path}, line {line}: a quotation mark opens in one cell and closes in another, so "
                    f"the file's quotation marks are read as text, and each line as a row."
                )
                return False
        return True

    def _is_as_wide_as_a_row(self, cells: list[str]) -> bool:
        return max(*self.places, 1) < len(cells) and not _num_filled(cells[len(self.names) :])

    def _joins_rows(self, line: int, row: list[str]) -> bool:
        """Whether a row of several lines is several rows between two stray quotation marks.

        It is if its lines hold what the other rows do in their columns. Where the columns tell nothing, it is enough
        that its lines have as many cells, unless such rows are usual in the file.
        """
        width = len(self.names)
        place = next((at for at, cell in enumerate(row) if "\n" in cell), 0)
        has_doubled_quotes = '"' in row[place]
        if width == 1:
            return not (has_doubled_quotes or self.keeps_text) and self._joins_lone_cells(line, row[0])
        parts = self._split_at_line_breaks(row)
        if self.delimiter == "\t" or len(parts) == 1:  # `_quotes_cells` has seen to a TSV file
            return False
        are_as_wide = _holds_for_most([len(cells) >= len(row) and self._is_as_wide_as_a_row(cells) for cells in parts])
        if not are_as_wide and not _holds_for_most([len(cells) >= width for cells in parts]):
            return False
        habits = self._habits
        telling = {at: column for at, column in enumerate(habits.columns) if at != place and column.is_telling}

        def is_usual(cells: list[str]) -> bool:
            fits = (column.admits(cells[at if at < place else at - width]) for at, column in telling.items())
            return len(cells) >= width and all(fits)

        if telling and _holds_for_most([is_usual(cells) for cells in parts]):
            return True
        if not are_as_wide or has_doubled_quotes or habits.has_many_long_rows or habits.quotes_every_row:
            return False
        return not (telling and habits.quotes_at_need)

    def _joins_lone_cells(self, line: int, cell: str) -> bool:
        """The same for a table of one column, where any line could be a row, and only the file's habits tell."""
        habits = self._habits
        num_lines = _num_filled(cell.split("\n"))
        if num_lines < 2 or habits.has_many_long_rows or habits.quotes_every_row:
            return False
        if habits.quotes_at_need and "," in cell:  # a row with a comma would have had marks of its own
            return False
        ends_in_inches = cell[-1].isdecimal()
        if num_lines > 2 or ends_in_inches or habits.has_bare_quotes:
            return True
        messages.warn(f"{self.file.path}, line {line}: quotation marks make one text of this line and the next.")
        return False

    def _split_at_line_breaks(self, row: list[str]) -> list[list[str]]:
        """The rows that a row would be if the quotation marks around its line breaks were text."""
        between_cells = re.escape(self.delimiter) + ("" if self._has_spaces_between_cells else "(?! )")
        parts: list[list[str]] = [[]]
        for cell in row:
            if "\n" in cell:
                first, *rest = (re.split(between_cells, line) for line in cell.split("\n"))
                parts[-1] += first
                parts += rest
            else:
                parts[-1].append(cell)
        return [cells for cells in parts if cells != [""]] or [[]]

    @functools.cached_property
    def _has_spaces_between_cells(self) -> bool:
        header = self.file.head(2**16).split("\n")[self.header_line - 1] if self.header_line else ""
        return f"{self.delimiter} " in header

    @functools.cached_property
    def _habits(self) -> "_QuotingHabits":
        """This reads the file once more, so it is asked only about a row that is in doubt."""
        habits = _QuotingHabits([_ColumnValues() for _ in self.names])
        for _, row, lines in self._parse_rows(quoted=True):
            if not isinstance(row, csv.Error):
                habits.add(row, lines)
        return habits


@dataclass
class _ColumnValues:
    """What a column holds: a few labels, or numbers such as ids and dates, or else text, which tells nothing."""

    count: int = 0
    values: set[str] = field(default_factory=set)
    patterns: set[str] = field(default_factory=set)

    def add(self, cell: str) -> None:
        self.count += 1
        if len(self.values) < _MOST_LABELS:
            self.values.add(cell.strip())
        if len(self.patterns) < _MOST_LABELS:
            self.patterns.add(_digit_pattern(cell))

    @property
    def _has_labels(self) -> bool:
        return len(self.values) < _MOST_LABELS and 2 * len(self.values) <= self.count

    @property
    def is_telling(self) -> bool:
        return self._has_labels or (len(self.patterns) < _MOST_LABELS and all("9" in each for each in self.patterns))

    def admits(self, cell: str) -> bool:
        if self._has_labels:
            return cell.strip() in self.values
        is_long_enough = self.count < 100 or len(cell.strip()) > 2  # unlike "1," in a list
        return is_long_enough and _digit_pattern(cell) in self.patterns


@dataclass
class _QuotingHabits:
    """How a table's writer uses quotation marks, and what its columns hold."""

    columns: list[_ColumnValues]
    quotes_at_need: bool = False  # around a cell of one line
    has_bare_quotes: bool = False  # in a cell that is not quoted
    num_rows: int = 0
    num_quoted_rows: int = 0
    num_long_rows: int = 0  # of several lines

    def add(self, row: list[str], lines: list[str]) -> None:
        for column, cell in zip(self.columns, row, strict=False):
            column.add(cell)
        text = "".join(lines)
        num_kept = sum(cell.count('"') for cell in row)
        is_quoted = text.count('"') > num_kept
        self.has_bare_quotes |= num_kept > 0 and not is_quoted
        self.quotes_at_need |= is_quoted and len(lines) == 1 and (num_kept > 0 or bool(_CSV_MARK.search("".join(row))))
        self.num_rows += bool(row)
        self.num_quoted_rows += is_quoted
        self.num_long_rows += len(lines) > 1

    @property
    def quotes_every_row(self) -> bool:
        return self.num_quoted_rows == self.num_rows > 1

    @property
    def has_many_long_rows(self) -> bool:
        return self.num_long_rows >= _MANY_LONG_ROWS and (self.quotes_at_need or not self.has_bare_quotes)


def _digit_pattern(cell: str) -> str:
    return re.sub(r"\d+", "9", cell.strip())


def _holds_for_most(answers: list[bool]) -> bool:
    """Whether the first and the last are true, and half of all."""
    return answers[0] and answers[-1] and 2 * sum(answers) >= len(answers)


def _cells(
    lines: Iterable[str], delimiter: str, *, quoted: bool = True, strict: bool = False, keeps_spaces: bool = False
) -> Iterator[list[str]]:
    skips_spaces = delimiter != "\t" and not keeps_spaces
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=strict)


def _num_filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _possible_names(column: ColumnNames) -> list[str]:
    return [_normalized(name) for name in ([column] if isinstance(column, str) else column)]


def _normalized(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").lower().split())
