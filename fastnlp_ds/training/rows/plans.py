"""Finding where the rows lie in what a module takes and gives, by comparing its outputs for some rows and for parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.hf.caches import is_cache
from fastnlp_ds.hf.models import transformers_models
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.rows import statistics
from fastnlp_ds.zero.attributes import shape_of

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_LEAST_SHARE = 0.02  # of the weights outside embeddings. Less work is not worth an exchange, or a chunk

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class Plan:
    """Where the rows lie in each tensor that a backbone takes and gives. None is for one that has no rows."""

    inputs: Dims
    outputs: tuple[tuple[int, int] | None, ...]  # a dimension, and the entries for each row
    unread: frozenset[int] = frozenset()  # the outputs that the script was not seen to use


Plans = dict[tuple[str, str], Plan]
"""By the name of a backbone, and the form of its arguments."""


def form_of(value: Any, *, allows_cache: bool = False) -> str | None:
    """What a call's arguments or outputs are like, apart from sizes and numbers. None if one could hide rows."""
    if isinstance(value, torch.Tensor):
        return f"{value.ndim}d" if value.layout is torch.strided and not value.is_nested else None
    if isinstance(value, bool | str | torch.dtype | None):
        return repr(value)
    if isinstance(value, int | float | torch.device) or (allows_cache and is_cache(value)):
        return type(value).__name__
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if not isinstance(value, Mapping | list | tuple):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    forms = {key: form_of(each, allows_cache=allows_cache) for key, each in items}
    return None if None in forms.values() else repr(forms)


def candidates(runtime: "Runtime") -> dict[str, nn.Module]:
    """The modules that do enough of the work to be a backbone, and get whole rows."""
    model = runtime.model
    closed = [module for module in model.modules() if isinstance(module, SpreadLayer)]
    if runtime.split.size > 1:  # within them a rank has only its part of a row
        closed += [each.base_model for each in transformers_models(model)]
    within = {inner for module in closed for inner in module.modules() if inner is not module}
    least = max(_LEAST_SHARE * _work(model), 1)
    return {name: module for name, module in model.named_modules() if module not in within and _work(module) >= least}


def _work(module: nn.Module) -> int:
    """The number of weights that a module multiplies by."""
    multiplying = (inner for inner in module.modules() if not hasattr(inner, "num_embeddings"))
    return sum(shape_of(weight).numel() for inner in multiplying for weight in inner.parameters(recurse=False))


def guesses(tensors: Sequence[torch.Tensor]) -> list[tuple[int, Dims]]:
    """How many rows these arguments may have, and where: in the first one's first dimension, or in its second."""
    first = next((tensor for tensor in tensors if tensor.ndim), None)
    if first is None:
        return []
    num_dims = min(first.ndim - (first.ndim > 1 and first.is_floating_point()), 2)
    return [
        (size, tuple(dim if tensor is first else _dim_with(size, tensor, dim, first.ndim) for tensor in tensors))
        for dim, size in enumerate(first.shape[:num_dims])
    ]


def _dim_with(size: int, tensor: torch.Tensor, first_dim: int, first_ndim: int) -> int | None:
    """The dimension in which an argument has the rows. It is the first argument's, in one that is like it."""
    dims = (first_dim, 1 - first_dim) if tensor.ndim == first_ndim else (0, 1)
    return next((dim for dim in dims if dim < tensor.ndim and tensor.shape[dim] == size), None)


def compared(module: nn.Module, dims: Dims, size: int, whole: Any, parts: list[Any], *, is_coarse: bool) -> Plan | None:
    """The plan, if the outputs for `size` rows are those of their `parts` together. The first part is one row."""
    forms = {form_of(each, allows_cache=torch.is_grad_enabled()) for each in (whole, *parts)}
    plain = {repr(map_tensors(each, lambda _: 0)) for each in (whole, *parts) if form_of(each)}  # type: ignore[arg-type,return-value]
    if None in forms or len(forms) > 1 or len(plain) > 1:
        return None
    outputs: list[tuple[int, int] | None] = []
    for big, one, *rest in zip(*map(tensors_in, (whole, *parts)), strict=True):
        dim = next((dim for dim in range(big.ndim) if big.shape[dim] == size * one.shape[dim] > 0), None)
        if dim is not None and _is_near(torch.cat([one, *rest], dim), big, tolerance(is_coarse=is_coarse)):
            outputs.append((dim, one.shape[dim]))
        elif all(torch.equal(part, big) for part in (one, *rest)) and (big.ndim or statistics.experts(module)):
            outputs.append(None)
        else:
            return None
    return Plan(dims, tuple(outputs)) if any(outputs) else None


def tolerance(*, is_coarse: bool) -> float:
    """The share by which rounding may change an output or a loss."""
    return 0.05 if is_coarse else 1e-4


def _is_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    found, expected = (each.detach().float().nan_to_num().clamp(-1e4, 1e4) for each in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected[expected.abs() < 1e4].norm())
