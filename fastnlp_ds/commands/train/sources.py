"""The files that a run's `train` and `evaluate` stand for, and their records under a task's names for the columns."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.commands.train.run_file import Columns, Entry
from fastnlp_ds.files import arrow, tables
from fastnlp_ds.files.records import read_records
from fastnlp_ds.files.text import TextFile

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(csv|tsv|jsonl?|ndjson|txt|text|md|parquet|arrow|conllu?|bio|iob2?|bmes|gz|xlsx?)", re.I)
_SPLITS = {"train": ("train",), "evaluate": ("validation", "valid", "dev", "test")}
_RECORDS_FOR_NAMES = 100
IN_UTF_8 = "Save it as UTF-8."

UsualNames = Mapping[str, Sequence[str]]
"""For each column that a task reads, the names that it often has."""


@dataclass(frozen=True)
class Source:
    """An entry with the `files` that it stands for. `name` is for messages, and `columns` has the run's too."""

    entry: Entry
    name: str
    files: list[Path]
    columns: Columns
    is_for_training: bool


def find(entry: Entry, key: str, columns: Columns) -> Source:
    """The files of an entry under `key`. Those of a hub name are downloaded."""
    path = Path(entry.path).expanduser()
    name = entry.path
    if path.exists():
        if entry.subset or entry.split:
            raise ValueError(f"subset and split are for a hub name, and {key} has the path {name}. Delete them.")
        if not (path.is_dir() or path.is_file()):
            raise ValueError(f"{name} is a pipe or a device, and each rank must read it anew. Save it as a file.")
        files = arrow.files_in(path) if path.is_dir() else [path]
        entry = dataclasses.replace(entry, path=os.path.abspath(path))
    elif _HUB_NAME.fullmatch(name) and not _FILE_NAME.fullmatch(name) and not path.parent.is_dir():
        entry, files = _from_hub(entry, key)
        name = f"{name} ({entry.split})"
    else:
        raise FileNotFoundError(f"{key} is {name!r}, and there is no such file. {nearest_path(path)}")
    return Source(entry, name, files, columns | entry.columns, key == "train")


def nearest_path(path: Path) -> str:
    """A sentence on the first part of a path that does not exist, with the nearest spelling among its neighbours."""
    missing = next(each for each in [*reversed(path.parents), path] if not each.exists())
    neighbours = sorted(each.name for each in missing.parent.glob("[!.]*"))
    hint = messages.suggestion(missing.name, neighbours)
    if not hint.startswith("Did"):
        hint = f"It has {messages.some(neighbours) or 'nothing'}."
    return f"The folder {os.path.abspath(missing.parent)} has no {missing.name!r}. {hint}"


def _from_hub(entry: Entry, key: str) -> tuple[Entry, list[Path]]:
    messages.require("datasets", f"The hub name {entry.path!r}", extra="train")
    import datasets

    try:
        splits = datasets.load_dataset(entry.path, entry.subset)
    except Exception as error:  # the library has many kinds
        raise ValueError(
            f"{key} is {entry.path!r}, which is no file, and cannot be had from the hub: {error}"
        ) from None
    split = next((name for name in ([entry.split] if entry.split else _SPLITS[key]) if name in splits), None)
    if split is None:
        raise ValueError(
            f"{entry.path} has no split {entry.split or _SPLITS[key][0]!r}. {messages.suggestion(entry.split, splits)} "
            f"Name it as in {key}: {{path: {entry.path}, split: ...}}."
        )
    return dataclasses.replace(entry, split=split), [Path(each["filename"]) for each in splits[split].cache_files]


@dataclass(frozen=True)
class Records:
    """A file's records by their numbers, each with the columns of a task. `where` and a number say where one is."""

    where: str
    by_number: dict[int, dict[str, Any]]
    is_table: bool = False

    def error(self, number: int, problem: str) -> ValueError:
        """An error that names a record."""
        return ValueError(f"{self.where} {number}: {problem}")

    def texts(self, number: int, column: str) -> list[str]:
        """A record's text, or its list of texts, without those that are empty."""
        value = self.by_number[number].get(column)
        values = [each for each in (value if isinstance(value, list) else [value]) if each is not None and each == each]
        if any(isinstance(each, list | dict | bytes) for each in values):
            raise self.error(number, f"the {column} must be a text, and is {value!r:.60}.")
        return [text for each in values if (text := str(each).strip())]

    def text(self, number: int, column: str) -> str:
        """A record's one text, which may be empty."""
        if len(texts := self.texts(number, column)) > 1:
            raise self.error(number, f"the {column} must be one text, and is the list {texts!r:.60}.")
        return "".join(texts)


def check_keys(columns: Columns, usual: UsualNames) -> None:
    """Raise unless the task has a column for each key."""
    for key, name in columns.items():
        if key not in usual:
            hint = messages.suggestion(key, usual)
            if name in usual and not hint.startswith("Did"):
                hint = f"The task's name comes first, as in {{{name}: {key}}}."
            raise ValueError(f"columns has the key {key!r}, which this task does not read. {hint}")


def read(source: Source, usual: UsualNames, optional: Collection[str] = ()) -> Iterator[Records]:
    """The records of each file, with the named columns, or else those of usual names."""
    check_keys(source.columns, usual)
    for path in source.files:
        if any(isinstance(name, int) for name in source.columns.values()):
            yield _by_numbers(path, source.columns, usual, optional)
            continue
        names = _names_in(path, [*itertools.chain(*usual.values()), *map(str, filter(None, source.columns.values()))])
        chosen = _choose(source, names, usual, optional)
        if path == source.files[0]:
            _log_choice(source, names, chosen)
        yield _by_names(path, chosen, optional)


def _names_in(path: Path, wanted: list[str]) -> list[str]:
    """The names of a file's columns. A column of objects also gives those within it, as in translation.en."""
    keys = list({key.lower(): key for key in [*wanted, *(key.partition(".")[0] for key in wanted)]}.values())
    if not arrow.is_arrow(path):
        file = TextFile(path, advice=IN_UTF_8)
        if file.suffix in tables.SUFFIXES and not tables.TableReader.find(file, [keys]):
            return tables.first_row(file)
    names: dict[str, None] = {}
    unit, records = read_records(path, keys, "")
    for number, record in itertools.islice(records, _RECORDS_FOR_NAMES):
        for key, value in _checked(record, f"{path}, {unit} {number}").items():
            names |= dict.fromkeys([key, *(f"{key}.{inner}" for inner in (value if isinstance(value, dict) else ()))])
    if not names:
        raise ValueError(f"{path} has no rows.")
    return list(names)


def _checked(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{where}: a record must be an object with keys, and this is {record!r:.60}.")
    return record


def _choose(source: Source, names: list[str], usual: UsualNames, optional: Collection[str]) -> dict[str, str]:
    """The file's name for each column of the task that it has."""
    has = f"Its columns are {messages.some(map(repr, names), 40) or 'none'}."
    chosen = {}
    for key, stated in source.columns.items():
        if stated is not None:
            found = [name for name in names if name.strip().lower() == str(stated).strip().lower()]
            if not found:
                hint = messages.suggestion(stated, names)
                raise ValueError(f"{source.name} has no column {stated!r}. {hint if hint.startswith('Did') else has}")
            chosen[key] = str(stated) if stated in names else found[0]
    for key in usual:
        found = [name for name in names if name.strip().lower() in usual[key] and name not in chosen.values()]
        if key in chosen or (key in optional and (key in source.columns or not found)):
            continue
        if key == "label":  # no other name is as sure
            found = [name for name in found if name.lower() == key] or found
        if len(found) != 1:
            problem = f"{' and '.join(map(repr, found))} could each be" if found else "no column is named like"
            example = ", ".join(f"{each}: {chosen.get(each, '...')}" for each in usual if each not in optional)
            raise ValueError(
                f"{source.name}: {problem} the {key}. {has} Say which is which, as in columns: {{{example}}}. In a "
                f"table without a header, give their numbers from 1."
            )
        chosen[key] = found[0]
    return chosen


def _log_choice(source: Source, names: list[str], chosen: dict[str, str]) -> None:
    unread = [name for name in names if name not in chosen.values() and "." not in name]
    rest = f" Not read: {messages.some(unread)}." if unread else ""
    if unread or any(key != name for key, name in chosen.items()):
        messages.info(f"{source.name}: {', '.join(f'the {key} is {name!r}' for key, name in chosen.items())}.{rest}")


def _by_names(path: Path, chosen: dict[str, str], optional: Collection[str]) -> Records:
    keys = list(dict.fromkeys([*chosen.values(), *(name.partition(".")[0] for name in chosen.values())]))
    classes = {key: arrow.class_names(path, name) if arrow.is_arrow(path) else [] for key, name in chosen.items()}
    unit, records = read_records(path, keys, "")
    by_number = {}
    is_table = False
    for number, record in records:
        record = _checked(record, f"{path}, {unit} {number}")
        for key, name in chosen.items():
            if key not in optional and name not in record and name.partition(".")[0] not in record:
                raise ValueError(
                    f"{path}, {unit} {number}: it has no {name!r}, but {messages.some(map(repr, record))}."
                )
        while number in by_number:  # the records of a JSON array may share a line
            number += 1
        by_number[number] = {key: _named(_value(record, name), classes[key]) for key, name in chosen.items()}
        is_table = any(isinstance(value, tables.Cell) for value in by_number[number].values())
    return Records(f"{path}, {unit}", by_number, is_table)


def _value(record: dict[str, Any], name: str) -> Any:
    outer, _, inner = name.partition(".")
    if name not in record and isinstance(record.get(outer), dict):
        return record[outer].get(inner)
    return record.get(name)


def _named(value: Any, classes: list[str]) -> Any:
    """The classes for which numbers stand. A set without labels has -1."""
    if classes and isinstance(value, list):
        return [_named(each, classes) for each in value]
    if classes and isinstance(value, int):
        return classes[value] if 0 <= value < len(classes) else None
    return value


def _by_numbers(path: Path, columns: Columns, usual: UsualNames, optional: Collection[str]) -> Records:
    numbers = {key: number for key, number in columns.items() if isinstance(number, int)}
    if missing := [key for key in usual if key not in numbers and (key not in optional or columns.get(key))]:
        raise ValueError(
            f"columns has numbers, as for a table without a header. Give the number of the {missing[0]} too."
        )
    file = TextFile(path, advice=IN_UTF_8)
    if not (table := tables.TableReader.find(file, [str(number) for number in numbers.values()])):
        raise ValueError(
            f"{path} is no table of {max(numbers.values())} columns. It begins with {file.head(80)[:80]!r}."
        )
    rows = {line: dict(zip(numbers, cells, strict=True)) for line, cells in table.rows()}
    if rows and all(cell.strip().lower() in usual[key] for key, cell in rows[min(rows)].items()):
        del rows[min(rows)]  # a header after all
    return Records(f"{path}, line", rows, is_table=True)
