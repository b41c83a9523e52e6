"""From a driver's arguments to a running engine. Whatever can be refused is refused before any rank starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.optim import Optimizer

from .. import messages
from ..accelerator import Placement
from ..config.memory import measure
from ..config.options import Options
from ..config.presets import AUTO, Config
from ..config.resolve import DTYPES, Hardware, Run, nvme_sections, precision_of, reconcile, resolve, stated_stage
from ..config.schedule import optimizer_recipe
from . import (
    agreement,
    choice,
    declared,
    engine,
    experts,
    hints,
    launch,
    nvme,
    optimizers,
    precision,
    recompute,
    sharding,
    tables,
)
from .engine import Runtime


def start(
    model: nn.Module,
    run: Run,
    options: Options,
    placement: Placement,
    *,
    world_size: int,
    output: str,
    current: Runtime | None,
) -> Runtime:
    """`current` is the driver's own engine, if a Trainer was handed a driver that is already set up."""

    def join() -> launch.World:
        return launch.join(placement, options.timeout, output)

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
        if current is None:
            blocks = recompute.find_blocks(inner, options.activation_checkpointing)
            runtime.on_release += [recompute.apply(block, runtime.world.device) for block in blocks]
        runtime.configure(reconcile(runtime.config, options, run, world_size))
        return runtime

    accelerator.activate(placement.devices[launch.local_rank()], options.timeout)
    size, hardware = measure(inner), Hardware(world_size=world_size, accelerator=accelerator)
    automatic = stated_stage(options) is None
    config, notes = resolve(
        replace(options, strategy="deepspeed_stage_3") if automatic else options, run, size, hardware
    )
    training = run.optimizer is not None or "optimizer" in config
    if not training and len(holders) == 1 and _can_share(holders[0], inner, config, options):
        return holders[0]

    _check_device(config, placement)
    precision.check_model(inner, DTYPES[precision_of(config)], held=bool(holders))
    sharding.check_untouched(inner)
    blocks = recompute.find_blocks(inner, options.activation_checkpointing)
    optimizer = run.optimizer
    if training and optimizer is None:
        kind, arguments = optimizer_recipe(config["optimizer"])
        optimizer = kind([parameter for parameter in inner.parameters() if parameter.requires_grad], **arguments)
    if any(holder.optimizer is optimizer for holder in holders) and optimizer is not None:
        _release(holders, optimizer, config)  # the optimizer can only be checked once it has its parameters back

    def checked(config: Config) -> Config:
        stage = config["zero_optimization"]["stage"]
        if optimizer is not None:
            optimizers.check(optimizer, inner, stage)
        experts.check(inner, optimizer, stage, world_size)
        tables.check(inner, optimizer)
        if not holders and stage < 3 and any(hasattr(parameter, "ds_id") for parameter in inner.parameters()):
            raise ValueError("The model was partitioned as it was built, so it needs a stage 3 strategy.")
        return config

    if automatic:
        configs = choice.possible(
            inner,
            accelerator,
            world_size,
            lambda name: checked(resolve(replace(options, strategy=name), run, size, hardware)[0]),
        )
        world = join()
        _release(holders, optimizer, config)
        chosen = choice.pick(inner, optimizer, configs, world)
        config, notes = resolve(replace(options, strategy=chosen), run, size, hardware)
    for section in nvme_sections(checked(config))[:1]:
        nvme.check_folder(None if section["nvme_path"] == AUTO else section["nvme_path"])
        nvme.load_operators(accelerator)

    world = join()
    for note in notes:
        messages.info(note)
    _release(holders, optimizer, config)
    agreement.check_set_up(inner, optimizer, config)
    with hints.explained(config):
        runtime = engine.build(inner, optimizer, config, world)
    runtime.on_release += [recompute.apply(block, world.device) for block in blocks]
    declared.forget(inner)
    return runtime


def _release(holders: list[Runtime], optimizer: Optimizer | None, config: Config) -> None:
    for holder in (holder for holder in holders if not holder.released):
        if holder.stepper is None and holder.dtype not in (torch.float32, DTYPES[precision_of(config)]):
            messages.warn(f"An earlier Evaluator rounded this model to {holder.dtype}. Give it a copy of the model.")
        holder.release(keep_optimizer_state=holder.optimizer is optimizer and optimizer is not None)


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
