"""Text to token ids, with the place at which each token starts and whether it starts a word."""

import json
import re
from array import array
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_LINES = re.compile(r"\n|[^\n]+")
_AT_SPACES = re.compile(r"\n|[^\n]\S*(?:(?! \S)[^\S\n]+\S*)*")
_AT_SPACES_AND_HANZI = re.compile(r"[\n\u4e00-\u9fff]|[^\n][^ \n\u4e00-\u9fff]*")
_LOCAL_NORMALIZERS = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Precompiled"}
_PROBE = "Don't stop,  e\u0301tude\t3.14 <s> [MASK] 北京天安门 ok。x\u200b y\n第二行 the End."
_CHECKED_CHARACTERS = 2000
_CACHED_TOKENS = 400_000
_SPACES = [code for code in range(0x3001) if chr(code).isspace()]


@dataclass(frozen=True)
class Tokens:
    """Token ids, the place of each in its text, and whether it starts a word."""

    ids: NDArray[np.int32]
    places: NDArray[np.int64]
    starts_word: NDArray[np.bool_]


class CachingTokenizer:
    """Tokenizes text line by line, from a cache of the lines' pieces where the tokenizer allows."""

    def __init__(self, definition: str) -> None:
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = True
        parts = json.loads(definition)
        self._has_word_mark = np.zeros(max(self._tokenizer.get_vocab().values()) + 1, dtype=bool)
        self._has_word_mark[[i for token, i in self._tokenizer.get_vocab().items() if token.startswith("▁")]] = True
        self._has_word_mark &= parts["model"]["type"] != "WordPiece"
        self._pattern = _safe_pattern(parts)
        self._cache = _PieceCache(self._tokenizer)
        if not self._cache_is_exact(_PROBE):
            self._pattern = _LINES

    @property
    def is_fast(self) -> bool:
        """Whether lines are cut into pieces for the cache."""
        return self._pattern is not _LINES

    def encode(self, text: str) -> Tokens:
        """Tokenize a text, through the cache if that gives the same tokens at its start."""
        if self.is_fast and not self._cache_is_exact(text[:_CHECKED_CHARACTERS]):
            return self.encode_plainly(text)
        if self._cache.num_tokens > _CACHED_TOKENS:
            self._cache = _PieceCache(self._tokenizer)
        return self._with_word_starts(text, self._cache.encode(self._pattern.findall(text)))

    def encode_plainly(self, text: str) -> Tokens:
        """Tokenize each line whole."""
        return self._with_word_starts(text, _PieceCache(self._tokenizer).encode(_LINES.findall(text)))

    def _cache_is_exact(self, text: str) -> bool:
        """Whether the text's pieces give the same tokens as its whole lines."""
        fast = self._cache.encode(self._pattern.findall(text))
        plain = _PieceCache(self._tokenizer).encode(_LINES.findall(text))
        return np.array_equal(fast.ids, plain.ids) and np.array_equal(fast.starts_word, plain.starts_word)

    def _with_word_starts(self, text: str, tokens: Tokens) -> Tokens:
        """Next to a Chinese character jieba says where words start, and elsewhere the tokenizer does."""
        codes = np.frombuffer(f"{text}\n".encode("utf-32-le"), dtype=np.uint32)  # so that place -1 is a line break too
        space = np.isin(codes, _SPACES, kind="table")
        places = tokens.places + (space[tokens.places] & (codes[tokens.places] != ord("\n")))
        starts = tokens.starts_word | self._has_word_mark[tokens.ids]
        hanzi = ((codes >= 0x3400) & (codes <= 0x9FFF)) | ((codes >= 0xF900) & (codes <= 0xFAFF))
        hanzi |= (codes >= 0x20000) & (codes <= 0x3FFFF)
        if hanzi.any():
            breaks = np.zeros(len(codes), dtype=bool)
            breaks[_jieba_ends(text, codes, hanzi)] = True
            moved = np.diff(places, prepend=-1) > 0  # several tokens may share one character
            by_jieba = (hanzi[places] | hanzi[places - 1]) & ~space[places - 1]
            starts = np.where(by_jieba, breaks[places] & moved, starts)
        return Tokens(tokens.ids, places, starts)


def _jieba_ends(text: str, codes: NDArray[np.uint32], hanzi: NDArray[np.bool_]) -> NDArray[np.int64]:
    import rjieba

    ends = np.flatnonzero(codes == ord("\n"))
    firsts = np.concatenate([[0], ends[:-1] + 1])
    wanted = np.logical_or.reduceat(hanzi, firsts)
    lengths: list[int] = []
    done = 0
    for first, end in zip(firsts[wanted].tolist(), ends[wanted].tolist(), strict=True):
        lengths.append(first - done)
        lengths += map(len, rjieba.cut(text[first:end]))
        done = end
    return np.cumsum(lengths)


def _safe_pattern(parts: dict[str, Any]) -> re.Pattern[str]:
    """The finest way to cut a line that, by the tokenizer's construction, changes none of its tokens."""
    normalizers = _steps(parts["normalizer"], "normalizers")
    splitters = _steps(parts["pre_tokenizer"], "pretokenizers")
    if not splitters or any(not added["special"] for added in parts["added_tokens"]):
        return _LINES
    kinds = [step["type"] for step in normalizers]
    first = splitters[0]
    if first["type"] == "ByteLevel" and first["use_regex"] and not normalizers:
        return _AT_SPACES
    if first["type"] not in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit") or set(kinds) - _LOCAL_NORMALIZERS:
        return _LINES
    if kinds == ["BertNormalizer"] and normalizers[0]["handle_chinese_chars"]:
        return _AT_SPACES_AND_HANZI
    return _AT_SPACES


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part[key] if part["type"] == "Sequence" else [part]


class _PieceCache:
    """The tokens of every piece so far, end to end."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._numbers = {"\n": 0}
        self._lengths = array("i", [1])
        self._ends = array("i", [0, 0])
        self._ids = array("i")
        self._places = array("i")
        self._words = array("i")

    @property
    def num_tokens(self) -> int:
        return len(self._ids) + len(self._lengths)

    def encode(self, pieces: list[str]) -> Tokens:
        new = list(set(pieces).difference(self._numbers))
        for start in range(0, len(new), 256):  # an Encoding takes some hundred bytes a token
            batch = new[start : start + 256]
            encodings = self._tokenizer.encode_batch(batch, add_special_tokens=False)
            for piece, encoding in zip(batch, encodings, strict=True):
                self._numbers[piece] = len(self._lengths)
                self._lengths.append(len(piece))
                self._ids.extend(encoding.ids)
                self._places.extend([offsets[0] for offsets in encoding.offsets])
                self._words.extend(cast("list[int]", encoding.word_ids))
                self._ends.append(len(self._ids))
        numbers = np.fromiter(map(self._numbers.__getitem__, pieces), dtype=np.int32, count=len(pieces))
        lengths = np.asarray(self._lengths)[numbers].astype(np.int64)
        ends = np.asarray(self._ends)
        counts = ends[numbers + 1] - ends[numbers]
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        cached = np.repeat(ends[numbers], counts) + within
        return Tokens(
            ids=np.asarray(self._ids)[cached],
            places=np.repeat(np.cumsum(lengths) - lengths, counts) + np.asarray(self._places)[cached],
            starts_word=(within == 0) | (np.diff(np.asarray(self._words)[cached], prepend=-1) != 0),
        )
