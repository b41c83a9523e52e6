"""Small exchanges between ranks. Tensors are integers on the rank's device, which every backend can reduce."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fastNLP.envs import FASTNLP_NO_SYNC

T = TypeVar("T")


def alone() -> bool:
    """Whether fastNLP is running this code on one rank only, as under `rank_zero_call`."""
    return os.environ.get(FASTNLP_NO_SYNC) == "2"


@contextmanager
def as_if_alone() -> Iterator[None]:
    """fastNLP's own context for this stays in force after an exception."""
    before = os.environ.get(FASTNLP_NO_SYNC, "0")
    os.environ[FASTNLP_NO_SYNC] = "2"
    try:
        yield
    finally:
        os.environ[FASTNLP_NO_SYNC] = before


@contextmanager
def connecting_quietly() -> Iterator[None]:
    """In torch 2.9 gloo prints a line on every rank for each new group."""
    if torch.__version__ >= "2.10":
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def gather(value: T) -> list[T]:
    if dist.get_world_size() == 1 or alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def share(value: T, source: int = 0) -> T:
    if dist.get_world_size() == 1 or alone():
        return value
    box = [value]
    dist.broadcast_object_list(box, src=source)
    return box[0]


def maximum(values: Sequence[int], device: torch.device) -> list[int]:
    if dist.get_world_size() == 1 or alone():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
    return tensor.tolist()


def from_rank_zero(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.to(device)
    if dist.get_world_size() > 1 and tensor.numel() and not tensor.is_sparse:
        tensor = tensor.contiguous()
        dist.broadcast(tensor.view(-1).view(torch.uint8), src=0)
    return tensor


def barrier(device: torch.device) -> None:
    """torch's own has to guess the card, and on some backends does not hold the host."""
    maximum([0], device)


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
