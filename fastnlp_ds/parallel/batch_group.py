"""The ranks that work on one batch, under sequence or tensor parallelism."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.job import Job, in_user_code
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.tensors import checksum, moved, tensors_in

_running: ContextVar["BatchGroup | None"] = ContextVar("running", default=None)


def running() -> "BatchGroup | None":
    """The ranks that are in this forward pass with the same inputs, if there are several."""
    return None if in_user_code() else _running.get()


@contextmanager
def resumed(group: "BatchGroup | None") -> Iterator[None]:
    """A block that is, or repeats, a forward pass of these ranks."""
    token = _running.set(group)
    try:
        yield
    finally:
        _running.reset(token)


class BatchGroup:
    """`peers` are the `size` neighbours that get one batch, and `replicas` one rank of each group. Collective."""

    def __init__(self, job: Job, size: int = 1) -> None:
        self._device = job.device
        self.size = size
        self.peers, self.replicas = job.mesh.split(size, job.group_timeout) if size > 1 else (Peers(), job.mesh.world)
        self._side = job.mesh.side_of_row(size, job.group_timeout) if size > 1 else None

    @property
    def leads(self) -> bool:
        """Whether this rank's batches, and its results, stand for its group's."""
        return self.peers.rank == 0

    def share(self, batch: Any) -> Any:
        """The leader's batch, whatever random transforms made it. Its generators' state comes with it."""
        box = [(moved(batch, CPU), randomness.capture(self._device)) if self.leads else None]
        dist.broadcast_object_list(box, group=self._side, group_src=0)
        if self.leads or box[0] is None:
            return batch
        randomness.restore(box[0][1], self._device)
        return box[0][0]

    def agree(self, inputs: Any) -> None:
        """Raise unless all have these inputs, and take the leader's random state, so that dropout is the same."""
        reports: list[Any] = [None] * self.size
        own = digest_of(inputs), randomness.capture(self._device) if self.leads else None
        dist.all_gather_object(reports, own, self._side)
        if any(digest != own[0] for digest, _ in reports):
            raise ValueError(
                f"{self.size} neighbouring ranks work on one batch, and they have given the model different inputs. "
                f"With use_dist_sampler=False, choose a rank's data by rank // {self.size}. A callback that changes "
                f"the batch must draw from the global generators, which these ranks share."
            )
        randomness.restore(reports[0][1], self._device)

    def maximum(self, *values: int) -> list[int]:
        """The largest that any rank of the group has of each integer."""
        tensor = torch.tensor(values, dtype=torch.int64, device=CPU)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._side)
        return tensor.tolist()

    @contextmanager
    def in_pass(self, inputs: Any) -> Iterator[None]:
        """A block in which the group runs the model together on these inputs."""
        self.agree(inputs)
        with resumed(self):
            yield


def digest_of(inputs: Any) -> Any:
    """What shows whether ranks have the same inputs. It leaves out computed tensors, which cards may round apart."""
    tensors = tensors_in(inputs)
    sums = [checksum(tensor) for tensor in tensors if tensor.numel() and not (tensor.requires_grad or tensor.is_sparse)]
    plain = repr([leaf for leaf in tree_leaves(inputs) if isinstance(leaf, numbers.Number | str)])
    return [tuple(tensor.shape) for tensor in tensors], [each.tolist() for each in sums], plain
