"""Running a batch that does not fit a few rows at a time. Such a run of rows is a *chunk*."""
