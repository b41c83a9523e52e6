"""What a Trainer shows while it runs: fastNLP's progress callbacks, with the means of all ranks and fewer lines."""

import functools
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import rich
from fastNLP import FitlogCallback, MoreEvaluateCallback, RawTextCallback, RichCallback, TqdmCallback
from fastNLP.core.utils.rich_progress import DummyFRichProgress

from fastnlp_ds import messages, overrides
from fastnlp_ds.data.sharding import loaders, position
from fastnlp_ds.distributed import collectives
from fastnlp_ds.overrides import replace_hook
from fastnlp_ds.reporting.fitlog_loss import FitlogLoss
from fastnlp_ds.reporting.means import Means

_KINDS = (RawTextCallback, RichCallback, TqdmCallback)
_BAR_EVENTS = ("on_train_begin", "on_train_epoch_begin", "on_train_epoch_end")
_BATCHES_PER_LINE = 50
_SECONDS_PER_LINE = 60
_MOST_BAR_CHARACTERS = 24


class Display:
    """Collects a Trainer's means whenever a progress callback of any rank is about to show them.

    :param given: the Trainer's argument `callbacks`.
    """

    def __init__(self, trainer: Any, means: Means, given: list[Any]) -> None:
        self._trainer = trainer
        self._means = means
        self._paces: set[tuple[int, int]] = set()
        callbacks = trainer.callback_manager.all_callbacks
        self._views = [
            _View(trainer, callback, means, is_asked=callback in given or trainer.progress_bar != "auto")
            for callback in callbacks
            if isinstance(callback, _KINDS)
        ]
        self._fitlogs = [
            FitlogLoss(trainer, callback, means)
            for callback in callbacks
            if isinstance(callback, FitlogCallback) and callback.log_loss_every > 0
        ]
        evaluating = [callback for callback in callbacks if isinstance(callback, MoreEvaluateCallback)]
        for number, callback in enumerate(evaluating, 1):
            _name_results(trainer, callback, type(callback).__name__ + (f" {number}" if evaluating[1:] else ""))

    def begin_epoch(self) -> None:
        """Find out how often any rank shows means. Their callbacks differ where only one has a terminal. Collective."""
        own = {view.pace for view in self._views} | {(1, 1) for _ in self._fitlogs}
        self._paces = set().union(*collectives.gather(own))

    def end_batch(self) -> None:
        """Collect the means if they are about to be shown. Collective."""
        done = self._trainer.global_forward_batches
        if any(done % every == 0 and done % accumulation < every for every, accumulation in self._paces):
            self._means.collect()
        for fitlog in self._fitlogs:
            fitlog.end_batch()

    def end_epoch(self) -> None:
        """Print the epoch's means. Collective."""
        if self._paces:
            self._means.collect()
        for view in self._views:
            view.end_epoch()


class _View:
    """One progress callback on one rank. A subclass gets the mean loss, and otherwise prints what it did."""

    def __init__(self, trainer: Any, callback: Any, means: Means, *, is_asked: bool) -> None:
        self._trainer = trainer
        self._callback = callback
        self._is_subclass = type(callback) not in _KINDS
        self._recent = means.new_reader()
        self._epoch = means.new_reader()
        self._shown: dict[str, float] = {}
        self._sums_its_own = all(type(callback).on_before_backward is not kind.on_before_backward for kind in _KINDS)
        self._epoch_began = self._printed = time.monotonic()
        self._is_raw = isinstance(callback, RawTextCallback)
        is_hidden = False
        if isinstance(callback, RichCallback) and callback.progress_bar.dummy:
            is_hidden = not self._is_subclass
            callback.progress_bar = _ResultsOnly() if trainer.driver.global_rank == 0 else callback.progress_bar
        self._prefers_minutes = is_hidden or (self._is_raw and not is_asked)
        hooks: dict[str, Callable[..., None]] = {"on_train_batch_end": self._on_batch_end}
        hooks |= {event: functools.partial(self._on_bar_event, event) for event in _BAR_EVENTS}
        if not self._is_subclass:  # its own would read each loss before backward, and so wait for the card
            hooks |= {"on_before_backward": lambda *_: None, "on_evaluate_end": self._on_evaluate_end}
        for event, hook in hooks.items():
            replace_hook(trainer, callback, event, hook)

    @property
    def _has_total(self) -> bool:
        return loaders.length_of(position.bare(self._trainer.dataloader)) is not None

    @property
    def _by_minutes(self) -> bool:
        """Whether it prints a line now and then, in place of a bar or of a line for each batch."""
        return self._prefers_minutes or not (self._is_raw or self._has_total)

    @property
    def pace(self) -> tuple[int, int]:
        """It shows new means every so many batches, once a multiple of the second number has been passed."""
        if self._by_minutes:
            return _BATCHES_PER_LINE, 1
        is_bar = not (self._is_raw or self._is_subclass)  # for which no rank waits within an accumulation
        return self._callback.print_every, self._trainer.accumulation_steps if is_bar else 1

    def _on_bar_event(self, event: str, trainer: Any) -> None:
        if self._is_subclass if self._is_raw else self._has_total:  # a bar needs a total
            getattr(self._callback, event)(trainer)
        if event == "on_train_epoch_begin":
            self._epoch_began = self._printed = time.monotonic()

    def end_epoch(self) -> None:
        """Print the time and the means of the epoch that has just ended."""
        if (means := self._epoch.take()) and not self._is_subclass:
            took = messages.duration(time.monotonic() - self._epoch_began)
            number = self._trainer.cur_epoch_idx
            messages.info(f"Epoch {number}{self._of_epochs()} took {took}: loss:{self._text(means)}")
        if self._by_minutes:
            self._recent.take()

    def _on_batch_end(self, trainer: Any) -> None:
        callback = self._callback
        if trainer.global_forward_batches % self.pace[0] == 0:
            if self._by_minutes and time.monotonic() - self._printed < _SECONDS_PER_LINE:
                return
            recent = self._recent.take()
            self._shown = recent or self._shown
            if self._by_minutes or not self._has_total or (self._is_raw and not self._is_subclass):
                return self._print_line()
            if not self._is_subclass:
                callback.loss = _AsLoss(self._bar_text())
            elif "loss" in recent and not self._sums_its_own:
                callback.loss = recent["loss"] * callback.print_every
        if self._has_total and not self._by_minutes:
            callback.on_train_batch_end(trainer)

    def _print_line(self) -> None:
        trainer = self._trainer
        self._printed = time.monotonic()
        done = trainer.global_forward_batches
        total = trainer.n_batches
        share = f", finished {done / total:.1%}" if total < math.inf else ""
        if self._by_minutes:
            place = f"Epoch {trainer.cur_epoch_idx + 1}{self._of_epochs()}, batch {trainer.batch_idx_in_epoch}:"
        else:  # as fastNLP's RawTextCallback has it
            place = f"Epoch:{trainer.cur_epoch_idx}{self._of_epochs()}, Batch:{trainer.batch_idx_in_epoch},"
        messages.info(f"{place} loss:{self._text(self._shown)}{share}.")

    def _of_epochs(self) -> str:
        return f"/{self._trainer.n_epochs}" if self._trainer.n_epochs < math.inf else ""

    def _text(self, means: dict[str, float]) -> str:
        """What follows "loss:"."""
        digits = self._callback.loss_round_ndigit
        others = (f", {key}:{round(value, digits)}" for key, value in means.items() if key != "loss")
        return f"{round(means['loss'], digits) if 'loss' in means else '-'}{''.join(others)}"

    def _bar_text(self) -> str:
        """The loss, and as many other means as leave room for the bar."""
        text = self._text({key: value for key, value in self._shown.items() if key == "loss"})
        for part in (f", {key}:{value:.3g}" for key, value in self._shown.items() if key != "loss"):
            if len(text + part) <= _MOST_BAR_CHARACTERS:
                text += part
        return text

    def _on_evaluate_end(self, trainer: Any, results: dict[str, Any]) -> None:
        callback = self._callback
        if is_best := callback.is_better_results(results, keep_if_better=True):
            callback.record_better_monitor(trainer, results)
        if results:
            shown = plain_results(results)
            text = json.dumps(shown, ensure_ascii=False) if callback.format_json else shown
            messages.info(f"Eval. results on {_place_of(trainer)}: {text}{' (best so far)' if is_best else ''}")


def _place_of(trainer: Any) -> str:
    return f"Epoch:{trainer.cur_epoch_idx}, Batch:{trainer.batch_idx_in_epoch}"


def _name_results(trainer: Any, callback: Any, name: str) -> None:
    """Have a MoreEvaluateCallback print its results as the Trainer's are, under a name. It would print bare dicts."""
    if callback.kwargs.get("verbose", 1) != 1:
        return

    def on_after_trainer_initialized(trainer: Any, driver: Any) -> None:
        with overrides.attribute(callback, "kwargs", callback.kwargs | {"verbose": 0}):
            callback.on_after_trainer_initialized(trainer, driver)
        run = callback.evaluator.run

        def run_and_print(*args: Any, **kwargs: Any) -> Any:
            if results := run(*args, **kwargs):
                text = json.dumps(plain_results(results), ensure_ascii=False)
                messages.info(f"Eval. results of {name} on {_place_of(trainer)}: {text}")
            return results

        callback.evaluator.run = run_and_print

    replace_hook(trainer, callback, "on_after_trainer_initialized", on_after_trainer_initialized)


def plain_results(results: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation's results in JSON's types, without those that a leading underscore hides."""
    shown = {key: value for key, value in results.items() if not str(key).startswith("_")}
    text = json.dumps(shown, skipkeys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return dict(json.loads(text))


class _AsLoss:
    """Text that a bar shows in place of the loss, which fastNLP first divides and rounds."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __truediv__(self, _: int) -> "_AsLoss":
        return self

    def __round__(self, _: int) -> str:
        return self._text


class _ResultsOnly(DummyFRichProgress):  # type: ignore[misc]
    """Without a terminal a RichCallback prints nothing at all. With this, a subclass prints its results."""

    def __init__(self) -> None:
        self.console = rich.get_console()
        self.print = self.console.print
