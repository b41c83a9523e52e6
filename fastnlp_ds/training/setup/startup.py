"""Turning a driver's arguments into a Runtime. Whatever can be refused is refused before any rank starts."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.memory import measure
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.presets import Config
from fastnlp_ds.config.resolve import DTYPES, Hardware, Run, precision_of, reconcile, resolve, stated_stage
from fastnlp_ds.config.schedule import new_optimizers
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import launch
from fastnlp_ds.distributed.launch.placement import Placement
from fastnlp_ds.parallel import experts, sequence, stacked_experts, tables, tensor
from fastnlp_ds.training import error_hints
from fastnlp_ds.training.full_tensors.user_code import Access
from fastnlp_ds.training.precision import Precision
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.setup import activation_checkpointing, auto_strategy, checks, compiling
from fastnlp_ds.training.setup.splitting import Split
from fastnlp_ds.zero import packed
from fastnlp_ds.zero.forward import user_model
from fastnlp_ds.zero.optimizer import user_optimizer
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parallel.experts import gather_as_one
from fastnlp_ds.zero.stage3 import nvme, partitioning, sharded_init
from fastnlp_ds.zero.stages import stage_of


def start(
    model: nn.Module, run: Run, options: Options, placement: Placement, world_size: int, join: Callable[[], Job]
) -> Runtime:
    """Resolve the config, check the model and the optimizer, `join` the ranks, and build the engine."""
    _free_dropped_engines()
    accelerator = placement.accelerator
    holders = Runtime.holding(model)
    accelerator.activate(placement.devices[launch.local_rank()], options.timeout)
    packed.leave_other_cards(model, placement.devices[launch.local_rank()])
    size = measure(model)
    hardware = Hardware(world_size=world_size, accelerator=accelerator)
    size.check_expert_parallel(options.expert_parallel, world_size)

    def resolved(options: Options) -> tuple[Config, list[str]]:
        return resolve(options, run, size, hardware)

    automatic = stated_stage(options) is None
    config, notes = resolved(replace(options, strategy="deepspeed_stage_3") if automatic else options)
    training = run.optimizer is not None or "optimizer" in config
    if not training and len(holders) == 1 and _can_share(holders[0], model, config, options):
        return holders[0]

    if collectives.others_are_waiting():
        raise consistency.not_on_every_rank("the building of an engine", "the others are not")
    _check_device(config, placement)
    Precision.of(config).check_model(model, held=bool(holders))
    partitioning.check_untouched(model)
    blocks = activation_checkpointing.find_blocks(model, options.activation_checkpointing)
    given = members_of(run.optimizer) or (new_optimizers(config["optimizer"], model) if training else [])
    optimizer = Optimizers(given) if given else None
    split = Split.of(model, optimizer, options)
    compiled = compiling.find_blocks(model, accelerator) if options.compile and training else []

    def checked(config: Config, options: Options) -> Config:
        stage = stage_of(config)
        spreads = bool(size.stacked_experts) and (options.expert_parallel or 1) > 1
        if (split.plan or spreads) and not holders and partitioning.is_partitioned_by_user(model):
            option = "expert_parallel" if spreads else "tensor_parallel"
            raise ValueError(f"zero.Init has sharded this model, and {option} cannot cut it. Use sharded_init.")
        if spreads:
            stacked_experts.check(model, optimizer)
        if optimizer is not None:
            user_optimizer.check(optimizer, model)
        experts.check(model, optimizer, stage, world_size, options.expert_parallel)
        tables.check(model, optimizer)
        if stage.sharding.shards_weights:
            compiling.check_users(model)
        is_made_whole = (options.expert_parallel or 1) > 1 and not partitioning.is_partitioned_by_user(model)
        if not (holders or is_made_whole or stage.sharding.shards_weights) and partitioning.is_partitioned(model):
            raise ValueError("The model was partitioned as it was built, so it needs a stage 3 strategy.")
        return config

    # In PyTorch these would have a `.grad`, from a pass of the user's or from an earlier Trainer.
    reached: set[torch.Tensor] = {parameter for parameter in model.parameters() if parameter.grad is not None}
    reached.update(*(holder.reached for holder in holders))
    if automatic:
        candidates = auto_strategy.possible(model, options, hardware, lambda each: checked(resolved(each)[0], each))
        job = join()
        _release(holders, optimizer)
        options, may_pin = auto_strategy.pick(model, optimizer, candidates, job, options)
        config, notes = resolved(options)
        config = config if may_pin else auto_strategy.unpinned(config)
    nvme.prepare(checked(config, options), accelerator)

    job = join()
    for note in notes:
        messages.info(note)
    _release(holders, optimizer)
    keys = {"split": split.name, "expert_parallel": options.expert_parallel, "compile": bool(compiled)}
    checks.check_set_up(model, optimizer, config | keys)
    shards_weights = stage_of(config).sharding.shards_weights
    undo = [gather_as_one(block) for block in compiled if shards_weights]
    with error_hints.explained(config):
        runtime = Runtime.build(model, optimizer, config, job, split, options.expert_parallel)
    runtime.on_release(undo)
    _wrap_forwards(runtime, blocks, compiled)
    if runtime.step:
        runtime.step.gradients.note_present(reached)
    sharded_init.forget_options(model)
    return runtime


def _wrap_forwards(runtime: Runtime, recomputed: list[nn.Module], compiled: list[nn.Module]) -> None:
    """From the inside out: sliced layers, tiles, compilation, recomputation, and the cutting of the sequence."""
    split = runtime.split
    device = runtime.device
    shards_weights = runtime.sharding.shards_weights
    if shards_weights or split.size > 1 or compiled:
        runtime.on_release(compiling.switch_off_users(runtime.model, warn=not compiled))
    tensor.apply(runtime.model, split.plan)
    split.tile(recomputed, device)
    for block in compiled:
        compiling.apply(block, runtime.accelerator.compile_backend(), shards_weights=shards_weights)
    for block in recomputed:
        activation_checkpointing.apply(block, device)
    for stack in split.stacks:
        sequence.apply(stack)
    try:
        split.check_by_trial(runtime)
    except ValueError:
        runtime.release(keep_optimizer_state=True)
        raise


def _free_dropped_engines() -> None:
    """A Trainer is part of reference cycles, and Python's collector does not know how much memory hangs on one."""
    if (access := Access.current()) and access.runtimes:
        gc.collect()  # which frees the engines, whose hooks have kept their models
        gc.collect()


def start_on_engine(engine: Any, run: Run, options: Options, join: Callable[[], Job], *, again: bool) -> Runtime:
    """Use an engine that exists: the user's, or `again` that of a driver which a second Trainer was handed."""
    if not again and (options.strategy or options.config):
        messages.warn("The model is already an engine, so its own config holds, not `strategy` or `config`.")
    if not again and (options.ranks_per_batch > 1 or (options.expert_parallel or 1) > 1 or options.compile):
        raise ValueError("An engine that exists cannot be split or compiled. Pass the model itself.")
    holders = [holder for holder in Runtime.holding(user_model(engine)) if holder.engine is engine]
    runtime = holders[0] if holders else Runtime.adopt(engine, join())
    check_same_optimizer(runtime, members_of(run.optimizer))
    if run.training and runtime.step is None:
        raise ValueError("This engine has no optimizer. Pass the model itself, or give the engine an optimizer.")
    blocks = activation_checkpointing.find_blocks(runtime.model, not again and options.activation_checkpointing)
    for block in blocks:
        activation_checkpointing.apply(block, runtime.device)
    runtime.configure(reconcile(runtime.config, options, run, runtime.group.replicas.size))
    return runtime


def members_of(optimizer: Any) -> list[Any]:
    """A run's optimizers, whether it has none, one or several."""
    return list(optimizer) if isinstance(optimizer, Optimizers) else [] if optimizer is None else [optimizer]


def _release(holders: list[Runtime], optimizer: Optimizers | None) -> None:
    for holder in (holder for holder in holders if not holder.released):
        is_wanted = optimizer is None or set(holder.optimizer or ()) & set(optimizer or ())
        holder.release(keep_optimizer_state=bool(is_wanted))


def _can_share(holder: Runtime, model: nn.Module, config: Config, options: Options) -> bool:
    """An Evaluator uses the engine that its model is already in, since a strategy changes no result."""
    if collectives.maximum([holder.zero.is_retired]) == [1]:  # a rank may still refer to a Trainer that others dropped
        holder.retire()
        return False
    stated = precision_of(config)
    if holder.model is model and stated != precision_of(holder.config) and (stated != "fp32" or options.precision):
        raise ValueError(
            f"This model is in an engine with precision {precision_of(holder.config)!r}, and the Evaluator asks for "
            f"{stated!r}. Leave precision out, or load the weights into another model."
        )
    return holder.model is model


def _check_device(config: Config, placement: Placement) -> None:
    name = precision_of(config)
    accelerator = placement.accelerator
    if not accelerator.supports(name):
        others = " or ".join(repr(other) for other in DTYPES if accelerator.supports(other))
        raise ValueError(f"This {accelerator.kind} device has no {name}. Use precision {others}.")


def check_same_optimizer(runtime: Runtime, given: Sequence[Any]) -> None:
    """Raise if an optimizer is given that is not the engine's."""
    if any(optimizer not in (*(runtime.optimizer or ()), runtime.engine.optimizer) for optimizer in given):
        raise ValueError(
            "The engine was built with another optimizer, and cannot change it. Pass the engine's own, or the model "
            "itself in place of the engine or driver."
        )
