"""Samplers, datasets, readers of files, and splitting a dataloader over ranks. Nothing here uses DeepSpeed."""

from ..corpus.sources import read_documents
from ..files.tables import read_table
from ..files.text import read_lines
from .balanced import BalancedBatchSampler
from .masked_lm import MaskedLMDataset
from .rebalancing import RebalancingSampler

__all__ = [
    "BalancedBatchSampler",
    "MaskedLMDataset",
    "RebalancingSampler",
    "read_documents",
    "read_lines",
    "read_table",
]
