"""The lines with which a run ends."""

import json
import math
import numbers
import os
import textwrap
from pathlib import Path
from typing import Any

from fastNLP import CheckpointCallback, HasMonitorCallback, LoadBestModelCallback

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.history import History
from fastnlp_ds.config.memory import gib
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.reporting.display import plain_results
from fastnlp_ds.training.runtime import Runtime


class Ending:
    """Follows a Trainer's run, and then prints its time, peak memory, best result and last save."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._first_step = 0
        self._results: dict[str, Any] = {}
        self._checkpoints: list[Path] = []
        self._models: list[Path] = []

    def begin(self) -> None:
        """Note the step, and any checkpoint, that training begins from."""
        self._first_step = self._runtime.engine.global_steps
        self._runtime.unpadding.counts.clear()
        self.note_checkpoint(History.of(self._runtime).resumed_from)

    def note_results(self, results: Any) -> None:
        """Note an evaluation's results."""
        self._results = plain_results(results)

    def note_checkpoint(self, folder: Any) -> None:
        """Note where a checkpoint was saved."""
        if isinstance(folder, str | os.PathLike):
            self._checkpoints.append(Path(folder).absolute())

    def note_model(self, folder: Any) -> None:
        """Note where a model was saved, unless that was a buffer."""
        if isinstance(folder, str | os.PathLike):
            self._models.append(Path(folder).absolute())

    def show(self, seconds: float) -> None:
        """Print the lines, unless the job has failed or the driver was closed. Collective."""
        if self._runtime.supervisor.broken or self._runtime.released:
            return
        engine = self._runtime.engine
        own_peak = self._runtime.accelerator.peak_bytes()
        (peak,) = consistency.compare("the end of a run", None, own_peak).maxima
        earlier = f", after {self._first_step:,} earlier" if self._first_step else ""
        skipped = f"; {engine.skipped_steps:,} skipped for NaN or infinity" if engine.skipped_steps else ""
        steps = f"{engine.global_steps - self._first_step:,} step(s)"
        lines = {"Finished:": f"{steps} in {messages.duration(seconds)}{earlier}{skipped}"}
        lines["Peak memory:"] = f"{gib(peak)} on the fullest rank"
        if padding := self._padding():
            lines["Padding:"] = padding
        if best := _best_of(self._trainer.callback_manager.all_callbacks):
            lines["Best result:"] = best
        elif self._results:  # without a monitor nothing says which is best
            lines["Last result:"] = textwrap.shorten(json.dumps(self._results, ensure_ascii=False), 300)
        for title, saves in (("Checkpoint:", self._checkpoints), ("Saved model:", self._models)):
            if last := next(filter(os.path.exists, reversed(saves)), None):
                lines[title] = str(last)
        messages.table(lines)
        if History.of(self._runtime).resumed_from and engine.global_steps == self._first_step:
            messages.warn("The resumed run had no step left, so nothing was trained. Give a new run its own folder.")

    def _padding(self) -> str | None:
        """The share of padding in all ranks' batches, and what leaving it out has saved. Collective."""
        unpadding = self._runtime.unpadding
        if not unpadding.stacks:
            return None
        places, padding, left_out = collectives.total(
            [unpadding.counts[key] for key in ("places", "padding", "left out")]
        )
        if not padding:
            return None
        saved = f"leaving it out saved {left_out / places:.0%} of the layers' work"
        kept = next(iter(unpadding.latest.values()), "kept, since the work saved would not pay for the added calls")
        return f"{padding / places:.0%} of the tokens; {saved if left_out else kept}"


def _best_of(callbacks: list[Any]) -> str | None:
    """The best value of the first monitor that has seen one, with its batch if that is known."""
    for callback in callbacks:
        owner = callback
        batch = None
        value: Any = math.inf
        if isinstance(callback, HasMonitorCallback):
            value = callback.monitor_value
            is_keeper = isinstance(callback, LoadBestModelCallback)
            batch = callback.meta["batch"] if is_keeper else getattr(callback, "best_monitor_step", None)
        elif isinstance(callback, CheckpointCallback) and (saver := callback.topk_saver).topk_queue.topk_dict:
            owner = saver
            value = max(saver.topk_queue.topk_dict.values()) * (1 if saver.larger_better else -1)
        if isinstance(value, numbers.Real) and math.isfinite(value):
            name = owner._real_monitor if isinstance(owner._real_monitor, str) else owner.monitor_name
            return f"{name} = {value:.6g}" + (f", after batch {batch}" if batch else "")
    return None
