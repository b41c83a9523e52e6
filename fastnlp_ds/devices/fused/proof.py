"""Comparing a fused kernel's outputs and gradients with the plain way's, on a few tokens."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fastnlp_ds import messages
from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.diagnosis import first_line_of
from fastnlp_ds.tensors import tensors_in, uncompiled

Outputs = torch.Tensor | Sequence[torch.Tensor]
_LEAST_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One use of a fused kernel. A subclass has a field for each setting that could change what the card runs."""

    device: torch.device
    dtype: torch.dtype
    has_gradient: ClassVar[bool] = True

    def describe(self) -> str:
        """The operator and these settings, for a message."""
        raise NotImplementedError

    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Those of the inputs that get a gradient, for a few tokens."""
        raise NotImplementedError

    def fused(self, *inputs: torch.Tensor) -> Outputs:
        """Run the kernel on such inputs."""
        raise NotImplementedError

    def plain(self, *inputs: torch.Tensor) -> Outputs:
        """Compute the same from the same values, which are in fp32 and on the host."""
        raise NotImplementedError


@uncompiled
@functools.cache
def is_proven(kernel: Kernel) -> bool:
    """Whether a kernel may be used. The first call compares it, and says so if it fails."""
    fault = fault_of(kernel)
    if fault:
        messages.alert(f"{kernel.describe()} {fault}. The plain way is taken, which is right and takes more time.")
    return fault is None


def fault_of(kernel: Kernel) -> str | None:
    """How a kernel fails, if it does. This waits for the card, and leaves no trace in a pass that is running."""
    with _apart(kernel.device):
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator, device=CPU).to(kernel.dtype) for shape in kernel.shapes()]
        try:
            found = _results(kernel, kernel.fused, [each.to(kernel.device) for each in inputs])
            expected = _results(kernel, kernel.plain, [each.float() for each in inputs])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"raises {type(error).__name__}: {first_line_of(error)}"
    tolerance = max(3 * torch.finfo(kernel.dtype).eps, _LEAST_TOLERANCE)
    for name, own, right in zip(("output", "gradient"), found, expected, strict=False):
        if [each.shape for each in own] != [each.shape for each in right]:
            return f"differs from the plain way in the shape of its {name}"
        distance = torch.stack([(a - b).norm() / b.norm() for a, b in zip(own, right, strict=True)]).max()
        if not distance <= tolerance:
            return f"differs from the plain way by {distance:.1e} of its {name}"
    return None


def _results(kernel: Kernel, run: Callable[..., Outputs], inputs: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The outputs and the inputs' gradients, in fp32 on the host."""
    leaves = [each.detach().requires_grad_(kernel.has_gradient) for each in inputs]
    outputs = tensors_in(run(*leaves))
    results = [outputs]
    if kernel.has_gradient:
        generator = torch.Generator().manual_seed(1)
        slopes = [torch.randn(each.shape, generator=generator, device=CPU).to(each) for each in outputs]
        results.append(list(torch.autograd.grad(outputs, leaves, slopes)))
    return [[each.detach().to(CPU).float() for each in tensors] for tensors in results]


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """A block with gradients, which no autocast, mode or checkpoint around it sees. Its draws are undone."""
    with ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {CPU, device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        stack.enter_context(randomness.preserved(device))
        yield
