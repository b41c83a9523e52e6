"""The tasks of a run file. Each module has one, and is named after it."""
