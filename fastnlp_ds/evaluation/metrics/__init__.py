"""Metrics of any kind. Rank 0 computes each, from all ranks' sums or from their batches."""
