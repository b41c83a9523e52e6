"""Keeping fewer activations for backward, by computing the cheapest ones again from what is kept anyway."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.devices.fused import gate
from fastnlp_ds.hf.models import computing_dtype, width_of
from fastnlp_ds.tensors import SavedTensor, saving_hooks

_CHEAP: dict[str, Callable[..., torch.Tensor]] = {"MulBackward0": torch.mul, "SiluBackward0": torch.nn.functional.silu}
_DEEPEST = 2  # enough for a normalisation and a gated MLP
_LEAST_SECONDS_ON_CARD = 2e-3  # of a layer's work. The host needs about that to issue a layer with the hooks
_LEAST_SECONDS_ON_CPU = 3e-2  # so that the hooks add a fiftieth


@dataclass(frozen=True, slots=True)
class _Recipe:
    """How backward computes a tensor again. `depth` counts the operations back to kept tensors."""

    operation: Callable[..., torch.Tensor]
    operands: "list[SavedTensor | _Recipe]"
    shape: torch.Size
    depth: int

    def value(self) -> torch.Tensor:
        return self.operation(*(operand.value() for operand in self.operands)).reshape(self.shape)


_Saved = dict[Any, SavedTensor | _Recipe]
"""What stands for each saved tensor, by its edge in the graph."""


def pays(model: Any, num_tokens: int, device: torch.device) -> bool:
    """Whether a layer has so much work that the hooks of `fewer_kept`, under a millisecond in Python, cost no time."""
    accelerator = Accelerator(device.type)
    itemsize = computing_dtype(model, device).itemsize
    num_weights = 12 * width_of(model) ** 2
    seconds = 6 * num_weights * num_tokens / accelerator.nominal_rates(itemsize)[0]
    return seconds >= (_LEAST_SECONDS_ON_CPU if accelerator.on_cpu else _LEAST_SECONDS_ON_CARD)


@contextmanager
def fewer_kept() -> Iterator[None]:
    """A block in which autograd keeps no product, SiLU or fused SwiGLU whose operands it keeps.

    The gradients stay bit for bit. It gives way to other hooks on saved tensors, such as those of `save_on_cpu` or of
    a checkpoint around it.
    """
    if saving_hooks() is not None:
        yield
        return
    saved: _Saved = {}
    try:
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(_pack, saved), lambda packed: packed.value()):
            yield
    finally:
        saved.clear()  # the graph holds the hooks, and this would hold the graph


def _pack(saved: _Saved, tensor: torch.Tensor) -> SavedTensor | _Recipe:
    if tensor.grad_fn is None:
        if tensor.requires_grad and tensor.dim() == 1:  # stage 3 may have freed a norm's weight when a recipe needs it
            saved[id(tensor)] = SavedTensor(tensor.detach().clone(), 0)
        return SavedTensor(tensor, tensor._version)  # itself, since stage 3 gives a parameter new data
    packed = _recipe(saved, tensor) or SavedTensor(tensor.detach(), tensor._version)
    saved[tensor.grad_fn, tensor.output_nr] = packed
    return packed


@functools.cache
def _cheap_operation(node_name: str) -> Callable[..., torch.Tensor] | None:
    is_fused_gate = "npuswiglu" in node_name.replace("_", "").lower()
    return _swiglu if is_fused_gate else _CHEAP.get(node_name)


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    return gate.swiglu(x, -1)


def _shape_of(saved: SavedTensor | _Recipe) -> torch.Size:
    return saved.shape if isinstance(saved, _Recipe) else saved.tensor.shape


def _recipe(saved: _Saved, tensor: torch.Tensor) -> _Recipe | None:
    whole = tensor if tensor._base is None else tensor._base  # a linear layer saves its input as a matrix
    if (node := whole.grad_fn) is None or (operation := _cheap_operation(node.name())) is None or whole._version:
        return None
    if not (whole.is_contiguous() and tensor.is_contiguous() and whole.numel() == tensor.numel()):
        return None
    inputs: Any = node.next_functions
    edges = [id(before.variable) if hasattr(before, "variable") else (before, n) for before, n in inputs]
    if not all(edge in saved for edge in edges):
        return None
    operands = [saved[edge] for edge in edges]
    if operation is _swiglu and _shape_of(operands[0]) != (*whole.shape[:-1], 2 * whole.shape[-1]):
        return None
    depth = 1 + max(operand.depth if isinstance(operand, _Recipe) else 0 for operand in operands)
    return _Recipe(operation, operands, tensor.shape, depth) if depth <= _DEEPEST else None
