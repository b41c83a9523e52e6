"""Splitting a dataloader over the ranks, and picking an epoch up in its middle."""
