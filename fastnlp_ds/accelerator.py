"""The one place that knows cuda from npu from cpu. It can be imported where torch cannot."""

from __future__ import annotations

import contextlib
import glob
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

import wrapt

from . import messages

if TYPE_CHECKING:
    import torch
else:
    torch = wrapt.lazy_import("torch")

HOST: Final = "cpu"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", HOST: "gloo"}
KINDS = tuple(_BACKENDS)
_VISIBLE = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_DEVICE_FILES = {"npu": "/dev/davinci[0-9]*", "cuda": "/dev/nvidia[0-9]*"}
PACKAGES = ("torch_npu",)
"""Optional packages that add a kind of device to torch."""

_NO_CANN = (
    "torch_npu is installed, but cannot load Ascend's CANN libraries. Install CANN and run "
    "`source /usr/local/Ascend/ascend-toolkit/set_env.sh`. To work without NPUs, run `pip uninstall torch-npu` or "
    "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0`."
)


@dataclass(frozen=True)
class Accelerator:
    kind: str

    @property
    def is_host(self) -> bool:
        return self.kind == HOST

    @property
    def backend(self) -> str:
        return _BACKENDS[self.kind]

    @property
    def max_bucket_numel(self) -> int:
        """Cards want few, large collectives. On the host a large bucket only adds page faults."""
        return 2**22 if self.is_host else 200_000_000

    def device(self, index: int) -> torch.device:
        return torch.device(HOST) if self.is_host else torch.device(self.kind, index)

    def num_cards(self) -> int:
        if self.is_host or self._import_problem():
            return 0
        module = getattr(torch, self.kind, None)
        return int(module.device_count()) if module is not None and module.is_available() else 0

    def _import_problem(self) -> str | None:
        if self.kind == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
            try:
                importlib.import_module("torch_npu")
            except (ImportError, OSError, RuntimeError) as error:
                return explain_import_error(error)
        return None

    def is_present(self) -> bool:
        """Whether this host has such cards, and they were not hidden on purpose. torch may still fail to use them."""
        listed = os.environ.get(_VISIBLE.get(self.kind, ""))
        if self.is_host or (listed is not None and listed.strip() in ("", "-1", "NoDevFiles")):
            return False
        return bool(glob.glob(_DEVICE_FILES[self.kind])) or self._is_listed_wrongly()

    def _is_listed_wrongly(self) -> bool:
        """CANN reads any other order as no device at all."""
        words = os.environ.get(_VISIBLE["npu"], "0").split(",")
        cards = [int(word) for word in words if word.isdigit()]
        ascending = len(cards) == len(words) and cards == sorted(set(cards))
        return self.kind == "npu" and hasattr(torch, "npu") and not ascending

    def why_no_cards(self) -> str:
        variable = _VISIBLE[self.kind]
        if problem := self._import_problem():
            return problem
        if self.kind == "npu" and not hasattr(torch, "npu"):
            own = torch.__version__.partition("+")[0]  # or pip would replace torch to suit the newest torch_npu
            return f"torch_npu is not installed. Install the one for this torch: `pip install torch-npu torch=={own}`."
        if self.kind == "cuda" and torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        if self._is_listed_wrongly():
            return (
                f"{variable}={os.environ[variable]!r} hides every card: it must be indices in ascending order, such "
                f"as 0,1. Give another order through `device`."
            )
        if variable in os.environ:
            return f"{variable}={os.environ[variable]!r} may name a card that is not there. Correct or unset it."
        tool = "npu-smi info" if self.kind == "npu" else "nvidia-smi"
        return f"torch sees no card. Check with `{tool}` that the driver works and suits this torch."

    def build_problem(self) -> str | None:
        """What stops DeepSpeed from compiling for this accelerator, beyond the compiler itself."""
        if self.kind == "npu" and not os.environ.get("ASCEND_HOME_PATH"):
            return "DeepSpeed compiles against CANN. Run `source /usr/local/Ascend/ascend-toolkit/set_env.sh` first."
        return None

    def activate(self, device: torch.device, timeout: float) -> None:
        """Make `device` this process's own, before anything can start up card 0 instead."""
        from deepspeed.accelerator import get_accelerator, set_accelerator

        if get_accelerator().device_name() != self.kind:  # DeepSpeed picked one at import, without counting devices
            module = importlib.import_module(f"deepspeed.accelerator.{self.kind}_accelerator")
            set_accelerator(getattr(module, f"{self.kind.upper()}_Accelerator")())
        if self.kind == "npu":  # HCCL has limits of its own, which it reads as the card starts
            os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(int(timeout) + 1))
            os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(int(timeout), 120), 7200)))
        try:
            if not self.is_host:
                getattr(torch, self.kind).set_device(device)
                torch.ones(1, device=device).add(1).item()
        except RuntimeError as error:
            raise RuntimeError(
                f"Device {device} is there, but cannot be used: {_first_line(error)}. Another job may hold it or its "
                f"memory. Free it, or leave it out of `device`."
            ) from error

    def supports(self, precision: str) -> bool:
        """Only once it is activated."""
        from deepspeed.accelerator import get_accelerator

        return precision == "fp32" or bool(getattr(get_accelerator(), f"is_{precision}_supported")())

    def free_bytes(self, local_world_size: int) -> int:
        """The device memory that this rank can still take. Host ranks share theirs."""
        if self.is_host:
            return free_host_bytes() // local_world_size
        module = getattr(torch, self.kind)
        return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())

    def peak_bytes(self) -> int:
        """The most memory that this rank has held: in tensors on a card, and resident on the host."""
        if self.is_host:
            return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return int(getattr(torch, self.kind).max_memory_allocated())

    def now(self) -> Any:
        """A moment in the device's own work. The host runs ahead of a card, and does not wait for it here."""
        if self.is_host:
            return time.perf_counter()
        event = getattr(torch, self.kind).Event(enable_timing=True)
        event.record()
        return event

    def seconds_in(self, spans: Sequence[tuple[Any, Any]]) -> float:
        """The sum of the times between pairs of moments. It waits for the card."""
        if self.is_host:
            return float(sum(end - start for start, end in spans))
        getattr(torch, self.kind).synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000

    def describe(self, index: int) -> str:
        if self.is_host:
            return f"{len(os.sched_getaffinity(0))} core(s), {free_host_bytes() / 2**30:.1f} GiB free"
        card = getattr(torch, self.kind).get_device_properties(index)
        return f"{card.name}, {card.total_memory / 2**30:.1f} GiB"


def free_host_bytes() -> int:
    """What is free on the host, or within this process's control group if that is less, as in containers and Slurm."""
    import psutil

    free = int(psutil.virtual_memory().available)
    lines = Path("/proc/self/cgroup").read_text().splitlines() if os.path.exists("/proc/self/cgroup") else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in _MEMORY_GROUPS:
            root, limit, used = _MEMORY_GROUPS[controllers]
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # no such group here, or its limit is "max"
                    counts = dict(line.split() for line in Path(f"{root}{group}/memory.stat").read_text().splitlines())
                    free = min(free, int(Path(f"{root}{group}/{limit}").read_text()) - int(counts[used]))
    return free


_MEMORY_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def explain_import_error(error: BaseException) -> str:
    """The cause and the fix, for an error out of `import torch` or `import torch_npu`."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = _first_line(error)
    if importlib.util.find_spec("torch_npu") is None:
        return f"{type(error).__name__}: {first_line}. Reinstall torch: `pip install --force-reinstall torch`."
    if any(word in str(error) for word in ("libhccl", "libascend", "libacl", "CANN", "ASCEND")):
        return f"{_NO_CANN} ({first_line})"
    return f"torch_npu fails to load ({first_line}). It needs the CPU build of the torch release of its own number."


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


class _ImportExplainer:
    """Without CANN, `import torch` fails with a message that blames neither CANN nor the environment."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in PACKAGES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def explained(module: ModuleType) -> None:
                try:
                    execute(module)
                except (ImportError, OSError, RuntimeError) as error:
                    messages.add_note(error, f"fastnlp_ds: {explain_import_error(error)}")
                    raise

            spec.loader.exec_module = explained
        return spec


def explain_failing_imports() -> None:
    sys.meta_path.insert(0, _ImportExplainer())


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The ranks of this host: one device each, in local rank order."""

    accelerator: Accelerator
    devices: list[torch.device]
    warning: str | None = None


def detect() -> Accelerator:
    return next((a for a in map(Accelerator, _BACKENDS) if a.num_cards()), Accelerator(HOST))


def first_unusable() -> Accelerator | None:
    return next((a for a in map(Accelerator, _BACKENDS) if a.is_present() and not a.num_cards()), None)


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
    if kind == HOST and (indices is None or local_world_size is not None):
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
        accelerator = Accelerator(HOST)
    else:
        accelerator = running.accelerator if running else detected
        if accelerator.is_host and not running and (unusable := first_unusable()):
            raise ValueError(
                f"This host has {unusable.kind} devices, but they cannot be used. {unusable.why_no_cards()} "
                f"To train on the CPU, pass deepspeed_kwargs={{'accelerator': 'cpu'}}."
            )
    num_cards = accelerator.num_cards()
    if not accelerator.is_host and not num_cards:
        raise ValueError(
            f"No {accelerator.kind} device is available (device={device!r}, accelerator={wanted!r}). "
            f"{accelerator.why_no_cards()} Bare indices, such as device=[0, 1], use whatever this host has."
        )

    if local_world_size is not None and cards_bound and num_cards == 1 and indices in (None, [-1], [0]):
        indices = [0] * local_world_size
    elif local_world_size is not None:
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
    if accelerator.is_host and wanted != HOST and (unusable := first_unusable()):
        warning = f"Training on the CPU: this host's {unusable.kind} devices are unusable. {unusable.why_no_cards()}"
    elif accelerator.is_host and not detected.is_host and wanted != HOST:
        warning = (
            f"Training on the CPU although this host has {detected.kind} devices. Pass device=0 or device=[0, 1] to "
            f"use them, or deepspeed_kwargs={{'accelerator': 'cpu'}} to stay on the CPU."
        )
    elif accelerator.is_host and stated is None and str(device) not in ("None", HOST):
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


def has_sparse_tensors(device: torch.device) -> bool:
    return device.type != "npu"


def share_cores(local_world_size: int) -> None:
    """Ranks that each take every core slow one another down."""
    if local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))


def generator_states(device: torch.device | None) -> dict[str, torch.Tensor]:
    """The state of torch's generator for the host and for `device`, by kind."""
    states = {HOST: torch.get_rng_state()}
    if device is not None and device.type != HOST:
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    return states


def set_generator_states(states: dict[str, torch.Tensor], device: torch.device | None) -> None:
    torch.set_rng_state(states[HOST])
    if device is not None and device.type != HOST and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)
