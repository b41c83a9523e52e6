"""Finding the assistant's turns in what a chat template writes, without any help from the template."""

import contextlib
import os
import re
from typing import Any

import jinja2

from fastnlp_ds.lm.records import Chat, Message

Span = tuple[int, int]
_MARK = "\udfff"  # no text holds a lone surrogate
_PROBE_QUESTION: Message = {"role": "user", "content": "?"}
_MARKED_ANSWER: Message = {"role": "assistant", "content": _MARK}


class Template:
    """A tokenizer's chat template. To find a turn, it is written again with a mark in that turn's place."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "it is a chat, and the tokenizer has no chat template. Set tokenizer.chat_template, for instance to "
                "that of the model's instruct version, or give the records as 'prompt' and 'completion' strings."
            )
        self._tokenizer = tokenizer
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()} | {tokenizer.eos_token or _MARK}
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self._token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens))})")
        asked = self._apply([_PROBE_QUESTION])
        prompt = self._apply([_PROBE_QUESTION], prompt=True)
        header = prompt[len(os.path.commonprefix([asked, prompt])) :]
        *before, after = self._apply([_PROBE_QUESTION, _MARKED_ANSWER, _PROBE_QUESTION, _MARKED_ANSWER]).split(_MARK)
        # What the template writes between the prompt for an answer and its content, which the model must learn.
        self._leads = [(header, text.rpartition(header)[2]) for text in before if header.strip() and header in text]
        self._ending = os.path.commonprefix([*before[1:2], after])
        before_eos, eos, _ = self._ending.partition(tokenizer.eos_token or _MARK)
        self._closing = before_eos + eos if eos else _MARK  # it may be several tokens

    def _apply(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt)
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the tokenizer's chat template refuses it: {error}") from None

    def prompt(self, chat: Chat) -> str:
        """The text that the model continues with its last answer."""
        messages = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        return self._apply(messages, chat.tools, prompt=True)

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the places of the turns that are learnt, each with its end-of-turn token."""
        text = self._apply(chat.messages, chat.tools)
        spans = [self._span(chat, number, text) for number in chat.learnt()]
        if spans and spans[-1][1] == len(text) and not self._ending and not self._ends_in_token(text):
            text += self._tokenizer.eos_token or ""  # or the model would not learn to stop
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _ends_in_token(self, text: str) -> bool:
        return any(found.end() == len(text) for found in self._token.finditer(text, max(len(text) - 64, 0)))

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
        so_far = self._apply([*earlier, own], chat.tools).rstrip()
        if own.get("tool_calls") and so_far == self._without_calls(earlier, own, chat.tools):
            raise ValueError("the chat template leaves out tool_calls. Write each call into its message's content.")
        if not text.startswith(so_far):
            if stop is None:
                raise ValueError(f"the chat template hides where message {number + 1} ends. Split the chat there.")
        elif stop is None or not self._token.fullmatch(text, len(so_far), stop):  # or the result may lie within
            start = self._locate_mark([*earlier, _MARKED_ANSWER], chat.tools, text)[0]
            stop = len(so_far)
        return start, stop

    def _without_calls(self, earlier: list[Message], own: Message, tools: Any) -> str | None:
        with contextlib.suppress(ValueError):  # a template may refuse an empty turn
            return self._apply([*earlier, {k: v for k, v in own.items() if k != "tool_calls"}], tools).rstrip()
        return None

    def _locate_mark(self, messages: list[Message], tools: Any, text: str) -> tuple[int, str]:
        """Where the marked turn begins in `text`, and all that follows its end."""
        before, *after = self._apply(messages, tools).split(_MARK)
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
