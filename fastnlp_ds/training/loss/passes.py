"""What surrounds `train_step` and backward: the random draws, the record of the loss, the backbones and the pooling."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.hf import routers
from fastnlp_ds.parallel.batch_group import digest_of
from fastnlp_ds.tensors import identity_of, nodes_behind, without_mode
from fastnlp_ds.training.draws import Draws
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.record import Record
from fastnlp_ds.training.rows import statistics
from fastnlp_ds.training.rows.backbones import Backbones
from fastnlp_ds.training.rows.meeting import Exchanges
from fastnlp_ds.training.rows.plans import Plans
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.writes import KeepingWeights
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime


class Passes:
    """Runs the passes of the micro-batch in hand. It has a `record` by weights, and `backbones` by rows."""

    def __init__(self, runtime: "Runtime", draws: Draws) -> None:
        self._draws = draws
        self._model = runtime.model
        self._is_in_lockstep = runtime.zero.lockstep is not None  # which compares the ranks' paths by itself
        self._has_replicas = runtime.group.replicas.size > 1
        self.exchanges = Exchanges(runtime.model, runtime.group.replicas)
        self.backbones = Backbones(runtime.model, {}, self.exchanges)
        self.record: Record | None = None
        self.snapshots: list[Snapshot] = []  # from which the micro-batch could begin again
        self._batch = MicroBatch()
        self._norms = statistics.batch_norms(runtime.model) if self._has_replicas else []
        self._experts = statistics.experts(runtime.model) if self._has_replicas else []
        self._pooling: list[nn.Module] = []
        self._routed = routers.routed_models(runtime.model) if self._has_replicas else []
        self._has_pooled_routers = False
        self._budget = runtime.budget
        self._keeps_weights = False
        self._delivered: Any = None

    def begin(self, batch: MicroBatch, layers: dict[nn.Module, str] | None, *, pools: bool) -> None:
        """Begin a micro-batch. Its loss is recorded, outside the `layers`, unless it has stated its weight."""
        self._batch = batch
        self.snapshots = []
        self.record = None if layers is None else Record(layers, self.snapshots)
        is_stated = layers is None and not batch.is_whole
        self._pooling = [*self._norms, *self._routed, *(() if is_stated else self._experts)] if pools else []
        self.exchanges.forget()

    def keep_routers_apart(self) -> None:
        """From now on, leave each router's loss that of its own call."""
        self._routed = []
        self._has_pooled_routers = False

    @property
    def has_statistics(self) -> bool:
        """Whether a batch norm or a router is known to take statistics of a whole round."""
        return bool(self._norms) or self._has_pooled_routers or any(map(routers.is_asked_for, self._routed))

    @property
    def is_pooling(self) -> bool:
        """Whether any layer exchanges statistics in this micro-batch."""
        return bool(self._pooling)

    def note_delivery(self, batch: Any) -> None:
        """Note the batch as the loop has got it, before any callback."""
        self._delivered = identity_of(batch) if self._batch.is_whole else None

    def keep_weights(self) -> None:
        """Leave out the next pass's own edits of weights, since it has made them before its batch began again."""
        self._keeps_weights = True

    def end(self) -> None:
        """Let go of the micro-batch's graphs."""
        self.snapshots.clear()
        self.exchanges.forget()
        self._delivered = None

    def use_backbones(self, plans: Plans) -> None:
        """Run these from now on, where a batch is whole."""
        self.backbones = Backbones(self._model, plans, self.exchanges, self._draws.apart)

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `train_step`."""
        keeping = KeepingWeights() if self._keeps_weights else nullcontext()
        self._keeps_weights = False
        with self._pooled(), keeping:
            if self._batch.is_whole and self._is_same_everywhere(batch):
                self._draws.join(self._batch.seed)
                self._batch.seed = None
                outputs = self.backbones.forward(call, batch)
            else:
                with self._draws.apart() if self._has_replicas else nullcontext():
                    outputs = self.record.watch(call, batch) if self.record else call(batch)
        may_meet = any(map(statistics.uses_batch, self._norms)) or bool(self._routed)
        if self._pooling and may_meet and not self._is_in_lockstep:
            self.exchanges.meet("the end of train_step")
        return outputs

    def _is_same_everywhere(self, batch: Any) -> bool:
        """A callback may have made a batch of its own, from data or a generator that other ranks do not share."""
        return identity_of(batch) == self._delivered or not consistency.compare("a pass", digest_of(batch)).differing

    @contextmanager
    def backward(self) -> Iterator[None]:
        """A backward pass, which may run parts of the model again."""
        with ExitStack() as stack:
            stack.callback(self.exchanges.end_backward)
            stack.enter_context(self._pooled())
            if self._batch.is_whole:
                stack.enter_context(self.backbones.running())
            yield

    def unwatched(self) -> AbstractContextManager[None]:
        """A block of the driver's, within code of the script's that is being recorded."""
        return without_mode(self.record) if self.record else nullcontext()

    def _pooled(self) -> AbstractContextManager[None]:
        return statistics.pooling(self._pooling, self._pool, self._before_write) if self._pooling else nullcontext()

    def _pool(self, layer: nn.Module, own: torch.Tensor) -> torch.Tensor:
        if layer in self._routed:
            if self._budget.is_probing:  # which a rank may do alone
                return own[None]
            self._has_pooled_routers = True
        if self._batch.is_whole:
            return self.backbones.pool(layer, own)
        return self.exchanges.pool(layer, own, counts=self._batch.count > 0)

    def _before_write(self, tensor: torch.Tensor) -> None:
        for snapshot in self.snapshots:
            snapshot.keep(tensor)

    def tied_to_pools(self, loss: torch.Tensor, *, may_differ: bool) -> torch.Tensor:
        """The loss, tied to each pooled statistic that any rank's reaches, lest it miss an exchange. Collective."""
        pooled = self.exchanges.pooled
        if not pooled or not may_differ:
            return loss
        reached = nodes_behind([loss])
        wanted = collectives.maximum([each.grad_fn in reached for each in pooled])
        missed = [
            each for each, is_wanted in zip(pooled, wanted, strict=True) if is_wanted and each.grad_fn not in reached
        ]
        return sum((each[:0].sum() for each in missed), loss)
