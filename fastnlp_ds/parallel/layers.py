"""A model's experts and sharded tables, for as long as it is in an engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.spread import relinked, set_links
from fastnlp_ds.parallel import stacked_experts, tables
from fastnlp_ds.parallel.exchange_order import ExchangeOrder
from fastnlp_ds.parallel.experts import SpreadExperts
from fastnlp_ds.parallel.tables import TableLayout
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.stages import Stage


class SpreadLayers:
    """Leaves each rank its own part of the experts and tables, and links them to the others'. Collective."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers | None,
        stage: Stage,
        dtype: torch.dtype,
        job: Job,
        expert_parallel: int | None = None,
    ) -> None:
        self.expert_parallel = expert_parallel
        self.experts = SpreadExperts(model, stage, job, expert_parallel)
        self.stacked = stacked_experts.spread(model, expert_parallel or 1, job)
        self.slices = {weight: part for layer in self.stacked for weight, part in layer.slices.items()}  # not yet cut
        self.tables = [TableLayout(layer, optimizer, dtype, job) for layer in tables.layers(model).values()]
        self._peers: dict[Any, Peers] = {**self.experts.peers, **{table.layer: table.peers for table in self.tables}}
        self._peers |= {layer: layer.peers for layer in self.stacked}
        self._handles = self.experts.refuse_gradients_of_absent()
        self.order = None
        self.is_whole = False
        if self._peers and job.mesh.size > 1:
            paths: dict[Any, str] = {module: path or "the model" for path, module in model.named_modules()}
            paths |= {layer: layer.experts.path for layer in self.stacked}
            free = not stage.sharding.shards_weights  # or the ranks are in lockstep anyway
            self.order = ExchangeOrder({layer: paths[layer] for layer in self._peers}, in_training=free)
            set_links({layer: self.order.link(layer, peers) for layer, peers in self._peers.items()})

    def __bool__(self) -> bool:
        return bool(self._peers)

    @contextmanager
    def whole(self, *, write: bool = False) -> Iterator[None]:
        """Give this rank every expert and row for a block. With `write`, edits to the rows are kept. Collective."""
        with ExitStack() as stack:
            stack.enter_context(overrides.attribute(self, "is_whole", True))
            stack.enter_context(self.experts.whole())
            for layer in self.stacked:
                stack.enter_context(layer.whole())
            for table in self.tables:
                stack.enter_context(table.layer._whole(write=write))
            yield

    def editing_gradients(self, edit: Callable[[torch.Tensor], torch.Tensor]) -> AbstractContextManager[None]:
        """Within a block, pass the gradient of each layer's output through `edit` before it leaves this rank."""
        return relinked({layer: replace(layer._link, edit_gradient=edit) for layer in self._peers if layer._link})

    def end_pass(self) -> None:
        """Tell the other ranks that this one has no more exchanges to make in its pass, or in an evaluation."""
        if self.order:
            self.order.end()

    def release(self, *, keep_optimizer_state: bool) -> None:
        """Make them ordinary layers again."""
        for handle in self._handles:
            handle.remove()
        set_links(dict.fromkeys(self._peers))
        for table in self.tables:
            table.release(keep_optimizer_state=keep_optimizer_state)
