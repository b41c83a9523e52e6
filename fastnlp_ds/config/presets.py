"""The strategies, and the DeepSpeed config that each one starts from."""

import math
from dataclasses import dataclass
from typing import Any

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.messages import suggestion

Config = dict[str, Any]
AUTO = "auto"


@dataclass(frozen=True)
class Strategy:
    """A ZeRO stage, and where it offloads to."""

    stage: int
    offload_optimizer: str | None = None
    offload_param: str | None = None


_STRATEGIES = {
    "deepspeed": Strategy(2),
    "deepspeed_stage_0": Strategy(0),
    "deepspeed_stage_1": Strategy(1),
    "deepspeed_stage_2": Strategy(2),
    "deepspeed_stage_2_offload": Strategy(2, "cpu"),
    "deepspeed_stage_3": Strategy(3),
    "deepspeed_stage_3_offload": Strategy(3, "cpu", "cpu"),
    "deepspeed_stage_3_offload_nvme": Strategy(3, "nvme", "nvme"),
}
STRATEGIES = tuple(_STRATEGIES)


def strategy_named(name: object) -> Strategy:
    """The strategy of a name."""
    if name == AUTO:
        raise ValueError("'auto' has no preset of its own. `fastnlp-ds plan` shows which strategy it would choose.")
    if name not in STRATEGIES:
        raise ValueError(f"Unknown strategy {name!r}. {suggestion(name, STRATEGIES)}")
    return _STRATEGIES[str(name)]


def strategy_of(config: Config) -> Strategy:
    """The strategy that a config describes."""
    zero = config.get("zero_optimization", {})
    devices = ((zero.get(section) or {}).get("device", "none") for section in ("offload_optimizer", "offload_param"))
    return Strategy(zero.get("stage", 0), *(None if device == "none" else device for device in devices))


def name_of(strategy: Strategy) -> str:
    """The name of a strategy, or a description if it offloads as no named one does."""
    named = [name for name, other in _STRATEGIES.items() if other == strategy]
    return named[-1] if named else f"deepspeed_stage_{strategy.stage} with the config's offload"


def default_config(strategy: str = "deepspeed") -> Config:
    """A new copy of a strategy's preset. Its "auto" values are filled from the model and the Trainer."""
    return preset(strategy_named(strategy))


def preset(strategy: Strategy) -> Config:
    """The config that a strategy starts from."""
    zero: Config = {"stage": strategy.stage, "reduce_bucket_size": AUTO}
    if strategy.stage >= 1:
        zero["overlap_comm"] = AUTO
    if strategy.stage in (1, 2):
        zero["allgather_bucket_size"] = AUTO
    if strategy.stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": AUTO,
            "stage3_param_persistence_threshold": AUTO,
            "stage3_max_live_parameters": AUTO,
            "stage3_max_reuse_distance": AUTO,
            "sub_group_size": AUTO,
            "contiguous_gradients": AUTO,
        }
    if strategy.offload_optimizer:
        zero["offload_optimizer"] = {"device": strategy.offload_optimizer, "pin_memory": AUTO}
    if strategy.offload_optimizer == "nvme":
        # One buffer each for the weights, the gradients, up to three optimizer states, and staging.
        zero["offload_optimizer"] |= {"nvme_path": AUTO, "buffer_count": 6}
    if strategy.offload_param:
        zero["offload_param"] = {"device": strategy.offload_param, "pin_memory": AUTO}
    if strategy.offload_param == "nvme":
        zero["offload_param"] |= {"nvme_path": AUTO, "buffer_count": AUTO, "buffer_size": AUTO, "max_in_cpu": 0}
    return {
        "train_micro_batch_size_per_gpu": AUTO,
        "gradient_accumulation_steps": AUTO,
        "gradient_clipping": 0.0,  # DeepSpeed clips at 1.0 when the key is absent
        "bf16": {"enabled": AUTO},
        "fp16": {"enabled": AUTO},
        "zero_optimization": zero,
    }


def expert_parallel_size(stated: int | None, num_experts: int, world_size: int, stage: int) -> int:
    """Over how many ranks a layer's experts are spread."""
    return stated or (1 if stage == 3 else math.gcd(num_experts, world_size))


@dataclass(frozen=True, kw_only=True)
class ExpertLayer:
    """The size of one layer's experts."""

    numel: int
    trained_numel: int
    num_experts: int
    parallel_size: int | None


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A model's counts of parameters. The first three count all experts, and no sharded table."""

    numel: int
    trained_numel: int
    largest_numel: int
    most_parameters_in_a_module: int = 2
    expert_layers: tuple[ExpertLayer, ...] = ()
    table_numel: int = 0
    trained_table_numel: int = 0
    stacked_experts: tuple[int, ...] = ()  # how many each layer of a Transformers model has
    num_slices: int = 1
    sliced_numel: int = 0  # of the weights that tensor_parallel or expert_parallel cuts into so many slices
    trained_sliced_numel: int = 0
    group_shares: tuple[float, ...] = (1.0,)  # of the trained elements, for each of the optimizers' groups
    fp32_numel_in_fp16: int = 0  # of the weights that a model keeps in fp32 even then
    fp32_numel_in_bf16: int = 0
    packed_numel: int = 0  # of `numel`, the bytes that each hold two 4-bit weights
    scale_bytes: int = 0  # of those weights. Every rank has them all

    @property
    def _expert_counts(self) -> list[int]:
        return sorted({*self.stacked_experts, *(layer.num_experts for layer in self.expert_layers)})

    def expert_parallel_sizes(self, world_size: int) -> list[int]:
        """The numbers of ranks over which its experts can be spread, from 1 up."""
        counts = self._expert_counts
        most = math.gcd(world_size, *counts) if counts else 1
        return [size for size in range(1, most + 1) if most % size == 0]

    def check_expert_parallel(self, stated: int | None, world_size: int) -> None:
        """Raise unless its experts can be spread over so many of the ranks."""
        counts = self._expert_counts
        sizes = self.expert_parallel_sizes(world_size)
        if stated is None or stated in sizes:
            return
        if not counts:
            raise ValueError(
                f"expert_parallel={stated} needs a model whose experts follow Transformers' interface for them, such "
                f"as Qwen3-MoE, Mixtral or DeepSeek-V3, and this one has none. Only 1 works, so leave the key out."
            )
        raise ValueError(
            f"expert_parallel={stated} must divide both the {world_size} rank(s) and a layer's "
            f"{' or '.join(map(str, counts))} experts. These numbers do: {', '.join(map(str, sizes))}."
        )

    def weight_bytes(self, width: int) -> int:
        """The size of the weights, if each that is not packed has so many bytes."""
        return width * (self.numel - self.packed_numel) + self.packed_numel


def max_live_numel(accelerator: Accelerator) -> int:
    """How much stage 3 may prefetch and keep for backward. For cards it is DeepSpeed's own advice."""
    return 2**25 if accelerator.on_cpu else 10**9


def sized_values(size: ModelSize, strategy: Strategy, *, world_size: int, accelerator: Accelerator) -> dict[str, Any]:
    """What "auto" means for the keys of `zero_optimization`, by dotted path."""
    on_cpu = accelerator.on_cpu
    bucket = max(2, min(size.numel + size.numel % 2, accelerator.max_bucket_numel))  # DeepSpeed wants an even size
    partition = -(-size.numel // world_size)
    largest_shard = -(-size.largest_numel // world_size)
    # On NVMe the optimizer's buffers each hold one sub-group, so sub-groups must be a small part of the partition.
    on_disk = strategy.offload_optimizer == "nvme"
    sub_group = min(max(partition // 16, 2**20), 10**8) if on_disk else 10**9
    return {
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "overlap_comm": strategy.stage >= 2 and not on_cpu,
        "stage3_prefetch_bucket_size": min(bucket, 50_000_000),
        # After a step, parameters that persist are gathered one by one, and on the host each exchange is slow.
        "stage3_param_persistence_threshold": 0 if on_cpu else min(100_000, size.numel // 1000),
        "stage3_max_live_parameters": max_live_numel(accelerator),
        "stage3_max_reuse_distance": max_live_numel(accelerator),
        "contiguous_gradients": strategy.stage < 3 or not on_cpu,  # stage 3 copies each bucket once more anyway
        "sub_group_size": sub_group,
        "offload_optimizer.pin_memory": not on_cpu,
        "offload_param.pin_memory": not on_cpu,
        "offload_param.buffer_size": largest_shard,
        "offload_param.buffer_count": size.most_parameters_in_a_module + 3,
    }
