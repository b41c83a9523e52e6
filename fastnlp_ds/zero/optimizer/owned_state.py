"""Stepping whole tensors at stages 1 to 3: each parameter has an owner rank, which holds its optimizer state."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds.distributed import collectives
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.block_state import DetachedState, Stepped
from fastnlp_ds.zero.sharding import MasterBlock, Piece, Sharding

_BUCKET_NUMEL = 2**24


def assign_owners(parameters: list[nn.Parameter], owners: dict[nn.Parameter, int]) -> None:
    """Add an owner for each parameter that has none: the largest first, to the rank that owns the least so far."""
    loads: dict[Peers, list[int]] = {}
    for parameter in sorted([*owners, *parameters], key=lambda p: (p not in owners, -shape_of(p).numel())):
        peers = layout_of(parameter).replicas
        load = loads.setdefault(peers, [0] * peers.size)
        load[owners.setdefault(parameter, load.index(min(load)))] += shape_of(parameter).numel()


class OwnedState(DetachedState):
    """Sends a block's pieces to their parameters' owners for a step, and the new values back. Collective."""

    def __init__(
        self,
        block: MasterBlock,
        user: Optimizer,
        by_master: dict[torch.Tensor, Any],
        sharding: Sharding,
        owners: Mapping[nn.Parameter, int],
    ) -> None:
        super().__init__(block, user, by_master)
        self._peers = layout_of(block.pieces[0].parameter).replicas
        self._owners = owners
        self._device = sharding.engine.device
        self.pieces = [piece for piece in block.pieces if owners[piece.parameter] == self._peers.rank]
        bounds = collectives.gather([slice(piece.start, piece.stop) for piece in block.pieces])
        ranks = dist.get_process_group_ranks(self._peers.group)
        self._bounds = {piece: [bounds[rank][at] for rank in ranks] for at, piece in enumerate(block.pieces)}

    def _buckets(self) -> Iterator[tuple[list[Piece], list[int], list[tuple[nn.Parameter, slice]], list[int]]]:
        """This rank's pieces by owner, with their counts; and the parts of what it owns by holder, with theirs."""
        buckets: dict[int, list[Piece]] = {}
        total = 0
        ranks = range(self._peers.size)
        for piece in self.block.pieces:
            buckets.setdefault(total // _BUCKET_NUMEL, []).append(piece)
            total += shape_of(piece.parameter).numel()
        for bucket in buckets.values():
            by_owner = [[piece for piece in bucket if self._owners[piece.parameter] == rank] for rank in ranks]
            parts = [[(p.parameter, self._bounds[p][rank]) for p in by_owner[self._peers.rank]] for rank in ranks]
            held = [sum(piece.stop - piece.start for piece in pieces) for pieces in by_owner]
            owned = [sum(part.stop - part.start for _, part in each) for each in parts]
            yield [piece for each in by_owner for piece in each], held, [p for each in parts for p in each], owned

    def _exchange(
        self, sources: list[torch.Tensor], sent: list[int], targets: list[torch.Tensor], got: list[int]
    ) -> None:
        flat = torch.cat([self.block.master.new_empty(0), *sources]).to(self._device)
        arrived = self._peers.exchange(flat, sent, got)
        for target, values in zip(
            targets, arrived.split([len(target) for target in targets]) if targets else (), strict=True
        ):
            target.copy_(values)

    def _gather(self, flat: torch.Tensor) -> dict[nn.Parameter, torch.Tensor]:
        whole = {piece.parameter: flat.new_empty(shape_of(piece.parameter)) for piece in self.pieces}
        for pieces, held, parts, owned in self._buckets():
            self._exchange(
                [piece.of(flat) for piece in pieces], held, [whole[p].view(-1)[at] for p, at in parts], owned
            )
        return whole

    def begin_step(self, gradient: torch.Tensor | None, active: Container[nn.Parameter]) -> Stepped:
        assert gradient is not None
        weights = self._gather(self.block.master)
        gradients = self._gather(gradient)
        return {p: (values, gradients[p] if p in active else None) for p, values in weights.items()}

    def end_step(self, stepped: Stepped) -> None:
        for pieces, held, parts, owned in self._buckets():
            sources = [stepped[parameter][0].view(-1)[at] for parameter, at in parts]
            self._exchange(sources, owned, [piece.of(self.block.master) for piece in pieces], held)
