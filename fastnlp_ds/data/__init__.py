"""Samplers, and splitting a dataloader over ranks. Nothing here uses DeepSpeed."""

from .balanced import BalancedBatchSampler

__all__ = ["BalancedBatchSampler"]
