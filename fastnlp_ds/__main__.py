"""Runs the command as `python -m fastnlp_ds`."""

import sys

from .cli import main

sys.exit(main())
