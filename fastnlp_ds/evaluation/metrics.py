"""Metrics over ranks, some of which may have seen no batch."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from fastNLP import Metric

from ..accelerator import CPU
from ..distributed import collectives
from ..tensors import moved


@contextmanager
def combined(metrics: list[Any], device: torch.device) -> Iterator[None]:
    """Let every rank ask every metric for its result within a block."""
    with ExitStack() as stack:
        for metric in metrics:
            if isinstance(metric, Metric):
                _wake(metric)
            elif "torchmetrics" in sys.modules and isinstance(metric, torch.nn.Module):
                for part in metric.modules():
                    if isinstance(part, sys.modules["torchmetrics"].Metric) and part.sync_on_compute:
                        stack.enter_context(_merged(part, device))
        yield


def forget(metrics: list[Any]) -> None:
    """Empty the metrics that add up over ranks, on a rank whose batches another has counted."""
    for metric in metrics:
        if isinstance(metric, Metric):
            if metric.aggregate_when_get_metric:
                metric.reset()
        elif "torchmetrics" in sys.modules and isinstance(metric, torch.nn.Module):
            for part in metric.modules():
                if isinstance(part, sys.modules["torchmetrics"].Metric) and part.sync_on_compute:
                    part.reset()


def _wake(metric: Any) -> None:
    """A fastNLP metric that was never updated has no backend, and refuses to take part in the aggregation."""
    if metric.aggregate_when_get_metric and any(collectives.gather(metric._updated)) and not metric._updated:
        for backend in (metric.backend, *(element.backend for element in metric.elements.values())):
            if not backend.is_specified():
                backend._convert_backend("torch")
        metric._updated = True


@contextmanager
def _merged(metric: Any, device: torch.device) -> Iterator[None]:
    """torchmetrics gathers tensor by tensor, and hangs when the ranks' lists differ in length or type."""
    own = {name: getattr(metric, name) for name in metric._defaults}
    report = moved(own, CPU) if metric._update_count else None
    reports = [report for report in collectives.gather(report) if report is not None] or [own]
    for name, reduce in metric._reductions.items():
        values = moved([report[name] for report in reports], device)
        if isinstance(own[name], list):
            merged: Any = [item for value in values for item in value]
        else:
            merged = torch.stack(values) if reduce is None else reduce(torch.stack(values))
        setattr(metric, name, merged)
    flags = {"_to_sync": metric._to_sync, "_update_count": metric._update_count}
    metric._to_sync, metric._update_count = False, max(metric._update_count, 1)
    try:
        yield
    finally:
        for name, value in (own | flags).items():
            setattr(metric, name, value)
