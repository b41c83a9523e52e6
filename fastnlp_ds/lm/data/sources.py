"""What a dataset is made from: files, folders or records in memory, with the user's names for their columns."""

import datetime
import decimal
import functools
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.files import arrow
from fastnlp_ds.files.json_records import json_records
from fastnlp_ds.files.records import read_records
from fastnlp_ds.files.text import TextFile
from fastnlp_ds.lm.data import records

Columns = Mapping[str, str | None]
_OPENING_KEYS = {*records.CHAT_KEYS, *records.QUESTION_KEYS, "prompt", "text", "segments", *records.TOKEN_KEYS}
_ALTERNATIVES = (_OPENING_KEYS, {*records.ANSWER_KEYS}, {*records.CHOSEN_KEYS}, {*records.REJECTED_KEYS})


@dataclass(frozen=True)
class Source:
    """One file of records. `read` gives each with its number, and may be called again."""

    name: str
    path: Path
    unit: str
    read: Callable[[], Iterator[tuple[int, Any]]]


def checked_columns(columns: Any) -> Columns:
    """Raises unless `columns` maps our keys to the user's, or to None."""
    if not isinstance(columns, Mapping) or not all(isinstance(name, str | None) for name in columns.values()):
        raise TypeError(f"columns must be a dict of names. {records.NAME_THE_COLUMNS}")
    for key, name in columns.items():
        if key not in records.KEYS:
            swapped = f"Our key comes first, as in { ({name: key}) }."
            fix = swapped if name in records.KEYS else messages.suggestion(key, records.KEYS)
            raise ValueError(f"columns has the key {key!r}, which no form of record has. {fix}")
    return dict(columns)


class Renamer:
    """Gives records our keys. A column that the user has named outranks one that has another of our names for it."""

    def __init__(self, columns: Columns) -> None:
        self._named = {key: name for key, name in columns.items() if name is not None}
        self._hidden = {*columns, *self._named.values()}
        for keys in _ALTERNATIVES:
            if not keys.isdisjoint(self._named):
                self._hidden |= keys
        if "text" in self._named:
            self._hidden = self._hidden.union(*_ALTERNATIVES)
        self.unseen = set(self._named.values())

    def __call__(self, record: Any) -> Any:
        if not self._hidden or not isinstance(record, Mapping):
            return record
        self.unseen -= record.keys()
        named = {key: record[name] for key, name in self._named.items() if name in record}
        return {key: value for key, value in record.items() if key not in self._hidden} | named


@contextmanager
def opened(given: Any, columns: Columns) -> Iterator[list[Source]]:
    """The files of a source. Records that are in no file, or in a pipe, lie in a temporary one during the block."""
    keys = (*records.KEYS, *filter(None, columns.values()))
    if isinstance(given, str | os.PathLike):
        given = [given]
    if isinstance(given, Mapping | bytes) or not (hasattr(given, "__iter__") or hasattr(given, "__getitem__")):
        raise TypeError(f"The source must be a file's path or a list of records, not a {type(given).__name__}.")
    if hasattr(given, "to_batches"):  # a table of pyarrow, or one of pandas, would give its columns
        given = (record for batch in given.to_batches(256) for record in batch.to_pylist())
    items = iter(given.to_dict("records") if hasattr(given, "iloc") else given)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    with tempfile.TemporaryDirectory(prefix="fastnlp_ds-") as folder:
        copies = (Path(folder, f"{number}.jsonl") for number in itertools.count())
        if not first or not isinstance(first[0], str | os.PathLike):
            yield [_copied("The records", "index", enumerate(items), keys, next(copies))]
            return
        sources = []
        for path in map(_existing, items):
            if path.is_dir() or path.is_file():
                sources += [_file(each, keys) for each in (arrow.files_in(path) if path.is_dir() else [path])]
            else:
                piped = json_records(TextFile(path, advice="Save it as UTF-8."))
                sources.append(_copied(str(path), "line", piped, keys, next(copies)))
        yield sources


def _existing(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"The source is a list of files, and has {given!r:.60} among them.")
    if not os.path.exists(given):
        raise FileNotFoundError(
            f'There is no file {str(given)!r:.200}. A text of your own is a record: {{"text": ...}}.'
        )
    return Path(given)


def _file(path: Path, keys: tuple[str, ...]) -> Source:
    read = functools.partial(read_records, path, keys, records.NAME_THE_COLUMNS)
    return Source(str(path), path, read()[0], lambda: read()[1])


def _copied(name: str, unit: str, numbered: Iterable[tuple[int, Any]], keys: tuple[str, ...], path: Path) -> Source:
    wanted = set(keys)
    with open(path, "w", encoding="ascii") as file:
        for number, record in numbered:
            if hasattr(record, "keys"):
                record = {str(key): record[key] if key in wanted else None for key in record.keys()}  # noqa: SIM118
            try:
                print(json.dumps([number, record], default=_plain), file=file)
            except TypeError as error:
                raise ValueError(f"{name}, {unit} {number}: {error}") from None

    def read() -> Iterator[tuple[int, Any]]:
        with open(path, encoding="ascii") as lines:
            yield from map(json.loads, lines)

    return Source(name, path, unit, read)


def _plain(value: Any) -> Any:
    """An array, a mapping, a date or a decimal as JSON has them."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value).removesuffix(" 00:00:00")  # Arrow takes a date in a text for a time
    raise TypeError(f"it holds a {type(value).__name__}, and only text and numbers can be read.")
