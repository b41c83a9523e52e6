"""Resolving strategy="auto" to the fastest strategy that can run this model and fits in what is free now."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config import memory
from fastnlp_ds.config.memory import Estimate
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.presets import Config, ModelSize, sized_values, strategy_named, strategy_of
from fastnlp_ds.config.resolve import OFFLOADS, Hardware, nvme_sections, precision_of
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.host import free_host_bytes
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.stage3 import nvme, partitioning
from fastnlp_ds.zero.stages import STAGES

Candidates = dict[int | None, dict[str, Config]]
"""The configs by strategy, for the `expert_parallel` that was stated, and then perhaps for one that would help."""


def possible(
    model: nn.Module, options: Options, hardware: Hardware, config_for: Callable[[Options], Config]
) -> Candidates:
    """The configs to choose among. `config_for` raises for options that this run cannot use."""
    candidates = {options.expert_parallel: _configs(model, options, hardware, config_for)}
    size = memory.measure(model)
    most = size.expert_parallel_sizes(hardware.world_size)[-1]
    if size.stacked_experts and most > 1 and options.expert_parallel is None and options.ranks_per_batch == 1:
        with suppress(ValueError):
            candidates[most] = _configs(model, replace(options, expert_parallel=most), hardware, config_for)
    return candidates


def _configs(
    model: nn.Module, options: Options, hardware: Hardware, config_for: Callable[[Options], Config]
) -> dict[str, Config]:
    names = memory.candidates(hardware.world_size, hardware.accelerator.on_cpu)
    if partitioned := (options.expert_parallel or 1) == 1 and any(map(partitioning.is_waiting, model.parameters())):
        names = list(dict.fromkeys(["deepspeed_stage_3", *names]))
        names = [name for name in names if STAGES[strategy_named(name).stage].sharding.shards_weights]
    configs = {}
    errors = []
    for name in names:
        try:
            configs[name] = config_for(replace(options, strategy=name))
        except ValueError as error:
            errors.append(error)
    if not configs and partitioned:
        raise errors[0]
    return configs or {"deepspeed_stage_0": config_for(replace(options, strategy="deepspeed_stage_0"))}


def estimate(size: ModelSize, optimizer: Optimizers | None, config: Config, job: Job) -> Estimate:
    """The memory that each rank needs under a config."""
    strategy = strategy_of(config)
    usual = sized_values(size, strategy, world_size=job.mesh.size, accelerator=job.accelerator)
    zero = config["zero_optimization"]
    pinning = {f"{section}.pin_memory": (zero.get(section) or {}).get("pin_memory") for section in OFFLOADS}
    return memory.footprint(
        size,
        strategy,
        usual | zero | pinning,  # the user's own engine may leave keys out
        precision=precision_of(config),
        world_size=job.mesh.size,
        optimizer=optimizer.size() if optimizer else memory.OptimizerSize(),
        on_cpu=job.accelerator.on_cpu,
    )


def unpinned(config: Config) -> Config:
    """The config with its offloaded buffers in ordinary memory, where they are slower to reach but not rounded up."""
    zero = config["zero_optimization"]
    in_memory = [section for section in OFFLOADS if (zero.get(section) or {}).get("device") == CPU]
    return config | {"zero_optimization": zero | {key: zero[key] | {"pin_memory": False} for key in in_memory}}


def pick(
    model: nn.Module, optimizer: Optimizers | None, candidates: Candidates, job: Job, options: Options
) -> tuple[Options, bool]:
    """Choose by the memory of the rank that has the least, and say whether to pin. Collective."""
    accelerator = job.accelerator
    local_size = len(job.placement.devices)
    tensors = [attributes.shard_of(parameter) for parameter in model.parameters()]
    held = {place: sum(t.nbytes for t in tensors if t.device.type == place) for place in (accelerator.kind, CPU)}
    collectives.barrier()  # the ranks of a host share its memory, so all must have built their models
    own = Estimate(
        device_bytes=accelerator.free_bytes(local_size) + held[accelerator.kind],
        host_bytes=free_host_bytes() // local_size + held[CPU],
        disk_bytes=0,
    )
    least = [-value for value in collectives.maximum([-value for value in astuple(own)])]
    free = Estimate(device_bytes=least[0], host_bytes=least[1], disk_bytes=0)
    for spread, configs in candidates.items():
        size = memory.measure(model, optimizer.param_groups if optimizer else [], options.tensor_parallel, spread)
        estimates = {name: estimate(size, optimizer, config, job) for name, config in configs.items()}
        too_large = [name for name, need in estimates.items() if not memory.fits(need.host_bytes, free.host_bytes)]
        estimates |= {name: estimate(size, optimizer, unpinned(configs[name]), job) for name in too_large}
        if len(candidates) == 1 or not memory.gathers_weights(estimates, free):
            break
    folders = [section["nvme_path"] for config in configs.values() for section in nvme_sections(config)]
    try:
        name, why = memory.choose(estimates, free)
    except MemoryError as error:
        if not folders:
            raise
        if problem := next(filter(None, collectives.gather(nvme.build_problem(accelerator))), None):
            raise MemoryError(f"{error} NVMe offload is not ready. {problem}") from None
        disk = min(collectives.gather(nvme.free_bytes(folders[0]) // local_size))
        name, why = memory.choose(estimates, Estimate(device_bytes=least[0], host_bytes=least[1], disk_bytes=disk))
    pinning = " Its buffers on the host are not pinned, since they would then not fit." if name in too_large else ""
    how = "" if spread == options.expert_parallel else f" with expert_parallel={spread}, so that no expert is gathered"
    messages.info(f"strategy='auto' chose {name!r}{how}: {why}.{pinning}")
    return replace(options, strategy=name, expert_parallel=spread), name not in too_large
