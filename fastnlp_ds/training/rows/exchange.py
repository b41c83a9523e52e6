"""Going from a tensor of all rows, which every replica has alike, to a replica's own rows, and back.

ZeRO averages the ranks' gradients. That is right for what all compute alike, so the gradient of a replica's own rows
is kept multiplied by the number of replicas.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.nn.exchange import Peers

Around = Callable[[], AbstractContextManager[None]]
"""Makes the block that surrounds an exchange in backward."""


@dataclass(frozen=True)
class Cut:
    """How `num_rows` rows are dealt to the replicas, in a tensor that has `per_row` entries for each along `dim`."""

    replicas: Peers
    num_rows: int
    dim: int = 0
    per_row: int = 1

    @property
    def sizes(self) -> list[int]:
        """Each replica's number of entries. With fewer rows than replicas, some have none."""
        count = self.replicas.size
        ends = [-(-self.num_rows * rank // count) for rank in range(count + 1)]
        return [(stop - start) * self.per_row for start, stop in pairwise(ends)]

    @property
    def own_size(self) -> int:
        """This replica's."""
        return self.sizes[self.replicas.rank]

    def along(self, dim: int, per_row: int = 1) -> "Cut":
        """The same rows in another tensor."""
        return replace(self, dim=dim, per_row=per_row)

    def whole_shape(self, own: torch.Tensor) -> list[int]:
        """The shape of all replicas' parts together."""
        return [self.num_rows * self.per_row if dim == self.dim else size for dim, size in enumerate(own.shape)]


def take(whole: torch.Tensor, cut: Cut, around: Around = nullcontext) -> torch.Tensor:
    """This replica's rows. Its backward is collective."""
    return _Take.apply(whole, cut, around)  # type: ignore[no-untyped-call,no-any-return]


def gather(own: torch.Tensor, cut: Cut, *after: torch.Tensor, values: torch.Tensor | None = None) -> torch.Tensor:
    """All replicas' rows. Collective, unless `values` stand in for them.

    Backward goes on to `after`, even if this replica's rows have not used them, so that it misses no exchange.
    """
    return _Gather.apply(own, cut, [values], *after)  # type: ignore[no-untyped-call,no-any-return]


def all_rows(own: torch.Tensor, cut: Cut) -> torch.Tensor:
    """All replicas' rows, without a gradient. Collective."""
    sizes = cut.sizes
    most = max(sizes)
    rows = own.detach().movedim(cut.dim, 0)
    sent = (
        rows.contiguous() if len(rows) == most else torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
    )
    arrived: torch.Tensor = sent.new_empty((most * len(sizes), *rows.shape[1:]))
    if sent.numel():
        as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in (arrived, sent)]
        dist.all_gather(list(as_bytes[0].chunk(len(sizes))), as_bytes[1], group=cut.replicas.group)
    if min(sizes) < most:
        arrived = torch.cat([part[:size] for part, size in zip(arrived.split(most), sizes, strict=True)])
    return arrived.movedim(0, cut.dim).contiguous()


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, cut: Cut, around: Around) -> torch.Tensor:
        ctx.cut = cut
        ctx.around = around
        return torch.split(whole, cut.sizes, cut.dim)[cut.replicas.rank].clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        with ctx.around():
            return gather(gradient / ctx.cut.replicas.size, ctx.cut), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, cut: Cut, values: list[torch.Tensor | None], *after: Any) -> torch.Tensor:
        ctx.cut = cut
        ctx.num_after = len(after)
        return (all_rows(own, cut) if values[0] is None else values[0]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return take(gradient, ctx.cut) * ctx.cut.replicas.size, None, None, *[None] * ctx.num_after
