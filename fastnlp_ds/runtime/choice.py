"""strategy="auto": the fastest strategy that can run this model and fits in what is free now."""

import shutil
from collections.abc import Callable
from dataclasses import astuple

from torch import nn
from torch.optim import Optimizer

from .. import messages
from ..accelerator import HOST, Accelerator, free_host_bytes
from ..config import memory
from ..config.memory import Estimate
from ..config.presets import AUTO, Config, ModelSize, sized_values, strategy_of
from ..config.resolve import nvme_sections, precision_of
from . import collectives, nvme, optimizers, sharding
from .launch import World


def possible(
    model: nn.Module, accelerator: Accelerator, world_size: int, config_for: Callable[[str], Config]
) -> dict[str, Config]:
    """The configs to choose among. `config_for` raises for a strategy that this run cannot use."""
    names = memory.candidates(world_size, accelerator.is_host)
    if any(map(sharding.is_waiting, model.parameters())):
        names = [name for name in dict.fromkeys(["deepspeed_stage_3", *names]) if "stage_3" in name]
    configs, errors = {}, []
    for name in names:
        try:
            configs[name] = config_for(name)
        except ValueError as error:
            errors.append(error)
    if not configs and "stage_3" in names[0]:
        raise errors[0]
    return configs or {"deepspeed_stage_0": config_for("deepspeed_stage_0")}  # the one that takes any optimizer


def estimate(size: ModelSize, optimizer: Optimizer | None, config: Config, world: World) -> Estimate:
    strategy = strategy_of(config)
    usual = sized_values(size, strategy, world_size=world.size, accelerator=world.placement.accelerator)
    return memory.footprint(
        size,
        strategy,
        usual | config["zero_optimization"],  # the user's own engine may leave keys out
        precision=precision_of(config),
        world_size=world.size,
        num_states=optimizers.num_states(optimizer) if optimizer else 0,
        on_host=world.placement.accelerator.is_host,
    )


def pick(model: nn.Module, optimizer: Optimizer | None, configs: dict[str, Config], world: World) -> str:
    """Collective. Every rank goes by the rank that has the least."""
    accelerator, local_size = world.placement.accelerator, len(world.placement.devices)
    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
    held = {place: sum(t.nbytes for t in tensors if t.device.type == place) for place in (accelerator.kind, HOST)}
    folders = [section["nvme_path"] for config in configs.values() for section in nvme_sections(config)]
    collectives.barrier(world.device)  # the ranks of a host share its memory, so all must have built their models
    own = Estimate(
        device_bytes=accelerator.free_bytes(local_size) + held[accelerator.kind],
        host_bytes=free_host_bytes() // local_size + held[HOST],
        disk_bytes=0,
    )
    size = memory.measure(model, optimizer.param_groups if optimizer else [])
    estimates = {name: estimate(size, optimizer, config, world) for name, config in configs.items()}
    least = [-value for value in collectives.maximum([-value for value in astuple(own)], world.device)]
    free = Estimate(device_bytes=least[0], host_bytes=least[1], disk_bytes=0)
    try:
        name, why = memory.choose(estimates, free)
    except MemoryError as error:
        if not folders:
            raise
        if problem := next(filter(None, collectives.gather(nvme.build_problem(accelerator))), None):
            raise MemoryError(f"{error} NVMe offload is not ready. {problem}") from None
        disk = min(collectives.gather(_free_disk_bytes(folders[0]) // local_size))
        name, why = memory.choose(estimates, Estimate(device_bytes=least[0], host_bytes=least[1], disk_bytes=disk))
    messages.info(f"strategy='auto' chose {name!r}: {why}.")
    return name


def _free_disk_bytes(parent: str) -> int:
    folder, remove = nvme.make_folder(None if parent == AUTO else parent)
    try:
        return shutil.disk_usage(folder).free
    finally:
        remove()
