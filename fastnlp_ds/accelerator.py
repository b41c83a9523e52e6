"""The one place that knows cuda from npu from cpu."""

import importlib
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator, set_accelerator

HOST = torch.device("cpu")
_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


@dataclass(frozen=True)
class Accelerator:
    kind: str

    @property
    def is_host(self) -> bool:
        return self.kind == HOST.type

    @property
    def backend(self) -> str:
        return _BACKENDS[self.kind]

    @property
    def max_bucket_numel(self) -> int:
        """Cards want few, large collectives. On the host a large bucket only adds page faults."""
        return 2**22 if self.is_host else 200_000_000

    def device(self, index: int) -> torch.device:
        return HOST if self.is_host else torch.device(self.kind, index)

    def num_cards(self) -> int:
        if self.kind == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")
        module = getattr(torch, self.kind, None)
        return 0 if self.is_host or module is None or not module.is_available() else int(module.device_count())

    def activate(self) -> None:
        """Make this DeepSpeed's accelerator, which it otherwise picks at import without counting devices."""
        if get_accelerator().device_name() != self.kind:
            module = importlib.import_module(f"deepspeed.accelerator.{self.kind}_accelerator")
            set_accelerator(getattr(module, f"{self.kind.upper()}_Accelerator")())

    def supports(self, precision: str) -> bool:
        return precision == "fp32" or bool(getattr(get_accelerator(), f"is_{precision}_supported")())

    def free_bytes(self, local_world_size: int) -> int:
        """The device memory that this rank can still take. Host ranks share theirs."""
        if self.is_host:
            return int(get_accelerator().available_memory()) // local_world_size
        module = getattr(torch, self.kind)
        return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The ranks of this host: one device each, in local rank order."""

    accelerator: Accelerator
    devices: list[torch.device]
    warning: str | None = None


def detect() -> Accelerator:
    return next((a for a in map(Accelerator, _BACKENDS) if a.num_cards()), Accelerator(HOST.type))


def place(
    device: Any, wanted: str, *, local_rank: int, local_world_size: int | None, running: Placement | None
) -> Placement:
    """Interpret the Trainer's `device` and the `accelerator` option.

    `local_world_size` is given under a launcher, and `running` once this process has its ranks.
    """
    kind, indices = _parse(device)
    if kind == HOST.type and (indices is None or local_world_size is not None):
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
        accelerator = Accelerator(HOST.type)
    else:
        accelerator = running.accelerator if running else detected
    num_cards = accelerator.num_cards()
    if not accelerator.is_host and not num_cards:
        raise ValueError(
            f"No {accelerator.kind} device is available (device={device!r}, accelerator={wanted!r}). Check the driver "
            f"and the visible-devices variable, or pass indices such as device=[0, 1] to use what this host has."
        )

    if local_world_size is not None:
        indices = _under_launcher(device, indices, local_rank, local_world_size)
    elif indices == [-1]:
        indices = list(range(len(running.devices) if running else max(num_cards, 1)))
    indices = indices or [0]
    if not accelerator.is_host and max(indices) >= num_cards:
        raise ValueError(
            f"Device {accelerator.kind}:{max(indices)} is not there: {num_cards} are visible, numbered from 0. "
            f"Pass lower indices, or start fewer ranks."
        )

    warning = None
    if accelerator.is_host and not detected.is_host and wanted != HOST.type:
        warning = (
            f"Training on the CPU although this host has {detected.kind} devices. Pass device=0 or device=[0, 1] to "
            f"use them, or deepspeed_kwargs={{'accelerator': 'cpu'}} to stay on the CPU."
        )
    elif accelerator.is_host and stated is None and device not in (None, HOST, HOST.type):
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
    many = isinstance(device, Sequence) and not isinstance(device, str)
    parsed = [_parse_one(item) for item in (device if many else [] if device is None else [device])]
    kinds = {kind for kind, _ in parsed if kind is not None}
    if len(kinds) > 1:
        raise ValueError(f"device={device!r} mixes kinds of device. Use one kind.")
    kind = next(iter(kinds), None)
    if not many:
        index = parsed[0][1] if parsed else None
        return kind, None if index is None else [index]
    indices = [place if index is None else index for place, (_, index) in enumerate(parsed)]
    if not indices or min(indices) < 0 or len(set(indices)) != len(indices):
        raise ValueError(f"device={device!r} must list distinct indices from 0 up, such as [0, 1]. For all, pass -1.")
    return kind, indices


def _parse_one(item: Any) -> tuple[str | None, int | None]:
    if hasattr(item, "__index__") and not isinstance(item, bool) and int(item) >= -1:
        return None, int(item)
    kind, colon, index = str(item).partition(":")
    if not isinstance(item, str | torch.device) or kind not in _BACKENDS or (colon and not index.isdigit()):
        raise ValueError(
            f"device={item!r} is not a device. Pass an index, a list of indices, -1 for all, or a name such as "
            f"'cpu', 'cuda:0' or 'npu:0'."
        )
    return kind, int(index) if index else None


def select(device: torch.device) -> None:
    if device != HOST:
        getattr(torch, device.type).set_device(device)


def share_cores(local_world_size: int) -> None:
    """Ranks that each take every core slow one another down."""
    if local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    """The state of torch's generator for the host and for `device`, by kind."""
    states = {HOST.type: torch.get_rng_state()}
    if device != HOST:
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    return states


def set_generator_states(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[HOST.type])
    if device != HOST and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)
