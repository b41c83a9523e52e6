"""Documents as text, with the places that are learnt. A token that marks turns stays text where a record spells it."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from fastnlp_ds.lm.data import tools
from fastnlp_ds.lm.data.documents import Chat, Segments, Text
from fastnlp_ds.lm.data.template import Template
from fastnlp_ds.lm.data.turns import Span

_SURROGATE = re.compile("[\ud800-\udfff]")
_ANSWER_KEYS = ("content", "reasoning_content", "reasoning", "thinking")
_ABRIDGED = "lose part of an answer, such as its reasoning, in the chat template; to learn it, set one that keeps it"
_LEFT_OUT = "lose a {} message in the chat template; move its text into the first question"
_SPELT = (
    "spell a special token that marks turns, which stays text; give a chat as messages, not as its template writes it"
)


@dataclass(frozen=True)
class Written:
    """A document's text, in which a marker that was only spelt has a surrogate for its first character."""

    text: str
    spans: list[Span]  # what is learnt
    is_bare: bool = False  # whether it lacks the tokens that begin and end a text
    ends: list[int] = field(default_factory=list)  # of the learnt turns
    answer: str | None = None  # to a prompt
    remarks: list[str] = field(default_factory=list)


class Writer:
    """Writes documents out. With `prompts_only`, it stops before the last answer.

    :param template_kwargs: for the chat template, unless a record has its own.
    :ivar markers: the tokens that mark turns, or a text's beginning and end.
    :ivar possible_ends: those of them at which generation may stop, if an answer ends with one.
    """

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any], *, prompts_only: bool) -> None:
        self._tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs)
        self._tools = self._template_kwargs.pop("tools", None)
        self._prompts_only = prompts_only
        self._template_for = functools.lru_cache(64)(lambda kwargs: Template(tokenizer, json.loads(kwargs)))
        self.markers = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        self.possible_ends = set(self.markers)
        with contextlib.suppress(ValueError):  # which the first chat will raise
            self.markers |= self.template({}).markers
            self.possible_ends |= self.markers - self.template({}).inner_markers
        self._marker = any_of(self.markers)
        self._escapes = {first: chr(0xD800 + at) for at, first in enumerate({name[0] for name in self.markers})}
        self._unescapes = {ord(hidden): first for first, hidden in self._escapes.items()}

    def template(self, kwargs: dict[str, Any]) -> Template:
        """The chat template with a record's own settings."""
        return self._template_for(json.dumps(self._template_kwargs | self._escaped(kwargs)))

    def unescaped(self, text: str) -> str:
        """A written text as the model reads it."""
        return text.translate(self._unescapes) if _SURROGATE.search(text) else text

    def write(self, document: Chat | Text | Segments) -> Written:
        """The text of a document. Raises ValueError if it cannot be written."""
        if isinstance(document, Segments):
            return self._write_segments(document)
        written = self._write_text(document) if isinstance(document, Text) else self._write_chat(document)
        return replace(written, remarks=[*written.remarks, _SPELT]) if _SURROGATE.search(written.text) else written

    def _write_text(self, text: Text) -> Written:
        start = len(text.prompt or "")
        whole = self._escaped((text.prompt or "") + text.completion)
        if not self._prompts_only:
            return Written(whole, [(start, len(whole))] if text.completion else [], True)
        if text.prompt is None:
            return Written(whole, [], True)
        return Written(whole[:start], [], True, answer=text.completion or None)

    def _write_segments(self, segments: Segments) -> Written:
        text = "".join(piece for piece, _ in segments.pieces)
        _refuse_surrogates(text)
        places = pairwise(accumulate((len(piece) for piece, _ in segments.pieces), initial=0))
        spans = [span for span, (_, is_learnt) in zip(places, segments.pieces, strict=True) if is_learnt]
        if self._prompts_only:
            start, stop = spans[-1] if spans else (len(text), len(text))
            return Written(text[:start], [], answer=self._marker.sub("", text[start:stop]) or None)
        return Written(text, spans, ends=[stop for _, stop in spans])

    def _write_chat(self, given: Chat) -> Written:
        template = self.template(given.template_kwargs)
        chat = given = replace(given, tools=given.tools or self._tools)
        if tools.has_tools(given):
            chat = template.tool_format.adapted(given)
        chat = replace(chat, messages=self._escaped(chat.messages), tools=self._escaped(chat.tools))
        if self._prompts_only:
            written = Written(template.prompt(chat), [], answer=self._last_answer(template, chat))
        else:
            text, spans, ends = template.render(chat)
            parts = (chat.messages[number].get(key) for number in chat.learnt() for key in _ANSWER_KEYS)
            is_abridged = any(isinstance(part, str) and not _contains(text, part) for part in parts)
            written = Written(text, spans, ends=ends, remarks=[_ABRIDGED] * is_abridged)
        if tools.has_tools(given):
            tools.check_written(given, template.apply, template.tool_format)
        instructions = (each for each in chat.messages if each["role"] in ("system", "developer"))
        lost = {each["role"] for each in instructions if not _contains(written.text, each["content"])}
        written.remarks.extend(_LEFT_OUT.format(role) for role in sorted(lost))
        return written

    def _last_answer(self, template: Template, chat: Chat) -> str | None:
        """Its content, or if it calls tools, what the model should write for it before the end of its turn."""
        *earlier, last = chat.messages
        if last["role"] != "assistant":
            return None
        if not last.get("tool_calls"):
            return self.unescaped(last["content"])
        plain = {key: last[key] for key in ("role", "content", "tool_calls")}
        text, ((start, stop),), _ = template.render(replace(chat, messages=[*earlier, plain], first=len(earlier)))
        return self.unescaped(re.sub(rf"(?:{self._marker.pattern})$", "", text[start:stop]))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            _refuse_surrogates(value)
            return self._marker.sub(lambda found: self._escapes[found[0][0]] + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [self._escaped(each) for each in value] if isinstance(value, list) else value


def any_of(tokens: set[str]) -> re.Pattern[str]:
    """A pattern that finds these tokens, and of two that begin alike the longer."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _refuse_surrogates(text: str) -> None:
    if broken := _SURROGATE.search(text):
        raise ValueError(f"the escape \\u{ord(broken[0]):04x} is half a character. Remove it.")


def _contains(text: str, part: str) -> bool:
    """Whether the text has the part, with any whitespace. The first test is the cheap one, and nearly always holds."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())
