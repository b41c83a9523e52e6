"""Making an engine: a new one, a successor that trains more parameters, or out of one that the user initialised."""

import argparse
import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from fastNLP.core.drivers.torch_driver.utils import _DeepSpeedWrappingModel
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.presets import Config
from fastnlp_ds.config.resolve import AUTOCAST, precision_of
from fastnlp_ds.config.schedule import new_scheduler
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.engine import Zero
from fastnlp_ds.zero.layout import Layout, layout_of, merge_master_weights
from fastnlp_ds.zero.loss_scale import scaler_for
from fastnlp_ds.zero.optimizer import user_optimizer
from fastnlp_ds.zero.optimizer.block_state import InMemory, Sliceable
from fastnlp_ds.zero.optimizer.inner_optimizer import Group, InnerOptimizer, groups_for
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parallel.slices import SliceLayout
from fastnlp_ds.zero.parameters import is_slice
from fastnlp_ds.zero.patches import cpu_collectives, foreign_experts, fp32_modules
from fastnlp_ds.zero.patches.foreign_experts import HoldingSlices
from fastnlp_ds.zero.patches.gradient_order import Gate
from fastnlp_ds.zero.patches.stage3.local_rank import device_as_local_rank
from fastnlp_ds.zero.rounding import Rounding
from fastnlp_ds.zero.stage3 import nvme, partitioning
from fastnlp_ds.zero.stages import stage_of
from fastnlp_ds.zero.state import saved_state
from fastnlp_ds.zero.views.model_views import ModelViews


@dataclass
class StartingPoint:
    """What a new engine starts from, besides the model. It trains `enrolled` even if they are frozen now."""

    weights: dict[nn.Parameter, Sliceable] = field(default_factory=dict)
    state: dict[nn.Parameter, Any] = field(default_factory=dict)
    enrolled: set[nn.Parameter] = field(default_factory=set)
    owners: dict[nn.Parameter, int] = field(default_factory=dict)
    overlapping: set[nn.Parameter] = field(default_factory=set)  # which their owner steps whole
    scheduler: Any = None
    counters: dict[str, Any] | None = None
    on_destroy: Sequence[Callable[[], None]] = ()


def prepare_model(
    model: nn.Module,
    user: Optimizers | None,
    config: Config,
    job: Job,
    slices: Mapping[nn.Parameter, SliceLayout],
    views: ModelViews,
) -> StartingPoint:
    """Cut and round the weights, and at stage 3 partition them. Collective."""
    zero_config = config["zero_optimization"]
    stage = stage_of(config)
    has_groups = bool(slices) or any(layout_of(parameter).group_name for parameter in model.parameters())
    for key in ("contiguous_gradients", "reduce_scatter"):
        if has_groups and stage.number in (1, 2) and not zero_config.get(key, True):
            zero_config[key] = True
            messages.info(
                f"zero_optimization.{key} is switched on, since experts and slices are reduced wrongly without it."
            )
    removers = nvme.make_folders(config)
    job.supervisor.cleanups.extend(removers)
    model.zero_grad()
    rounding = Rounding(model, config, job, {p for p in user.by_parameter() if p.requires_grad} if user else set())
    if stage.sharding.shards_weights:
        partitioning.hand_over(model, _for_deepspeed(config), rounding, job, slices)
    else:
        for parameter in partitioning.cut_one_by_one(model, job, slices, shards_weights=False):
            rounding.cast(parameter, shards_weights=False)
    for optimizer in user or ():
        if not views.strided:  # they get their strides back, and the optimizer may go on with them
            user_optimizer.fuse(optimizer, CPU if "offload_optimizer" in zero_config else job.device)
    owners = dict.fromkeys(views.overlapping, 0)
    return StartingPoint(weights=rounding.unrounded, owners=owners, overlapping=views.overlapping, on_destroy=removers)


def _for_deepspeed(config: Config) -> Config:
    """Its autocast would round the gradients, and it takes the global batch to grow with every rank."""
    return {key: value for key, value in config.items() if key not in (AUTOCAST, "train_batch_size")}


def _apart(groups: list[Group], parameters: set[nn.Parameter]) -> list[Group]:
    """The groups, split so that these parameters share none with others."""
    parts = []
    for group in groups:
        own, settings = group.maps
        for is_among in (False, True):
            if members := [parameter for parameter in group["params"] if (parameter in parameters) == is_among]:
                parts.append(Group({**own, "params": members}, settings))
    return parts


def build(
    model: nn.Module, user: Optimizers | None, config: Config, job: Job, gate: Gate | None, start: StartingPoint
) -> Zero:
    """Put a prepared model into a new engine. Collective."""
    held = user.by_parameter() if user else {}
    is_trained = {p: p in held and (p.requires_grad or p in start.enrolled) for p in model.parameters()}
    grouped = [parameter for parameter in is_trained if layout_of(parameter).group_name]
    experts = [parameter for parameter in grouped if not is_slice(parameter)]
    trains_groups = not stage_of(config).sharding.shards_weights and any(map(is_trained.get, grouped))
    wrapper = HoldingSlices if trains_groups and not experts else _DeepSpeedWrappingModel
    recognised = foreign_experts.recognising_our_experts() if trains_groups else nullcontext()
    in_fp32 = fp32_modules.listed_parameters(model, config)
    keeping_fp32 = fp32_modules.keeping_them(config) if in_fp32 else nullcontext()
    inner = None
    state = start.state
    scheduler = start.scheduler
    with attributes.requiring_grad(is_trained), device_as_local_rank(job), recognised, keeping_fp32:
        if user is not None:
            earlier = {p: optimizer.state.pop(p, {}) for p, optimizer in held.items() if is_trained[p]}
            state = {**saved_state(earlier), **state}
            groups = _apart(_apart(groups_for(user), in_fp32), start.overlapping)
            inner = InnerOptimizer(user, groups, start.owners)
            if scheduler is None and (schedule := config.get("scheduler")):
                # A list in its params has a value for each group that is trained, and the engine may split those.
                optimizer, *others = user
                is_split = bool(grouped or in_fp32 or start.overlapping)
                scheduler = new_scheduler(schedule, optimizer if is_split and not others else inner)
        engine, *_ = deepspeed.initialize(
            args=argparse.Namespace(device_rank=job.device.index or 0),
            model=wrapper(model, fp16=False),
            optimizer=inner,
            lr_scheduler=scheduler,
            config=_for_deepspeed(config),
            dist_init_required=False,
        )
        engine.has_moe_layers = trains_groups or bool(experts and not user)
        own_scaler = scaler_for(config) if inner and precision_of(config) == "fp16-mixed" else None
        zero = Zero(engine, inner, job, gate=gate, own_scaler=own_scaler, on_destroy=start.on_destroy)
    zero.set_batch(config)
    if any(config.get("activation_checkpointing", {}).values()):
        deepspeed.checkpointing.configure(None, deepspeed_config=_for_deepspeed(config))
    zero.sharding.share_masters()
    zero.sharding.track()
    if start.weights or state:
        zero.state.write(start.weights, state)
    if start.counters:
        zero.set_counters(start.counters)
    if job.accelerator.on_cpu:
        cpu_collectives.tune_engine(zero.sharding)
    return zero


def keep_for_next_engine(layout: Layout, values: torch.Tensor) -> Sliceable:
    """Keep a piece's values for the next engine: at stage 3 this rank's alone, since it will hold the same elements."""
    if layout.zero.sharding.shards_weights:
        return InMemory(values.to(CPU, copy=True), layout.piece.start)
    return InMemory(dict(layout.assemble(values))[layout.parameter].to(CPU, copy=True))


def take_apart(zero: Zero, enrolled: set[nn.Parameter]) -> StartingPoint:
    """Shut an engine down, and return what a successor needs that also trains `enrolled`. Collective.

    Its model stays rounded and sharded.
    """
    assert zero.inner is not None
    sharding = zero.sharding
    described = zero.state.scalars()
    sharding.release_weights()
    left = StartingPoint(
        enrolled={*sharding.pieces, *enrolled},
        owners=zero.inner.owners,
        overlapping={parameter for parameter in sharding.parameters if layout_of(parameter).overlap},
        scheduler=zero.engine.lr_scheduler,
        counters=zero.counters(),
        on_destroy=zero.on_destroy,
    )
    for piece, master, tensors, is_flat in zero.state.trained_pieces():
        layout = zero.layout(piece.parameter)
        weight = merge_master_weights(master.detach().flatten(), sharding.live(piece))
        left.weights[piece.parameter] = keep_for_next_engine(layout, weight)
        scalars, dtypes = described[piece.parameter]
        state: dict[str, Sliceable] = {key: InMemory(tensor) for key, tensor in tensors.items()}
        if is_flat:
            for key, dtype in dtypes.items():
                state[key] = keep_for_next_engine(layout, tensors.get(key, master.new_empty(0, dtype=dtype)))
        left.state[piece.parameter] = scalars, state
    held = zero.inner.user.by_parameter()
    for layout in map(zero.layout, sharding.parameters):
        parameter = layout.parameter
        if layout.extra_digits and parameter in held and (parameter.requires_grad or parameter in enrolled):
            left.weights[parameter] = InMemory(layout.frozen_weight().to(CPU), layout.piece.start)
    zero.shut_down()
    attributes.strip(zero.engine.module, keep_shards=True)
    return left


def adopt(engine: Any, job: Job) -> tuple[Zero, Config]:
    """Take over an engine that the user initialised, and return it with its config."""
    if vars(engine).get("_destroyed"):
        raise ValueError("This engine has ended with its Trainer. Pass the model itself.")
    wrapper = engine.optimizer
    optimizer = engine.basic_optimizer
    inner = None
    if engine.has_moe_layers or any(isinstance(module, SpreadLayer) for module in engine.module.modules()):
        raise ValueError("Experts and sharded tables need an engine that is built here. Pass the model itself.")
    if isinstance(wrapper, BF16_Optimizer) and optimizer is not None:
        raise ValueError("An engine with data_types.grad_accum_dtype 'fp32' needs ZeRO stage 2 or 3 here. Raise it.")
    if hasattr(wrapper, "fp16_groups_flat") and not engine.zero_optimization():
        raise ValueError("A 16-bit engine with FusedAdam needs ZeRO stage 1 or higher here. Raise it.")
    stated = engine._config._param_dict
    if optimizer is not None:
        optimizer = optimizer if wrapper is optimizer else wrapper.optimizer  # ZeRO swaps Adagrad for a new instance
        user = Optimizers([optimizer])
        inner = InnerOptimizer(user, [Group({"params": g["params"]}, g) for g in optimizer.param_groups], {})
        _replace_optimizer(engine, inner)
        if "gradient_clipping" not in stated:
            messages.info("The engine's config has no gradient_clipping, so DeepSpeed's hidden default of 1.0 is off.")
    engine._config.managed_gradient_accumulation = False
    engine._is_gradient_accumulation_boundary = None
    if engine.zero_optimization_stage() == 1:
        wrapper.overlap_comm = False
    zero = Zero(engine, inner, job, adopted=True)
    zero.sharding.track()
    for index, group in enumerate(inner.user.param_groups if inner else []):
        group["params"] = [piece.parameter for b in zero.sharding.blocks if b.group == index for piece in b.pieces]
    config = {"zero_optimization": {"stage": 0}, "gradient_clipping": 0.0, **copy.deepcopy(stated)}
    return zero, config | ({"bf16": {"enabled": engine.bfloat16_enabled()}} if "bfloat16" in stated else {})


def _replace_optimizer(engine: Any, inner: torch.optim.Optimizer) -> None:
    """Put the inner optimizer into an existing engine, wherever DeepSpeed keeps the one that it was given."""
    wrapper = None if engine.optimizer is engine.basic_optimizer else engine.optimizer
    engine.optimizer = wrapper or inner
    engine.basic_optimizer = inner
    for owner in filter(None, (wrapper, getattr(wrapper, "optimizer_swapper", None))):
        owner.optimizer = inner
        owner.deepspeed_adam_offload = False  # with it, stage 3 calls CPU Adam's own methods
