"""`fastnlp-ds preview`: a run's data as the model will see it. No weights are loaded, and nothing is written."""

import io
import re
import sys
from collections import Counter

import numpy as np

from fastnlp_ds.commands.train.data import Data, load, open_task, remarks_on
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tasks.task import Shown, Task

_SAMPLES = 3
_MOST_CHARACTERS = 400  # of a piece of text
_MOST_LABELS = 20
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f⟦⟧]")


def preview(run: Run) -> None:
    """Print a few rows of each source, and the counts."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    task, sources = open_task(run)
    data = load(task, sources)
    print("\nWhat is learnt stands between ⟦ and ⟧.")
    for source, rows in data.read:
        count = len(rows.items)
        for at in sorted({*np.linspace(0, count - 1, _SAMPLES if source.is_for_training else 1).astype(int).tolist()}):
            print(f"\n{source.name}, row {at + 1:,} of {count:,}, {rows.lengths[at]:,} tokens")
            _print_row(task.show(rows.items[at]))
    print()
    for title, text in _counts(task, data):
        print(f"{title + ':' if title else '':<12}{text}")


def _print_row(shown: Shown) -> None:
    opening, closing = ("⟦\x1b[32m", "\x1b[0m⟧") if sys.stdout.isatty() else ("⟦", "⟧")
    for title, pieces in shown.items():
        text = "".join(
            f"{opening}{_short(piece)}{closing}" if is_learnt else _short(piece) for piece, is_learnt in pieces
        )
        print(f"  {title + ':':<12}{text.strip()}")


def _short(text: str) -> str:
    """A text on one line, without its middle if it is long."""
    half = _MOST_CHARACTERS // 2
    if len(text) > _MOST_CHARACTERS + 50:
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _counts(task: Task, data: Data) -> list[tuple[str, str]]:
    run = task.run
    lines = []
    for source, rows in data.read:
        weight = f", at weight {source.entry.weight:g}" if source.entry.weight != 1 else ""
        tokens = f"{int(np.sum(rows.lengths)):,} tokens, at most {max(rows.lengths):,} in a row"
        title = "train" if source.is_for_training else "evaluate"
        lines.append((title, f"{source.name}{weight}: {len(rows.items):,} rows, {tokens}"))
        untouched = [f"0 {what}" for what in ("cut", "dropped") if not rows.counts[what]]
        lines.append(("", "; ".join([*remarks_on(rows, run), *untouched])))
    if data.num_held_out:
        lines.append(("evaluate", f"{data.num_held_out:,} rows of train, which are not trained on"))
    if labels := task.label_counts(data.train):
        lines.append(("labels", f"{len(labels):,} in train: {_commonest_and_rarest(labels)}"))
    steps = data.steps
    lines.append(("steps", f"{steps.total:,} of {run.batch_size:,} rows. An epoch has {steps.rows_per_pass:,} rows"))
    settings = [f"{key} {getattr(run, key)}" for key in ("learning_rate", "max_length", "metric")]
    return [*lines, ("settings", ", ".join(settings))]


def _commonest_and_rarest(labels: Counter[str]) -> str:
    shown = [f"{_short(label)} {count:,}" for label, count in labels.most_common()]
    half = _MOST_LABELS // 2
    return ", ".join(shown if len(shown) <= _MOST_LABELS else [*shown[:half], "...", *shown[-half:]])
