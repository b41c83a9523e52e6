"""Which chip an Ascend card has, and its operators."""

import functools
import re
from typing import Any

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def chip_of(device: torch.device) -> str | None:
    """The generation, "A2" or "A3". It is None for an older chip, and for a device of another kind."""
    return _generation(device.index) if device.type == "npu" else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _generation(index: int) -> str | None:
    """A constant to the compiler, which would look past a cache, and break its graph to ask the card."""
    return _ask_generation(index)


@functools.cache
def _ask_generation(index: int) -> str | None:
    name = vars(torch)["npu"].get_device_name(index)  # a bare Ascend910B is of the first generation
    return "A3" if name.startswith("Ascend910_93") else "A2" if re.match(r"Ascend910B\w", name) else None


def operator(name: str) -> Any:
    """One of torch_npu's operators, or None in a release that lacks it."""
    import torch_npu

    return getattr(torch_npu, name, None)
