"""Finding the assistant's turns in what a chat template writes, without any help from the template."""

import contextlib
import difflib
import functools
import itertools
import os
import re
from typing import Any

import jinja2

from fastnlp_ds.lm.data.documents import Chat
from fastnlp_ds.lm.data.tools import ToolFormat
from fastnlp_ds.lm.data.turns import UNLEARNT, Message, Span

_MARK = "\udfff"  # no text holds a lone surrogate
_PROBE_QUESTION: Message = {"role": "user", "content": "?"}
_MARKED_ANSWER: Message = {"role": "assistant", "content": _MARK}
_MARKED_QUESTION: Message = {"role": "user", "content": _MARK}
_OF_OPENING = re.compile("sys|developer|begin.of|start.?of", re.IGNORECASE)
_WITHIN_A_TURN = re.compile("think|reason|thought|tool.?call|^</?tool_response>$", re.IGNORECASE)  # data may have them


class Template:
    """A tokenizer's chat template. To find a turn, it is written again with a mark in that turn's place."""

    def __init__(self, tokenizer: Any, kwargs: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "it is a chat, and the tokenizer has no chat template. Set tokenizer.chat_template, for instance to "
                "that of the model's instruct version, or give the records as 'prompt' and 'completion' strings."
            )
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()} | {tokenizer.eos_token or _MARK}
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self._token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens))})")
        asked = self.apply([_PROBE_QUESTION])
        prompt = self.apply([_PROBE_QUESTION], prompt=True)
        header = prompt[len(os.path.commonprefix([asked, prompt])) :]
        *before, after = self.apply([_PROBE_QUESTION, _MARKED_ANSWER, _PROBE_QUESTION, _MARKED_ANSWER]).split(_MARK)
        # What the template writes between the prompt for an answer and its content, which the model must learn.
        self._leads = [(header, text.rpartition(header)[2]) for text in before if header.strip() and header in text]
        self._ending = os.path.commonprefix([*before[1:2], after])
        before_eos, eos, _ = self._ending.partition(tokenizer.eos_token or _MARK)
        self._closing = before_eos + eos if eos else _MARK  # it may be several tokens

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        """The form in which it takes tools and their calls."""
        return ToolFormat.find(self.apply)

    @functools.cached_property
    def markers(self) -> set[str]:
        """The added tokens with which it marks the turns."""
        turns = [_MARKED_QUESTION, _MARKED_ANSWER] * 2
        opening, *gaps = self.apply(turns).split(_MARK)
        text = "".join(gaps)
        before_question = "".join(gaps[1:2])
        with contextlib.suppress(ValueError):
            opening += self.apply([{"role": "system", "content": _MARK}, *turns])
        text += "".join(filter(_OF_OPENING.search, self._token.findall(opening)))  # its prose may name others
        with contextlib.suppress(ValueError):
            call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"a": "qxvalue"}}]}
            chat = self.tool_format.adapted(Chat([_PROBE_QUESTION, call, {"role": "tool", "content": "qxresult"}]))
            call_text, _, rest = self.apply(chat.messages).partition("qxvalue")
            before_result, result, _ = rest.partition("qxresult")
            if result and before_question not in before_result:  # or a result is just part of a user's turn
                quote = self._token_before(call_text, len(call_text))
                text += before_result.replace(quote, "") if quote else before_result
        return {token for found in self._token.findall(text) if not _WITHIN_A_TURN.search(token := found.lstrip())}

    @functools.cached_property
    def inner_markers(self) -> set[str]:
        """Those that also stand within an answer, as after its reasoning, so that generation must not stop at them."""
        answer = {"role": "assistant", "content": "qxanswer", "reasoning_content": "qxthought", "thinking": "qxthought"}
        with contextlib.suppress(ValueError):
            between = re.findall("qxthought(.*)qxanswer", self.apply([_PROBE_QUESTION, answer]), re.DOTALL)
            return {token.lstrip() for token in self._token.findall("".join(between))}
        return set()

    def apply(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """What the template writes. Raises ValueError if it refuses."""
        own = {"tokenize": False, "add_generation_prompt": prompt} | ({"tools": tools} if tools else {})
        try:
            return str(self._tokenizer.apply_chat_template(messages, **self._kwargs | own))
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the tokenizer's chat template refuses it: {error}") from None

    def prompt(self, chat: Chat) -> str:
        """The text that the model continues with its last answer."""
        messages = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        return self.apply(messages, chat.tools, prompt=True)

    def render(self, chat: Chat) -> tuple[str, list[Span], list[int]]:
        """The text, the places of what is learnt, and where each learnt turn ends, after its end-of-turn token."""
        text = self.apply(chat.messages, chat.tools)
        turns = [self._span(chat, number, text) for number in chat.learnt()]
        is_open = bool(turns) and turns[-1][1] == len(text) and not self._ending
        if is_open and self._token_before(text, len(text)) not in {*self.markers, self._tokenizer.eos_token} - {None}:
            text += self._tokenizer.eos_token or ""  # or the model would not learn to stop
            turns[-1] = turns[-1][0], len(text)
        numbered = zip(chat.learnt(), turns, strict=True)
        spans = [span for number, turn in numbered for span in self._learnt_parts(chat, number, text, turn)]
        return text, spans, [stop for _, stop in turns]

    def _token_before(self, text: str, end: int) -> str | None:
        found = self._token.finditer(text, max(end - 64, 0), end)
        return next((each[0].lstrip() for each in found if each.end() == end), None)

    def _learnt_parts(self, chat: Chat, number: int, text: str, turn: Span) -> list[Span]:
        """A turn's place, without the parts that are marked as not learnt."""
        own = chat.messages[number]
        results = self._results_within(chat, number, text, turn) if own.get("tool_calls") and own["content"] else None
        if UNLEARNT not in own and not results:
            return [turn]
        unlearnt = own.get(UNLEARNT, {})
        learnt = set(range(*turn))
        keys = [key for key in ("reasoning_content", "content") if own.get(key)]
        places = {key: self._places_of(chat, number, key, text[: turn[1]], turn[0]) for key in keys}
        if "tool_calls" in unlearnt:
            learnt = {place for each in places.values() for place in each.values()}
        for key in keys:
            for span in unlearnt.get(key, ()):
                if written := [places[key][at] for at in range(*span) if at in places[key]]:
                    learnt -= set(range(min(written), max(written) + 1))
        learnt -= set(results or ())
        starts = sorted(at for at in learnt if at - 1 not in learnt)
        stops = sorted(at + 1 for at in learnt if at + 1 not in learnt)
        return list(zip(starts, stops, strict=True))

    def _results_within(self, chat: Chat, number: int, text: str, turn: Span) -> range | None:
        """Where a template has put the results of a turn's calls, if that is before the turn's own text."""
        earlier, later = chat.messages[: number + 1], chat.messages[number + 1 :]
        results = list(itertools.takewhile(lambda message: message["role"] in ("tool", "ipython"), later))
        marked = [each | {"content": _MARK} for each in results]
        pieces = self.apply([*earlier, *marked, *later[len(results) :]], chat.tools).split(_MARK)
        before, after = pieces[0], pieces[-1]
        if len(pieces) == 1 or len(before) >= turn[1]:
            return None
        opened = [
            each.end() for each in self._token.finditer(text, turn[0], len(before)) if each[0].lstrip() in self.markers
        ]
        own = text.find(earlier[-1]["content"].strip(), len(text) - len(after), turn[1])
        return range(opened[-1] if opened else len(before), turn[1] if own < 0 else own)

    def _places_of(self, chat: Chat, number: int, key: str, text: str, start: int) -> dict[int, int]:
        """For each character of a message's field that the template writes, its place in the text."""
        messages = list(chat.messages)
        value = messages[number][key]
        messages[number] = messages[number] | {key: _MARK}
        before, mark, _ = self.apply(messages, chat.tools).partition(_MARK)
        if not mark:
            return {}
        start = len(before) if text.startswith(before) else start
        for written in (value, value.lstrip(), value.strip()):
            if text.startswith(written, start):
                first = value.index(written)
                return {first + at: start + at for at in range(len(written))}
        blocks = difflib.SequenceMatcher(None, value, text[start:], autojunk=False).get_matching_blocks()
        return {block.a + at: start + block.b + at for block in blocks for at in range(block.size)}

    def _span(self, chat: Chat, number: int, text: str) -> Span:
        earlier = chat.messages[:number]
        own = chat.messages[number]
        later = chat.messages[number + 1 :]
        start = 0
        stop = None
        with contextlib.suppress(ValueError):  # what follows may depend on this turn, as a tool's result on its call
            start, rest = self._locate_mark([*earlier, _MARKED_ANSWER, *later], chat.tools, text)
            stop = len(text) - len(rest) if text.endswith(rest) else None
        if stop is not None and not own.get("tool_calls"):
            return start, stop
        so_far = self.apply([*earlier, own], chat.tools).rstrip()
        if not text.startswith(so_far):
            if stop is None:
                return self._span_of_moved_call(chat, number, text, so_far)
        elif stop is None or not self._token.fullmatch(text, len(so_far), stop):  # or the result may lie within
            start = self._locate_mark([*earlier, _MARKED_ANSWER], chat.tools, text)[0]
            stop = len(so_far)
        return start, stop

    def _span_of_moved_call(self, chat: Chat, number: int, text: str, so_far: str) -> Span:
        """For a template that moves the tools, or drops a call's reasoning, once more turns follow."""
        messages = list(chat.messages)
        prompt = self.apply(messages[:number], chat.tools, prompt=True)
        if (calls := messages[number].get("tool_calls")) and so_far.startswith(prompt):
            bare = self.apply(
                [*messages[:number], {"role": "assistant", "content": "", "tool_calls": calls}], chat.tools
            )
            first = calls[0].get("function", calls[0]) | {"name": _MARK}
            marked = calls[0] | {"function": first} if "function" in calls[0] else first
            messages[number] = messages[number] | {"tool_calls": [marked, *calls[1:]]}
            within = self.apply(messages, chat.tools).find(_MARK)
            for own in (so_far.removeprefix(prompt), bare.rstrip().removeprefix(prompt)):
                if 0 <= (start := text.rfind(own, 0, within + len(own))) <= within:
                    return start, start + len(own)
        raise ValueError(f"the chat template hides where message {number + 1} ends. Split the chat there.")

    def _locate_mark(self, messages: list[Message], tools: Any, text: str) -> tuple[int, str]:
        """Where the marked turn begins in `text`, and all that follows its end."""
        before, *after = self.apply(messages, tools).split(_MARK)
        if len(after) != 1:
            raise ValueError("the chat template does not write each of the assistant's turns once.")
        lead = max((len(lead) for header, lead in self._leads if before.endswith(header + lead)), default=0)
        start = len(before) - lead
        if not text.startswith(before[:start]):
            start = len(os.path.commonprefix([before, text]))
        if after[0].startswith(self._closing):
            return start, after[0].removeprefix(self._closing)
        token = self._token.match(after[0])
        return start, after[0][token.end() :] if token else after[0].removeprefix(self._ending)
