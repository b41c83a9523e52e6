"""Samplers and datasets, and splitting a dataloader over ranks. Nothing here uses DeepSpeed."""

from .balanced import BalancedBatchSampler
from .masked_lm import MaskedLMDataset

__all__ = ["BalancedBatchSampler", "MaskedLMDataset"]
