"""fastNLP's own callbacks, made right for ZeRO and for several ranks. Only the given Trainer's instances change."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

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
from ..runtime import collectives
from ..runtime.engine import Runtime
from ..runtime.optimizers import settings, view
from .preemption import PreemptionCallback
from .throughput import ThroughputCallback

_BATCHES_PER_LINE = 50


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def _clip_for_engine(callbacks: Any) -> Any:
    """The engine can do the work of a plain TorchGradClipCallback over all parameters. A subclass may do anything."""
    clips = (callback for callback in _listed(callbacks) if type(callback) is TorchGradClipCallback)
    return next((clip for clip in clips if clip.clip_type == "norm" and _own_parameters(clip) is None), None)


def stated_max_norm(callbacks: Any) -> float | None:
    clip = _clip_for_engine(callbacks)
    return None if clip is None else float(clip.clip_value)


def stated_schedule(callbacks: Any) -> str | None:
    kinds = (TorchWarmupCallback, LRSchedCallback)
    return next((type(callback).__name__ for callback in _listed(callbacks) if isinstance(callback, kinds)), None)


def _own_parameters(clip: Any) -> Any:
    """The `parameters` argument. fastNLP overwrites it with the optimizer's once a Trainer starts."""
    return vars(clip).setdefault("_given_parameters", clip.parameters)


def replace_hook(trainer: Any, callback: Any, event: str, function: Callable[..., None]) -> None:
    functions = trainer.callback_manager.callback_fns[event]
    function = functools.wraps(getattr(callback, event))(function)
    function.__self__ = callback  # type: ignore[attr-defined]
    functions[:] = [function if getattr(old, "__self__", None) is callback else old for old in functions]


def adapt(trainer: Any, runtime: Runtime, given: Any) -> None:
    """`given` is the Trainer's argument `callbacks`."""
    manager = trainer.callback_manager
    for callback in manager.all_callbacks:
        if isinstance(callback, TorchGradClipCallback):
            _clip_through_driver(trainer, callback, runtime, by_engine=callback is _clip_for_engine(given))
        if isinstance(callback, CheckpointCallback | MoreEvaluateCallback):
            # Under torchrun each rank named this folder after its own launch time.
            callback.topk_saver.timestamp_path = collectives.share(callback.topk_saver.timestamp_path)
        if isinstance(callback, CheckpointCallback):
            _save_on_shared_exceptions(trainer, callback, runtime)
        if isinstance(callback, LoadBestModelCallback):
            _keep_best_after_failure(trainer, callback)
            _check_best_is_shared(callback, runtime)
        if isinstance(callback, RichCallback) and callback.progress_bar.dummy and runtime.world.rank == 0:
            callback.progress_bar = _ResultsOnly()
        unasked = callback not in _listed(given) and trainer.kwargs.get("progress_bar", "auto") == "auto"
        if isinstance(callback, RawTextCallback) and unasked:  # the default without a terminal: a line for each batch
            total = trainer.n_batches if trainer.n_batches > 0 else trainer.n_epochs * len(trainer.dataloader)
            callback.print_every = max(1, min(_BATCHES_PER_LINE, total))
        if isinstance(callback, RawTextCallback | RichCallback | TqdmCallback):
            _average_what_was_seen(trainer, callback)
    for event in ("on_train_batch_end", "on_train_epoch_end", "on_evaluate_end"):
        manager.callback_fns[event].sort(key=_saves_last)


def _saves_last(function: Any) -> int:
    """A checkpoint must hold what every other callback did at its event, since a resumed run starts after it."""
    callback = getattr(function, "__self__", None)
    if isinstance(callback, ThroughputCallback):
        return -1  # its times leave the others out
    if isinstance(callback, PreemptionCallback):
        return 3
    if isinstance(callback, CheckpointCallback | MoreEvaluateCallback) and callback.need_reproducible_sampler:
        return 2 if isinstance(callback, CheckpointCallback) else 1
    return 0


def _clip_through_driver(trainer: Any, callback: Any, runtime: Runtime, *, by_engine: bool) -> None:
    """The callback clips `.grad`, which ZeRO has freed. Its own hooks still run, so a subclass may wrap them."""
    given, stepper, groups = _own_parameters(callback), runtime.stepper, runtime.trained_groups()
    everything = {parameter for group in groups for parameter in group}
    assert stepper is not None

    def clip(collected: Any, limit: float) -> None:
        parameters = given if given is not None else None if set(collected) == everything else collected
        if by_engine:  # a schedule may have changed it
            stepper.set_max_norm(float(limit))
        if callback.clip_type == "norm":
            stepper.clip_norm(float(limit), parameters)
        elif stepper.pending:
            with stepper.gradients(parameters, whole=False) as gradients:
                for gradient in gradients.values():
                    gradient.clamp_(-limit, limit)

    def set_up(trainer: Any, driver: Any) -> None:
        """It collects the optimizer's parameters, where ZeRO has put flat buffers, or nothing."""
        own = [settings(old) | {"params": new} for old, new in zip(stepper.optimizer.param_groups, groups, strict=True)]
        with mock.patch.object(driver, "_optimizers", [view(stepper.optimizer, own)]):
            callback.on_after_trainer_initialized(trainer, driver)

    callback.clip_fun = clip
    replace_hook(trainer, callback, "on_after_trainer_initialized", set_up)


def _average_what_was_seen(trainer: Any, callback: Any) -> None:
    """It divides its sum of losses by `print_every`, and after a resume has seen fewer batches."""
    count = 0

    def on_train_batch_end(trainer: Any) -> None:
        nonlocal count
        count += 1
        if trainer.global_forward_batches % callback.print_every == 0:
            callback.loss, count = callback.loss * callback.print_every / count, 0
        callback.on_train_batch_end(trainer)

    replace_hook(trainer, callback, "on_train_batch_end", on_train_batch_end)


def _save_on_shared_exceptions(trainer: Any, callback: Any, runtime: Runtime) -> None:
    def on_exception(trainer: Any, exception: BaseException) -> None:
        if type(exception) not in callback.exceptions:
            callback.on_exception(trainer, exception)
        elif runtime.world.supervisor.broken:
            messages.alert(
                f"CheckpointCallback could not save on {type(exception).__name__}: every rank holds a part of the "
                f"state, and the others did not raise it at the same step. Resume from the latest checkpoint."
            )
        elif runtime.stepper and runtime.stepper.stepping:
            messages.warn(
                f"CheckpointCallback could not save on {type(exception).__name__}: it interrupted an optimizer step, "
                f"so the weights are half updated. Resume from the latest checkpoint."
            )
        else:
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
            collectives.barrier(runtime.world.device)
            collectives.together(lambda: manifest.check_visible(Path(callback.real_save_folder), runtime.world.rank))

    callback.prepare_save_folder = prepare_and_check


class _ResultsOnly(DummyFRichProgress):  # type: ignore[misc]
    """Without a terminal fastNLP's RichCallback prints nothing at all. This prints the results, and no bar."""

    def __init__(self) -> None:
        self.console = rich.get_console()
        self.print = self.console.print
