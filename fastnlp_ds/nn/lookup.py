"""A sharded table's traffic: ids to their owners, rows back, and gradients to the owners again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from fastnlp_ds.devices.kernels import has_sparse_tensors
from fastnlp_ds.nn.exchange import Peers, inverse, stable_order
from fastnlp_ds.nn.rows import merged
from fastnlp_ds.tensors import raw

Gradient = tuple[torch.Tensor, torch.Tensor]
"""Numbers of rows, and a value for each."""

_EMPTY_SLOT = -1


class Lookup:
    """Fetches rows from the ranks that own them. Copies of hot rows are a cache, which the owners keep fresh."""

    def __init__(self, total: int, padding_idx: int | None, capacity: int | None, hot_ids: torch.Tensor) -> None:
        self._total = total
        self._padding_idx = padding_idx
        self._capacity = capacity
        self._hot_ids = hot_ids
        self._hot_sum = int(hot_ids.sum())
        self._copies: torch.Tensor | None = None
        self.sent_bytes = self.num_fallbacks = 0
        self.holding = False  # whether gradients wait here for a Trainer's step, and do not go to `.grad`
        self._held: list[Gradient] = []
        self._held_hot: list[Gradient] = []

    def __call__(
        self, ids: torch.Tensor, weight: torch.Tensor, own: torch.Tensor, dtype: torch.dtype, peers: Peers
    ) -> torch.Tensor:
        """`own` holds this rank's rows, and `weight` is the parameter that stands for them in autograd."""
        size = peers.size
        device = own.device
        unique, restore, problem = self._deduplicate(ids, device)
        has_hot = size > 1 and len(self._hot_ids) > 0
        stale = self._stale(own, dtype, peers) if has_hot else unique[:0]
        buckets = torch.where(torch.isin(unique, self._hot_ids), size, unique % size) if has_hot else unique % size
        *sent, num_hot = buckets.bincount(minlength=size + 1).tolist()
        same: dict[str, Any] = {"num_embeddings": self._total, "embedding_dim": own.shape[1], "the dtype": dtype}
        same |= {"capacity": self._capacity or 0, "the sum of hot_ids": self._hot_sum}
        same |= {"whether gradients are on": weight.requires_grad and torch.is_grad_enabled()}
        reports = peers.compare(device, problem, same, [*sent, len(stale)])
        matrix = [report[:-1] for report in reports]
        num_stale = [report[-1] for report in reports]
        if any(num_stale):
            self._refresh(stale, num_stale, own, peers)

        order = stable_order(buckets)
        cold, hot = unique[order].split([sum(sent), num_hot])
        places = inverse(order)
        asked = cold // size
        received = [row[peers.rank] for row in matrix]
        if self._capacity and max(map(max, matrix)) > self._capacity:
            self.num_fallbacks += 1
        elif self._capacity:
            runs = [torch.arange(count) + peer * self._capacity for peer, count in enumerate([*sent, num_hot])]
            slots = torch.cat(runs).to(device)
            asked = asked.new_full((size * self._capacity,), _EMPTY_SLOT).index_copy_(0, slots[: len(cold)], asked)
            places = slots[places]
            sent = [self._capacity] * size
            received = [self._capacity] * size

        wanted = self._exchange(asked, sent, received, peers)
        found = (
            own.detach().index_select(0, wanted.clamp(min=0)) if len(own) else own.new_zeros(len(wanted), own.shape[1])
        )
        rows = _Read.apply(weight, functools.partial(self._on_gradient, wanted, peers), lambda: found.to(dtype))
        rows = self._exchange(rows, received, sent, peers)
        if has_hot:
            on_gradient = functools.partial(self._on_hot_gradient, hot, peers)
            rows = torch.cat([rows, _Read.apply(weight, on_gradient, lambda: self._hot_rows(hot))])
        wide = torch.promote_types(dtype, torch.float32)  # in which backward adds up the gradients of an id
        return functional.embedding(places[restore].view(ids.shape), rows.to(wide)).to(dtype)

    def _deduplicate(self, ids: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, str | None]:
        nothing = torch.empty(0, dtype=torch.int64, device=device)
        if not isinstance(ids, torch.Tensor) or (ids.dtype not in (torch.int32, torch.int64) and ids.numel()):
            return nothing, nothing, f"ids must be an int64 or int32 tensor, not {getattr(ids, 'dtype', type(ids))}."
        unique, restore = ids.flatten().to(device, torch.int64).unique(return_inverse=True)
        if len(unique):
            for extreme in torch.stack([unique[0], unique[-1]]).tolist():
                if not 0 <= extreme < self._total:
                    return nothing, nothing, f"The id {extreme} is out of range: the rows are 0 to {self._total - 1}."
        return unique, restore, None

    def _exchange(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], peers: Peers) -> torch.Tensor:
        row_bytes = rows.shape[1:].numel() * rows.element_size()

        def count(counts: Sequence[int]) -> None:
            self.sent_bytes += (sum(counts) - counts[peers.rank]) * row_bytes

        count(sent)
        arrived = peers.exchange(rows, sent, received)
        if arrived.requires_grad:
            arrived.register_hook(lambda _: count(received))
        return arrived

    def _stale(self, own: torch.Tensor, dtype: torch.dtype, peers: Peers) -> torch.Tensor:
        """The places among the hot rows of this rank's own that differ from their copies."""
        if self._copies is None or (self._copies.dtype, self._copies.device) != (dtype, own.device):
            with torch.inference_mode(False):
                self._hot_ids = self._hot_ids.to(own.device)
                self._copies = own.new_full((len(self._hot_ids), own.shape[1]), torch.nan, dtype=dtype)
        mine = (self._hot_ids % peers.size == peers.rank).nonzero()[:, 0]
        return mine[(own.detach()[self._hot_ids[mine] // peers.size].to(dtype) != self._copies[mine]).any(1)]

    def _refresh(self, stale: torch.Tensor, counts: list[int], own: torch.Tensor, peers: Peers) -> None:
        assert self._copies is not None
        rows = own.detach()[self._hot_ids[stale] // peers.size].to(self._copies.dtype)
        each = [len(stale)] * peers.size
        places = self._exchange(stale.repeat(peers.size), each, counts, peers)
        self._copies[places] = self._exchange(rows.repeat(peers.size, 1), each, counts, peers)

    def _hot_rows(self, ids: torch.Tensor) -> torch.Tensor:
        assert self._copies is not None
        return self._copies[torch.searchsorted(self._hot_ids, ids)]

    def _on_gradient(self, index: torch.Tensor, peers: Peers, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        if self.holding:
            self._held.append((index, values))
            return values.new_zeros(shape)
        index, mean = self._mean([(index, values)], peers)
        if has_sparse_tensors(values.device):
            return torch.sparse_coo_tensor(index[None], mean, shape, check_invariants=False, is_coalesced=True)
        return mean.new_zeros(shape).index_copy_(0, index, mean)

    def _on_hot_gradient(
        self, ids: torch.Tensor, peers: Peers, values: torch.Tensor, shape: torch.Size
    ) -> torch.Tensor:
        if self.holding:
            self._held_hot.append((ids, values))
            return values.new_zeros(shape)
        index, values = self._to_owners([(ids, values)], peers)
        return self._on_gradient(index, peers, values, shape)

    def _to_owners(self, parts: list[Gradient], peers: Peers) -> Gradient:
        ids, values = merged(*map(torch.cat, zip(*parts, strict=True)))
        order = stable_order(ids % peers.size)
        ones = [1] * peers.size
        counts = (ids % peers.size).bincount(minlength=peers.size)
        sent = counts.tolist()
        received = peers.exchange(counts, ones, ones).tolist()
        index = self._exchange(ids[order] // peers.size, sent, received, peers)
        return index, self._exchange(values[order], sent, received, peers)

    def _mean(self, parts: list[Gradient], peers: Peers) -> Gradient:
        """Over the ranks, as DDP takes it. Empty slots and the padding row are left out."""
        index, values = merged(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))
        if self._capacity or self._padding_idx is not None:
            padding = _EMPTY_SLOT if self._padding_idx is None else self._padding_idx
            kept = (index != _EMPTY_SLOT) & (index * peers.size + peers.rank != padding)
            index = index[kept]
            values = values[kept]
        return index, values.div_(peers.size)

    def scale_held(self, factor: float | torch.Tensor) -> None:
        """Multiply the gradients that wait here."""
        for held in (self._held, self._held_hot):
            held[:] = [(index, values * factor) for index, values in held]

    def take_gradient(self, peers: Peers) -> Gradient | None:
        """The mean gradient of this rank's rows since the last call. Collective."""
        parts = self._held + ([self._to_owners(self._held_hot, peers)] if self._held_hot else [])
        self._held = []
        self._held_hot = []
        return self._mean(parts, peers) if parts else None


class _Read(torch.autograd.Function):
    """Reads rows outside autograd, and hands their gradient to a function."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, on_gradient: Callable[..., Any], read: Callable[[], Any]) -> Any:
        ctx.on_gradient = on_gradient
        with raw():  # under a Trainer the weight is a placeholder, which a callback would see as the whole table
            ctx.shape = weight.shape
            ctx.dtype = weight.dtype
        return read()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.on_gradient(gradient, ctx.shape).to(ctx.dtype), None, None
