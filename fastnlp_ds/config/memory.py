"""What a rank needs under each strategy, counted from the buffers that DeepSpeed allocates, without activations."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import accelerator as accelerators
from .. import messages
from ..accelerator import Accelerator
from .options import parse_options
from .presets import STRATEGIES, ExpertLayer, ModelSize, Strategy, expert_parallel_size, sized_values, strategy_named

_ROOMY, _TIGHT = 0.6, 0.9  # the share of a device that may be taken before activations
_KERNEL_BYTES = 2**27  # of torch's libraries, which training pages in
_STATES = {"adam": 2, "adamw": 2, "sgd": 0, "sgd_momentum": 1, "adagrad": 1, "rmsprop": 1}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The peak of one rank. For CPU ranks, all memory counts as the device's."""

    device_bytes: int
    host_bytes: int
    disk_bytes: int


def footprint(
    size: ModelSize,
    strategy: Strategy,
    zero: Mapping[str, Any],
    *,
    precision: str,
    world_size: int,
    num_states: int,
    on_host: bool,
) -> Estimate:
    """`zero` holds the sizes in the config's zero_optimization, and `num_states` counts the optimizer's tensors."""
    width, trained, largest = 4 if precision == "fp32" else 2, size.trained_numel, size.largest_numel
    numel, share = size.numel, trained / world_size
    for layer in size.expert_layers if strategy.stage < 3 else ():
        parts = expert_parallel_size(layer.parallel_size, layer.num_experts, world_size, strategy.stage)
        numel -= layer.numel - layer.numel // parts
        trained -= layer.trained_numel - layer.trained_numel // parts
    share = share if strategy.stage else trained
    states, masters = 4 * num_states * share, 4 * share * (width == 2 or bool(strategy.offload_optimizer))
    bucket = min(zero["reduce_bucket_size"], trained)
    # Overlap takes a second bucket. On cards each is copied as it is sent, at stage 1 in place of the gradients.
    num_buckets = 1 + (strategy.stage == 2 and zero["overlap_comm"]) + (strategy.stage > 1 and not on_host)
    in_flight = width * (num_buckets * bucket + min(largest, trained))
    disk = holes = 0.0
    if strategy.stage == 0:
        device, host = width * (numel + trained) + max(masters, width * bucket) + masters + states, 0.0
    elif strategy.stage < 3:
        unreduced = width * trained if strategy.stage == 1 else 0
        device = width * numel + in_flight + unreduced
        if strategy.offload_optimizer:
            device, host = device + width * largest, masters + states + (4 + 2 * width) * share + width * largest
        else:  # the step copies the gradients' partition into one tensor
            gradients = width * share + max(in_flight + unreduced, (4 + width % 4) * share)
            device, host = width * numel + masters + states + gradients, 0.0
    else:
        shards, group = width * size.numel / world_size, min(zero["sub_group_size"] + largest / world_size, share)
        live = max(zero["stage3_max_live_parameters"], zero["stage3_max_reuse_distance"] / 2)
        at_once = max([largest, *(2 * layer.numel for layer in size.expert_layers)])  # with their gradients
        gathered = width * min(size.numel, live + zero["stage3_prefetch_bucket_size"] + at_once)
        device, host, holes = gathered + in_flight, 0.0, gathered + in_flight
        if strategy.offload_optimizer == "nvme":
            disk, host = masters + states + 4 * share, width * share + 6 * 4 * group
        elif strategy.offload_optimizer:
            host = masters + states + (4 + width) * share
        else:
            device += masters + states + width * share
        if strategy.offload_param == "nvme":
            disk, host = disk + shards, host + 5 * width * largest / world_size
        elif strategy.offload_param:
            host += shards
        else:
            device += shards
    device += 4 * (size.table_numel + num_states * size.trained_table_numel) / world_size
    if on_host:  # the heap does not pack the blocks that stage 3 takes and frees, so it holds about as much again
        device, host = device + host + holes + _KERNEL_BYTES, 0
    return Estimate(device_bytes=int(device), host_bytes=int(host), disk_bytes=int(disk))


def candidates(world_size: int, on_host: bool) -> list[str]:
    """The strategies worth choosing, fastest first. On cards the order is the one that DeepSpeed's docs give."""
    if on_host:  # offload moves nothing out of a CPU rank's memory, unless it is to disk
        names = ["1", "2", "3", "3_offload_nvme"] if world_size > 1 else ["0", "3_offload_nvme"]
    else:
        names = ["1", "2", "2_offload", "3"] if world_size > 1 else ["0", "2_offload"]
        names += ["3_offload", "3_offload_nvme"]
    return [f"deepspeed_stage_{name}" for name in names]


def choose(estimates: Mapping[str, Estimate], free: Estimate) -> tuple[str, str]:
    """The first that leaves ample room for activations, or else the one that leaves the most, and the reason."""
    fitting = {
        name: need
        for name, need in estimates.items()
        if need.device_bytes <= _TIGHT * free.device_bytes
        and need.host_bytes <= _TIGHT * free.host_bytes
        and need.disk_bytes <= _TIGHT * free.disk_bytes
    }
    if not fitting:
        name, need = min(estimates.items(), key=lambda item: item[1].device_bytes)
        host = f" and {gib(free.host_bytes)} on the host" if need.host_bytes > _TIGHT * free.host_bytes else ""
        raise MemoryError(
            f"No strategy fits this model. The smallest, {name!r}, needs {describe(need)} a rank before activations, "
            f"and a rank has {gib(free.device_bytes)} on the device{host}. Use more devices, precision 'bf16', or "
            f"fewer trained parameters (LoRA, say). `fastnlp-ds plan` shows what would fit."
        )
    roomy = [name for name, need in fitting.items() if need.device_bytes <= _ROOMY * free.device_bytes]
    in_memory = [name for name, need in fitting.items() if not need.disk_bytes]
    if roomy and (roomy[0] in in_memory or not in_memory):
        name, why = roomy[0], f"the fastest that leaves {1 - _ROOMY:.0%} of the device for activations"
    else:
        name = min(in_memory or fitting, key=lambda name: fitting[name].device_bytes)
        why = "a tight fit, which leaves the most for activations"
    return name, f"{why}. It needs {describe(fitting[name])} a rank, of {gib(free.device_bytes)} free on the device"


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**27 or not num_bytes else f"{num_bytes / 2**20:.1f} MiB"


def describe(estimate: Estimate) -> str:
    places = {
        "on the device": estimate.device_bytes,
        "on the host": estimate.host_bytes,
        "on disk": estimate.disk_bytes,
    }
    return ", ".join(f"{gib(num_bytes)} {place}" for place, num_bytes in places.items() if num_bytes) or "nothing"


def estimate_memory(
    model: Any, *, devices: int = 1, precision: str = "fp32", optimizer: str = "adam", accelerator: str = "auto"
) -> dict[str, Estimate]:
    """For each strategy, the bytes that one rank needs on its device, on the host and on disk, without activations.

    :param model: a module (it may be on the meta device), a number of parameters, or a Hugging Face name or folder.
        Nothing is allocated.
    :param devices: the number of ranks, over all hosts.
    :param optimizer: adam, adamw, sgd, sgd_momentum, adagrad or rmsprop.
    :param accelerator: the kind of device to plan for, by default this host's.
    """
    parse_options({"precision": precision, "accelerator": accelerator})
    if not isinstance(devices, int) or devices < 1:
        raise ValueError(f"devices is the number of ranks, from 1 up, not {devices!r}.")
    if optimizer not in _STATES:
        raise ValueError(f"Unknown optimizer {optimizer!r}. {messages.suggestion(optimizer, _STATES)}")
    chosen = accelerators.detect() if accelerator == "auto" else Accelerator(accelerator)
    size, num_states = measure(model), _STATES[optimizer]
    estimates = {}
    for name in STRATEGIES:
        strategy = strategy_named(name)
        zero = sized_values(size, strategy, world_size=devices, accelerator=chosen)
        estimates[name] = footprint(
            size, strategy, zero, precision=precision, world_size=devices, num_states=num_states, on_host=chosen.is_host
        )
    return estimates


def measure(model: Any, groups: list[dict[str, Any]] | None = None) -> ModelSize:
    """With an optimizer's `groups`, only their parameters count as trained."""
    if isinstance(model, ModelSize):
        return model
    if isinstance(model, int | float) and 1 <= model < 1e18:
        largest = min(model, 100 * model ** (2 / 3))  # about the embedding of a language model of that size
        return ModelSize(numel=int(model), trained_numel=int(model), largest_numel=int(largest))
    if isinstance(model, str | os.PathLike):
        model = _without_weights(os.fspath(model))
    if not hasattr(model, "parameters"):
        raise ValueError(f"The model must be a module, a number of parameters or a Hugging Face name, not {model!r}.")
    numels = {parameter: getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters()}
    if not numels:
        raise ValueError("The model has no parameters, so DeepSpeed has nothing to work on. Use the plain driver.")
    stepped = numels if groups is None else [parameter for group in groups for parameter in group["params"]]
    trained = {parameter for parameter in stepped if parameter.requires_grad}
    tables, experts, most = {}, [], 0
    for module in model.modules():
        together = list(module.parameters(recurse=False))
        if getattr(module, "_spreads", None) == "rows":
            tables[together[0]], numels[together[0]] = (
                module.num_embeddings * module.embedding_dim,
                module.embedding_dim,
            )
        elif getattr(module, "_spreads", None) == "experts":
            together = list(module.experts.parameters())
            layer = ExpertLayer(
                numel=sum(numels[parameter] for parameter in together),
                trained_numel=sum(numels[parameter] for parameter in trained.intersection(together)),
                num_experts=module.num_experts,
                parallel_size=module.expert_parallel_size,
            )
            experts.append(layer)
        most = max(most, len(together))
    return ModelSize(
        numel=sum(numels.values()),
        trained_numel=sum(numels[parameter] for parameter in trained),
        largest_numel=max(numels.values()),
        most_parameters_in_a_module=most,
        expert_layers=tuple(experts),
        table_numel=sum(tables.values()),
        trained_table_numel=sum(tables[parameter] for parameter in trained.intersection(tables)),
    )


def _without_weights(name: str) -> Any:
    messages.require("transformers", "Planning for a Hugging Face model", extra="examples")
    import torch

    transformers = importlib.import_module("transformers")

    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read the config of {name!r}: {str(error).splitlines()[0]} Check the name, or give a number of "
            f"parameters such as 7B."
        ) from None
    kinds = [getattr(transformers, kind) for kind in config.architectures or [] if hasattr(transformers, kind)]
    with torch.device("meta"):
        return kinds[0](config) if kinds else transformers.AutoModel.from_config(config)
