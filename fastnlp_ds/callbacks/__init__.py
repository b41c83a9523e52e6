"""Callbacks for long runs."""

from .preemption import PreemptionCallback
from .throughput import ThroughputCallback

__all__ = ["PreemptionCallback", "ThroughputCallback"]
