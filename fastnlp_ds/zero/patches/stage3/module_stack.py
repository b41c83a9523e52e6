"""Stage 3 leaves modules on its global stack of running ones, which keeps them for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.runtime.zero import (
    parameter_offload,
)
from torch import nn


def let_go_of_root(hooks: Any) -> None:
    """Take the model itself off that stack."""
    stack = parameter_offload.FWD_MODULE_STACK
    stack[:] = [module for module in stack if module is not hooks.module] or [nn.Module()]
    vars(stack[0]).setdefault("_external_params", {})


@contextmanager
def unwinding_module_stack() -> Iterator[None]:
    """Take the modules off that stack that an exception has left on it."""
    depth = len(parameter_offload.FWD_MODULE_STACK)
    try:
        yield
    finally:
        del parameter_offload.FWD_MODULE_STACK[depth:]
