"""Evaluating on several ranks, with the results of one process."""
