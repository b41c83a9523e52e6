"""The exchanges that the replicas make within a pass, and the check that all are at the same one."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds.distributed import consistency
from fastnlp_ds.hf import routers
from fastnlp_ds.nn import MoE
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.spread import STATISTICS, Link
from fastnlp_ds.training.rows import statistics
from fastnlp_ds.training.rows.exchange import Around


class PathsDiffer(BaseException):
    """The ranks have come to different exchanges. All raise it, and no handler of the script's is to catch it."""


class Exchanges:
    """Makes the exchanges, and counts those that a backward pass has yet to reverse."""

    def __init__(self, model: nn.Module, replicas: Peers) -> None:
        self.replicas = replicas
        self.pooled: list[torch.Tensor] = []  # in this micro-batch
        self._names = {module: name for name, module in model.named_modules()}
        self._num_waiting = 0

    def meet(self, place: str, value: Any = True) -> bool:
        """Raise unless all ranks are at this place, and return whether all have the same value, and none has None."""
        digest = consistency.digest(value)
        places, (is_missing, most, least) = consistency.compare(
            "a pass over rows", place, value is None, digest, -digest
        )
        if places:
            raise PathsDiffer(f"one rank reached {min(places)} while another reached {max(places)}")
        return not is_missing and most == -least

    def pool(self, layer: nn.Module, own: torch.Tensor, *, counts: bool) -> torch.Tensor:
        """All replicas' statistics for a layer. This one's are zeros unless it `counts`. Collective."""
        if isinstance(layer, MoE) and layer._link:  # whose own exchanges keep the ranks in step
            around: Around = functools.partial(_announced, layer._link)
        else:
            what = "the router's loss of" if routers.is_routed(layer) else "the batch norm"
            self.meet(place := f"{what} {self._names.get(layer) or 'the model'}")
            around = self.expect_backward(place, has_gradient=own.requires_grad)
        pooled = statistics.stacked(own, self.replicas, around, counts=counts)
        if pooled.requires_grad and torch._C._current_graph_task_id() < 0:
            self.pooled.append(pooled)
        return pooled

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that all replicas have alike, for use on their own rows. Its gradient is their mean."""
        return statistics.averaging_gradient(tensor, self.replicas, self.expect_backward("a backbone's input"))

    def expect_backward(self, place: str, *, has_gradient: bool = True) -> Around:
        """Note an exchange that backward will reverse, and return what must surround it there."""
        is_recomputed = torch._C._current_graph_task_id() >= 0
        self._num_waiting += has_gradient and not is_recomputed
        return functools.partial(self._in_backward, place)

    @contextmanager
    def _in_backward(self, place: str) -> Iterator[None]:
        consistency.compare(f"the backward pass of {place}", None)
        yield
        self._num_waiting -= 1

    def are_waiting(self) -> bool:
        """Whether backward has yet to reverse any."""
        return self._num_waiting > 0

    def end_backward(self) -> None:
        """Expect nothing more of the passes so far."""
        self._num_waiting = 0

    def forget(self) -> None:
        """Let go of their graphs."""
        self.pooled = []
        self._num_waiting = 0


@contextmanager
def _announced(link: Link) -> Iterator[None]:
    link.announce(STATISTICS, 0)
    yield
