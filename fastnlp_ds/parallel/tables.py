"""Training sharded tables beside ZeRO: only the rows that got a gradient are stepped, by the user's own optimizer."""

import copy
from typing import Any

import torch
from torch import nn, optim

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn import rows
from fastnlp_ds.nn.embedding import EDITED, ShardedEmbedding
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.tensors import map_tensors, moved
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.layout import Layout, OwnPart
from fastnlp_ds.zero.optimizer import traits
from fastnlp_ds.zero.optimizer.block_state import InMemory, Sliceable, split_state
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers, has_fused_kernel

_ROW_WISE = (optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW)


def layers(model: nn.Module) -> dict[str, ShardedEmbedding]:
    """The model's sharded tables, by path."""
    return {path or "the model": m for path, m in model.named_modules() if isinstance(m, ShardedEmbedding)}


def check(model: nn.Module, optimizers: Optimizers | None) -> None:
    """Raise unless the model's tables can be trained by these optimizers."""
    held = optimizers.by_parameter() if optimizers else {}
    for path, layer in layers(model).items():
        weight = layer._parameters["weight"]
        assert weight is not None
        if sum(weight is other for module in model.modules() for other in module._parameters.values()) > 1:
            raise ValueError(f"The weight of {path} is tied to another layer, and no rank has it whole. Untie it.")
        layer._check_untouched()
        if weight in held and weight.requires_grad and type(optimizer := held[weight]) not in _ROW_WISE:
            raise ValueError(
                f"{path} is updated row by row, and {type(optimizer).__name__} has no such form here. Use torch's "
                f"{', '.join(kind.__name__ for kind in _ROW_WISE)}, or freeze the table."
            )


class TableLayout(Layout):
    """The layout of a ShardedEmbedding. It holds this rank's rows in fp32, their gradient and their optimizer state.

    The layer's weight becomes a placeholder of one row, which is all that ZeRO sees.
    """

    is_common = is_in_engine = False
    is_split = is_exchanged = has_peers_gradients = True

    def __init__(self, layer: ShardedEmbedding, optimizers: Optimizers | None, dtype: torch.dtype, job: Job) -> None:
        super().__init__(layer.weight, Peers.of(None))
        self.copies = Peers()
        self.layer = layer
        self.attach()
        self.rows = layer._join_trainer(self._rows_of_rank_zero(job), dtype)
        self._unaccumulated = 0
        trains = self.parameter.requires_grad
        self._handles = [
            self.parameter.requires_grad_().register_hook(self._on_gradient),  # it may be unfrozen later
            self.parameter.register_post_accumulate_grad_hook(self._on_accumulated),
        ]
        self.parameter.requires_grad_(trains)
        self._optimizers = optimizers
        earlier = optimizer.state.get(self.parameter, {}) if (optimizer := self._optimizer) else {}
        scalars, tensors = split_state(earlier)
        self.state = copy.deepcopy(scalars) | {key: self._own_part(value) for key, value in tensors.items()}
        # The placeholder keeps a state, since Adagrad in torch 2.9 makes one only as it is built.
        earlier.update({key: value.new_zeros(self.parameter.shape) for key, value in tensors.items()})
        self._gradient = self._no_gradient()

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.layer.num_embeddings, self.layer.embedding_dim])

    @property
    def _optimizer(self) -> optim.Optimizer | None:
        return self._optimizers.by_parameter().get(self.parameter) if self._optimizers else None

    def _rows_of_rank_zero(self, job: Job) -> torch.Tensor:
        """As with every other weight, rank 0's count."""
        layer = self.layer
        split = collectives.gather(layer._peers == self.peers)
        if all(split):
            return layer.weight.detach().to(job.device, torch.float32)
        if split[0]:
            raise ValueError(
                "Rank 0 alone has used or loaded a ShardedEmbedding since the ranks started, and kept only its own "
                "rows. Do the same on every rank, or do it before they start."
            )
        source = collectives.on_rank_zero(layer._reader)

        def read(low: int, high: int) -> torch.Tensor:
            values = source(low, high).detach().float() if source else torch.empty(high - low, self.shape[1])
            return collectives.from_rank_zero(values, job.device)

        return layer._own_part(read, self.peers, job.device, torch.float32)

    def _on_gradient(self, gradient: torch.Tensor) -> None:
        """The layer itself gives the placeholder a gradient of zero."""
        self._unaccumulated += 1
        if gradient.any():
            raise RuntimeError(
                "The loss uses the weight of a ShardedEmbedding outside the layer, as a penalty on model.parameters() "
                "does, and that weight holds no rows. Leave the table out, or penalise the layer's output."
            )

    def _on_accumulated(self, _: torch.Tensor) -> None:
        self._unaccumulated -= 1

    def check_use(self, *, edited: bool) -> None:
        """Raise if the placeholder was used as if it held the rows."""
        if edited:
            raise RuntimeError(EDITED)
        if self._unaccumulated:
            raise RuntimeError(
                "torch.autograd.grad was asked for the gradient of a ShardedEmbedding, which it cannot return. Leave "
                "the table out, or ask for the gradient of the layer's output."
            )

    def _own_part(self, state: torch.Tensor) -> torch.Tensor:
        """Of state that the optimizer made for the whole table, for these rows, or for the placeholder."""
        own = state[self.peers.rank :: self.peers.size] if len(state) == self.shape[0] else state
        return own.to(self.rows).expand_as(self.rows).contiguous()

    def _no_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.rows.new_empty(0, dtype=torch.int64), self.rows.new_empty(0, self.shape[1])

    def scale(self, factor: float | torch.Tensor) -> None:
        """Multiply the gradient."""
        self.layer._lookup.scale_held(factor)
        self._gradient[1].mul_(factor)

    def gradient(self) -> tuple[torch.Tensor, float]:
        """That of this rank's rows that were used, already unscaled. Collective."""
        if new := self.layer._lookup.take_gradient(self.peers):
            if (loss_scale := self.zero.gradient_scale) != 1:
                new[1].div_(loss_scale)
            has_earlier = len(self._gradient[0])
            self._gradient = rows.merged(*map(torch.cat, zip(self._gradient, new, strict=True))) if has_earlier else new
        return self._gradient[1], 1.0

    def show_gradient(self, values: torch.Tensor) -> tuple[dict[nn.Parameter, torch.Tensor], OwnPart]:
        """It holds the used rows of all ranks, in the order of their ids."""
        peers = self.peers
        own_ids = self._gradient[0] * peers.size + peers.rank
        sent = [len(own_ids)] * peers.size
        received = collectives.gather(len(own_ids))
        ids, used = rows.merged(
            peers.exchange(own_ids.repeat(peers.size), sent, received),
            peers.exchange(values.repeat(peers.size, 1), sent, received),
        )
        return {self.parameter: used}, lambda shown: shown[torch.searchsorted(ids, own_ids)]

    def whole_gradient(self, own: torch.Tensor | None = None) -> torch.Tensor:
        if own is None:
            self.gradient()
            own = self.dense_gradient()
        return rows.gather(own, self.shape[0], self.peers).to(self.zero.device)

    def dense_gradient(self) -> torch.Tensor:
        """The gradient of all this rank's rows, once `gradient` has been called."""
        return torch.zeros_like(self.rows).index_copy_(0, *self._gradient)

    def set_gradient(self, whole: torch.Tensor) -> None:
        """The rows that are not zero count as used."""
        self.gradient()
        own = whole[self.peers.rank :: self.peers.size].to(self.rows)
        index = own.any(1).index_fill_(0, self._gradient[0], True).nonzero().view(-1)
        self._gradient = index, own[index]

    def discard_gradient(self) -> None:
        self.forget_gradient()
        super().discard_gradient()

    def forget_gradient(self) -> None:
        """Drop the rows' gradient. Collective."""
        self.layer._lookup.take_gradient(self.peers)
        self._gradient = self._no_gradient()

    def settings(self) -> dict[str, Any]:
        """The optimizer's current settings for this table."""
        groups = self._optimizers.param_groups if self._optimizers else []
        group = next(group for group in groups if any(p is self.parameter for p in group["params"]))
        settings = traits.settings(group) | {"foreach": False, "capturable": False}
        if self._optimizer and group.get("fused"):  # which may have been chosen for the CPU, under offload
            settings["fused"] = has_fused_kernel(self._optimizer, group, self.rows.device)
        return settings

    def step(self, settings: dict[str, Any]) -> None:
        """Step the rows that were used."""
        assert self._optimizer is not None
        index, gradient = self._gradient

        def used(tensor: torch.Tensor) -> torch.Tensor:
            """With none, a row that is thrown away, so that the step is still counted."""
            return tensor.index_select(0, index) if len(index) else tensor.new_zeros(1, self.shape[1])

        part = nn.Parameter(used(self.rows))
        part.grad = gradient if len(index) else used(gradient)
        optimizer = traits.clone(self._optimizer, [settings], [[part]])
        scalars, tensors = split_state(self.state)
        own = moved(scalars, part.device if settings.get("fused") else CPU)
        optimizer.state[part] = own | {key: used(value) for key, value in tensors.items()}
        optimizer.step()
        self.rows.index_copy_(0, index, part.detach()[: len(index)])
        scalars, tensors = split_state(optimizer.state[part])
        self.state.update(scalars)
        for key, value in tensors.items():
            if key not in self.state:
                self.state[key] = torch.full_like(self.rows, settings.get("initial_accumulator_value", 0))
            self.state[key].index_copy_(0, index, value[: len(index)])

    def own_weight(self) -> torch.Tensor:
        return self.rows

    def whole_weight(self, *, alone: bool = False, keep: bool = True) -> torch.Tensor:
        """It is on the CPU."""
        return rows.gather(self.rows, self.shape[0], self.peers, keep=keep)

    def set_weight(self, whole: torch.Tensor) -> None:
        self._fill(self.rows, InMemory(whole))

    def whole_state(self) -> dict[str, Any]:
        """A copy of the optimizer's state for all rows, on the CPU. Collective."""
        scalars, tensors = split_state(self.state)
        wholes = {key: rows.gather(own, self.shape[0], self.peers) for key, own in tensors.items()}
        return {**map_tensors(scalars, lambda scalar: scalar.to(CPU, copy=True)), **wholes}

    def saved_place(self) -> dict[str, Any]:
        return {"first_row": self.peers.rank, "row_step": self.peers.size}

    def to_save(self, weight: torch.Tensor, state: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        return self.rows, self.state

    def load(self, weights: dict[nn.Parameter, Any], states: dict[nn.Parameter, Any], *, keep_edits: bool) -> None:
        if (source := weights.pop(self.parameter, None)) is not None and not keep_edits:
            self._fill(self.rows, source)
        if self.parameter in states:
            scalars, tensors = states[self.parameter]
            spare = self.state
            self.state = map_tensors(dict(scalars), torch.clone)
            for key, source in tensors.items():
                self.state[key] = self._fill(spare[key] if key in spare else torch.empty_like(self.rows), source)
            states[self.parameter] = scalars, dict.fromkeys(tensors, InMemory(torch.zeros(shape_of(self.parameter))))

    def _fill(self, target: torch.Tensor, source: Sliceable) -> torch.Tensor:
        """Copy this rank's rows of `source` into `target`, and return that."""
        width = self.shape[1]
        rows.fill(
            target, self.shape[0], self.peers, lambda low, high: source.read(low * width, high * width).view(-1, width)
        )
        return target

    def release(self, *, keep_optimizer_state: bool) -> None:
        """Give the rows back to the layer, and the state to the optimizer."""
        for handle in self._handles:
            handle.remove()
        self.layer._leave_trainer()
        if self._optimizer is not None:
            self._optimizer.state.pop(self.parameter, None)
            if keep_optimizer_state and self.state:
                self._optimizer.state[self.parameter] = moved(self.state, CPU)
