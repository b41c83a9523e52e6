"""Every change made to fastNLP: one function each, with its reason. Nothing here runs until fastNLP is imported."""

import functools
import importlib.util
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import wrapt

from fastnlp_ds import messages, overrides
from fastnlp_ds.origin import in_notebook

_CONTROLLERS = "fastNLP.core.controllers"
_TORCH_DRIVER = "fastNLP.core.drivers.torch_driver"
_TORCH_LOADERS = "fastNLP.core.dataloaders.torch_dataloader"
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def install() -> None:
    """Arrange for fastNLP to be patched as it is imported, or now if it has been."""
    _silence_import_noise()
    wrapt.register_post_import_hook(_apply, "fastNLP")


def _silence_import_noise() -> None:
    """fastNLP and DeepSpeed warn, on every rank, of things that the user cannot act on."""
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    warnings.filterwarnings("ignore", message=r".*torch\.distributed\.\w+` is deprecated", category=FutureWarning)
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))


def _apply(_: Any) -> None:
    _choose_our_driver()
    _construct_our_driver()
    _attach_to_trainer()
    _remember_how_to_evaluate()
    _surround_evaluations()
    _return_what_was_not_loaded()
    _allow_loaders_without_length()
    _count_overfit_batches()
    _look_into_mappings()
    _finish_evaluation_together()
    _gather_tensors_from_any_device()
    _gather_for_model_functions()
    _verify_before_loading()
    _drop_prefetch_without_workers()
    _load_own_pickles()
    _make_model_folder()
    _end_contexts_after_errors()
    _print_lines_without_widgets()
    importlib.import_module("fastnlp_ds.distributed.first_draws")  # which must precede the script's own draws


def _wrap(module: str, name: str) -> Callable[[Callable[..., Any]], object]:
    return lambda wrapper: wrapt.wrap_function_wrapper(module, name, wrapper)


def _our_driver() -> Any:
    # Imported late: fastNLP may be loading because a module that the driver needs has asked for it.
    return importlib.import_module("fastnlp_ds.integration.driver").DeepSpeedDriver


def _is_ours(driver: Any) -> bool:
    return hasattr(driver, "_take_arguments")


def _choose_our_driver() -> None:
    """fastNLP ignores `deepspeed_kwargs` unless driver="deepspeed", and then assumes CUDA."""

    def choose(evaluating: bool, original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        from fastnlp_ds.zero.partitioning import is_waiting

        given = dict(zip(("model", "driver", "device"), args, strict=False)) | kwargs
        model, driver, device = (given.pop(name) for name in ("model", "driver", "device"))
        for name in given:
            if name.lower().startswith(("deepspeed", "ds_")) and name != "deepspeed_kwargs":
                messages.warn(f"The argument {name!r} has no effect. Did you mean 'deepspeed_kwargs'?")
        asked = given.get("deepspeed_kwargs") is not None
        if driver == "deepspeed" or (asked and driver in ("torch", "auto")):
            return _our_driver()(model, device, evaluating=evaluating, **given)
        if asked:
            raise ValueError(
                f"deepspeed_kwargs has no effect with driver={driver!r}. Use driver='torch', or give "
                f"deepspeed_kwargs to the DeepSpeedDriver that you construct."
            )
        if _is_ours(driver):
            driver._take_arguments(evaluating=evaluating, **given)
        elif any(map(is_waiting, getattr(model, "parameters", list)())):
            raise ValueError("The model was built under sharded_init. Give the Trainer the same deepspeed_kwargs.")
        return original(*args, **kwargs)

    _wrap(f"{_CONTROLLERS}.trainer", "choose_driver")(functools.partial(choose, False))
    _wrap(f"{_CONTROLLERS}.evaluator", "choose_driver")(functools.partial(choose, True))


def _construct_our_driver() -> None:
    """A script may hold fastNLP's DeepSpeedDriver, or a subclass, from before this import. Calling it gives ours."""
    stock = importlib.import_module(f"{_TORCH_DRIVER}.deepspeed").DeepSpeedDriver

    @functools.cache
    def on_our_driver(cls: type) -> type:
        ours: type = _our_driver()
        return ours if cls is stock else cls if issubclass(cls, ours) else type(cls.__name__, (cls, ours), {})

    stock.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(on_our_driver(cls)))


def _attach_to_trainer() -> None:
    """A driver never sees its Trainer, but a config may set the accumulation, and callbacks need adapting to ZeRO."""

    @_wrap(f"{_CONTROLLERS}.utils.utils", "TrainerEventTrigger.on_after_trainer_initialized")
    def attach(original: Any, trainer: Any, args: Arguments, kwargs: Keywords) -> None:
        if _is_ours(trainer.driver):
            trainer.driver._attach(trainer)
        original(*args, **kwargs)


def _remember_how_to_evaluate() -> None:
    """A driver never sees its Evaluator, and `predict` must call the model as that does."""

    @_wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.__init__")
    def construct(original: Any, evaluator: Any, args: Arguments, kwargs: Keywords) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        asked = kwargs.get("deepspeed_kwargs") is not None
        if _is_ours(given.get("driver")) or given.get("driver") == "deepspeed" or asked:
            _public_calls().construct_evaluator(evaluator, given["model"], lambda: original(*args, **kwargs))
        else:
            original(*args, **kwargs)
        if _is_ours(evaluator.driver) and evaluator.progress_bar == "raw" and evaluator.verbose <= 1:
            evaluator.progress_bar = None  # all that it would print is a row of stars
        if _is_ours(evaluator.driver) and evaluator._dist_sampler:
            evaluator.driver._share_batches(evaluator, in_step=False)
        if _is_ours(evaluator.driver) and evaluator.driver._progress is None:  # or the Trainer's hold
            names = "evaluate_fn", "input_mapping", "output_mapping"
            evaluator.driver._prediction = {name: getattr(evaluator, name) for name in names}


def _public_calls() -> Any:
    return importlib.import_module("fastnlp_ds.integration.joint_calls")  # late, as the driver is


def _surround_evaluations() -> None:
    """An evaluation on one rank alone would hang, and a preemption would have to wait for its end."""

    @_wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.run")
    def run(original: Any, evaluator: Any, args: Arguments, kwargs: Keywords) -> Any:
        evaluate = functools.partial(original, *args, **kwargs)
        return _public_calls().run_evaluator(evaluator, evaluate) if _is_ours(evaluator.driver) else evaluate()

    @_wrap(f"{_CONTROLLERS}.loops.evaluate_batch_loop", "EvaluateBatchLoop.run")
    def run_pass(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        evaluator, loader = inspect.signature(original).bind(*args, **kwargs).args
        return original(
            evaluator, _public_calls().until_break(evaluator, loader) if _is_ours(evaluator.driver) else loader
        )


def _return_what_was_not_loaded() -> None:
    """The Trainer and the Evaluator drop what a driver's `load_model` returns."""

    def load(original: Any, controller: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not _is_ours(controller.driver):
            return original(*args, **kwargs)
        with overrides.own_attribute(controller.driver, "_unloaded", None):
            original(*args, **kwargs)
            return controller.driver._unloaded

    _wrap(f"{_CONTROLLERS}.trainer", "Trainer.load_model")(load)
    _wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.load_model")(load)


def _loaders() -> Any:
    return importlib.import_module("fastnlp_ds.data.loaders")  # late, as the driver is


def _allow_loaders_without_length() -> None:
    """fastNLP plans a run by `len(dataloader)`. For a stream it gets a stand-in, and the driver corrects the plan."""

    def length(value: Any) -> int:
        return len(value) if isinstance(value, list | tuple | dict | str) else int(_loaders().planned_length(value))

    for module in ("trainer", "evaluator", "utils.utils"):
        vars(importlib.import_module(f"{_CONTROLLERS}.{module}"))["len"] = length

    @_wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.start_progress_bar")
    def start_bar(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> None:
        original(*args, **kwargs | ({"total": 0} if kwargs.get("total") == _loaders().UNSIZED else {}))


def _count_overfit_batches() -> None:
    """For `overfit_batches` a Trainer keeps collated batches, which would hold repeats and no counts of samples."""
    trainer = importlib.import_module(f"{_CONTROLLERS}.trainer")
    vars(trainer)["OverfitDataLoader"] = lambda loader, count: _loaders().cached(loader, count)


def _look_into_mappings() -> None:
    """A dict as `input_mapping` refuses a BatchEncoding, and metrics do not get its fields."""

    def rename(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        names, batch = args
        return original(names, dict(batch) if isinstance(names, dict) and isinstance(batch, Mapping) else batch)

    for loop in ("train", "evaluate"):
        _wrap(f"{_CONTROLLERS}.loops.{loop}_batch_loop", "match_and_substitute_params")(rename)

    @_wrap(f"{_CONTROLLERS}.evaluator", "_MetricsWrapper.update")
    def update(original: Any, metrics: Any, args: Arguments, kwargs: Keywords) -> None:
        batch, outputs = args
        if _is_ours(metrics.evaluator.driver) and isinstance(batch, Mapping) and not isinstance(batch, dict):
            batch = {key: value for key, value in batch.items() if not (isinstance(outputs, dict) and key in outputs)}
        original(batch, outputs)


def _finish_evaluation_together() -> None:
    """A rank with fewer batches would leave the others hanging at stage 3, and one with none fails in its metrics."""

    @_wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.get_metric")
    def get_metric(original: Any, evaluator: Any, *_: Any) -> Any:
        return evaluator.driver._results(evaluator, original) if _is_ours(evaluator.driver) else original()


def _gather_tensors_from_any_device() -> None:
    """fastNLP hands a metric's tensor straight to the backend. NCCL and HCCL refuse one that is on the host."""
    import torch

    def gather(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not (args and isinstance(args[0], torch.Tensor)):
            return original(*args, **kwargs)
        return [box[0].to(args[0].device) for box in original([args[0].detach().clone()], *args[1:], **kwargs)]

    for module in ("fastNLP.core.metrics.backend.torch_backend.backend", f"{_TORCH_DRIVER}.ddp"):
        _wrap(module, "fastnlp_torch_all_gather")(gather)


def _gather_for_model_functions() -> None:
    """At stage 3 a `model_save_fn` would see empty tensors, and at any stage a step would undo a `model_load_fn`."""

    def call(keyword: str, original: Any, controller: Any, args: Arguments, kwargs: Keywords) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        function = bound.arguments.get(keyword)
        if not (_is_ours(controller.driver) and callable(function)):
            return original(*args, **kwargs)
        from fastnlp_ds.checkpoint import model_functions

        runtime, folder = controller.driver.runtime, bound.arguments["folder"]
        if keyword == "model_load_fn":
            bound.arguments[keyword] = functools.partial(model_functions.call_load_function, runtime, function)
        elif isinstance(folder, str | os.PathLike):
            # fastNLP calls it on rank 0 alone, and gathering needs every rank.
            model_functions.call_save_function(
                runtime, function, folder if "model" in original.__name__ else Path(folder)
            )
            bound.arguments[keyword] = lambda folder: None
        return original(*bound.args, **bound.kwargs)

    for name in ("save_model", "save_checkpoint", "load_model", "load_checkpoint"):
        _wrap(f"{_CONTROLLERS}.trainer", f"Trainer.{name}")(functools.partial(call, f"model_{name[:4]}_fn"))
    _wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.load_model")(functools.partial(call, "model_load_fn"))


def _verify_before_loading() -> None:
    """A Trainer shows a checkpoint to a `model_load_fn` before the driver could fall back from a damaged one."""

    @_wrap(f"{_CONTROLLERS}.trainer", "Trainer.load_checkpoint")
    def load(original: Any, trainer: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not _is_ours(trainer.driver):
            return original(*args, **kwargs)
        bound, trainable_only = inspect.signature(original).bind(*args, **kwargs), kwargs.get("trainable_only", False)
        with trainer.driver._choosing(bound.arguments["folder"], trainable_only=trainable_only) as verified:
            bound.arguments["folder"] = verified.folder
            if bound.arguments.get("model_load_fn") and not verified.check_users_files():
                bound.arguments["model_load_fn"] = None
            return original(*bound.args, **bound.kwargs)


def _drop_prefetch_without_workers() -> None:
    """fastNLP's loaders always pass prefetch_factor=2, which current torch refuses when there are no workers."""
    from torch.utils.data import DataLoader

    class Tolerant(DataLoader[Any]):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if not kwargs.get("num_workers"):
                kwargs.pop("prefetch_factor", None)
            super().__init__(*args, **kwargs)

    for module, name in (("fdl", "TorchDataLoader"), ("mix_dataloader", "MixDataLoader")):
        getattr(importlib.import_module(f"{_TORCH_LOADERS}.{module}"), name).__bases__ = (Tolerant,)


def _load_own_pickles() -> None:
    """The plain driver pickles whole models and sampler states, which torch.load refuses, or else runs as code."""
    from fastnlp_ds.checkpoint import pickles

    module = importlib.import_module(f"{_TORCH_DRIVER}.torch_driver")

    @_wrap(module.__name__, "TorchDriver.load_model")
    def load_model(original: Any, driver: Any, args: Arguments, kwargs: Keywords) -> Any:
        with pickles.as_torch_load_of(module, functools.partial(pickles.load_weights, model=driver.unwrap_model())):
            return original(*args, **kwargs)

    @_wrap(module.__name__, "TorchDriver.load_checkpoint")
    def load_checkpoint(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        with pickles.as_torch_load_of(module, pickles.load_values):
            return original(*args, **kwargs)


def _make_model_folder() -> None:
    """The plain driver's `save_model` fails on a folder that does not exist yet."""

    @_wrap(f"{_TORCH_DRIVER}.torch_driver", "TorchDriver.save_model")
    def save_model(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        target = args[0] if args else kwargs["filepath"]
        if isinstance(target, str | os.PathLike):
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        return original(*args, **kwargs)


def _end_contexts_after_errors() -> None:
    """Two of fastNLP's blocks stay in force after an exception, so that a rank skips every later barrier."""
    envs = importlib.import_module("fastNLP.envs")

    def no_sync(level: int = 2) -> AbstractContextManager[None]:
        return overrides.variable(envs.FASTNLP_NO_SYNC, str(level))

    def as_rank_zero() -> AbstractContextManager[None]:
        return overrides.variable(envs.FASTNLP_GLOBAL_RANK, "0")

    for name, function in (("fastnlp_no_sync_context", no_sync), ("all_rank_call_context", as_rank_zero)):
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == "fastNLP" and name in vars(module):
                setattr(module, name, function)


def _print_lines_without_widgets() -> None:
    """In a notebook without ipywidgets the progress bar shows nothing, and warns of that each time it is drawn."""
    if in_notebook() and importlib.util.find_spec("ipywidgets") is None:
        importlib.import_module("fastNLP.core.utils.rich_progress").FRichProgress.dummy = True
        warnings.filterwarnings("ignore", message='install "ipywidgets"')
