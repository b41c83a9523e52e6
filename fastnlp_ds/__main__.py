"""Runs the command as `python -m fastnlp_ds`."""

import sys

from fastnlp_ds.commands.cli import main

sys.exit(main())
