"""Callbacks for long runs."""

from .preemption import PreemptionCallback

__all__ = ["PreemptionCallback"]
