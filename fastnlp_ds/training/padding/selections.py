"""Exposing an operation that selects, such as a maximum, to two runs that differ in their stand-ins.

If a smooth function gives both runs the same, it does not read what differs. A maximum may only have passed both over.
"""

from typing import Any

import torch

from fastnlp_ds.tensors import map_tensors, tensors_in

_SELECTING = {"max", "min", "amax", "amin", "aminmax", "maximum", "minimum", "fmax", "fmin", "cummax", "cummin"}
_SELECTING |= {"argmax", "argmin", "topk", "sort", "argsort", "kthvalue", "median", "quantile", "sign"}
_SELECTING |= {"relu", "relu6", "hardtanh", "threshold", "clamp", "clamp_min", "clamp_max", "clip"}
_SELECTING |= {"gt", "ge", "lt", "le", "greater", "less", "round", "floor", "ceil", "long", "int"}
_MASKED = 500.0  # a value beyond this in both runs has had a mask added to it
_PUSH = 1e4


def is_selection(name: str) -> bool:
    """Whether the torch function of this name may ignore a change in its input."""
    return name.strip("_") in _SELECTING or "max_pool" in name


def call_with(func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """Call a function with these tensors in place of its own."""
    remaining = iter(tensors)
    args, kwargs = map_tensors((args, kwargs), lambda _: next(remaining))
    return func(*args, **kwargs)


def exposed(func: Any, args: Any, kwargs: Any, others: list[torch.Tensor]) -> Any:
    """A selection's result, made to differ from that of the `others` wherever a differing input could be chosen."""
    given = tensors_in((args, kwargs))
    is_live = [_differ(own, other) for own, other in zip(given, others, strict=True)]
    result = call_with(func, args, kwargs, [own.clone() for own in given])
    if not any(live.any() for live in is_live):
        return result

    def pushed(sign: int) -> list[torch.Tensor]:
        values = []
        for own, live in zip(given, is_live, strict=True):
            ramp = torch.linspace(sign * _PUSH, 2 * sign * _PUSH, own.numel(), device=own.device).view(own.shape)
            values.append(torch.where(live, ramp, own.detach().float()) if own.is_floating_point() else own.clone())
        return tensors_in(call_with(func, args, kwargs, values))

    expected = tensors_in(call_with(func, args, kwargs, [other.clone() for other in others]))
    outputs = []
    for own, other, high, low in zip(tensors_in(result), expected, pushed(1), pushed(-1), strict=True):
        changed = other * 1.5 + 1 if own.is_floating_point() else torch.where(high == other, low, high)
        outputs.append(torch.where(high != low, changed, own))
    return outputs[0] if isinstance(result, torch.Tensor) else type(result)(outputs)


def _differ(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if not own.is_floating_point():
        return torch.zeros_like(own, dtype=torch.bool)
    is_masked = (torch.minimum(own.abs(), other.abs()) > _MASKED) & (own.sign() == other.sign())
    return (own != other) & ~is_masked & ~own.isnan()
