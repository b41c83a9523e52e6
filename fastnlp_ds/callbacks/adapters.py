"""fastNLP's own callbacks, made right for ZeRO and for several ranks. Only the given Trainer's instances change."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rich
from fastNLP import (
    CheckpointCallback,
    LoadBestModelCallback,
    LRSchedCallback,
    MoreEvaluateCallback,
    RawTextCallback,
    RichCallback,
    TorchGradClipCallback,
    TorchWarmupCallback,
    TqdmCallback,
)
from fastNLP.core.utils.rich_progress import DummyFRichProgress

from .. import messages
from ..checkpoint import manifest
from ..checkpoint.background import Background
from ..data.loaders import planned_length
from ..distributed import collectives
from ..training.access.sources import Kind
from ..training.runtime import Runtime
from . import savers
from .preemption import PreemptionCallback
from .throughput import ThroughputCallback

_BATCHES_PER_LINE = 50
_BAR_EVENTS = ("on_train_begin", "on_train_epoch_begin", "on_train_epoch_end")


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def _clip_in_config(callbacks: Any) -> Any:
    """The plain TorchGradClipCallback over all parameters, if any, whose limit is the config's gradient_clipping."""
    clips = (callback for callback in _listed(callbacks) if type(callback) is TorchGradClipCallback)
    return next((clip for clip in clips if clip.clip_type == "norm" and _own_parameters(clip) is None), None)


def stated_max_norm(callbacks: Any) -> float | None:
    """The norm to which these callbacks clip all gradients, if they do."""
    clip = _clip_in_config(callbacks)
    return None if clip is None else float(clip.clip_value)


def stated_schedule(callbacks: Any) -> str | None:
    """The name of a callback among these that sets the learning rate, if one does."""
    kinds = (TorchWarmupCallback, LRSchedCallback)
    return next((type(callback).__name__ for callback in _listed(callbacks) if isinstance(callback, kinds)), None)


def _own_parameters(clip: Any) -> Any:
    """The `parameters` argument. fastNLP overwrites it with the optimizer's once a Trainer starts."""
    return vars(clip).setdefault("_given_parameters", clip.parameters)


def replace_hook(trainer: Any, callback: Any, event: str, function: Callable[..., None]) -> None:
    """Have this Trainer call `function` in place of the callback's method for an event."""
    functions = trainer.callback_manager.callback_fns[event]
    function = functools.wraps(getattr(callback, event))(function)
    function.__self__ = callback  # type: ignore[attr-defined]
    functions[:] = [function if getattr(old, "__self__", None) is callback else old for old in functions]


def adapt(trainer: Any, runtime: Runtime, given: Any) -> None:
    """Adapt the Trainer's callbacks. `given` is its argument `callbacks`."""
    manager = trainer.callback_manager
    savers.adapt(manager.all_callbacks, runtime)
    for callback in manager.all_callbacks:
        if isinstance(callback, TorchGradClipCallback):
            _clip_through_driver(callback, runtime, in_config=callback is _clip_in_config(given))
        if isinstance(callback, CheckpointCallback | MoreEvaluateCallback):
            # Under torchrun each rank named this folder after its own launch time.
            callback.topk_saver.timestamp_path = collectives.share(callback.topk_saver.timestamp_path)
        if isinstance(callback, CheckpointCallback):
            _save_on_shared_exceptions(trainer, callback, runtime)
        if isinstance(callback, LoadBestModelCallback):
            _keep_best_after_failure(trainer, callback)
            _check_best_is_shared(callback, runtime)
        if isinstance(callback, RichCallback) and callback.progress_bar.dummy and runtime.mesh.rank == 0:
            callback.progress_bar = _ResultsOnly()
        unasked = callback not in _listed(given) and trainer.kwargs.get("progress_bar", "auto") == "auto"
        if isinstance(callback, RawTextCallback) and unasked:  # the default without a terminal: a line for each batch
            total = (
                trainer.n_batches
                if trainer.n_batches > 0
                else (trainer.n_epochs or 0) * planned_length(trainer.dataloader)
            )
            callback.print_every = max(1, min(_BATCHES_PER_LINE, total))
        if isinstance(callback, RawTextCallback | RichCallback | TqdmCallback):
            _average_what_was_seen(trainer, callback)
        if type(callback) in (RawTextCallback, RichCallback, TqdmCallback):  # a subclass may read the loss at any time
            _put_off_reading_losses(trainer, callback, runtime)
    for event in ("on_train_batch_end", "on_train_epoch_end", "on_evaluate_end"):
        manager.callback_fns[event].sort(key=_saves_last)
    manager.callback_fns["on_before_optimizers_step"].sort(key=lambda hook: min(_saves_last(hook), 0))


def _saves_last(function: Any) -> int:
    """A checkpoint must hold what every other callback did at its event, since a resumed run starts after it."""
    callback = getattr(function, "__self__", None)
    if isinstance(callback, ThroughputCallback):
        return -1  # its times leave the others out, and its gradient norm is that before any clipping
    if isinstance(callback, PreemptionCallback):
        return 3
    if isinstance(callback, CheckpointCallback | MoreEvaluateCallback) and callback.need_reproducible_sampler:
        return 2 if isinstance(callback, CheckpointCallback) else 1
    return 0


def _clip_through_driver(callback: Any, runtime: Runtime, *, in_config: bool) -> None:
    """The callback clips `.grad`, which ZeRO has freed. Its own hooks still run, so a subclass may wrap them."""
    given, step = _own_parameters(callback), runtime.step
    assert step is not None

    def clip(collected: Any, limit: float) -> None:
        parameters = (
            given if given is not None else None if set(collected) >= runtime.zero.layout.pieces.keys() else collected
        )
        if in_config:  # or the step would clip again
            step.max_norm = 0.0
        with runtime.access.paused("the clipping of gradients", [Kind.GRADIENT]):
            if step.pending:
                method = step.gradients.clip_norm if callback.clip_type == "norm" else step.gradients.clip_value
                method(float(limit), parameters)

    callback.clip_fun = clip


def _put_off_reading_losses(trainer: Any, callback: Any, runtime: Runtime) -> None:
    """It reads each loss before backward, which would keep the host from running ahead of a card."""
    callback.unread_losses = []

    def on_before_backward(trainer: Any, outputs: Any) -> None:
        loss = trainer.extract_loss_from_outputs(outputs).detach().sum()
        callback.unread_losses.append(runtime.job.placement.accelerator.read_later(loss))

    replace_hook(trainer, callback, "on_before_backward", on_before_backward)


def _take_losses(callback: Any) -> float:
    """The sum of a progress callback's losses since it last printed."""
    unread = getattr(callback, "unread_losses", [])
    total, callback.loss = callback.loss + sum(read() for read in unread), 0
    unread.clear()
    return float(total)


def _average_what_was_seen(trainer: Any, callback: Any) -> None:
    """It divides its sum of losses by `print_every`, and after a resume has seen fewer batches."""
    count = 0

    def on_train_batch_end(trainer: Any) -> None:
        nonlocal count
        count += 1
        if trainer.global_forward_batches % callback.print_every == 0:
            callback.loss, count = _take_losses(callback) * callback.print_every / count, 0
        callback.on_train_batch_end(trainer)

    replace_hook(trainer, callback, "on_train_batch_end", on_train_batch_end)


def print_lines_for_bars(trainer: Any) -> None:
    """Have fastNLP's progress callbacks print a line now and then. Their bars and percentages need a total."""

    def print_line(callback: Any, batches: list[int], trainer: Any) -> None:
        batches.append(done := trainer.global_forward_batches)
        if done % (callback.print_every if isinstance(callback, RawTextCallback) else _BATCHES_PER_LINE) == 0:
            loss = round(_take_losses(callback) / len(batches), callback.loss_round_ndigit)
            share = f", finished {done / trainer.n_batches:.2%}" if trainer.n_batches < math.inf else ""
            messages.info(f"Epoch:{trainer.cur_epoch_idx}, Batch:{trainer.batch_idx_in_epoch}, loss:{loss}{share}.")
            batches.clear()

    for callback in trainer.callback_manager.all_callbacks:
        if isinstance(callback, RawTextCallback | RichCallback | TqdmCallback):
            replace_hook(trainer, callback, "on_train_batch_end", functools.partial(print_line, callback, []))
        for event in _BAR_EVENTS if isinstance(callback, RichCallback | TqdmCallback) else ():
            replace_hook(trainer, callback, event, lambda _: None)


def _save_on_shared_exceptions(trainer: Any, callback: Any, runtime: Runtime) -> None:
    def on_exception(trainer: Any, exception: BaseException) -> None:
        if type(exception) not in callback.exceptions:
            callback.on_exception(trainer, exception)
        elif runtime.job.supervisor.broken:
            messages.alert(
                f"CheckpointCallback could not save on {type(exception).__name__}: every rank holds a part of the "
                f"state, and the others did not raise it at the same step. Resume from the latest checkpoint."
            )
        elif runtime.step and runtime.step.updating:
            messages.warn(
                f"CheckpointCallback could not save on {type(exception).__name__}: it interrupted an optimizer step, "
                f"so the weights are half updated. Resume from the latest checkpoint."
            )
        else:
            Background.of(runtime.job).wait_and_warn()
            callback.on_exception(trainer, exception)

    replace_hook(trainer, callback, "on_exception", on_exception)


def _keep_best_after_failure(trainer: Any, callback: Any) -> None:
    def on_train_end(trainer: Any) -> None:
        folder = getattr(callback, "real_save_folder", None)
        if not callback.encounter_exception:
            callback.on_train_end(trainer)
        elif folder and Path(folder).exists():  # fastNLP would delete it without having loaded it
            messages.info(f"The best model so far stays in {folder}.")

    replace_hook(trainer, callback, "on_train_end", on_train_end)


def _check_best_is_shared(callback: Any, runtime: Runtime) -> None:
    """Only rank 0 writes the best model, so a host that cannot read it would find out when training ends."""
    prepare = functools.partial(type(callback).prepare_save_folder, callback)

    def prepare_and_check(trainer: Any) -> None:
        prepare(trainer)
        if callback.real_save_folder:
            collectives.barrier()
            collectives.together(lambda: manifest.check_visible(Path(callback.real_save_folder), runtime.mesh.rank))

    callback.prepare_save_folder = prepare_and_check


class _ResultsOnly(DummyFRichProgress):  # type: ignore[misc]
    """Without a terminal fastNLP's RichCallback prints nothing at all. This prints the results, and no bar."""

    def __init__(self) -> None:
        self.console = rich.get_console()
        self.print = self.console.print
