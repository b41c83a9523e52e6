"""Samplers and datasets, and splitting a dataloader over ranks. Nothing here uses DeepSpeed."""

from .balanced import BalancedBatchSampler
from .masked_lm import MaskedLMDataset
from .rebalancing import RebalancingSampler

__all__ = ["BalancedBatchSampler", "MaskedLMDataset", "RebalancingSampler"]
