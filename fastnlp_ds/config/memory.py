"""What a rank needs under each strategy, counted from the buffers that DeepSpeed allocates, without activations."""

import math
import os
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.presets import (
    STRATEGIES,
    ExpertLayer,
    ModelSize,
    Strategy,
    expert_parallel_size,
    sized_values,
    strategy_named,
)
from fastnlp_ds.devices import accelerator as accelerators
from fastnlp_ds.devices.accelerator import Accelerator

_ROOMY = 0.6  # the share of a device that may be taken before activations
_TIGHT = 0.9
_KERNEL_BYTES = 2**27  # of torch's libraries, which training pages in


@dataclass(frozen=True)
class OptimizerSize:
    """An optimizer's tensors for each parameter; and the shares that it steps as whole tensors, and on one rank."""

    num_states: float = 0
    whole: float = 0
    together: float = 0


_OPTIMIZERS = {
    **dict.fromkeys(["adam", "adamw"], OptimizerSize(2)),
    "sgd": OptimizerSize(0),
    **dict.fromkeys(["sgd_momentum", "adagrad", "rmsprop"], OptimizerSize(1)),
    **{name: OptimizerSize(num_states, whole=1) for num_states, name in enumerate(["adafactor", "muon", "lamb"])},
}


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
    optimizer: OptimizerSize,
    on_cpu: bool,
) -> Estimate:
    """Estimate one rank's peak. `zero` holds zero_optimization's sizes."""
    width = 2 if precision in ("bf16", "fp16") else 4
    numel = size.numel
    trained = size.trained_numel
    largest = size.largest_numel
    num_states = optimizer.num_states
    if strategy.stage < 3:
        for layer in size.expert_layers:
            parts = expert_parallel_size(layer.parallel_size, layer.num_experts, world_size, strategy.stage)
            numel -= layer.numel - layer.numel // parts
            trained -= layer.trained_numel - layer.trained_numel // parts
    numel -= size.sliced_numel - size.sliced_numel // size.num_slices
    trained -= size.trained_sliced_numel - size.trained_sliced_numel // size.num_slices
    weights = width * (numel - size.packed_numel) + size.packed_numel
    share = size.trained_numel / world_size if strategy.stage else trained
    states = 4 * num_states * share
    masters = 4 * share if width == 2 or strategy.offload_optimizer else 0
    bucket = min(zero["reduce_bucket_size"], trained)
    # Overlap takes a second bucket. On cards each is copied as it is sent, at stage 1 in place of the gradients.
    num_buckets = 1 + (strategy.stage == 2 and zero["overlap_comm"]) + (strategy.stage > 1 and not on_cpu)
    if strategy.stage == 2 and not (strategy.offload_optimizer or on_cpu):
        num_buckets = 2  # one is sent from where it lies, while the next one's gradients wait
    in_flight = width * (num_buckets * bucket + min(largest, trained))
    host = disk = holes = 0.0

    def held(item_bytes: int, *numels: float, section: str = "offload_optimizer") -> float:
        """The host's bytes for buffers of these sizes."""
        is_pinned = not on_cpu and zero.get(f"{section}.pin_memory")
        return sum(_pinned(item_bytes * numel) if is_pinned else item_bytes * numel for numel in numels)

    groups = [part * share for part in size.group_shares]
    if strategy.stage == 0:
        device = weights + width * trained + max(masters, width * bucket) + masters + states
    elif strategy.stage < 3:
        unreduced = width * trained if strategy.stage == 1 else 0
        device = weights + in_flight + unreduced
        if strategy.offload_optimizer:
            device += width * largest  # the host has masters, their gradients, and their rounded values
            host = states + 2 * held(4, *groups) + held(width, *groups, largest)
        else:  # the step copies the gradients' partition into one tensor
            gradients = width * share + max(in_flight + unreduced, (4 + width % 4) * share)
            device = weights + masters + states + gradients
    else:
        shards = size.weight_bytes(width) / world_size
        group = min(zero["sub_group_size"] + largest / world_size, share)
        live = max(zero["stage3_max_live_parameters"], zero["stage3_max_reuse_distance"] / 2)
        at_once = max([largest, *(2 * layer.numel for layer in size.expert_layers)])  # with their gradients
        gathered = min(weights, width * (live + zero["stage3_prefetch_bucket_size"] + at_once))
        device = holes = gathered + in_flight
        if strategy.offload_optimizer == "nvme":
            disk = masters + states + 4 * share
            host = held(width, share) + 6 * held(4, group)
        elif strategy.offload_optimizer:
            cut = sum(n // group * held(4, group) + held(4, n % group) for n in groups if n)  # into sub-groups
            host = states + 2 * cut + held(width, share)
        else:
            device += masters + states + width * share
        if strategy.offload_param == "nvme":
            disk += shards - size.packed_numel / world_size
            host += (5 * width * largest + size.packed_numel) / world_size
        elif strategy.offload_param:
            host += held(width, *groups, section="offload_param") + shards - width * share
        else:
            device += shards
    if strategy.stage and (optimizer.whole or optimizer.together):
        # An owner holds whole weights and gradients for a step. Its state is not in DeepSpeed's care, so never on disk.
        owned = optimizer.whole * max(share, min(largest, trained)) + optimizer.together * trained
        in_care = 0 if strategy.offload_optimizer == "nvme" else (optimizer.whole + optimizer.together) * share
        extra = 8 * owned + 4 * num_states * (owned - in_care)
        if strategy.offload_optimizer:
            host += extra
        else:
            device += extra
    widened = 2 * {"fp16": size.fp32_numel_in_fp16, "bf16": size.fp32_numel_in_bf16}.get(precision, 0)
    if strategy.offload_param:
        host += widened / world_size
    else:
        device += widened / world_size if strategy.stage == 3 else widened
    device += size.scale_bytes
    device += 4 * (size.table_numel + num_states * size.trained_table_numel) / world_size
    if on_cpu:  # the heap does not pack the blocks that stage 3 takes and frees, so it holds about as much again
        return Estimate(device_bytes=int(device + host + holes + _KERNEL_BYTES), host_bytes=0, disk_bytes=int(disk))
    return Estimate(device_bytes=int(device), host_bytes=int(host), disk_bytes=int(disk))


def _pinned(num_bytes: float) -> float:
    """torch rounds each block of pinned memory up to a power of two."""
    return 2 ** math.ceil(math.log2(num_bytes)) if num_bytes >= 1 else 0


def candidates(world_size: int, on_cpu: bool) -> list[str]:
    """The strategies worth choosing, fastest first. On cards the order is the one that DeepSpeed's docs give."""
    if on_cpu:  # offload moves nothing out of a CPU rank's memory, unless it is to disk
        names = ["1", "2", "3", "3_offload_nvme"] if world_size > 1 else ["0", "3_offload_nvme"]
    else:
        names = ["1", "2", "2_offload", "3"] if world_size > 1 else ["0", "2_offload"]
        names += ["3_offload", "3_offload_nvme"]
    return [f"deepspeed_stage_{name}" for name in names]


def fits(num_bytes: int, free_bytes: int) -> bool:
    """Whether they leave a margin."""
    return num_bytes <= _TIGHT * free_bytes


def choose(estimates: Mapping[str, Estimate], free: Estimate) -> tuple[str, str]:
    """The first that leaves ample room for activations, or else the one that leaves the most, and the reason."""
    fitting = {name: need for name, need in estimates.items() if all(map(fits, astuple(need), astuple(free)))}
    if not fitting:
        name, need = min(estimates.items(), key=lambda item: item[1].device_bytes)
        host = f" and {gib(free.host_bytes)} on the host" if not fits(need.host_bytes, free.host_bytes) else ""
        raise MemoryError(
            f"No strategy fits this model. The smallest, {name!r}, needs {describe(need)} a rank before activations, "
            f"and a rank has {gib(free.device_bytes)} on the device{host}. Use more devices, precision 'bf16', or "
            f"fewer trained parameters (LoRA, say). `fastnlp-ds plan` shows what would fit."
        )
    roomy = [name for name, need in fitting.items() if need.device_bytes <= _ROOMY * free.device_bytes]
    in_memory = [name for name, need in fitting.items() if not need.disk_bytes]
    if roomy and (roomy[0] in in_memory or not in_memory):
        name = roomy[0]
        why = f"the fastest that leaves {1 - _ROOMY:.0%} of the device for activations"
    else:
        name = min(in_memory or fitting, key=lambda name: fitting[name].device_bytes)
        why = "a tight fit, which leaves the most for activations"
    return name, f"{why}. It needs {describe(fitting[name])} a rank, of {gib(free.device_bytes)} free on the device"


def gathers_weights(estimates: Mapping[str, Estimate], free: Estimate) -> bool:
    """Whether `choose` finds nothing below stage 3, at which each pass gathers all experts that are not spread."""
    try:
        return strategy_named(choose(estimates, free)[0]).stage == 3
    except MemoryError:
        return True


def gib(num_bytes: float) -> str:
    """A number of bytes as text."""
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**27 or not num_bytes else f"{num_bytes / 2**20:.1f} MiB"


def describe(estimate: Estimate) -> str:
    """An estimate as text."""
    places = zip(astuple(estimate), ("on the device", "on the host", "on disk"), strict=True)
    return ", ".join(f"{gib(num_bytes)} {place}" for num_bytes, place in places if num_bytes) or "nothing"


def estimate_memory(
    model: Any,
    *,
    devices: int = 1,
    precision: str = "fp32",
    optimizer: str = "adam",
    accelerator: str = "auto",
    async_save: bool = False,
    sequence_parallel: int = 1,
    tensor_parallel: int = 1,
    expert_parallel: int | None = None,
) -> dict[str, Estimate]:
    """For each strategy, the bytes that one rank needs on its device, on the host and on disk, without activations.

    :param model: a module (it may be on the meta device), a number of parameters, or a Hugging Face name or folder.
        Nothing is allocated.
    :param devices: the number of ranks, over all hosts.
    :param optimizer: adam, adamw, sgd, sgd_momentum, adagrad, rmsprop, adafactor, muon or lamb.
    :param accelerator: the kind of device to plan for, by default this host's.
    :param async_save: count the copy of its share of a checkpoint that a rank then keeps on the host.
    :param sequence_parallel: it divides the activations, and leaves all that is counted here as it is.
    :param tensor_parallel: a model is cut by its own plan. Of a bare number of parameters, all are taken to be cut.
    :param expert_parallel: over how many ranks the experts are spread. It needs a model, and not a bare number.
    """
    split = {
        "sequence_parallel": sequence_parallel,
        "tensor_parallel": tensor_parallel,
        "expert_parallel": expert_parallel,
    }
    options = parse_options({"precision": precision, "accelerator": accelerator, "async_save": async_save, **split})
    if not isinstance(devices, int) or devices < 1:
        raise ValueError(f"devices is the number of ranks, from 1 up, not {devices!r}.")
    options.check_split(devices)
    if optimizer not in _OPTIMIZERS:
        raise ValueError(f"Unknown optimizer {optimizer!r}. {messages.suggestion(optimizer, _OPTIMIZERS)}")
    chosen = accelerators.detect() if accelerator == "auto" else Accelerator(accelerator)
    size = measure(model, None, tensor_parallel, expert_parallel)
    size.check_expert_parallel(expert_parallel, devices)
    cost = _OPTIMIZERS[optimizer]
    if cost.whole and (tensor_parallel > 1 or (size.num_slices > 1 and size.trained_sliced_numel)):
        option = "tensor_parallel" if tensor_parallel > 1 else "expert_parallel"
        raise ValueError(f"{optimizer} needs whole tensors, and cannot train with {option}. Plan for adam.")
    estimates = {}
    for name in STRATEGIES:
        strategy = strategy_named(name)
        zero = sized_values(size, strategy, world_size=devices, accelerator=chosen)
        estimates[name] = footprint(
            size, strategy, zero, precision=precision, world_size=devices, optimizer=cost, on_cpu=chosen.on_cpu
        )
    if async_save:
        trained = size.trained_numel + size.trained_table_numel
        width = 2 if precision in ("bf16", "fp16") else 4
        frozen = size.weight_bytes(width) - width * size.trained_numel
        frozen += 4 * (size.table_numel - size.trained_table_numel)
        place = "device_bytes" if chosen.on_cpu else "host_bytes"
        copy = 4 * (1 + cost.num_states) * trained + frozen
        for name, need in estimates.items():
            estimates[name] = replace(need, **{place: getattr(need, place) + int(copy / devices)})
    return estimates


def measure(
    model: Any, groups: list[dict[str, Any]] | None = None, tensor_parallel: int = 1, expert_parallel: int | None = None
) -> ModelSize:
    """Count a model's parameters. With an optimizer's `groups`, only theirs count as trained."""
    if isinstance(model, ModelSize):
        return model
    if isinstance(model, int | float) and 1 <= model < 1e18:
        if (expert_parallel or 1) > 1:
            raise ValueError("A number of parameters does not show the experts. Give the model's name or folder.")
        largest = min(model, 100 * model ** (2 / 3))  # about the embedding of a language model of that size
        sliced = dict.fromkeys(["numel", "trained_numel", "sliced_numel", "trained_sliced_numel"], int(model))
        return ModelSize(largest_numel=int(largest / tensor_parallel), num_slices=tensor_parallel, **sliced)  # type: ignore[arg-type]
    if isinstance(model, str | os.PathLike):
        from fastnlp_ds.hf.models import without_weights  # which imports torch

        model = without_weights(os.fspath(model))
    if not hasattr(model, "parameters"):
        raise ValueError(f"The model must be a module, a number of parameters or a Hugging Face name, not {model!r}.")
    numels = {parameter: _whole_numel(parameter) for parameter in model.parameters()}
    if not numels:
        raise ValueError("The model has no parameters, so DeepSpeed has nothing to work on. Use the plain driver.")
    from fastnlp_ds.hf import models, quantized, tensor_plan  # which import torch
    from fastnlp_ds.hf.experts import experts_in, stacked_weights

    layers = quantized.layers_of(model).values()
    packed = {layer.weight: quantized.packed_bytes(layer) for layer in layers}
    numels |= packed
    stepped = numels if groups is None else [parameter for group in groups for parameter in group["params"]]
    trained = {parameter for parameter in stepped if parameter.requires_grad and parameter not in packed}
    in_groups = [sum(numels[p] for p in group["params"] if p in trained) for group in groups or ()]
    tables = {}
    experts = []
    most = 0
    for module in model.modules():
        together = list(module.parameters(recurse=False))
        if getattr(module, "_spreads", None) == "rows":
            tables[together[0]] = module.num_embeddings * module.embedding_dim
            numels[together[0]] = module.embedding_dim
        elif getattr(module, "_spreads", None) == "experts":
            together = list(module.experts.parameters())
            layer = ExpertLayer(
                numel=sum(numels[parameter] for parameter in together),
                trained_numel=sum(numels[parameter] for parameter in trained.intersection(together)),
                num_experts=module.num_experts,
                parallel_size=module.expert_parallel_size or expert_parallel,
            )
            experts.append(layer)
        most = max(most, len(together))
    num_slices = tensor_parallel * (expert_parallel or 1)
    cut = set(tensor_plan.dims_of(tensor_plan.plan_for(model, tensor_parallel)) if tensor_parallel > 1 else ())
    cut.update(stacked_weights(model) if (expert_parallel or 1) > 1 else ())
    return ModelSize(
        numel=sum(numels.values()),
        trained_numel=sum(numels[parameter] for parameter in trained),
        largest_numel=max(numel // num_slices if p in cut else numel for p, numel in numels.items()),
        stacked_experts=tuple(layer.num_experts for layer in experts_in(model)),
        num_slices=num_slices,
        sliced_numel=sum(numels[parameter] for parameter in cut),
        trained_sliced_numel=sum(numels[parameter] for parameter in trained & cut),
        most_parameters_in_a_module=most,
        expert_layers=tuple(experts),
        table_numel=sum(tables.values()),
        trained_table_numel=sum(tables[parameter] for parameter in trained.intersection(tables)),
        group_shares=tuple(numel / sum(in_groups) for numel in in_groups if numel) or (1.0,),
        fp32_numel_in_fp16=sum(numels[parameter] for parameter in models.kept_in_fp32(model, "fp16")),
        fp32_numel_in_bf16=sum(numels[parameter] for parameter in models.kept_in_fp32(model, "bf16")),
        packed_numel=sum(packed.values()),
        scale_bytes=sum(tensor.nbytes for layer in layers for tensor in quantized.scale_tensors(layer)),
    )


def _whole_numel(parameter: Any) -> int:
    layout = vars(parameter).get("ds_layout")
    return int(layout.shape.numel() if layout else getattr(parameter, "ds_numel", parameter.numel()))
