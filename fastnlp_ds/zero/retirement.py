"""Freeing an engine whose model lives on. Gathering takes all ranks, so the shards stay until a Trainer wants them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from fastnlp_ds import overrides
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer
from fastnlp_ds.zero.sharding import MasterBlock, Sharding


def destroy_engine(engine: Any) -> None:
    """Have DeepSpeed take its hooks off the model, apart from those that gather stage 3's weights."""
    hooks = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    is_gathering = hasattr(hooks, "partition_all_parameters")
    with overrides.own_attribute(hooks if is_gathering else SimpleNamespace(), "destroy", lambda: None):
        engine.destroy()


def free_buffers(sharding: Sharding, inner: InnerOptimizer | None, reducer: object) -> "RetiredOptimizer | None":
    """Cut a sharding off from its engine, free that engine's buffers, and return what stands for its `inner`."""
    zero = sharding.zero
    retired = RetiredOptimizer(inner) if inner else None
    sharding.leave_engine()
    for owner in (inner, reducer, zero if zero is not sharding.zero else None):
        if owner is not None:
            vars(owner).clear()
    return retired


def empty_engine(engine: Any) -> None:
    """Leave an engine only its counts and its module. Its cycles would keep the rest until the next collection."""
    for name, value in list(vars(engine).items()):
        if not isinstance(value, int | float | str | None) and name not in vars(torch.nn.Module()) | {"module": None}:
            del vars(engine)[name]


class RetiredOptimizer:
    """Stands for the inner optimizer. This rank's part of the state lasts as long as the user keeps the optimizers."""

    def __init__(self, inner: InnerOptimizer) -> None:
        self._optimizers = inner.user
        self._blocks = {state.block: (state.pieces, state.is_flat) for state in inner.states.values()}

    @property
    def states(self) -> dict[MasterBlock, Any]:
        """What the inner optimizer's `states` tell of each block."""
        held = self._optimizers.by_parameter()
        gone = SimpleNamespace(state=defaultdict(dict))
        return {
            block: SimpleNamespace(pieces=pieces, is_flat=is_flat, user=held.get(block.pieces[0].parameter, gone))
            for block, (pieces, is_flat) in self._blocks.items()
        }

    @contextmanager
    def opened(self, block: MasterBlock, *, write: bool = False) -> Iterator[Any]:
        """The block's entry in `states`."""
        yield self.states[block]
