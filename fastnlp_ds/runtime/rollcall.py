"""Keeping the ranks in step around layers whose forward and backward are exchanges.

Before each exchange, all ranks say where they are. In training they must be at the same one. In evaluation a rank that
is elsewhere, or has run out of batches, takes part with an empty input.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..nn.exchange import FLOATS, Peers
from ..nn.spread import Link, SpreadLayer
from . import collectives
from .launch import World
from .ordering import FixedOrder

_END = 0


class RollCall:
    def __init__(self, names: Mapping[SpreadLayer, str], world: World, *, in_training: bool) -> None:
        """Stage 3 has no need of it `in_training`, since its ranks are in lockstep anyway."""
        self._names, self._world, self._in_training = names, world, in_training
        self._moves = [(layer, dtype) for layer in names for dtype in (None, *FLOATS)]
        self._codes = {move: code for code, move in enumerate(self._moves, start=1)}
        self._serving = False
        self.order: FixedOrder | None = None

    def link(self, layer: SpreadLayer, peers: Peers) -> Link:
        return Link(peers, functools.partial(self._refuse_alone, layer), lambda d: self._call(self._codes[layer, d]))

    def _refuse_alone(self, layer: SpreadLayer) -> None:
        if collectives.alone():
            raise RuntimeError(
                f"{self._names[layer]} is spread over the ranks, so one cannot use it alone. Use it on all, or enter "
                f"`with trainer.driver.weights():` on all first."
            )

    def end(self) -> None:
        """Of a forward or backward pass, or of this rank's batches in an evaluation."""
        self._call(_END)

    def _call(self, code: int) -> None:
        while self._serving and (wanted := collectives.maximum([code], self._world.device)[0]) != code:
            layer, dtype = self._moves[wanted - 1]
            assert dtype is not None
            layer._serve(dtype)
        if self._in_training and not self._serving:
            while (codes := self._meet(code)) is None:
                pass
            if codes[0] != codes[1]:
                raise self._error(*codes)

    def offer_gradients(self) -> None:
        """Stage 2 has a bucket's worth. A rank that reduced it at once could miss the others at an exchange."""
        self._meet(None)

    def _meet(self, code: int | None) -> tuple[int, int] | None:
        """Reduce the gradients that all ranks have. Returns the extremes of the codes, unless a rank has none."""
        report = [code is None, code or 0, -(code or 0), -self.order.num_ready() if self.order else 0]
        offered, highest, lowest, ready = collectives.maximum(report, self._world.device)
        if self.order:
            self.order.send(-ready)
        return None if offered else (-lowest, highest)

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._serving = True
        try:
            yield
            self.end()
        finally:
            self._serving = False

    def _error(self, *codes: int) -> RuntimeError:
        moves = [None if code == _END else self._moves[code - 1] for code in codes]
        one, another = (
            f"the {f'forward ({move[1]})' if move[1] else 'backward'} of {self._names[move[0]]}" if move else "the end"
            for move in moves
        )
        return RuntimeError(
            f"The ranks took different paths through the model: one reached {one} while another reached {another}. "
            f"In training, every rank must call a layer that is spread over ranks, and use its output in the loss. "
            f"Give it an empty input on a rank that has no work for it, and add `0 * output.sum()` to the loss."
        )
