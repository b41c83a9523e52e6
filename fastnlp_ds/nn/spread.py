"""What the layers whose forward is an exchange between ranks have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .exchange import Peers


@dataclass(frozen=True)
class Link:
    """What a Trainer lends a layer. `announce` is told the dtype of a forward exchange, or None for a backward one."""

    peers: Peers
    refuse_alone: Callable[[], None]
    announce: Callable[[torch.dtype | None], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (Peers(), _refuse_copy, _refuse_copy)


def _refuse_copy(*_: Any) -> None:
    raise RuntimeError(
        "This model was copied while its experts or tables were spread over ranks, so it holds only a part of them. "
        "Copy it on every rank under `with trainer.driver.weights():`."
    )


_in_trainer = ContextVar("in_trainer", default=False)


@contextmanager
def called_by_trainer() -> Iterator[None]:
    token = _in_trainer.set(True)
    try:
        yield
    finally:
        _in_trainer.reset(token)


def refuse_unlinked(peers: Peers, message: str) -> None:
    """A Trainer keeps its ranks in step only around the exchanges of its own model's layers."""
    if peers.size > 1 and _in_trainer.get():
        raise RuntimeError(message)


class SpreadLayer(nn.Module):
    _link: Link | None = None

    def _announced(self, dtype: torch.dtype, exchange: Callable[[], torch.Tensor]) -> torch.Tensor:
        link = self._link
        if link is None:
            return exchange()
        link.refuse_alone()
        link.announce(dtype)
        result = exchange()
        if result.requires_grad:
            result.register_hook(lambda _: link.announce(None))
        return result

    def _serve(self, dtype: torch.dtype) -> None:
        """Take part in other ranks' forward exchange, with no input of its own."""
        raise NotImplementedError
