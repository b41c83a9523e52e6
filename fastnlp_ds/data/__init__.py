"""Samplers, datasets, readers of files, and splitting a dataloader over ranks. Nothing here uses DeepSpeed."""

from fastnlp_ds.corpus.sources import read_documents
from fastnlp_ds.data.balanced import BalancedBatchSampler
from fastnlp_ds.data.masked_lm import MaskedLMDataset
from fastnlp_ds.data.rebalancing import RebalancingSampler
from fastnlp_ds.files.conll import read_conll
from fastnlp_ds.files.labels import read_labelled
from fastnlp_ds.files.tables import read_table
from fastnlp_ds.files.text import read_lines

__all__ = [
    "BalancedBatchSampler",
    "MaskedLMDataset",
    "RebalancingSampler",
    "read_conll",
    "read_documents",
    "read_labelled",
    "read_lines",
    "read_table",
]
