"""fastNLP's own callbacks, made right for ZeRO and for several ranks. Only the given Trainer's instances change."""

import functools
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
)
from fastNLP.core.utils.rich_progress import DummyFRichProgress

from .. import messages
from ..checkpoint import manifest
from ..runtime import collectives
from ..runtime.engine import Runtime
from .preemption import PreemptionCallback
from .throughput import ThroughputCallback

_BATCHES_PER_LINE = 50


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def stated_max_norm(callbacks: Any) -> float | None:
    """The norm that the engine itself can clip to: that of a lone TorchGradClipCallback over all parameters."""
    clips = [callback for callback in _listed(callbacks) if isinstance(callback, TorchGradClipCallback)]
    whole = [clip for clip in clips if clip.clip_type == "norm" and _own_parameters(clip) is None]
    return float(whole[0].clip_value) if whole else None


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
            _clip_through_driver(trainer, callback, runtime)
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
            callback.print_every = _BATCHES_PER_LINE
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


def _clip_through_driver(trainer: Any, callback: Any, runtime: Runtime) -> None:
    """The callback clips `.grad`, which ZeRO has freed. Its own hooks still run, so a subclass may wrap them."""
    parameters, stepper = _own_parameters(callback), runtime.stepper
    assert stepper is not None

    def clip(_: Any, limit: float) -> None:
        if callback.clip_type == "norm":
            stepper.clip_norm(float(limit), parameters)
        elif stepper.pending:
            with stepper.gradients(parameters, whole=False) as gradients:
                for gradient in gradients.values():
                    gradient.clamp_(-limit, limit)

    callback.clip_fun = clip
    # Its set-up collects the optimizer's parameters, and asserts at stage 3, where the optimizer lists none.
    replace_hook(trainer, callback, "on_after_trainer_initialized", lambda *_: None)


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
