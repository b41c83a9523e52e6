"""Runs as the tests' processes start. The collector would take a quarter of the time to import torch and fastNLP."""

import gc
import os
import sys

gc.set_threshold(200_000)
# A script runs as if these were not installed, since fastNLP and DeepSpeed would spend seconds on importing them.
sys.modules.update(dict.fromkeys(os.environ.get("TEST_WITHOUT", "").split()))
