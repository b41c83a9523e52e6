"""The all-to-all that experts and tables share, and the check that precedes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.devices.kernels import without_waiting

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Peers:
    """The ranks that exchange. The default is a process by itself."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "Peers":
        """`None` means all ranks, if any were started."""
        return Peers(group, dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else Peers()

    def compare(
        self,
        device: torch.device,
        problem: str | None,
        same: Mapping[str, int | torch.dtype],
        own: Sequence[int],
        for_each: torch.Tensor | None = None,
    ) -> list[list[int]]:
        """Every rank's `own` numbers. Raises on all ranks if one has a `problem`, or if they differ in `same`.

        `for_each` is int64 [ranks, n] on the device. The row that a rank has for this one follows its `own` numbers.
        """
        if self.size == 1:
            if problem:
                raise ValueError(problem)
            return [[*own, *([] if for_each is None else for_each[0].tolist())]]
        codes = [value if isinstance(value, int) else (*FLOATS, value).index(value) for value in same.values()]
        mine = without_waiting([[bool(problem), *codes, *own]] * self.size, device, torch.int64)
        mine = mine if for_each is None else torch.cat([mine, for_each], 1)
        rows: list[list[int]] = self._send(mine, [1] * self.size, [1] * self.size).tolist()
        if all(row[: 1 + len(same)] == [0, *codes] for row in rows):
            return [row[1 + len(same) :] for row in rows]
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, (problem, dict(same)), group=self.group)
        for rank, (theirs, _) in enumerate(reports):
            if theirs:
                raise ValueError(f"On rank {dist.get_global_rank(self.group or dist.group.WORLD, rank)}: {theirs}")  # type: ignore[arg-type]
        key = next(key for key in same if any(values[key] != same[key] for _, values in reports))
        raise ValueError(f"The ranks must agree on {key}, and they have {[values[key] for _, values in reports]}.")

    def exchange(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], after: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Send `sent[r]` rows to each rank r and get `received[r]` from it. Backward reverses that.

        Backward goes on to `after` even if `rows` do not depend on it, so that no rank misses an earlier exchange.
        """
        return rows if self.size == 1 else _AllToAll.apply(rows, self, list(sent), list(received), after)

    def _send(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.group)
        return arrived


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose backward sends the gradients the other way."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, peers: Peers, sent: list[int], received: list[int], _: Any) -> Any:
        ctx.peers = peers
        ctx.counts = (received, sent)
        return peers._send(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return ctx.peers.exchange(gradient, *ctx.counts), None, None, None, None


def with_gradient(tensor: torch.Tensor, wanted: bool) -> torch.Tensor:
    """The tensor, made to need a gradient if `wanted`. If one rank will reverse an exchange, all must."""
    return tensor.detach().requires_grad_() if wanted and not tensor.requires_grad else tensor


def stable_order(keys: torch.Tensor) -> torch.Tensor:
    """The stable argsort of small integers. An NPU sorts floats on its cores, and integers on its slow CPU."""
    return keys.float().argsort(stable=True)


def inverse(order: torch.Tensor) -> torch.Tensor:
    """The inverse of a permutation."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
