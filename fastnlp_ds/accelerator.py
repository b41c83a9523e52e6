"""The one place that knows cuda from npu from cpu. It can be imported where torch cannot."""

from __future__ import annotations

import contextlib
import glob
import importlib
import importlib.util
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import wrapt

if TYPE_CHECKING:
    import torch
else:
    torch = wrapt.lazy_import("torch")

CPU: Final = "cpu"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", CPU: "gloo"}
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
    """A kind of device: cuda, npu or cpu."""

    kind: str

    @property
    def on_cpu(self) -> bool:
        """Whether ranks of this kind have no card."""
        return self.kind == CPU

    @property
    def backend(self) -> str:
        """The name of torch.distributed's backend for this kind."""
        return _BACKENDS[self.kind]

    @property
    def max_bucket_numel(self) -> int:
        """The most elements to send in one collective. On the CPU a large bucket only adds page faults."""
        return 2**22 if self.on_cpu else 200_000_000

    def device(self, index: int) -> torch.device:
        """The torch device of this index."""
        return torch.device(CPU) if self.on_cpu else torch.device(self.kind, index)

    def num_cards(self) -> int:
        """How many cards of this kind torch can use."""
        if self.on_cpu or self._import_problem():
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
        if self.on_cpu or (listed is not None and listed.strip() in ("", "-1", "NoDevFiles")):
            return False
        return bool(glob.glob(_DEVICE_FILES[self.kind])) or self._is_listed_wrongly()

    def _is_listed_wrongly(self) -> bool:
        """CANN reads any other order as no device at all."""
        words = os.environ.get(_VISIBLE["npu"], "0").split(",")
        cards = [int(word) for word in words if word.isdigit()]
        ascending = len(cards) == len(words) and cards == sorted(set(cards))
        return self.kind == "npu" and hasattr(torch, "npu") and not ascending

    def why_no_cards(self) -> str:
        """The likely cause of there being none, and its fix."""
        variable = _VISIBLE[self.kind]
        if problem := self._import_problem():
            return problem
        if self.kind == "npu" and not hasattr(torch, "npu"):
            own = torch.__version__.partition("+")[0]  # or pip would replace torch to suit the newest torch_npu
            return (
                f"torch_npu is not installed. Install it with the CPU build of this torch: `pip install torch-npu "
                f"torch=={own}+cpu --extra-index-url https://download.pytorch.org/whl/cpu`."
            )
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
            os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(max(math.ceil(timeout) - 1, 1)))  # before torch's watchdog
            os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(int(timeout), 120), 7200)))
        try:
            if not self.on_cpu:
                getattr(torch, self.kind).set_device(device)
                torch.ones(1, device=device).add(1).item()
        except RuntimeError as error:
            raise RuntimeError(
                f"Device {device} is there, but cannot be used: {_first_line(error)}. Another job may hold it or its "
                f"memory. Free it, or leave it out of `device`."
            ) from error

    def supports(self, precision: str) -> bool:
        """Whether the device can compute in this precision. It must have been activated."""
        from deepspeed.accelerator import get_accelerator

        name = "fp32" if self.on_cpu and precision.endswith("-mixed") else precision.removesuffix("-mixed")
        return name == "fp32" or bool(getattr(get_accelerator(), f"is_{name}_supported")())

    def rounds_fp32_products(self) -> bool:
        """Whether it is set to multiply fp32 matrices in fewer bits: TF32, or Ascend's HF32."""
        if self.kind == "npu":
            return bool(getattr(getattr(getattr(torch, self.kind), "matmul", None), "allow_hf32", False))
        return self.kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def compile_backend(self) -> str:
        """torch.compile's backend. Without Triton for Ascend, an NPU runs the traced graph operator by operator."""
        return "aot_eager" if self.kind == "npu" and importlib.util.find_spec("triton") is None else "inductor"

    def missing_compiler(self) -> str | None:
        """What that backend needs and this host lacks."""
        if self.on_cpu:
            return None if shutil.which(os.environ.get("CXX", "g++")) else "a C++ compiler, such as g++"
        return "the package triton" if self.kind == "cuda" and importlib.util.find_spec("triton") is None else None

    def free_bytes(self, local_world_size: int) -> int:
        """The device memory that this rank can still take. Host ranks share theirs."""
        if self.on_cpu:
            return free_host_bytes() // local_world_size
        module = getattr(torch, self.kind)
        return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())

    def peak_bytes(self) -> int:
        """The most memory that this rank has held: in tensors on a card, and resident on the host."""
        if self.on_cpu:
            return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return int(getattr(torch, self.kind).max_memory_allocated())

    def synchronize(self) -> None:
        """Wait until the device has done its work."""
        if not self.on_cpu:
            getattr(torch, self.kind).synchronize()

    def now(self) -> Any:
        """A moment in the device's own work. The host runs ahead of a card, and does not wait for it here."""
        if self.on_cpu:
            return time.perf_counter()
        event = getattr(torch, self.kind).Event(enable_timing=True)
        event.record()
        return event

    def read_later(self, value: float | torch.Tensor) -> Callable[[], float]:
        """Start to copy a number to the host. The function that reads it waits only if the card is not that far."""
        if not isinstance(value, torch.Tensor):
            return lambda: value
        copy, copied = value.to(CPU, non_blocking=True), self.now()

        def read() -> float:
            if not self.on_cpu and not copied.query():
                copied.synchronize()
            return float(copy)

        return read

    def seconds_in(self, spans: Sequence[tuple[Any, Any]]) -> float:
        """The sum of the times between pairs of moments. It waits for the card."""
        if self.on_cpu:
            return float(sum(end - start for start, end in spans))
        self.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000

    def describe(self, index: int) -> str:
        """The name and memory of a device, for a report."""
        if self.on_cpu:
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


def detect() -> Accelerator:
    """The kind of card that this host has, or else the CPU."""
    return next((a for a in map(Accelerator, _BACKENDS) if a.num_cards()), Accelerator(CPU))


def first_unusable() -> Accelerator | None:
    """A kind of card that this host has and torch cannot use, if there is one."""
    return next((a for a in map(Accelerator, _BACKENDS) if a.is_present() and not a.num_cards()), None)


def device_for(backend: str, tensor: torch.Tensor) -> torch.device:
    """Where a backend can exchange a tensor. NCCL and HCCL take none from the host, so it is the current card."""
    if tensor.device.type != CPU or (found := detect()).on_cpu or backend != found.backend:
        return tensor.device
    return found.device(torch.get_device_module(found.kind).current_device())


def has_sparse_tensors(device: torch.device) -> bool:
    """Whether torch can make sparse tensors on this device."""
    return device.type != "npu"


def share_cores(local_world_size: int, *, overriding: bool = False) -> None:
    """Divide the host's cores among its ranks, unless OMP_NUM_THREADS is set and is not to be overridden."""
    import psutil

    if overriding:
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(torch.get_num_threads(), cores // local_world_size))
    elif local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))


def has_kernel(operator: str, device: torch.device) -> bool:
    """Whether the device has a kernel of its own for an ATen operator. An NPU runs any other on the CPU."""
    key = "PrivateUse1" if device.type == "npu" else device.type.upper()
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key))
    except RuntimeError:  # torch has no such operator
        return False


def generator_states(device: torch.device | None) -> dict[str, torch.Tensor]:
    """The state of torch's generator for the host and for `device`, by kind."""
    states = {CPU: torch.get_rng_state()}
    if device is not None and device.type != CPU:
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    return states


def set_generator_states(states: dict[str, torch.Tensor], device: torch.device | None) -> None:
    """Restore what `generator_states` returned."""
    torch.set_rng_state(states[CPU])
    if device is not None and device.type != CPU and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)
