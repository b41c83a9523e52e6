"""Splitting a dataloader over ranks, and picking an epoch up in its middle. Nothing here imports DeepSpeed."""
