"""A model's experts and sharded tables, for as long as it is in an engine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.parallel import tables
from fastnlp_ds.parallel.exchange_order import ExchangeOrder
from fastnlp_ds.parallel.experts import Experts
from fastnlp_ds.parallel.tables import Table
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.stages import Stage


class SpreadLayers:
    """Leaves each rank its own part of the experts and tables, and links them to the others'. Collective."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizers | None, stage: Stage, dtype: torch.dtype, job: Job
    ) -> None:
        self.experts = Experts(model, stage, job)
        made = [Table(layer, optimizer, dtype, job) for layer in tables.layers(model).values()]
        self.tables: dict[nn.Parameter, Table] = {table.placeholder: table for table in made}
        self._peers = dict[SpreadLayer, Peers]([*self.experts.peers.items(), *((t.layer, t.peers) for t in made)])
        self._handles = self.experts.refuse_gradients_of_absent()
        self.order, self.is_whole = None, False
        if self._peers and job.mesh.size > 1:
            paths = {module: path or "the model" for path, module in model.named_modules()}
            free = not stage.sharding.shards_weights  # or the ranks are in lockstep anyway
            self.order = ExchangeOrder({layer: paths[layer] for layer in self._peers}, in_training=free)
            for layer, own in self._peers.items():
                layer._link = self.order.link(layer, own)

    def __bool__(self) -> bool:
        return bool(self._peers)

    def is_spread(self, parameter: nn.Parameter) -> bool:
        """Whether it is an expert's or a table's."""
        return parameter in self.tables or parameter in self.experts.sets

    @contextmanager
    def whole(self, *, write: bool = False) -> Iterator[None]:
        """Give this rank every expert and row for a block. With `write`, edits to the rows are kept. Collective."""
        with ExitStack() as stack:
            stack.enter_context(overrides.attribute(self, "is_whole", True))
            stack.enter_context(self.experts.whole())
            for table in self.tables.values():
                stack.enter_context(table.layer._whole(write=write))
            yield

    @contextmanager
    def editing_gradients(self, edit: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Within a block, pass the gradient of each layer's output through `edit` before it leaves this rank."""
        links = {layer: layer._link for layer in self._peers if layer._link}
        try:
            for layer, link in links.items():
                layer._link = replace(link, edit_gradient=edit)
            yield
        finally:
            for layer, link in links.items():
                layer._link = link

    def release(self, *, keep_optimizer_state: bool) -> None:
        """Make them ordinary layers again."""
        for handle in self._handles:
            handle.remove()
        for layer in self._peers:
            layer._link = None
        for table in self.tables.values():
            table.release(keep_optimizer_state=keep_optimizer_state)
