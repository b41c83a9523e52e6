"""fastNLP's own callbacks, made right for ZeRO and for several ranks. Only the given Trainer's instances change."""

import functools
from pathlib import Path
from typing import Any

from fastNLP import (
    CheckpointCallback,
    LoadBestModelCallback,
    LRSchedCallback,
    MoreEvaluateCallback,
    TorchGradClipCallback,
    TorchWarmupCallback,
)

from fastnlp_ds import messages
from fastnlp_ds.callbacks.preemption import PreemptionCallback
from fastnlp_ds.callbacks.throughput import ThroughputCallback
from fastnlp_ds.checkpoint import claims
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.builtin.warmup import stated_warmup
from fastnlp_ds.overrides import replace_hook
from fastnlp_ds.training.runtime import Runtime


def _clip_in_config(callbacks: list[Any]) -> Any:
    """The plain TorchGradClipCallback over all parameters, if any, whose limit is the config's gradient_clipping."""
    clips = (callback for callback in callbacks if type(callback) is TorchGradClipCallback)
    return next((clip for clip in clips if clip.clip_type == "norm" and _own_parameters(clip) is None), None)


def stated_max_norm(callbacks: list[Any]) -> float | None:
    """The norm to which these callbacks clip all gradients, if they do."""
    clip = _clip_in_config(callbacks)
    return None if clip is None else float(clip.clip_value)


def stated_schedule(callbacks: list[Any]) -> str | None:
    """The name of a callback among these that sets the learning rate, if one does."""
    kinds = (TorchWarmupCallback, LRSchedCallback)
    return next((type(callback).__name__ for callback in callbacks if isinstance(callback, kinds)), None)


def _own_parameters(clip: Any) -> Any:
    """The `parameters` argument. fastNLP overwrites it with the optimizer's once a Trainer starts."""
    return vars(clip).setdefault("_given_parameters", clip.parameters)


def adapt(trainer: Any, runtime: Runtime, given: list[Any]) -> None:
    """Adapt the Trainer's callbacks. `given` is its argument `callbacks`."""
    manager = trainer.callback_manager
    for callback in manager.all_callbacks:
        if isinstance(callback, TorchGradClipCallback):
            _clip_through_driver(callback, runtime, in_config=callback is _clip_in_config(given))
        if isinstance(callback, CheckpointCallback | MoreEvaluateCallback):
            # Under torchrun each rank named this folder after its own launch time.
            callback.topk_saver.timestamp_path = collectives.share(callback.topk_saver.timestamp_path)
        if isinstance(callback, CheckpointCallback):
            _save_on_shared_exceptions(trainer, callback, runtime)
        if isinstance(callback, TorchWarmupCallback):
            stated_warmup(callback)  # before training changes it
        if isinstance(callback, LoadBestModelCallback):
            _keep_best_after_failure(trainer, callback)
            _check_best_is_shared(callback, runtime)
    for event in ("on_train_batch_end", "on_train_epoch_end", "on_evaluate_end"):
        manager.callback_fns[event].sort(key=_saves_last)
    manager.callback_fns["on_evaluate_begin"].sort(key=lambda hook: _saves_last(hook) != 3)  # PreemptionCallback first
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
    given = _own_parameters(callback)
    step = runtime.require_step()
    if in_config:  # or a step would clip again, and also where no event has called the callback
        step.configure(max_norm=0.0, set_grad_to_none=None)

    def clip(collected: Any, limit: float) -> None:
        parameters = given
        if given is None and not set(collected) >= runtime.sharding.pieces.keys():
            parameters = collected
        step.clip(float(limit), parameters, by_norm=callback.clip_type == "norm")

    callback.clip_fun = clip


def _save_on_shared_exceptions(trainer: Any, callback: Any, runtime: Runtime) -> None:
    def on_exception(trainer: Any, exception: BaseException) -> None:
        if type(exception) not in callback.exceptions:
            callback.on_exception(trainer, exception)
        elif runtime.supervisor.broken:
            messages.alert(
                f"CheckpointCallback could not save on {type(exception).__name__}: every rank holds a part of the "
                f"state, and the others did not raise it at the same step. Resume from the latest checkpoint."
            )
        elif runtime.is_updating:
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
            collectives.together(lambda: claims.check_visible(Path(callback.real_save_folder), runtime.mesh.rank))

    callback.prepare_save_folder = prepare_and_check
