"""Chats and texts as tokens, each known to be learnt or not. Text that spells a special token stays text."""

import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from fastnlp_ds.lm.records import Chat, Text
from fastnlp_ds.lm.template import Span, Template

LabelledTokens = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]
"""Ids, and for each whether it is learnt."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_ANCHOR = "<fastnlp_ds:anchor>"
_ANSWER_KEYS = ("content", "reasoning_content", "reasoning", "thinking")
_ADD_NOTHING = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


@dataclass(frozen=True)
class Written:
    """A document's text, in which a special token that was only spelt has a surrogate for its first character."""

    text: str
    spans: list[Span]
    is_chat: bool
    is_abridged: bool = False  # whether the chat template left out part of an answer

    @property
    def spells_special_token(self) -> bool:
        return bool(_SURROGATE.search(self.text))


class RecordTokenizer:
    """Writes documents out and tokenizes them. With `prompts_only`, it stops before the last answer."""

    def __init__(self, tokenizer: Any, *, prompts_only: bool) -> None:
        self._tokenizer = tokenizer
        self._prompts_only = prompts_only
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = sorted(special | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special_ids = dict(zip(names, tokenizer.convert_tokens_to_ids(names), strict=True))
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._escapes = {first: chr(0xD800 + at) for at, first in enumerate({name[0] for name in names})}
        self._unescapes = {ord(hidden): first for first, hidden in self._escapes.items()}
        framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
        self._opening = framed[: framed.index(bare[0])] if bare else []  # such as the beginning-of-text token

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    def write(self, document: Chat | Text) -> Written:
        """The text of a document. Raises ValueError if it cannot be written."""
        if isinstance(document, Text):
            start = len(document.prompt or "")
            whole = self._escaped((document.prompt or "") + document.completion)
            if self._prompts_only:
                return Written(whole if document.prompt is None else whole[:start], [], False)
            return Written(whole, [(start, len(whole))] if document.completion else [], False)
        chat = replace(document, messages=self._escaped(document.messages), tools=self._escaped(document.tools))
        if self._prompts_only:
            return Written(self._template.prompt(chat), [], True)
        text, spans = self._template.render(chat)
        parts = (chat.messages[number].get(key) for number in chat.learnt() for key in _ANSWER_KEYS)
        is_abridged = any(isinstance(part, str) and not _contains(text, part) for part in parts)
        return Written(text, spans, True, is_abridged)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            if broken := _SURROGATE.search(value):
                raise ValueError(f"the escape \\u{ord(broken[0]):04x} is half a character. Remove it.")
            return self._special.sub(lambda found: self._escapes[found[0][0]] + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [self._escaped(each) for each in value] if isinstance(value, list) else value

    def encode(self, documents: Sequence[Written]) -> list[LabelledTokens]:
        """Tokenize documents, many at once for the tokenizer's threads."""
        texts = [each.text.translate(self._unescapes) if each.spells_special_token else each.text for each in documents]
        if self._tokenizer.is_fast:
            found = self._tokenizer(texts, return_offsets_mapping=True, split_special_tokens=False, **_ADD_NOTHING)
            tokens = map(self._retokenize_spelt, documents, texts, found["input_ids"], found["offset_mapping"])
        else:
            tokens = map(self._tokenize_in_pieces, documents, texts)
        return [self._labelled(document, *each) for document, each in zip(documents, tokens, strict=True)]

    def _labelled(self, document: Written, ids: list[int], offsets: list[Span]) -> LabelledTokens:
        starts, stops = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        learnt = np.zeros(len(ids), dtype=bool)
        for start, stop in document.spans:  # the offsets of a token that is a space may have been trimmed to nothing
            learnt |= (stops > start) & ((starts < stop) | (stops == stop))
        if not document.is_chat:
            end = self._tokenizer.eos_token_id
            closing = [] if self._prompts_only or end is None else [end]
            ids = self._opening + ids + closing
            learnt = np.r_[[False] * len(self._opening), learnt, [bool(document.spans)] * len(closing)].astype(bool)
        learnt[:1] = False
        return np.array(ids, dtype=np.int32), learnt

    def _retokenize_spelt(
        self, document: Written, text: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Tokenize again, as plain text, each stretch between the template's special tokens that spells one."""
        if text == document.text:
            return ids, offsets
        special = set(self._special_ids.values())
        real = [
            at for at, (a, b) in enumerate(offsets) if ids[at] in special and self._special.search(document.text, a, b)
        ]
        for left, right in reversed(list(pairwise([-1, *real, len(ids)]))):
            start = offsets[left][1] if left >= 0 else 0
            stop = offsets[right][0] if right < len(ids) else len(text)
            if text[start:stop] != document.text[start:stop]:
                anchor = _ANCHOR if left >= 0 else ""  # many tokenizers put a space before a text's first word
                found = self._tokenizer_with_anchor(
                    anchor + text[start:stop], return_offsets_mapping=True, split_special_tokens=True, **_ADD_NOTHING
                )
                shift = start - len(anchor)
                first = int(left >= 0)
                ids[left + 1 : right] = found["input_ids"][first:]
                offsets[left + 1 : right] = [(a + shift, b + shift) for a, b in found["offset_mapping"][first:]]
        return ids, offsets

    @functools.cached_property
    def _tokenizer_with_anchor(self) -> Any:
        from tokenizers import AddedToken

        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        return tokenizer

    def _tokenize_in_pieces(self, document: Written, text: str) -> tuple[list[int], list[Span]]:
        """For a tokenizer that tells no offsets: the text is cut wherever a turn or a special token begins or ends."""
        real = {found.span() for found in self._special.finditer(document.text)}
        ids = list[int]()
        offsets = list[Span]()
        for span in pairwise(sorted({0, len(text), *(edge for each in (*real, *document.spans) for edge in each)})):
            piece = text[span[0] : span[1]]
            if span in real:
                ids.append(self._special_ids[piece])
            else:
                ids += self._tokenizer(piece, split_special_tokens=True, **_ADD_NOTHING)["input_ids"]
            offsets += [span] * (len(ids) - len(offsets))
        return ids, offsets


def _contains(text: str, part: str) -> bool:
    """Whether the text has the part, with any whitespace. The first test is the cheap one, and nearly always holds."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())
