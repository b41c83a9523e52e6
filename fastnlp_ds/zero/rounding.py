"""Casting a model's weights to an engine's precision, without losing the digits that training may need."""

import torch
from torch import nn

from fastnlp_ds.config.presets import Config
from fastnlp_ds.config.resolve import DTYPES, precision_of
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.block_state import InMemory, Sliceable
from fastnlp_ds.zero.patches import fp32_modules


class Rounding:
    """Casts one weight at a time. Those that the model lists for fp32, as T5 does, get that.

    The engine makes its masters from rounded weights. So `unrounded` keeps the `trained` ones as they were, and the
    layouts of the others keep their extra digits.
    """

    def __init__(self, model: nn.Module, config: Config, job: Job, trained: set[nn.Parameter]) -> None:
        self.dtype = DTYPES[precision_of(config)]
        self.in_fp32 = fp32_modules.listed_parameters(model, config)
        self.unrounded: dict[nn.Parameter, Sliceable] = {}
        self._trained = trained
        self._device = job.device

    def cast(self, parameter: nn.Parameter, *, shards_weights: bool) -> None:
        """Cast a weight that ZeRO has not yet sharded. Collective."""
        if not parameter.is_floating_point():
            return
        layout = layout_of(parameter)
        dtype = torch.float32 if parameter in self.in_fp32 else self.dtype
        if dtype not in (torch.float32, parameter.dtype) and layout.holder is parameter:
            values = parameter.data if layout.group_name else collectives.from_rank_zero(parameter.data, self._device)
            if parameter not in self._trained:
                layout.attach()
                layout.keep_extra_digits(values, dtype)
            elif shards_weights:
                share = layout.share_of(values.numel())
                self.unrounded[parameter] = InMemory(values.reshape(-1)[share].to(CPU, copy=True), share.start)
            else:
                self.unrounded[parameter] = InMemory(values.to(CPU))
        parameter.data = parameter.data.to(dtype)
