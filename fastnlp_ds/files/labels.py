"""Texts with class labels, as spreadsheets have them: with rows of totals, and one label spelt in several ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from fastnlp_ds import messages
from fastnlp_ds.files.tables import read_table
from fastnlp_ds.files.text import Location

TEXT_COLUMNS = ("text", "sentence", "content", "review", "question", "query", "utterance", "文本", "句子", "内容")
LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "标签", "类别")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_NO_LABEL = re.compile(r"|NaN|#N/A|#[A-Z/0]+[!?]")
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?( rows| count)?|sum|count|average|mean|[合总小共]计|总数|汇总|平均值?)[\W\d]*(rows|条)?",
    re.IGNORECASE,
)

Labelled = dict[int, tuple[str, str]]
"""Each row's text and label, by its line."""


def read_labelled(
    paths: Iterable[Location],
    encoding: str | None = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
) -> list[list[tuple[str, str]]]:
    """The (text, label) pairs of each CSV or TSV file, without rows of totals, and with labels spelt alike in all.

    :param encoding: of a file without a byte order mark (default: UTF-8).
    :param text_column: its name, or its number from "1". By default it has a usual name, as `label_column` has.
    """
    tables = []
    for path in paths:
        cells = read_table(path, [text_column or TEXT_COLUMNS, label_column or LABEL_COLUMNS], encoding)
        rows = {line: (_clean(text), clean_label(label)) for line, (text, label) in cells}
        if not any(text for text, _ in rows.values()):
            raise ValueError(f"{path} has a header, and no text under {text_column or 'text'!r}.")
        text, label = rows[min(rows)]
        if text.lower() in TEXT_COLUMNS and label.lower() in LABEL_COLUMNS:
            del rows[min(rows)]  # the header, when the columns were given by number
        rows = without_totals(path, rows)
        check_labels(f"{path}, line", rows)
        name_lone_labels(f"{path}", rows)
        tables.append(list(rows.values()))
    spelling = one_spelling(label for table in tables for _, label in table)
    return [[(text, spelling[label]) for text, label in table] for table in tables]


def _clean(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").split())


def clean_label(cell: str) -> str:
    """A label without stray spaces, and without the zeros that a spreadsheet adds to a whole number."""
    return re.sub(r"^([-+]?\d+)(\.0+|,00?)$", r"\1", _clean(cell))


def check_labels(where: str, rows: Labelled) -> None:
    """Raise if a row has no label. The error puts the row's number after `where`."""
    for line, (text, label) in rows.items():
        if _NO_LABEL.fullmatch(label):
            raise ValueError(f"{where} {line}: {text[:40]!r} has no label. Add one, or delete the row.")


def name_lone_labels(name: str, rows: Labelled) -> None:
    """Name the labels that have only one row, since those are often slips."""
    counts = Counter(label for _, label in rows.values())
    if lone := [f"{label!r} (line {line})" for line, (_, label) in rows.items() if counts[label] == 1]:
        messages.info(f"{name}: {len(lone)} of {len(counts)} labels have only one row. Check {', '.join(lone[-5:])}.")


def without_totals(path: Location, rows: Labelled) -> Labelled:
    """The rows but for those that sum up others, whose label is one that no ordinary row has."""

    def is_ordinary(text: str, label: str) -> bool:
        has_words = text and not NUMBER.fullmatch(text)
        return not _TOTAL.fullmatch(text) and bool(has_words or (text and not _TOTAL.fullmatch(label)))

    ordinary = {line: label for line, (text, label) in rows.items() if is_ordinary(text, label)}
    last = max(rows, default=0)
    others = [label for line, (_, label) in rows.items() if line != last]
    if last in ordinary and (_counts_up(ordinary[last], others) or _TOTAL.match(rows[last][0])):
        del ordinary[last]
    classes = set(ordinary.values())
    kept = {}
    for line, (text, label) in rows.items():
        if label not in classes and (not (label and text) or _TOTAL.fullmatch(label) or re.search(r"\d", label)):
            messages.warn(
                f"{path}, line {line}: {f'{text} {label}'.strip()!r} is left out as a row of totals or units."
            )
        else:
            kept[line] = text, label
    return kept


def _counts_up(label: str, others: list[str]) -> bool:
    """Whether a label is the count or the sum of the others, and lies well beyond them."""
    numbers = [Decimal(other) for other in others if NUMBER.fullmatch(other)]
    is_beyond = bool(NUMBER.fullmatch(label)) and Decimal(label) > max(numbers, default=0) + 1
    return is_beyond and Decimal(label) in (len(others), sum(numbers))


def one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """The commonest spelling of each label. Labels that differ only in case or width, or as 01 and 1 do, are one."""
    commonest: dict[str | Decimal, str] = {}
    chosen = {}
    for label, _ in Counter(labels).most_common():
        plain = unicodedata.normalize("NFKC", label)
        key: str | Decimal = plain.casefold() if len(plain) > 1 else plain
        if NUMBER.fullmatch(plain):
            key = Decimal(plain)
        chosen[label] = commonest.setdefault(key, label)
        if chosen[label] != label:
            if isinstance(key, Decimal) and key % 1:
                raise ValueError(
                    f"The labels {label} and {chosen[label]} are one number. Spell them alike, or rename one."
                )
            messages.info(f"The label {label!r} is read as {chosen[label]!r}.")
    return chosen
