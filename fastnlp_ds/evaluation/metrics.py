"""Metrics over ranks, some of which may have seen no batch."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from fastNLP import Metric
from fastNLP.core.drivers.torch_driver import ddp
from fastNLP.core.metrics.backend.torch_backend import backend as torch_backend

from fastnlp_ds import messages, overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.tensors import moved, tensors_in

_GATHER = "fastnlp_torch_all_gather"


@contextmanager
def combined(metrics: list[Any], job: Job, group_size: int) -> Iterator[None]:
    """Let every rank ask every metric for its result within a block. Of ranks that share batches, one counts."""
    with ExitStack() as stack:
        for metric in metrics:
            if isinstance(metric, Metric):
                _wake(metric)
            elif "torchmetrics" in sys.modules and isinstance(metric, torch.nn.Module):
                for part in metric.modules():
                    if isinstance(part, sys.modules["torchmetrics"].Metric) and part.sync_on_compute:
                        stack.enter_context(_merged(part, job.device, group_size))
        if group_size > 1:
            stack.enter_context(_gathering_from_leaders(job, group_size))
        yield


@contextmanager
def _gathering_from_leaders(job: Job, group_size: int) -> Iterator[None]:
    def gather(value: Any, *_: Any, **__: Any) -> list[Any]:
        found: list[Any] = collectives.gather(moved(value, CPU))[::group_size]
        return moved(found, next((tensor.device for tensor in tensors_in(value)), CPU))  # type: ignore[no-any-return]

    counts = getattr(job.supervisor.stalls, "counts", {})
    world = dist.group.WORLD.group_name  # type: ignore[union-attr]
    before = counts.get(world)
    with overrides.attribute(torch_backend, _GATHER, gather), overrides.attribute(ddp, _GATHER, gather):
        yield
    if counts.get(world) != before:
        messages.warn_once(
            f"A metric calls torch.distributed itself, and so counts each sample {group_size} times: that many ranks "
            f"share a batch. Have it use self.all_gather_object, which counts one of them."
        )


def _wake(metric: Any) -> None:
    """A fastNLP metric that was never updated has no backend, and refuses to take part in the aggregation."""
    if metric.aggregate_when_get_metric and any(collectives.gather(metric._updated)) and not metric._updated:
        for backend in (metric.backend, *(element.backend for element in metric.elements.values())):
            if not backend.is_specified():
                backend._convert_backend("torch")
        metric._updated = True


@contextmanager
def _merged(metric: Any, device: torch.device, group_size: int) -> Iterator[None]:
    """torchmetrics gathers tensor by tensor, and hangs when the ranks' lists differ in length or type."""
    own = {name: getattr(metric, name) for name in metric._defaults}
    report = moved(own, CPU) if metric._update_count else None
    reports = [report for report in collectives.gather(report)[::group_size] if report is not None] or [own]
    for name, reduce in metric._reductions.items():
        values = moved([report[name] for report in reports], device)
        if isinstance(own[name], list):
            merged: Any = [item for value in values for item in value]
        else:
            merged = torch.stack(values) if reduce is None else reduce(torch.stack(values))
        setattr(metric, name, merged)
    flags = {"_to_sync": metric._to_sync, "_update_count": metric._update_count}
    metric._to_sync = False
    metric._update_count = max(metric._update_count, 1)
    try:
        yield
    finally:
        for name, value in (own | flags).items():
            setattr(metric, name, value)
