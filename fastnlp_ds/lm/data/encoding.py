"""Written documents as tokens, each known to be learnt or not."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fastnlp_ds.lm.data.documents import Tokens
from fastnlp_ds.lm.data.turns import Span
from fastnlp_ds.lm.data.writing import Writer, Written, any_of

_ANCHOR = "<fastnlp_ds:anchor>"
_ADD_NOTHING = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


@dataclass(frozen=True)
class Encoded:
    """A document's tokens."""

    ids: np.ndarray[Any, Any]
    learnt: np.ndarray[Any, Any]
    ends: list[int]  # how many tokens there are up to the end of each learnt turn

    def stored(self, start: int, stop: int) -> np.ndarray[Any, Any]:
        """Some of the ids, with the bits inverted of those that are not learnt."""
        return np.where(self.learnt[start:stop], self.ids[start:stop], ~self.ids[start:stop])


class Encoder:
    """Tokenizes what a writer has written.

    :ivar opening: the tokens with which a text begins, such as the beginning-of-text token.
    """

    def __init__(self, tokenizer: Any, writer: Writer, *, prompts_only: bool) -> None:
        self._tokenizer = tokenizer
        self._writer = writer
        self._num_tokens = len(tokenizer)
        names = {str(token) for token in tokenizer.added_tokens_decoder.values()} | {*tokenizer.all_special_tokens}
        self._added_ids = {name: tokenizer.convert_tokens_to_ids(name) for name in names}
        self._added = any_of(names)
        self._marker = any_of(writer.markers)
        self._marker_ids = {self._added_ids[name] for name in writer.markers}
        self._possible_ends = {self._added_ids[name] for name in writer.possible_ends}
        self._line_break = tokenizer("\n", **_ADD_NOTHING)["input_ids"][-1:]
        framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
        self.opening: list[int] = framed[: framed.index(bare[0])] if bare else []
        self._closing = [] if prompts_only or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def take(self, tokens: Tokens) -> Encoded:
        """Tokens that a record has given. Each run of learnt ones counts as a turn."""
        if wrong := [each for each in tokens.ids if not 0 <= each < self._num_tokens]:
            raise ValueError(f"the tokenizer has no token {wrong[0]}. Tokenize the data with this one.")
        learnt = np.array(tokens.learnt, dtype=bool)
        learnt[:1] = False
        ends = np.flatnonzero(learnt & ~np.r_[learnt[1:], False][: len(learnt)]) + 1
        return Encoded(np.array(tokens.ids, dtype=np.int32), learnt, ends.tolist())

    def encode(self, documents: Sequence[Written]) -> list[Encoded]:
        """Tokenize documents, many at once for the tokenizer's threads."""
        texts = [self._writer.unescaped(each.text) for each in documents]
        if self._tokenizer.is_fast and texts:
            found = self._tokenizer(texts, return_offsets_mapping=True, split_special_tokens=False, **_ADD_NOTHING)
            tokens = map(self._retokenize_spelt, documents, texts, found["input_ids"], found["offset_mapping"])
        else:
            tokens = map(self._tokenize_in_pieces, documents, texts)
        return [self._labelled(document, *each) for document, each in zip(documents, tokens, strict=True)]

    def stop_tokens(self, document: Encoded) -> set[int]:
        """The markers with which a document's learnt turns end, or the document itself."""
        ends = document.ends or [len(document.ids)] * bool(document.learnt[-1:].any())
        last = (document.ids[max(end - 2, 0) : end].tolist() for end in ends)
        found = {ids[0] if ids[-1] in self._line_break else ids[-1] for ids in last}  # a record may learn one after it
        return found & self._possible_ends

    def _labelled(self, document: Written, ids: list[int], offsets: list[Span]) -> Encoded:
        starts, stops = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        learnt = np.zeros(len(ids), dtype=bool)
        for start, stop in document.spans:  # the offsets of a token that is a space may have been trimmed to nothing
            learnt |= (stops > start) & ((starts < stop) | (stops == stop))
        ends = [int(((starts < end) | (stops == end)).sum()) for end in document.ends]
        if document.is_bare:
            ids = self.opening + ids + self._closing
            learnt = np.r_[[False] * len(self.opening), learnt, [bool(document.spans)] * len(self._closing)]
        learnt[:1] = False
        return Encoded(np.array(ids, dtype=np.int32), learnt.astype(bool), ends)

    def _retokenize_spelt(
        self, document: Written, text: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Tokenize again, with its markers as plain text, each stretch between the template's that spells one."""
        if text == document.text:
            return ids, offsets
        marked = (at for at, token in enumerate(ids) if token in self._marker_ids)
        real = [at for at in marked if self._marker.search(document.text, *offsets[at])]
        for left, right in reversed(list(pairwise([-1, *real, len(ids)]))):
            start = offsets[left][1] if left >= 0 else 0
            stop = offsets[right][0] if right < len(ids) else len(text)
            if text[start:stop] != document.text[start:stop]:
                anchor = _ANCHOR if left >= 0 else ""  # many tokenizers put a space before a text's first word
                found = self._without_markers.encode(anchor + text[start:stop], add_special_tokens=False)
                shift = start - len(anchor)
                first = int(left >= 0)
                ids[left + 1 : right] = found.ids[first:]
                offsets[left + 1 : right] = [(a + shift, b + shift) for a, b in found.offsets[first:]]
        return ids, offsets

    @functools.cached_property
    def _without_markers(self) -> Any:
        """A tokenizer that knows every added token but the markers."""
        from tokenizers import AddedToken, Tokenizer

        definition = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["special"] = token["content"] in self._writer.markers
        tokenizer = Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
        tokenizer.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        tokenizer.encode_special_tokens = True  # as text, that is
        return tokenizer

    def _tokenize_in_pieces(self, document: Written, text: str) -> tuple[list[int], list[Span]]:
        """For a tokenizer that tells no offsets: the text is cut wherever a turn or an added token begins or ends."""
        real = {found.span() for found in self._added.finditer(document.text)}
        ids = list[int]()
        offsets = list[Span]()
        edges = {0, len(text), *document.ends, *(edge for each in (*real, *document.spans) for edge in each)}
        for span in pairwise(sorted(edges)):
            piece = text[span[0] : span[1]]
            if span in real:
                ids.append(self._added_ids[piece])
            else:
                ids += self._tokenizer(piece, split_special_tokens=True, **_ADD_NOTHING)["input_ids"]
            offsets += [span] * (len(ids) - len(offsets))
        return ids, offsets
