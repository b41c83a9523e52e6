"""`fastnlp-ds train` and `fastnlp-ds preview`: a run from one file."""
