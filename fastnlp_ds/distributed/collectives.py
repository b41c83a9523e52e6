"""Exchanges between all ranks. Objects and numbers go over the mesh's side group, so no card waits for them."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fastNLP.envs import FASTNLP_NO_SYNC

from .. import overrides
from ..accelerator import CPU
from .job import Job

T = TypeVar("T")


def alone() -> bool:
    """Whether fastNLP is running this code on one rank only, as under `rank_zero_call`."""
    return os.environ.get(FASTNLP_NO_SYNC) == "2"


def as_if_alone() -> AbstractContextManager[None]:
    """Mute all collectives in a block. fastNLP's own context for this stays in force after an exception."""
    return overrides.variable(FASTNLP_NO_SYNC, "2")


def _group() -> Any:
    job = Job.current()
    return None if job is None or job.mesh.size == 1 or alone() else job.mesh.side


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if (group := _group()) is None:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def share(value: T, source: int = 0) -> T:
    """The value of rank `source`."""
    box = [value]
    if (group := _group()) is not None:
        dist.broadcast_object_list(box, source, group)
    return box[0]


def maximum(values: Sequence[int]) -> list[int]:
    """The largest that any rank has of each integer."""
    if (group := _group()) is None:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device=CPU)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def total(values: Sequence[float]) -> list[float]:
    """The sum over the ranks of each number."""
    tensor = torch.tensor(values, dtype=torch.float64, device=CPU)
    if (group := _group()) is not None:
        dist.all_reduce(tensor, group=group)
    return tensor.tolist()


def barrier() -> None:
    """Wait until every rank is here."""
    maximum([0])


def from_rank_zero(tensor: torch.Tensor, device: torch.device, source: int = 0) -> torch.Tensor:
    """Rank 0's tensor, or that of another `source`, broadcast between the devices."""
    tensor = tensor.to(device)
    if dist.get_world_size() > 1 and tensor.numel() and not tensor.is_sparse:
        tensor = tensor.contiguous()
        dist.broadcast(tensor.view(-1).view(torch.uint8), src=source)
    return tensor


def together(work: Callable[[], T]) -> T:
    """Run `work`, which must hold no collective. If it fails on any rank, raise that error on all of them."""
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:
        failure = error
    reports = gather(None if failure is None else _portable(failure))
    for rank, report in enumerate(reports):
        if report is not None:
            raise report from (failure if rank == dist.get_rank() and failure is not report else None)
    return result


def _portable(error: Exception) -> Exception:
    """The error as a class that every rank can rebuild from its message."""
    known = type(error).__module__.partition(".")[0] in ("builtins", "fastnlp_ds")
    if isinstance(error, OSError) or (known and len(error.args) == 1):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")
