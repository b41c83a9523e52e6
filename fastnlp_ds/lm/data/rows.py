"""Making the rows of all records: on all cores, each cut to the longest length, with a report of what was lost."""

import array
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from fastnlp_ds import forks
from fastnlp_ds.lm.data import records, tools
from fastnlp_ds.lm.data.documents import Chat, Text, Tokens
from fastnlp_ds.lm.data.encoding import Encoded, Encoder
from fastnlp_ds.lm.data.report import CUT, EMPTY, MARKED, TOO_LONG, Summary
from fastnlp_ds.lm.data.sources import Columns, Renamer, Source
from fastnlp_ds.lm.data.writing import Writer, Written

_RECORDS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**19
_BYTES_FOR_A_WORKER = 2**18  # less is not worth a process
_MOST_WORKERS = 32  # that one reader keeps busy
_UNREAD = "have text under {!r} that is left out; if the model needs it, move it into the prompt"
_MIXED = "preference pairs and other records are mixed. Give each kind its own dataset."


@dataclass(frozen=True)
class Settings:
    """All that the rows depend on, beside the data and the tokenizer."""

    max_length: int
    prompts_only: bool
    columns: Columns
    template_kwargs: dict[str, Any]


@dataclass
class _Part:
    """Consecutive records of one source."""

    source: int
    place: str  # what precedes a record's number in an error
    records: list[tuple[int, Any]] = field(default_factory=list)
    prompt_is_chat: bool = False


@dataclass
class _Result:
    """What has become of one record."""

    rows: list[bytes] = field(default_factory=list)  # a pair has its two sides
    sides: int = 0  # or 1 or 2, unless it is empty
    answer: Any = None
    remarks: list[str] = field(default_factory=list)
    num_lost: int = 0
    stop_tokens: set[int] = field(default_factory=set)


def write_rows(
    sources: list[Source], tokenizer: Any, settings: Settings, file: IO[bytes]
) -> tuple["array.array[int]", Summary]:
    """Write the tokens, four bytes each, and return where each row ends. Raises ValueError for a bad record."""
    maker = _RowMaker(tokenizer, settings)
    size = sum(source.path.stat().st_size for source in sources)
    num_workers = min(len(os.sched_getaffinity(0)), size // _BYTES_FOR_A_WORKER, _MOST_WORKERS)
    ends = array.array("q", [0])
    summary = Summary(stop_tokens=maker.stop_tokens_of_prompts())
    parts = _parts(sources, settings.columns)
    with contextlib.closing(forks.in_order(maker, parts, num_workers, advice="Split the longest records.")) as done:
        for part, results in done:
            for (number, _), result in zip(part.records, results, strict=True):
                summary.sides = summary.sides or result.sides
                if result.sides not in (0, summary.sides):
                    raise ValueError(f"{part.place} {number}: {_MIXED}")
                for row in result.rows:
                    ends.append(ends[-1] + file.write(row) // 4)
                summary.note(result.remarks, part.source, number)
                summary.num_lost += result.num_lost
                summary.stop_tokens += sorted(result.stop_tokens.difference(summary.stop_tokens))
                summary.answers += [result.answer] * settings.prompts_only
    return ends, summary


def _parts(sources: list[Source], columns: Columns) -> Iterator[_Part]:
    renamed = Renamer(columns)
    prompt_is_chat = None
    for at, source in enumerate(sources):
        place = f"{source.name}, {source.unit}"
        part = _Part(at, place)
        size = 0
        for number, given in source.read():
            record = renamed(given)
            if prompt_is_chat is None and records.has_string_prompt(record):
                everything = (renamed(each) for other in sources for _, each in other.read())
                prompt_is_chat = any(map(records.is_of_a_chat, filter(records.has_string_prompt, everything)))
            part.prompt_is_chat = bool(prompt_is_chat)
            part.records.append((number, record))
            size += sum(len(v) for v in record.values() if isinstance(v, str)) if isinstance(record, dict) else 0
            if len(part.records) == _RECORDS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
                _check_named_columns(renamed, source, columns, is_last=False)
                yield part
                part = _Part(at, place)
                size = 0
        _check_named_columns(renamed, source, columns, is_last=at == len(sources) - 1)
        yield part


def _check_named_columns(renamed: Renamer, source: Source, columns: Columns, *, is_last: bool) -> None:
    """Raise if no record has a column that the user has named. One that only some records need may come late."""
    needed = {*records.CHAT_KEYS, *records.QUESTION_KEYS, *records.ANSWER_KEYS, "prompt", "text", "chosen", "rejected"}
    missing = [name for key, name in columns.items() if name in renamed.unseen and (is_last or key in needed)]
    if missing and (first := next((each for _, each in source.read() if isinstance(each, dict)), None)) is not None:
        raise ValueError(f"{source.name} has no column {missing[0]!r}. Its first record has {', '.join(first)}.")


class _RowMaker:
    """Turns a part's records into rows."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._limit = settings.max_length
        self._prompts_only = settings.prompts_only
        self._writer = Writer(tokenizer, settings.template_kwargs, prompts_only=settings.prompts_only)
        self._encoder = Encoder(tokenizer, self._writer, prompts_only=settings.prompts_only)

    def stop_tokens_of_prompts(self) -> list[int]:
        """Those with which the answers would end, if the rows are prompts."""
        if not self._prompts_only:
            return []
        writer = Writer(self._tokenizer, self._settings.template_kwargs, prompts_only=False)
        encoder = Encoder(self._tokenizer, writer, prompts_only=False)
        question, answer = ({"role": role, "content": "a"} for role in ("user", "assistant"))
        found = set()
        for document in (Text(None, "a"), Chat([question, answer] * 2), tools.PROBE):
            with contextlib.suppress(ValueError):  # it may have no template, or one without tools
                found |= encoder.stop_tokens(*encoder.encode([writer.write(document)]))
        return sorted(found)

    def __call__(self, part: _Part) -> list[_Result]:
        read = []
        for number, record in part.records:
            with _naming(part, number):
                read.append(self._read(record, part))
        encoded = iter(self._encoder.encode([s for _, sides, _ in read for s in sides if isinstance(s, Written)]))
        for (number, _), (result, sides, is_running_text) in zip(part.records, read, strict=True):
            tokens = [next(encoded) if isinstance(side, Written) else side for side in sides]
            with _naming(part, number):
                if self._prompts_only:
                    result.rows = [self._prompt_row(tokens[0])]
                elif tokens:
                    self._add_rows(result, tokens, is_running_text=is_running_text)
        return [result for result, _, _ in read]

    def _read(self, record: Any, part: _Part) -> tuple[_Result, list[Written | Encoded], bool]:
        """A result without rows yet, the record's sides, and whether it is a text that may be cut anywhere."""
        is_chat = bool((part.prompt_is_chat or self._settings.template_kwargs) and self._tokenizer.chat_template)
        documents = records.documents_of(record, prompt_is_chat=is_chat)
        first = documents[0]
        if not self._prompts_only and first == Text(None, ""):
            return _Result(remarks=[EMPTY]), [], False
        documents = documents[:1] if self._prompts_only else documents
        result = _Result(sides=len(documents))
        is_marked = records.is_marked_unlearnt(record, is_pair=len(documents) == 2)
        if is_marked and not self._prompts_only:
            result.remarks.append(MARKED)
            return result, [], False
        sides = [self._encoder.take(d) if isinstance(d, Tokens) else self._writer.write(d) for d in documents]
        for key in records.unread_keys(record, first):
            if name := self._settings.columns.get(key):
                raise ValueError(f"its form has no place for {name!r} as the {key}. {records.NAME_THE_COLUMNS}")
            result.remarks.append(_UNREAD.format(key))
        result.remarks += dict.fromkeys(each for side in sides if isinstance(side, Written) for each in side.remarks)
        if self._prompts_only and not is_marked:
            result.answer = records.stated_answer(record) or getattr(sides[0], "answer", None)
        is_text = (isinstance(first, Text) and not first.prompt) or (
            isinstance(first, Tokens) and all(first.learnt[1:])
        )
        return result, sides, is_text and len(sides) == 1

    def _prompt_row(self, prompt: Encoded) -> bytes:
        """Dropping a prompt would shift the answers, so a bad one is an error."""
        length = len(prompt.ids)
        if prompt.ends and not prompt.learnt[1:].all():  # given as tokens, with the answer
            length = int(np.flatnonzero(~prompt.learnt[: prompt.ends[-1]])[-1]) + 1
        if not 0 < length <= self._limit:
            raise ValueError(f"a prompt needs from 1 to max_length={self._limit} tokens.")
        return prompt.stored(0, length).tobytes()

    def _add_rows(self, result: _Result, sides: list[Encoded], *, is_running_text: bool) -> None:
        if not all(side.learnt.any() for side in sides):
            result.remarks.append(EMPTY)
            return
        result.stop_tokens = set().union(*map(self._encoder.stop_tokens, sides))
        if is_running_text:
            result.rows = list(self._rows_of_text(sides[0]))
            return
        lengths = [self._length_kept(side) for side in sides]
        if all(side.learnt[:length].any() for side, length in zip(sides, lengths, strict=True)):
            result.rows = [side.stored(0, length).tobytes() for side, length in zip(sides, lengths, strict=True)]
        result.num_lost = sum(len(side.ids) for side in sides) - (sum(lengths) if result.rows else 0)
        if result.num_lost:
            result.remarks.append(CUT if result.rows else TOO_LONG)

    def _length_kept(self, side: Encoded) -> int:
        """A long chat ends with its last answer that fits. If none does, the first is cut, and so has no end."""
        if len(side.ids) <= self._limit:
            return len(side.ids)
        return max((end for end in side.ends if end <= self._limit and side.learnt[:end].any()), default=self._limit)

    def _rows_of_text(self, text: Encoded) -> Iterator[bytes]:
        """Each token is learnt once. A later row begins as a text does, or else with the token before its first."""
        yield text.stored(0, self._limit).tobytes()
        opening = self._encoder.opening[: self._limit - 1]
        room = self._limit - max(len(opening), 1)
        for start in range(self._limit, len(text.ids), room):
            context = np.array(opening or [text.ids[start - 1]], dtype=np.int32)
            yield (~context).tobytes() + text.stored(start, start + room).tobytes()


@contextlib.contextmanager
def _naming(part: _Part, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{part.place} {number}: {error}") from None
