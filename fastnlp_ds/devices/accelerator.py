"""A kind of device, and what differs between the kinds. It can be imported where torch cannot."""

from __future__ import annotations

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

from fastnlp_ds.devices import diagnosis
from fastnlp_ds.devices.diagnosis import first_line_of
from fastnlp_ds.devices.host import free_host_bytes, left_by_ulimit

if TYPE_CHECKING:
    import torch
else:
    torch = wrapt.lazy_import("torch")

CPU: Final = "cpu"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", CPU: "gloo"}
KINDS = tuple(_BACKENDS)
PACKAGES = ("torch_npu",)
"""Optional packages that add a kind of device to torch."""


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
        if self.on_cpu or diagnosis.import_problem(self.kind):
            return 0
        module = getattr(torch, self.kind, None)
        return int(module.device_count()) if module is not None and module.is_available() else 0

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
                f"Device {device} is there, but cannot be used: {first_line_of(error)}. Another job may hold it or its "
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

    def nominal_rates(self, itemsize: int) -> tuple[float, float]:
        """Roughly what a device reaches in a second: operations on numbers of this size, and bytes that it moves."""
        if self.on_cpu:
            return 5e10, 6e9
        if self.kind == "npu":  # an Ascend 910B
            return (2e14 if itemsize == 2 else 5e13), 1.2e12
        card = torch.cuda.get_device_properties()
        per_processor = 4e12 if card.major >= 9 else 2e12 if card.major == 8 else 1e12
        slower = 1 if itemsize == 2 else 2 if self.rounds_fp32_products() else 12
        return card.multi_processor_count * per_processor / slower, card.multi_processor_count * 1.5e10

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
            return min(free_host_bytes() // local_world_size, left_by_ulimit())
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
        if self.on_cpu or not isinstance(value, torch.Tensor):  # small tensors that last would split the heap's gaps
            number = float(value.detach() if isinstance(value, torch.Tensor) else value)
            return lambda: number
        copy = value.to(CPU, non_blocking=True)
        copied = self.now()

        def read() -> float:
            if not copied.query():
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


def detect() -> Accelerator:
    """The kind of card that this host has, or else the CPU."""
    return next((a for a in map(Accelerator, _BACKENDS) if a.num_cards()), Accelerator(CPU))


def first_unusable() -> Accelerator | None:
    """A kind of card that this host has and torch cannot use, if there is one."""
    return next((a for a in map(Accelerator, _BACKENDS) if diagnosis.is_present(a.kind) and not a.num_cards()), None)
