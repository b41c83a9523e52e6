"""What the package tells its user: log lines, which only rank 0 prints, and the pieces of error messages."""

import datetime
import difflib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping


def info(message: str) -> None:
    """Log a line on rank 0."""
    _log("info", message)


def table(lines: Mapping[str, str]) -> None:
    """Log lines on rank 0, each after its title."""
    for title, text in lines.items():
        _log("info", f"{title:<14}{text}")


def warn(message: str) -> None:
    """Log a warning on rank 0."""
    _log("warning", message)


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning on rank 0, unless the same one was logged before."""
    _log("warning", message)


def _log(level: str, message: str) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if "fastNLP" in sys.modules:
        getattr(sys.modules["fastNLP"].logger, level)(message, stacklevel=4)
    else:
        print(message if level == "info" else f"{level.upper()}: {message}", file=sys.stderr)


def alert(message: str) -> None:
    """Print from any rank or thread, past a progress bar's redirection, for a process that may be about to die."""
    os.write(2, f"[fastnlp_ds rank {os.environ.get('RANK', '0')}] {message}\n".encode())


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error, once. Python 3.10 prints no notes, so there it joins the message."""
    if sys.version_info >= (3, 11):
        if note not in getattr(error, "__notes__", []):
            error.add_note(note)
    elif note not in str(error):
        error.args = (f"{error}\n{note}",)


def require(module: str, user: str, *, extra: str) -> None:
    """Raise, naming the extra to install, if an optional module is missing."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f'{user} needs {module}. Run `pip install ".[{extra}]"` in a clone of fastnlp_ds.')


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence with the nearest spelling of `word`, or with all choices when none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def some(names: Iterable[object], limit: int = 8) -> str:
    """The first few names, and a count of the rest."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def duration(seconds: float) -> str:
    """A length of time as text."""
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


def listed(title: str, problems: list[str]) -> str:
    """One problem as it is, or several as a list under the title."""
    return problems[0] if len(problems) == 1 else "\n  - ".join([title, *problems])
