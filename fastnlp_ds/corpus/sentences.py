"""Where sentences begin in running text. A missed break only makes a row end later, so doubt means no break."""

import re

_CLOSERS = "\"'”’」』）》】)\\]"
_ABBREVIATIONS = "Mr Mrs Ms Dr Prof Sr Jr St Mt No Fig Eq Vol vs cf Inc Ltd Co".split()  # noqa: SIM905
_NOT_AFTER = "".join(rf"(?<!\b{word}\.)" for word in (*_ABBREVIATIONS, r"[^\W\d_]"))
_END = re.compile(  # (?=(x))\1 takes all of x and gives none back. Python 3.10 has no possessive quantifier
    rf"[。！？!?.](?:(?<=[。！？])(?<![。！？]{{2}})(?=([。！？!?…]*[{_CLOSERS}]*[^\S\n]*))\1(?![，、；,;])"
    rf"|(?<=[\u3400-\u9fff][!?])(?=([!?]*[{_CLOSERS}]*))\2(?=[\u3400-\u9fff“])"
    rf"|{_NOT_AFTER}(?=([{_CLOSERS}]*[^\S\n]+))\3(?![a-z]))"
)
_URL = re.compile(r"://[^\s。！？，]*[^\s。！？，?!]")


def sentence_starts(text: str) -> list[int]:
    """The places at which sentences start, apart from those at the start of a line."""
    if "://" in text:
        text = _URL.sub(lambda url: url[0].replace("?", "/").replace("!", "/"), text)
    return [match.end() for match in _END.finditer(text)]
