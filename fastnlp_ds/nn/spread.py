"""What the layers whose forward is an exchange between ranks have in common."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastnlp_ds.nn.exchange import Peers

WHOLE_FIX = "Use trainer.save_model, or do this under `with trainer.driver.weights():`."

STATISTICS = torch.int64
"""What a layer announces, in place of a dtype, for a further exchange in backward, as of its pooled statistics."""

StackStatistics = Callable[[torch.Tensor], torch.Tensor]
"""Takes a vector of statistics that ends in a count, and stacks those of all replicas. A repeat's is all zeros."""


@dataclass(frozen=True)
class Link:
    """Ties a layer to a Trainer's ranks.

    `announce` is told the dtype of a forward exchange, or None for backward, and the variant that `_serve` would need.
    """

    peers: Peers
    refuse_alone: Callable[[], None]
    announce: Callable[[torch.dtype | None, int], None]
    reads_whole: Callable[[], bool]  # whether the code that is running sees the layer's weights whole
    edit_gradient: Callable[[torch.Tensor], torch.Tensor] | None = None  # before this rank's is sent to the others
    pool: StackStatistics | None = None  # in a pass whose statistics are those of all replicas' batches

    def read_whole(self, weight: torch.Tensor) -> torch.Tensor | None:
        """A weight as the user's code would read it, if that is whole. A layer's own reads get this rank's part."""
        return weight.detach() if self.reads_whole() else None


_in_trainer = ContextVar("in_trainer", default=False)


@contextmanager
def called_by_trainer() -> Iterator[None]:
    """Mark a block as a Trainer's call of its model."""
    token = _in_trainer.set(True)
    try:
        yield
    finally:
        _in_trainer.reset(token)


def refuse_unlinked(peers: Peers, message: str) -> None:
    """Raise if a Trainer's call reaches an exchange for which it does not keep the ranks in step."""
    if peers.size > 1 and _in_trainer.get():
        raise RuntimeError(message)


class Exchanging:
    """A forward that is an exchange between ranks."""

    _link: Link | None = None

    def _announced(self, dtype: torch.dtype, exchange: Callable[[], torch.Tensor], variant: int = 0) -> torch.Tensor:
        link = self._link
        if link is None:
            return exchange()
        link.refuse_alone()
        link.announce(dtype, variant)
        result = exchange()
        if result.requires_grad:
            result.register_hook(self._before_backward)
        return result

    def _before_backward(self, gradient: torch.Tensor) -> torch.Tensor | None:
        assert self._link is not None
        self._link.announce(None, 0)
        return self._link.edit_gradient(gradient) if self._link.edit_gradient else None

    def _serve(self, dtype: torch.dtype, variant: int) -> None:
        """Take part in other ranks' forward exchange, with no input of its own."""
        raise NotImplementedError


class SpreadLayer(Exchanging, nn.Module):
    """A layer of ours that has such a forward."""


@contextmanager
def relinked(links: Mapping[Any, Link | None]) -> Iterator[None]:
    """Give spread layers these links for a block. With None, a layer needs no other rank."""
    before = {layer: layer._link for layer in links}
    set_links(links)
    try:
        yield
    finally:
        set_links(before)


def set_links(links: Mapping[Any, Link | None]) -> None:
    """Tie spread layers to a Trainer's ranks, or with None untie them."""
    for layer, link in links.items():
        layer._link = link
