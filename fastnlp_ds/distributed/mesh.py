"""The ranks of a job, and the process groups among them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.nn.exchange import Peers


class Mesh:
    """Says which ranks share what. Making one is collective.

    `world` is all ranks, over which ZeRO averages and shards. `side` is a gloo group of the same, for small messages
    that a card should neither carry nor wait for.
    """

    def __init__(self, timeout: timedelta) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.world = Peers.of(dist.group.WORLD)
        try:
            with connecting_quietly():
                self.side: Any = dist.new_group(backend="gloo", timeout=timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "The ranks could not connect over gloo. Set GLOO_SOCKET_IFNAME to the interface that joins the hosts."
            ) from error
        self._splits: dict[int, tuple[Peers, Peers]] = {}
        self._sides: dict[int, Any] = {self.size: self.side}

    def groups(self) -> list[Any]:
        """All that this rank is in."""
        rows_and_columns = [peers.group for pair in self._splits.values() for peers in pair]
        return [self.world.group, *self._sides.values(), *rows_and_columns]

    def split(self, size: int, timeout: timedelta) -> tuple[Peers, Peers]:
        """Lay the ranks out in rows of `size`, and return this rank's row and column. Collective.

        A row is neighbours, which share out something large: experts, a sequence or a tensor. A column is the ranks
        that hold the same part of it.
        """
        if size not in self._splits:
            ranks = list(range(self.size))
            rows = [ranks[at : at + size] for at in ranks[::size]]
            columns = [ranks[at::size] for at in ranks[:size]]
            with connecting_quietly():
                row, column = (dist.new_subgroups_by_enumeration(each, timeout)[0] for each in (rows, columns))
            self._splits[size] = Peers.of(row), Peers.of(column)
        return self._splits[size]

    def side_of_row(self, size: int, timeout: timedelta) -> Any:
        """A gloo group of this rank's row. Collective."""
        if size not in self._sides:
            rows = [list(range(at, at + size)) for at in range(0, self.size, size)]
            with connecting_quietly():
                self._sides[size] = dist.new_subgroups_by_enumeration(rows, timeout, "gloo")[0]
        return self._sides[size]


@contextmanager
def connecting_quietly() -> Iterator[None]:
    """Hide the line that gloo prints on every rank for each new group in torch 2.9."""
    if torch.__version__ >= "2.10":
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
