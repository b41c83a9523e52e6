"""A DeepSpeed engine around a model: building one, adopting the user's, and giving the model back."""

import argparse
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import nn
from torch.optim import Optimizer

from .. import messages
from ..accelerator import HOST
from ..config.presets import AUTO, Config
from ..config.resolve import DTYPES, nvme_sections, precision_of
from ..config.schedule import scheduler_class
from ..nn.spread import SpreadLayer
from . import collectives, guards, host, marks, nvme, optimizers, precision, sharding
from .launch import World
from .layers import SpreadLayers
from .lockstep import Lockstep
from .partitions import FlatPartitions, ParameterPartitions, partitions_of
from .state import EngineState, InMemory, Sliceable, plain_optimizer_state
from .stepper import Stepper
from .wrapper import Call, Wrapper, call_through, see_into_dataclasses

_OWNER = "ds_fastnlp_runtime"  # the attribute by which a model keeps its Runtime alive after its Trainer has gone
_runtimes: "weakref.WeakValueDictionary[int, Runtime]" = weakref.WeakValueDictionary()


def user_model(model: nn.Module) -> nn.Module:
    if isinstance(model, deepspeed.DeepSpeedEngine):
        model = model.module
    return model.model if isinstance(model, Wrapper) else model


def runtimes_of(model: nn.Module) -> list["Runtime"]:
    """The live engines that hold any of the model's parameters."""
    parameters = set(model.parameters())
    return [runtime for runtime in list(_runtimes.values()) if not parameters.isdisjoint(runtime.model.parameters())]


def _steppers() -> list[Stepper]:
    return [runtime.stepper for runtime in list(_runtimes.values()) if runtime.stepper]


class Runtime:
    """An engine, and the objects that read and steer it."""

    def __init__(
        self,
        engine: Any,
        world: World,
        optimizer: Optimizer | None,
        held: list[list[nn.Parameter]],
        layers: SpreadLayers,
    ) -> None:
        """`held` lists the parameters of each of the optimizer's groups, before the engine replaced them."""
        self.engine, self.world, self.optimizer, self._held = engine, world, optimizer, held
        self.model, self.layers = user_model(engine), layers
        self.dtype: torch.dtype = engine.get_data_types()[0]
        self.on_release: list[Callable[[], None]] = []
        self.released = False
        self.config: Config = engine.config
        self.partitions = partitions_of(engine, layers.experts.families)
        self.state = EngineState(self.partitions, self.model)
        self.lockstep = None
        see_into_dataclasses()
        if isinstance(self.partitions, ParameterPartitions) and world.size > 1:
            self.lockstep = Lockstep(engine.optimizer, self.partitions.hooks, engine.module, world)
        frozen = [parameter for group in held for parameter in group if not parameter.requires_grad]
        self.stepper = None if optimizer is None else Stepper(self.state, optimizer, frozen, layers)
        self.idle: list[nn.Parameter] = []
        self.on_release.append(self.model.register_state_dict_pre_hook(guards.before_state_dict).remove)
        guards.install(_steppers)
        vars(self.model)[_OWNER] = _Handle(self)
        _runtimes[id(self)] = self

    def configure(self, config: Config) -> None:
        """Apply the keys that a Trainer can still change once the engine exists."""
        self.config = config
        self.engine._config.gradient_accumulation_steps = config["gradient_accumulation_steps"]
        self.engine._config.train_batch_size = config["train_batch_size"]
        if self.stepper is not None:
            self.stepper.set_max_norm(config["gradient_clipping"])

    def only_optimized(self) -> AbstractContextManager[None]:
        return _without_gradients(self.idle)

    def forward(self, call: Call, batch: Any) -> Any:
        with self.only_optimized():
            outputs = call_through(self.engine, call, batch)
        if self.lockstep:
            self.lockstep.end_of_forward()
        if self.layers.roll_call:
            self.layers.roll_call.end()
        return outputs

    @contextmanager
    def whole_model(self, *, write: bool = False) -> Iterator[None]:
        """With all its weights, experts and rows, so that it needs no other rank. Collective."""
        with self.state.gathered(write=write), self.layers.whole(write=write):
            yield

    def trained_groups(self) -> list[list[nn.Parameter]]:
        """For each of the optimizer's groups, the model's parameters that it steps."""
        partitions = self.partitions
        return [[p for p in group if partitions.holder(p) in partitions.pieces] for group in self._held]

    def release(self, *, keep_optimizer_state: bool) -> None:
        """Give back an ordinary model with the trained fp32 weights, and an ordinary optimizer. Collective."""
        weights = {p: whole.to(HOST, copy=True) for p, whole in self.state.whole_weights(lambda _: True)}
        state = self.state.whole_optimizer_state() if keep_optimizer_state else {}
        for handle in self.stepper.handles if self.stepper else []:
            handle.remove()
        self.engine.destroy()
        for parameter, values in weights.items():
            parameter.grad = None
            parameter.data = values.float() if values.is_floating_point() else values
        marks.strip(self.engine.module)
        precision.cast_buffers(self.model.to(HOST), torch.float32)
        if self.optimizer is not None:
            for group, parameters in zip(self.optimizer.param_groups, self._held, strict=False):
                group["params"] = parameters
            self.optimizer.state.clear()
            self.optimizer.state.update(state.items())
        self.layers.release(keep_optimizer_state=keep_optimizer_state)
        for callback in self.on_release:
            callback()
        self.released = True
        del _runtimes[id(self)]


class _Handle:
    """Lets a model own its Runtime, while a copy or a pickle of the model owns nothing."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def __reduce__(self) -> tuple[type, tuple[()]]:
        guards.warn_if_partitioned(self.runtime.model, "a copy or pickle of the model")
        return tuple, ()


@contextmanager
def _without_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Parameters that no optimizer steps would pile up gradients, and DeepSpeed would count them when it clips."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def build(model: nn.Module, optimizer: Optimizer | None, config: Config, world: World) -> Runtime:
    dtype = DTYPES[precision_of(config)]
    held = [list(group["params"]) for group in optimizer.param_groups] if optimizer else []
    stepped = {parameter for group in held for parameter in group}
    idle = [parameter for parameter in model.parameters() if parameter not in stepped]
    layers = SpreadLayers(model, optimizer, config, world)
    stepped = {parameter for parameter in stepped if not layers.experts.is_absent(parameter)}
    earlier_state = plain_optimizer_state(optimizer) if optimizer else {}
    removers = _make_offload_folders(config)
    unrounded = _prepare_model(model, config, world, stepped, layers)
    inner = None if optimizer is None else _prepare_optimizer(optimizer, config, world, layers)
    schedule = config.get("scheduler") if optimizer else None

    def scheduler(given: Optimizer) -> Any:
        assert schedule is not None
        return scheduler_class(schedule)(optimizer if layers.experts.found else given, **schedule["params"])

    with _without_gradients(idle), world.device_as_local_rank(), layers.experts.recognised():
        engine, *_ = deepspeed.initialize(
            args=argparse.Namespace(device_rank=world.device.index or 0),
            model=Wrapper(model, dtype),
            optimizer=inner,
            lr_scheduler=schedule and scheduler,
            config=config,
            dist_init_required=False,
        )
    if inner is not None and engine.optimizer is not inner:
        engine.optimizer.optimizer = inner  # ZeRO swaps Adagrad for a new instance, without its state or hooks
    engine.has_moe_layers = bool(layers.experts.families)
    if any(config.get("activation_checkpointing", {}).values()):
        deepspeed.checkpointing.configure(None, deepspeed_config=config)

    runtime = Runtime(engine, world, optimizer, held, layers)
    runtime.idle = idle
    runtime.on_release += removers
    if isinstance(runtime.partitions, FlatPartitions):
        runtime.partitions.share_masters()
    if unrounded or earlier_state:
        runtime.state.write(unrounded, earlier_state)
    if world.placement.accelerator.is_host:
        host.tune_engine(runtime.partitions)
    return runtime


def _make_offload_folders(config: Config) -> list[Callable[[], None]]:
    """Puts them into the config, and returns the functions that remove them."""
    folders = {}
    for section in nvme_sections(config):
        parent = section["nvme_path"]
        if parent not in folders:
            make = functools.partial(nvme.make_folder, None if parent == AUTO else parent)
            folders[parent] = collectives.together(make)
        section["nvme_path"] = folders[parent][0]
    return [remove for _, remove in folders.values()]


def _prepare_model(
    model: nn.Module, config: Config, world: World, stepped: set[nn.Parameter], layers: SpreadLayers
) -> dict[nn.Parameter, Sliceable]:
    """Returns the weights as they were before rounding, since the engine makes its fp32 copies from rounded ones."""
    dtype = DTYPES[precision_of(config)]
    model.zero_grad()
    if "buffer_dtype" not in config.get("data_types", {}):
        precision.cast_buffers(model, dtype)
    for buffer in model.buffers():  # the engine only broadcasts parameters
        buffer.data = collectives.from_rank_zero(buffer.data, world.device)
    if config["zero_optimization"]["stage"] == 3:
        return sharding.hand_over(model, config, dtype, world, stepped)
    unrounded: dict[nn.Parameter, Sliceable] = {}
    for parameter in model.parameters():
        if parameter in stepped and parameter.requires_grad and dtype in precision.LOW and parameter.dtype != dtype:
            own = parameter in layers.experts.families
            values = parameter.data if own else collectives.from_rank_zero(parameter.data, world.device)
            unrounded[parameter] = InMemory(values.to(HOST))
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return unrounded


def _prepare_optimizer(optimizer: Optimizer, config: Config, world: World, layers: SpreadLayers) -> Optimizer:
    optimizers.fuse(optimizer, HOST if "offload_optimizer" in config["zero_optimization"] else world.device)
    optimizer.state.clear()
    of_experts = layers.experts.split_groups(optimizer)
    # The engine deletes empty groups under any scheduler built earlier, and fails on frozen ones.
    active = [group for group in optimizer.param_groups if any(p.requires_grad for p in group["params"])]
    unchanged = len(active) == len(optimizer.param_groups) and not of_experts
    return optimizer if unchanged else optimizers.view(optimizer, active + of_experts)


def adopt(engine: Any, world: World) -> Runtime:
    """Steer an engine that the user initialised as one of ours is steered."""
    zero, optimizer = engine.optimizer, engine.basic_optimizer
    if engine.has_moe_layers or any(isinstance(module, SpreadLayer) for module in engine.module.modules()):
        raise ValueError("Experts and sharded tables need an engine that is built here. Pass the model itself.")
    if isinstance(zero, BF16_Optimizer) and optimizer is not None:
        raise ValueError("An engine with data_types.grad_accum_dtype 'fp32' needs ZeRO stage 2 or 3 here. Raise it.")
    if hasattr(zero, "fp16_groups_flat") and not engine.zero_optimization():
        raise ValueError("A 16-bit engine with FusedAdam needs ZeRO stage 1 or higher here. Raise it.")
    if optimizer is not None and zero is not optimizer:
        optimizer = engine.basic_optimizer = zero.optimizer
    if optimizer is not None and engine.zero_optimization():
        optimizers.check_elementwise(optimizer, engine.zero_optimization_stage())
    engine._config.managed_gradient_accumulation = False
    engine._is_gradient_accumulation_boundary = None
    if engine.zero_optimization_stage() == 1:
        zero.overlap_comm = False
    partitions = partitions_of(engine, {})
    groups = optimizer.param_groups if optimizer else []
    held = [[piece.parameter for b in partitions.blocks if b.group is group for piece in b.pieces] for group in groups]
    runtime = Runtime(engine, world, optimizer, held, SpreadLayers.none(world))
    stated = engine._config._param_dict
    if optimizer is not None and "gradient_clipping" not in stated:
        messages.info("The engine's config has no gradient_clipping, so DeepSpeed's hidden default of 1.0 is off.")
    runtime.config = {"zero_optimization": {"stage": 0}, "gradient_clipping": 0.0, **copy.deepcopy(stated)}
    runtime.config |= {"bf16": {"enabled": engine.bfloat16_enabled()}} if "bfloat16" in stated else {}
    return runtime
