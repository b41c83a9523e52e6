"""What a record stands for, whatever its form."""

from dataclasses import dataclass, field
from typing import Any

from fastnlp_ds.lm.data.turns import Message


@dataclass(frozen=True)
class Chat:
    """Messages, of which the assistant's from number `first` on are learnt."""

    messages: list[Message]
    first: int = 0
    tools: Any = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def learnt(self) -> list[int]:
        """The numbers of the messages that are learnt."""
        turns = enumerate(self.messages[self.first :], self.first)
        return [number for number, each in turns if each["role"] == "assistant" and each.get("weight", 1)]


@dataclass(frozen=True)
class Text:
    """A text that takes no chat template. The completion is learnt."""

    prompt: str | None
    completion: str


@dataclass(frozen=True)
class Segments:
    """Axolotl's pieces of text, each learnt or not. They spell their own special tokens, and get no others."""

    pieces: list[tuple[str, bool]]


@dataclass(frozen=True)
class Tokens:
    """TRL's record that is tokenized already."""

    ids: list[int]
    learnt: list[bool]


Document = Chat | Text | Segments | Tokens
