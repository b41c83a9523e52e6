"""Every change made to fastNLP: one function each, with its reason. Nothing here runs until fastNLP is imported.

The rest of the package is imported as late as can be: a script without `deepspeed_kwargs` needs no DeepSpeed, and
fastNLP may be loading because one of our modules has asked for it.
"""

import functools
import importlib.util
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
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
    _add_mixins()
    _surround_model_functions()
    _evaluate_plain_models_alone()
    _allow_loaders_without_length()
    _count_overfit_batches()
    _look_into_mappings()
    _gather_tensors_from_any_device()
    _drop_prefetch_without_workers()
    _load_own_pickles()
    _make_model_folder()
    _end_contexts_after_errors()
    _print_lines_without_widgets()
    from fastnlp_ds.distributed.launch import first_draws  # noqa: F401  it must precede the script's own draws


def _wrap(module: str, name: str) -> Callable[[Callable[..., Any]], object]:
    return lambda wrapper: wrapt.wrap_function_wrapper(module, name, wrapper)


def _is_ours(driver: Any) -> bool:
    return hasattr(driver, "follow_trainer")


def _is_in_job(model: Any, driver: Any) -> bool:
    """Whether a model would get fastNLP's torch driver in a script whose ranks are running."""
    import torch

    jobs = sys.modules.get("fastnlp_ds.distributed.job")
    is_plain = isinstance(model, torch.nn.Module) and not isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return bool(jobs and jobs.Job.current() and is_plain and driver in ("auto", "torch"))


def _choose_our_driver() -> None:
    """fastNLP ignores `deepspeed_kwargs` unless driver="deepspeed", and then assumes CUDA."""

    def choose(evaluating: bool, original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        from fastnlp_ds.zero.stage3.partitioning import is_waiting

        given = dict(zip(("model", "driver", "device"), args, strict=False)) | kwargs
        model, driver, device = (given.pop(name) for name in ("model", "driver", "device"))
        for name in given:
            if name.lower().startswith(("deepspeed", "ds_")) and name != "deepspeed_kwargs":
                messages.warn(f"The argument {name!r} has no effect. Did you mean 'deepspeed_kwargs'?")
        asked = given.get("deepspeed_kwargs") is not None
        if driver == "deepspeed" or (asked and driver in ("torch", "auto")):
            from fastnlp_ds.integration.driver import DeepSpeedDriver

            return DeepSpeedDriver(model, device, evaluating=evaluating, **given)
        if asked:
            raise ValueError(
                f"deepspeed_kwargs has no effect with driver={driver!r}. Use driver='torch', or give "
                f"deepspeed_kwargs to the DeepSpeedDriver that you construct."
            )
        if _is_ours(driver):
            driver.take_arguments(evaluating=evaluating, **given)
        elif any(map(is_waiting, getattr(model, "parameters", list)())):
            raise ValueError("The model was built under sharded_init. Give the Trainer the same deepspeed_kwargs.")
        elif evaluating and _is_in_job(model, driver):
            from fastnlp_ds.integration import plain_evaluator

            return plain_evaluator.driver_for(model, device, given)
        return original(*args, **kwargs)

    _wrap(f"{_CONTROLLERS}.trainer", "choose_driver")(functools.partial(choose, False))
    _wrap(f"{_CONTROLLERS}.evaluator", "choose_driver")(functools.partial(choose, True))


def _construct_our_driver() -> None:
    """A script may hold fastNLP's DeepSpeedDriver, or a subclass, from before this import. Calling it gives ours."""
    stock = importlib.import_module(f"{_TORCH_DRIVER}.deepspeed").DeepSpeedDriver

    @functools.cache
    def on_our_driver(cls: type) -> type:
        from fastnlp_ds.integration.driver import DeepSpeedDriver

        if cls is stock:
            return DeepSpeedDriver
        return cls if issubclass(cls, DeepSpeedDriver) else type(cls.__name__, (cls, DeepSpeedDriver), {})

    stock.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(on_our_driver(cls)))


def _add_mixins() -> None:
    """A driver never sees its Trainer or Evaluator, and most of what ZeRO needs must happen there."""

    @_wrap(f"{_CONTROLLERS}.utils.utils", "TrainerEventTrigger.on_after_trainer_initialized")
    def finish_trainer(original: Any, trainer: Any, args: Arguments, kwargs: Keywords) -> None:
        if _is_ours(trainer.driver):
            from fastnlp_ds.integration.trainer import attach

            attach(trainer)
        original(*args, **kwargs)

    @_wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.__init__")
    def build_evaluator(original: Any, evaluator: Any, args: Arguments, kwargs: Keywords) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        driver = given.get("driver", "auto")
        if not (_is_ours(driver) or driver == "deepspeed" or kwargs.get("deepspeed_kwargs") is not None):
            if not _is_in_job(given["model"], driver):
                return original(*args, **kwargs)
            from fastnlp_ds.integration.plain_evaluator import needs_engine

            if not needs_engine(given["model"]):
                return original(*args, **kwargs)
        from fastnlp_ds.integration.evaluator import construct

        return construct(evaluator, given["model"], lambda: original(*args, **kwargs))


def _surround_model_functions() -> None:
    """A `model_save_fn` or `model_load_fn` needs whole weights. A subclass may pass one where no mixin would see it."""

    def surround(name: str, original: Any, controller: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not _is_ours(controller.driver):
            return original(*args, **kwargs)
        return controller.driver.surround(name, original, inspect.signature(original).bind(*args, **kwargs))

    for name in ("save_model", "save_checkpoint", "load_model", "load_checkpoint"):
        _wrap(f"{_CONTROLLERS}.trainer", f"Trainer.{name}")(functools.partial(surround, name))
    _wrap(f"{_CONTROLLERS}.evaluator", "Evaluator.load_model")(functools.partial(surround, "load_model"))


def _evaluate_plain_models_alone() -> None:
    """A metric that has served our driver, or calls torch.distributed, would count every rank's evaluation."""

    @_wrap(f"{_CONTROLLERS}.loops.evaluate_batch_loop", "EvaluateBatchLoop.run")
    def run_pass(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        evaluator, loader = inspect.signature(original).bind(*args, **kwargs).args
        if not hasattr(evaluator.driver, "evaluates_alone"):
            return original(evaluator, loader)
        with evaluator.driver.evaluates_alone(evaluator.metrics_wrapper._metrics):
            return original(evaluator, loader)


def _allow_loaders_without_length() -> None:
    """fastNLP plans a run by `len(dataloader)`. For a stream it gets a stand-in, and the driver corrects the plan."""

    def length(value: Any) -> int:
        from fastnlp_ds.data.sharding import loaders

        return len(value) if isinstance(value, list | tuple | dict | str) else loaders.planned_length(value)

    for module in ("trainer", "evaluator", "utils.utils"):
        vars(importlib.import_module(f"{_CONTROLLERS}.{module}"))["len"] = length


def _count_overfit_batches() -> None:
    """For `overfit_batches` a Trainer keeps collated batches, which would hold repeats and no counts of samples."""

    def cached(loader: Any, count: int) -> Any:
        from fastnlp_ds.data.sharding import loaders

        return loaders.cached(loader, count)

    vars(importlib.import_module(f"{_CONTROLLERS}.trainer"))["OverfitDataLoader"] = cached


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


def _gather_tensors_from_any_device() -> None:
    """fastNLP hands a metric's tensor straight to the backend. NCCL and HCCL refuse one that is on the host."""
    import torch

    def gather(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not (args and isinstance(args[0], torch.Tensor)):
            return original(*args, **kwargs)
        return [box[0].to(args[0].device) for box in original([args[0].detach().clone()], *args[1:], **kwargs)]

    for module in ("fastNLP.core.metrics.backend.torch_backend.backend", f"{_TORCH_DRIVER}.ddp"):
        _wrap(module, "fastnlp_torch_all_gather")(gather)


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
    from fastnlp_ds.checkpoint.models import pickles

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
