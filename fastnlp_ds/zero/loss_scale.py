"""The loss scale of fp16 autocast, which an engine with fp32 weights does not have."""

from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler

from fastnlp_ds.config.presets import Config

_LOWEST_SCALE = 2.0**-24  # torch's has no floor, but by here every gradient has underflowed


def scaler_for(config: Config) -> Any:
    """DeepSpeed's scaler, set to act as torch's GradScaler unless the config's fp16 section says otherwise."""
    stated = config.get("fp16", {})
    settings = {
        "init_scale": 2.0 ** stated.get("initial_scale_power", 16),
        "scale_window": stated.get("loss_scale_window", 2000),
        "min_scale": stated.get("min_loss_scale", _LOWEST_SCALE),
        "delayed_shift": stated.get("hysteresis", 1),
        "consecutive_hysteresis": stated.get("consecutive_hysteresis", False),
    }
    fixed = stated.get("loss_scale", 0)
    return CreateLossScaler(torch.float16, fixed, not fixed, settings)
