"""The lines with which a run ends."""

import functools
import json
import math
import numbers
import os
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastNLP import CheckpointCallback, HasMonitorCallback, LoadBestModelCallback

from fastnlp_ds import messages
from fastnlp_ds.config.memory import gib
from fastnlp_ds.distributed import consistency
from fastnlp_ds.reporting.display import plain_results
from fastnlp_ds.training.runtime import Runtime


class Ending:
    """Follows a Trainer's run, and then prints its time, peak memory, best result and last save."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer, self._runtime = trainer, runtime
        self._first_step, self._results = 0, dict[str, Any]()
        self._saves: dict[str, list[Path]] = {"Checkpoint:": [], "Saved model:": []}
        wrappers: dict[str, Callable[..., Any]] = {
            "run": self._run,
            "on_train_begin": self._on_train_begin,
            "on_evaluate_end": self._on_evaluate_end,
            "save_checkpoint": functools.partial(self._save, self._saves["Checkpoint:"]),
            "save_model": functools.partial(self._save, self._saves["Saved model:"]),
        }
        for name, wrapper in wrappers.items():
            original = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(original)(functools.partial(wrapper, original)))

    def _on_train_begin(self, event: Callable[[], None]) -> None:
        self._first_step = self._runtime.engine.global_steps
        self._saves["Checkpoint:"] += [origin[0]] if (origin := self._runtime.resumed_from) else []
        event()

    def _on_evaluate_end(self, event: Callable[[Any], None], results: Any) -> None:
        self._results = plain_results(results)
        event(results)

    def _save(self, saves: list[Path], save: Callable[..., Any], folder: Any, *args: Any, **kwargs: Any) -> Any:
        result = save(folder, *args, **kwargs)
        saves += [Path(folder).absolute()] if isinstance(folder, str | os.PathLike) else []
        return result

    def _run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        result = run(*args, **kwargs)
        if not (self._runtime.job.supervisor.broken or self._runtime.released):
            self._show(time.monotonic() - began)
        return result

    def _show(self, seconds: float) -> None:
        engine, own_peak = self._runtime.engine, self._runtime.job.placement.accelerator.peak_bytes()
        (peak,) = consistency.compare("the end of a run", None, own_peak).maxima
        earlier = f", after {self._first_step:,} earlier" if self._first_step else ""
        skipped = f"; {engine.skipped_steps:,} skipped for NaN or infinity" if engine.skipped_steps else ""
        steps = f"{engine.global_steps - self._first_step:,} step(s)"
        lines = {"Finished:": f"{steps} in {messages.duration(seconds)}{earlier}{skipped}"}
        lines["Peak memory:"] = f"{gib(peak)} on the fullest rank"
        if best := _best_of(self._trainer.callback_manager.all_callbacks):
            lines["Best result:"] = best
        elif self._results:  # without a monitor nothing says which is best
            lines["Last result:"] = textwrap.shorten(json.dumps(self._results, ensure_ascii=False), 300)
        for title, saves in self._saves.items():
            if last := next(filter(os.path.exists, reversed(saves)), None):
                lines[title] = str(last)
        messages.table(lines)
        if self._runtime.resumed_from and engine.global_steps == self._first_step:
            messages.warn("The resumed run had no step left, so nothing was trained. Give a new run its own folder.")


def _best_of(callbacks: list[Any]) -> str | None:
    """The best value of the first monitor that has seen one, with its batch if that is known."""
    for callback in callbacks:
        owner, batch = callback, None
        value: Any = math.inf
        if isinstance(callback, HasMonitorCallback):
            value = callback.monitor_value
            is_keeper = isinstance(callback, LoadBestModelCallback)
            batch = callback.meta["batch"] if is_keeper else getattr(callback, "best_monitor_step", None)
        elif isinstance(callback, CheckpointCallback) and (saver := callback.topk_saver).topk_queue.topk_dict:
            owner, value = saver, max(saver.topk_queue.topk_dict.values()) * (1 if saver.larger_better else -1)
        if isinstance(value, numbers.Real) and math.isfinite(value):
            name = owner._real_monitor if isinstance(owner._real_monitor, str) else owner.monitor_name
            return f"{name} = {value:.6g}" + (f", after batch {batch}" if batch else "")
    return None
