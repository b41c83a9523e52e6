"""Ranks, the engine, and evaluation. DeepSpeed's private API is touched here and nowhere else."""
