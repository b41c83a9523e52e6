"""Callbacks for long runs."""

from fastnlp_ds.callbacks.preemption import PreemptionCallback
from fastnlp_ds.callbacks.throughput import ThroughputCallback

__all__ = ["PreemptionCallback", "ThroughputCallback"]
