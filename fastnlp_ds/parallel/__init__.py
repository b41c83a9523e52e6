"""Spreading experts and embedding tables over the ranks of a Trainer."""
