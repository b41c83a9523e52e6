"""A Trainer's run: its batches, its length, and where it is."""
