"""Where the script started, as nearly as can be known. New ranks start there, since they repeat any chdir."""

import os

START_FOLDER = os.getcwd()
