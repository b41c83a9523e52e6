"""The samples of a *round*, which is one batch from every replica."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from fastnlp_ds.distributed import collectives
from fastnlp_ds.parallel.batch_group import BatchGroup
from fastnlp_ds.training.loss.micro_batch import MicroBatch

_MOST_SHARES = 8  # in a trial


class Round:
    """Fetches samples from the ranks that have them. All its methods are collective."""

    def __init__(self, batch: MicroBatch, group: BatchGroup, in_order: Callable[[list[list[Any]]], list[Any]]) -> None:
        self._batch = batch
        self._own_count = batch.count if group.leads else 0
        self._in_order = in_order

    @functools.cached_property
    def counts(self) -> list[int]:
        """The number of samples that each rank adds."""
        return collectives.gather(self._own_count)

    @functools.cached_property
    def _own(self) -> bytes | None:
        return self._batch.samples() if self._own_count else pickle.dumps([])

    def shares(self, preferred: Sequence[int] = ()) -> list[list[Any]]:
        """The samples of a few ranks, or none if they cannot be had."""
        ranks = [rank for rank in dict.fromkeys([*preferred, *range(len(self.counts))]) if self.counts[rank]]
        own_rank = dist.get_rank()
        stored = [collectives.share(self._own if rank == own_rank else None, rank) for rank in ranks[:_MOST_SHARES]]
        return [pickle.loads(each) for each in stored if each is not None]

    def everything(self, most: int | None = None) -> list[Any] | None:
        """All samples in one process's order, unless there are more than `most`, or they cannot be had."""
        if most is not None and sum(self.counts) > most:
            return None
        shares = self.all_shares()
        return shares and self._in_order(shares)

    def all_shares(self) -> list[list[Any]] | None:
        """Every rank's samples, unless they cannot be had."""
        stored = collectives.gather(self._own)
        return None if None in stored else [pickle.loads(each or b"") for each in stored]
