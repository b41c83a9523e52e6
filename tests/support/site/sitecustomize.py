"""Runs as the tests' processes start. The collector would take a quarter of the time to import torch and fastNLP."""

import gc

gc.set_threshold(200_000)
