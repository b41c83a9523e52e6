"""Resolving a DeepSpeed config without a model or ranks."""

import torch

from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.presets import ModelSize
from fastnlp_ds.config.resolve import Hardware, Run, resolve
from fastnlp_ds.devices.accelerator import Accelerator


def resolved(options=None, numel=1001, on_host=True, **run):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=0.003)
    size = ModelSize(numel=numel, trained_numel=numel, largest_numel=numel // 2 + 1)
    hardware = Hardware(world_size=2, accelerator=Accelerator("cpu" if on_host else "npu"))
    return resolve(parse_options(options), Run(**{"optimizer": optimizer, "batch_size": 4} | run), size, hardware)
