"""A run's ranks, and what is chosen for their hardware: the precision, and how the model is loaded."""

from typing import Any

import torch

import fastnlp_ds
from fastnlp_ds import messages
from fastnlp_ds.commands.train.base_model import BaseModel
from fastnlp_ds.commands.train.run_file import Run, deepspeed_config
from fastnlp_ds.config.options import AUTO_STRATEGY, parse_options
from fastnlp_ds.config.resolve import stated_stage, with_config_keys
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.host import free_host_bytes
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.launch import launch

_PRECISION_SECTIONS = ("bf16", "fp16", "torch_autocast")


class Ranks:
    """`device` and `options` are the Trainer's `device` and `deepspeed_kwargs`. Making this starts nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.device: Any = run.devices
        if not isinstance(run.devices, list):
            self.device = -1 if run.devices in ("all", -1) else list(range(int(run.devices)))
        self.options: dict[str, Any] = {"strategy": AUTO_STRATEGY}
        self.options |= {key: value for key, value in run.deepspeed.items() if value is not None}
        stated = parse_options(self.options)
        self._placement, world_size = launch.plan(self.device, stated.accelerator)
        with_config_keys(stated, world_size)

    def join(self) -> None:
        """Start or join the ranks, and choose bf16 if no precision is stated and all have cards for it."""
        if self._placement.accelerator.on_cpu and self.options.get("accelerator") != CPU:
            count = len(self._placement.devices)
            messages.warn(f"No GPU or NPU was found, so the run has {count} CPU rank(s) on this host.")
            self.options["accelerator"] = CPU
        needed: dict[str, Any] = {key: self.options[key] for key in ("accelerator", "timeout") if key in self.options}
        with fastnlp_ds.sharded_init(self.device, needed):
            pass
        config = deepspeed_config(self._run)
        is_in_config = any(config.get(name, {}).get("enabled") is True for name in _PRECISION_SECTIONS)
        if "precision" not in self.options and not is_in_config:
            accelerator = self._placement.accelerator
            lacks_bf16 = accelerator.on_cpu or not accelerator.supports("bf16")
            is_forbidden = config.get("bf16", {}).get("enabled") is False
            self.options["precision"] = "fp32" if collectives.maximum([lacks_bf16 or is_forbidden])[0] else "bf16"

    def dtypes_for(self, base: BaseModel) -> tuple[torch.dtype, torch.dtype]:
        """The type to load the model in, which loses no digit of its files, and the type of its products."""
        precision = self.options.get("precision", "fp32")
        computed = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision.removesuffix("-mixed"), torch.float32)
        return computed if computed == base.dtype and "mixed" not in precision else torch.float32, computed

    def must_shard(self, base: BaseModel, num_parameters: int) -> bool:
        """Whether to build the model under `sharded_init`. Collective.

        That follows a stated stage, and would make `auto` shard, which is wanted only if whole copies crowd a host.
        """
        if base.changes_head:
            return False
        if stated_stage(parse_options(self.options)) is not None:
            return True
        copies = len(self._placement.devices) * num_parameters * self.dtypes_for(base)[0].itemsize
        return bool(collectives.maximum([2 * copies > free_host_bytes()])[0])
