"""Telling whether two ranks, or a run and its checkpoint, have the same data."""
