"""Where this program runs: the folder that it started in, and whether it is a notebook."""

import os
import sys

START_FOLDER = os.getcwd()
"""As nearly as can be known. New ranks start there, since they repeat any chdir."""


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    return "ipykernel" in sys.modules
