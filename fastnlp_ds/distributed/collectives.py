"""Exchanges between all ranks. Objects and numbers go over the mesh's side group, so no card waits for them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fastNLP.envs import FASTNLP_NO_SYNC

from fastnlp_ds import overrides
from fastnlp_ds.authorship import OURS, package_of
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.job import Job

T = TypeVar("T")
_ON_ALL_RANKS = "_raised_on_all_ranks"
_lone_calls: list[str] = []


def alone() -> bool:
    """Whether fastNLP is running this code on one rank only, as under `rank_zero_call`."""
    return os.environ.get(FASTNLP_NO_SYNC) == "2"


@contextmanager
def as_if_alone(call: str) -> Iterator[None]:
    """Mute all collectives in a block, for which the other ranks wait. `call` names it in errors."""
    _lone_calls.append(call)
    try:
        with overrides.variable(FASTNLP_NO_SYNC, "2"):
            yield
    finally:
        _lone_calls.pop()


def others_are_waiting() -> str | None:
    """The name of the `as_if_alone` block that is running, if one is."""
    return _lone_calls[-1] if _lone_calls and alone() else None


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


def gather_on_rank_zero(value: T) -> list[T]:
    """Every rank's value on rank 0, and none on the others."""
    if (group := _group()) is None:
        return [value]
    values: list[Any] | None = None if group.rank() else [None] * group.size()
    dist.gather_object(value, values, group=group, group_dst=0)
    return values or []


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
            vars(report)[_ON_ALL_RANKS] = True
            raise report from (failure if rank == dist.get_rank() and failure is not report else None)
    return result


def on_rank_zero(work: Callable[[], T]) -> T | None:
    """Run `work` on rank 0, which alone gets its result. If it fails, raise that error on all ranks."""
    return together(work if dist.get_rank() == 0 else lambda: None)


def is_raised_on_all(error: Exception) -> bool:
    """Whether an error comes from `together`."""
    return _ON_ALL_RANKS in vars(error)


def _portable(error: Exception) -> Exception:
    """The error as a class that every rank can rebuild from its message."""
    known = package_of(type(error)) in ("builtins", OURS)
    if isinstance(error, OSError) or (known and len(error.args) == 1):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")
