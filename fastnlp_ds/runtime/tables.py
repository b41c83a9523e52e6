"""Training sharded tables beside ZeRO: only the rows that got a gradient are stepped, by the user's own optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim

from ..accelerator import HOST
from ..nn import rows
from ..nn.embedding import EDITED, ShardedEmbedding
from ..nn.exchange import Peers
from . import collectives, optimizers
from .launch import World
from .partitions import is_scalar
from .state import Sliceable

_ROW_WISE = (optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW)


def layers(model: nn.Module) -> dict[str, ShardedEmbedding]:
    return {path or "the model": m for path, m in model.named_modules() if isinstance(m, ShardedEmbedding)}


def check(model: nn.Module, optimizer: optim.Optimizer | None) -> None:
    held = {parameter for group in (optimizer.param_groups if optimizer else []) for parameter in group["params"]}
    for path, layer in layers(model).items():
        weight = layer._parameters["weight"]
        assert weight is not None
        if sum(weight is other for module in model.modules() for other in module._parameters.values()) > 1:
            raise ValueError(f"The weight of {path} is tied to another layer, and no rank has it whole. Untie it.")
        layer._check_untouched()
        if weight in held and weight.requires_grad and type(optimizer) not in _ROW_WISE:
            raise ValueError(
                f"{path} is updated row by row, and {type(optimizer).__name__} has no such form here. Use torch's "
                f"{', '.join(kind.__name__ for kind in _ROW_WISE)}, or freeze the table."
            )


class Table:
    """This rank's rows in fp32, their gradient since the last step, and their optimizer state."""

    def __init__(
        self, layer: ShardedEmbedding, optimizer: optim.Optimizer | None, dtype: torch.dtype, world: World
    ) -> None:
        self.layer, self.stand_in, self.peers = layer, layer.weight, Peers.of(None)
        self.shape = (layer.num_embeddings, layer.embedding_dim)
        self.rows = layer._lend(self._rows_of_rank_zero(world), dtype)
        self._unaccumulated = 0
        self._handles = []
        if self.stand_in.requires_grad:
            self._handles.append(self.stand_in.register_hook(self._on_gradient))
            self._handles.append(self.stand_in.register_post_accumulate_grad_hook(self._on_accumulated))
        self._optimizer = optimizer
        groups = optimizer.param_groups if optimizer and self.stand_in.requires_grad else []
        self._group = next((group for group in groups if any(p is self.stand_in for p in group["params"])), None)
        self.state: dict[str, Any] = {}
        earlier = optimizer.state.get(self.stand_in, {}) if optimizer else {}
        for key, value in earlier.items():
            self.state[key] = copy.deepcopy(value) if is_scalar(key, value) else self._own_part(value)
            # The row that stands in keeps a state, since Adagrad in torch 2.9 makes one only as it is built.
            earlier[key] = value if is_scalar(key, value) else value.new_zeros(self.stand_in.shape)
        self._gradient = self._no_gradient()

    def _rows_of_rank_zero(self, world: World) -> torch.Tensor:
        """As with every other weight, rank 0's count."""
        layer = self.layer
        split = collectives.gather(layer._peers == self.peers)
        if all(split):
            return layer.weight.detach().to(world.device, torch.float32)
        if split[0]:
            raise ValueError(
                "Rank 0 alone has used or loaded a ShardedEmbedding since the ranks started, and kept only its own "
                "rows. Do the same on every rank, or do it before they start."
            )
        source = collectives.together(lambda: layer._reader() if world.rank == 0 else None)

        def read(low: int, high: int) -> torch.Tensor:
            values = source(low, high).detach().float() if source else torch.empty(high - low, self.shape[1])
            return collectives.from_rank_zero(values, world.device)

        return layer._own_part(read, self.peers, world.device, torch.float32)

    def _on_gradient(self, gradient: torch.Tensor) -> None:
        """The layer itself gives the row that stands in a gradient of zero."""
        self._unaccumulated += 1
        if gradient.any():
            raise RuntimeError(
                "The loss uses the weight of a ShardedEmbedding outside the layer, as a penalty on model.parameters() "
                "does, and that weight holds no rows. Leave the table out, or penalise the layer's output."
            )

    def _on_accumulated(self, _: torch.Tensor) -> None:
        self._unaccumulated -= 1

    def check_use(self, *, edited: bool) -> None:
        if edited:
            raise RuntimeError(EDITED)
        if self._unaccumulated:
            raise RuntimeError(
                "torch.autograd.grad was asked for the gradient of a ShardedEmbedding, which it cannot return. Leave "
                "the table out, or ask for the gradient of the layer's output."
            )

    def _own_part(self, state: torch.Tensor) -> torch.Tensor:
        """Of state that the optimizer made for the whole table, for these rows, or for the row that stood in."""
        own = state[self.peers.rank :: self.peers.size] if len(state) == self.shape[0] else state
        return own.to(self.rows).expand_as(self.rows).contiguous()

    def _no_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.rows.new_empty(0, dtype=torch.int64), self.rows.new_empty(0, self.shape[1])

    def gradient(self, loss_scale: float) -> torch.Tensor:
        """Unscaled, with a row for each of this rank's that was used. Edits to it are kept. Collective."""
        if new := self.layer._lookup.take_gradient(self.peers):
            new = new if loss_scale == 1 else (new[0], new[1].div_(loss_scale))
            earlier = len(self._gradient[0])
            self._gradient = rows.merged(*map(torch.cat, zip(self._gradient, new, strict=True))) if earlier else new
        return self._gradient[1]

    def whole_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The used rows of all ranks in the order of their ids, and where this rank's lie among them."""
        (index, values), peers = self._gradient, self.peers
        counts, each = collectives.gather(len(index)), [len(index)] * peers.size
        own = index * peers.size + peers.rank
        ids, whole = rows.merged(
            peers.exchange(own.repeat(peers.size), each, counts),
            peers.exchange(values.repeat(peers.size, 1), each, counts),
        )
        return whole, torch.searchsorted(ids, own)

    def discard(self) -> None:
        self.layer._lookup.take_gradient(self.peers)
        self._gradient = self._no_gradient()

    def settings(self) -> dict[str, Any]:
        assert self._group is not None
        return optimizers.settings(self._group) | {"foreach": False, "capturable": False}

    def step(self, settings: dict[str, Any]) -> None:
        assert self._optimizer is not None
        index, gradient = self._gradient

        def used(tensor: torch.Tensor) -> torch.Tensor:
            """With none, a row that is thrown away, so that the step is still counted."""
            return tensor.index_select(0, index) if len(index) else tensor.new_zeros(1, self.shape[1])

        part = nn.Parameter(used(self.rows))
        part.grad = gradient if len(index) else used(gradient)
        optimizer = optimizers.clone(self._optimizer, [settings], [part])
        place = part.device if settings.get("fused") else HOST
        for key, value in self.state.items():
            scalar = value.to(place) if torch.is_tensor(value) and is_scalar(key, value) else value
            optimizer.state[part][key] = scalar if is_scalar(key, value) else used(value)
        optimizer.step()
        self.rows.index_copy_(0, index, part.detach()[: len(index)])
        for key, value in optimizer.state[part].items():
            if is_scalar(key, value):
                self.state[key] = value
                continue
            if key not in self.state:
                self.state[key] = torch.full_like(self.rows, settings.get("initial_accumulator_value", 0))
            self.state[key].index_copy_(0, index, value[: len(index)])

    def whole(self, *, keep: bool) -> torch.Tensor:
        return rows.gather(self.rows, self.shape[0], self.peers, keep=keep)

    def fill(self, target: torch.Tensor, source: Sliceable) -> torch.Tensor:
        width = self.shape[1]
        rows.fill(
            target, self.shape[0], self.peers, lambda low, high: source.read(low * width, high * width).view(-1, width)
        )
        return target

    def set_state(self, scalars: Mapping[str, Any], tensors: Mapping[str, Sliceable]) -> None:
        spare, self.state = self.state, {key: v.clone() if torch.is_tensor(v) else v for key, v in scalars.items()}
        for key, source in tensors.items():
            self.state[key] = self.fill(spare[key] if key in spare else torch.empty_like(self.rows), source)

    def release(self, *, keep_optimizer_state: bool) -> None:
        for handle in self._handles:
            handle.remove()
        self.layer._take_back()
        if self._optimizer is not None:
            self._optimizer.state.pop(self.stand_in, None)
            if keep_optimizer_state and self.state:
                moved = {key: value.to(HOST) if torch.is_tensor(value) else value for key, value in self.state.items()}
                self._optimizer.state[self.stand_in] = moved
