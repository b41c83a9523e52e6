"""Keeping the ranks in step around layers whose forward and backward are exchanges.

Before each exchange, all ranks say where they are. In training they must be at the same one. In evaluation a rank that
is elsewhere, or has run out of batches, takes part with an empty input.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from fastnlp_ds import messages
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.nn.exchange import FLOATS, Peers
from fastnlp_ds.nn.spread import STATISTICS, Exchanging, Link
from fastnlp_ds.zero.patches.gradient_order import FixedOrder

_END = 0
_UNEQUAL_WORK = (
    "To run the model on some ranks only, or to generate, use an Evaluator or `with trainer.driver.weights():`, or "
    "call trainer.driver.close() first."
)


class ExchangeOrder:
    """Has the ranks meet before each exchange of the named layers: always in evaluation, and `in_training` if asked."""

    def __init__(self, names: Mapping[Exchanging, str], *, in_training: bool) -> None:
        self._names = names
        self._in_training = in_training
        self._moves = [(layer, dtype) for layer in names for dtype in (None, STATISTICS, *FLOATS)]
        self._codes = {move: code for code, move in enumerate(self._moves, start=1)}
        self._serving = False
        self._order: FixedOrder | None = None

    def follow(self, order: FixedOrder) -> None:
        """Send stage 2's gradients whenever the ranks meet."""
        self._order = order

    def link(self, layer: Exchanging, peers: Peers) -> Link:
        """The link by which a layer announces its exchanges."""
        refuse_alone = functools.partial(self._refuse_alone, layer)
        return Link(peers, refuse_alone, functools.partial(self._announce, layer), in_user_code)

    def _announce(self, layer: Exchanging, dtype: torch.dtype | None, variant: int) -> None:
        self._call(self._codes[layer, dtype], variant)

    def _refuse_alone(self, layer: Exchanging) -> None:
        if collectives.alone():
            raise RuntimeError(
                f"{self._names[layer]} is spread over the ranks, so one cannot use it alone. Use it on all, or enter "
                f"`with trainer.driver.weights():` on all first."
            )

    def end(self) -> None:
        """Announce the end of a forward or backward pass, or of this rank's batches in an evaluation."""
        self._call(_END)

    def _call(self, code: int, variant: int = 0) -> None:
        num_codes = len(self._moves) + 1
        own = variant * num_codes + code
        while self._serving and (wanted := collectives.maximum([own])[0]) != own:
            layer, dtype = self._moves[wanted % num_codes - 1]
            assert dtype is not None
            layer._serve(dtype, wanted // num_codes)
        while self._in_training and not self._serving and not self._meet(code):
            pass

    def offer_gradients(self) -> None:
        """Announce a bucket of gradients. A rank that reduced it at once could miss the others at an exchange."""
        self._meet(None)

    def _meet(self, code: int | None) -> bool:
        """Reduce the gradients that all ranks have. Returns whether all are at an exchange, which must be the same."""
        counts = code is None, -self._order.num_ready() if self._order else 0
        try:
            codes, (offered, ready) = consistency.compare("a layer that is spread over ranks", code, *counts)
        except consistency.DifferentPlaces as error:
            messages.add_note(error, _UNEQUAL_WORK)
            raise
        if codes := [other for other in codes if other is not None]:
            raise self._error(min(codes), max(codes))
        if self._order:
            self._order.send(-ready)
        return not offered

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Within a block, take part in other ranks' exchanges with an empty input."""
        self._serving = True
        try:
            yield
            self.end()
        finally:
            self._serving = False

    def _error(self, *codes: int) -> RuntimeError:
        moves = [None if code == _END else self._moves[code - 1] for code in codes]
        one, another = (
            f"the {f'forward ({move[1]})' if move[1] in FLOATS else 'backward'} of {self._names[move[0]]}"
            if move
            else "the end"
            for move in moves
        )
        return RuntimeError(
            f"The ranks took different paths through the model: one reached {one} while another reached {another}. "
            f"In training, every rank must call a layer that is spread over ranks, and use its output in the loss. "
            f"Give it an empty input on a rank that has no work for it, and add `0 * output.sum()` to the loss. "
            f"{_UNEQUAL_WORK}"
        )
