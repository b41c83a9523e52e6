"""The ways in which a pass saves work. `lm/scoring.py` takes those that `lm/trial.py` has found to be right."""
