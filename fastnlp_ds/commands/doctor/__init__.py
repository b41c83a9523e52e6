"""`fastnlp-ds doctor`. The report imports no torch: all that could fail, or crash, runs in other processes."""
