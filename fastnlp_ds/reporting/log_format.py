"""One format for a log that is not a terminal, from its first line on. It does not import fastNLP."""

import logging
import os
import sys
from typing import Any

import wrapt

from fastnlp_ds.origin import in_notebook


def install() -> None:
    """Arrange for fastNLP's logger to get it as it is imported, or now if it has been."""
    wrapt.register_post_import_hook(_log_plainly, "fastNLP")


class _PlainFormatter(logging.Formatter):
    """Puts the level before a warning or an error, and the rank before a line that is not rank 0's."""

    def format(self, record: logging.LogRecord) -> str:
        rank = os.environ.get("RANK", "0")
        speaker = "" if rank == "0" else f"Rank: {rank} - "
        label = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        return speaker + label + super().format(record)


def _log_plainly(fastnlp: Any) -> None:
    """fastNLP's default handler would wrap every line of a file into a narrow column."""
    from rich.logging import RichHandler

    is_default = any(isinstance(handler, RichHandler) for handler in fastnlp.logger.handlers)
    if is_default and not sys.stdout.isatty() and not in_notebook():
        fastnlp.logger.set_stdout("raw", fastnlp.logger.level).setFormatter(_PlainFormatter())
