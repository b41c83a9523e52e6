"""Chooses the device of each rank on this host, from the Trainer's `device` and the `accelerator` option."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastnlp_ds.devices.accelerator import CPU, KINDS, Accelerator, detect, first_unusable
from fastnlp_ds.devices.diagnosis import why_no_cards

_ONE_CARD_A_TASK = (
    "Slurm shows each task one card alone. Where it also locks the others, a host's cards cannot reach each other, "
    "and NCCL fails with 'invalid device ordinal'. Ask for cards by the node (--gres=gpu:8), not with --gpus-per-task, "
    "or pass --gpu-bind=none to srun."
)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The ranks of this host: one device each, in local rank order."""

    accelerator: Accelerator
    devices: list[torch.device]
    warning: str | None = None


def place(
    device: Any,
    wanted: str,
    *,
    local_rank: int,
    local_world_size: int | None,
    running: Placement | None,
    cards_bound: bool = False,
) -> Placement:
    """Interpret the Trainer's `device` and the `accelerator` option.

    `local_world_size` is given under a launcher, and `running` once this process has its ranks. `cards_bound` says
    that the launcher may show each rank its own card alone.
    """
    kind, indices = _parse(device)
    if kind == CPU and (indices is None or local_world_size is not None):
        kind = None  # "cpu" is the Trainer's default, so by itself it states nothing
    if kind is not None and wanted not in ("auto", kind):
        raise ValueError(f"device={device!r} and accelerator={wanted!r} disagree. Drop one of them.")
    stated = kind or (None if wanted == "auto" else wanted)
    if running is not None and indices is None and stated in (None, running.accelerator.kind):
        return Placement(accelerator=running.accelerator, devices=running.devices)

    detected = detect()
    if stated is not None:
        accelerator = Accelerator(stated)
    elif indices is None and local_world_size is None:
        accelerator = Accelerator(CPU)
    else:
        accelerator = running.accelerator if running else detected
        if accelerator.on_cpu and not running and (unusable := first_unusable()):
            raise ValueError(
                f"This host has {unusable.kind} devices, but they cannot be used. {why_no_cards(unusable.kind)} "
                f"To train on the CPU, pass deepspeed_kwargs={{'accelerator': 'cpu'}}."
            )
    num_cards = accelerator.num_cards()
    if not accelerator.on_cpu and not num_cards:
        raise ValueError(
            f"No {accelerator.kind} device is available (device={device!r}, accelerator={wanted!r}). "
            f"{why_no_cards(accelerator.kind)} Bare indices, such as device=[0, 1], use whatever this host has."
        )

    warning = None
    if local_world_size is not None and cards_bound and num_cards == 1 and indices in (None, [-1], [0]):
        indices = [0] * local_world_size
        warning = _ONE_CARD_A_TASK if local_world_size > 1 else None
    elif local_world_size is not None:
        indices = _under_launcher(device, indices, local_rank, local_world_size)
    elif indices == [-1]:
        indices = list(range(len(running.devices) if running else max(num_cards, 1)))
    indices = indices or [0]
    if not accelerator.on_cpu and max(indices) >= num_cards:
        raise ValueError(
            f"Device {accelerator.kind}:{max(indices)} is not there: {num_cards} are visible, numbered from 0. "
            f"Pass lower indices, or start fewer ranks."
        )

    if accelerator.on_cpu and wanted != CPU and (unusable := first_unusable()):
        warning = (
            f"Training on the CPU: this host's {unusable.kind} devices are unusable. {why_no_cards(unusable.kind)}"
        )
    elif accelerator.on_cpu and not detected.on_cpu and wanted != CPU:
        warning = (
            f"Training on the CPU although this host has {detected.kind} devices. Pass device=0 or device=[0, 1] to "
            f"use them, or deepspeed_kwargs={{'accelerator': 'cpu'}} to stay on the CPU."
        )
    elif accelerator.on_cpu and stated is None and str(device) not in ("None", CPU):
        warning = (
            f"No GPU or NPU was found, so device={device!r} means {len(indices)} CPU rank(s) sharing this host's "
            f"cores. Pass deepspeed_kwargs={{'accelerator': 'cpu'}} if that is what you want."
        )
    return Placement(accelerator=accelerator, devices=[accelerator.device(i) for i in indices], warning=warning)


def _under_launcher(device: Any, indices: list[int] | None, local_rank: int, size: int) -> list[int]:
    if indices is None or indices == [-1] or (indices == [local_rank] and not isinstance(device, list | tuple)):
        return list(range(size))
    if len(indices) != size:
        raise ValueError(
            f"device={device!r} names {len(indices)} device(s), but the launcher started {size} rank(s) on this host. "
            f"List {size} devices, or leave `device` out."
        )
    return indices


def _parse(device: Any) -> tuple[str | None, list[int] | None]:
    """The kind that `device` names, if any, and its indices, if any. [-1] stands for all."""
    if device is None:
        return None, None
    if isinstance(device, str) or not isinstance(device, Sequence):
        kind, index = _parse_one(device)
        return kind, None if index is None else [index]
    parsed = [_parse_one(item) for item in device]
    kinds = {kind for kind, _ in parsed if kind is not None}
    if len(kinds) > 1:
        raise ValueError(f"device={device!r} mixes kinds of device. Use one kind.")
    indices = [place if index is None else index for place, (_, index) in enumerate(parsed)]
    if not indices or min(indices) < 0 or len(set(indices)) != len(indices):
        raise ValueError(f"device={device!r} must list distinct indices from 0 up, such as [0, 1]. For all, pass -1.")
    return next(iter(kinds), None), indices


def _parse_one(item: Any) -> tuple[str | None, int | None]:
    if hasattr(item, "__index__") and not isinstance(item, bool) and int(item) >= -1:
        return None, int(item)
    kind, colon, index = str(item).partition(":")
    if not isinstance(item, str | torch.device) or kind not in KINDS or (colon and not index.isdigit()):
        raise ValueError(
            f"device={item!r} is not a device. Pass an index, a list of indices, -1 for all, or a name such as "
            f"'cpu', 'cuda:0' or 'npu:0'."
        )
    return kind, int(index) if index else None
