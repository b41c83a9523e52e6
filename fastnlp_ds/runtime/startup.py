"""From a driver's arguments to a running engine. Whatever can be refused is refused before any rank starts."""

from collections.abc import Sequence
from typing import Any

import deepspeed
from torch import nn

from .. import messages
from ..accelerator import Placement
from ..config.options import Options
from ..config.presets import AUTO, Config
from ..config.resolve import DTYPES, Hardware, Run, precision_of, reconcile, resolve
from ..config.schedule import optimizer_recipe
from . import agreement, engine, launch, nvme, optimizers, precision
from .engine import Runtime


def start(
    model: nn.Module,
    run: Run,
    options: Options,
    placement: Placement,
    *,
    world_size: int,
    output: str,
    start_folder: str,
    current: Runtime | None,
) -> Runtime:
    """`current` is the driver's own engine, if a Trainer was handed a driver that is already set up."""

    def join() -> launch.World:
        return launch.join(placement, options.timeout, output, start_folder)

    accelerator = placement.accelerator
    inner = engine.user_model(model)
    holders = engine.runtimes_of(inner)
    if isinstance(model, deepspeed.DeepSpeedEngine):
        if current is None and (options.strategy or options.config):
            messages.warn("The model is already an engine, so its own config holds, not `strategy` or `config`.")
        runtime = next((holder for holder in holders if holder.engine is model), None) or engine.adopt(model, join())
        check_same_optimizer(runtime, [] if run.optimizer is None else [run.optimizer])
        if run.training and runtime.stepper is None:
            raise ValueError("This engine has no optimizer. Pass the model itself, or give the engine an optimizer.")
        runtime.configure(reconcile(runtime.config, options, run, world_size))
        return runtime

    accelerator.activate(placement.devices[launch.local_rank()], options.timeout)
    hardware = Hardware(
        world_size=world_size, on_host=accelerator.is_host, max_bucket_numel=accelerator.max_bucket_numel
    )
    config, notes = resolve(options, run, engine.size_of(inner), hardware)
    training = run.optimizer is not None or "optimizer" in config
    if not training and len(holders) == 1 and _can_share(holders[0], inner, config, options):
        return holders[0]

    _check_device(config, placement)
    precision.check_model(inner, DTYPES[precision_of(config)], held=bool(holders))
    stage, optimizer = config["zero_optimization"]["stage"], run.optimizer
    if training and optimizer is None:
        kind, arguments = optimizer_recipe(config["optimizer"])
        optimizer = kind([parameter for parameter in inner.parameters() if parameter.requires_grad], **arguments)
    if optimizer is not None and not any(holder.optimizer is optimizer for holder in holders):
        optimizers.check(optimizer, inner, stage)
    if not holders and stage < 3 and any(hasattr(parameter, "ds_id") for parameter in inner.parameters()):
        raise ValueError("The model was built under deepspeed.zero.Init, so it needs a stage 3 strategy.")
    for section in engine.nvme_sections(config)[:1]:
        nvme.check_folder(None if section["nvme_path"] == AUTO else section["nvme_path"])
        nvme.load_operators(accelerator)

    world = join()
    for note in notes:
        messages.info(note)
    for holder in holders:
        if (
            holder.stepper is None
            and holder.dtype in precision.LOW
            and precision_of(config) != precision_of(holder.config)
        ):
            messages.warn(f"An earlier Evaluator rounded this model to {holder.dtype}. Give it a copy of the model.")
        holder.release(keep_optimizer_state=holder.optimizer is optimizer and optimizer is not None)
        if holder.optimizer is optimizer and optimizer is not None:
            optimizers.check(optimizer, inner, stage)
    agreement.check_set_up(inner, optimizer, config)
    return engine.build(inner, optimizer, config, world)


def _can_share(holder: Runtime, model: nn.Module, config: Config, options: Options) -> bool:
    """An Evaluator uses the engine that its model is already in, since a strategy changes no result."""
    stated = precision_of(config)
    if holder.model is model and stated != precision_of(holder.config) and (stated != "fp32" or options.precision):
        raise ValueError(
            f"This model is in an engine with precision {precision_of(holder.config)!r}, and the Evaluator asks for "
            f"{stated!r}. Leave precision out, or load the weights into another model."
        )
    return holder.model is model


def _check_device(config: Config, placement: Placement) -> None:
    name, accelerator = precision_of(config), placement.accelerator
    if not accelerator.supports(name):
        others = " or ".join(repr(other) for other in DTYPES if accelerator.supports(other))
        raise ValueError(f"This {accelerator.kind} device has no {name}. Use precision {others}.")


def check_same_optimizer(runtime: Runtime, given: Sequence[Any]) -> None:
    if any(optimizer not in (runtime.optimizer, runtime.engine.optimizer) for optimizer in given):
        raise ValueError(
            "The engine was built with another optimizer, and cannot change it. Pass the engine's own, or the model "
            "itself in place of the engine or driver."
        )
