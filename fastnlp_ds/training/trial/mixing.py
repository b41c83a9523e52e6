"""Operations that mix the rows of a batch, although a few rows may not show it: their hardest 40 tokens are all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_ORDERING = {"topk": 2, "sort": 1, "argsort": 1, "kthvalue": 2, "median": 1, "quantile": 2}  # where `dim` is
_SELECTING = {"__getitem__", "select", "all", "max", "min", "amax", "amin", "argmax", "argmin"}
_READING = {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__bool__"}
COMPARING = {name for kind in ("gt", "ge", "lt", "le", "eq", "ne") for name in (kind, f"__{kind}__")}
_TAKING_A_TYPE = {"zeros_like", "ones_like", "to", "type_as"}


class Mixing:
    """Follows one run's operations. A *total* is a sum or a mean over a tensor, or a function of those."""

    def __init__(self) -> None:
        self._totals = WeakIdKeyDictionary()
        self._has_read_values = False  # whether the host has got numbers of single rows or tokens
        self.squares: dict[str, set[int]] = {}  # the sides of the square matrices that each operation has made

    def is_total(self, value: Any) -> bool:
        """Whether this is such a tensor."""
        return isinstance(value, torch.Tensor) and value in self._totals

    def reads_total(self, name: str, given: Sequence[torch.Tensor]) -> bool:
        """Whether an operation compares a total, or gives it to the host."""
        return (name in _READING or name in COMPARING) and any(map(self.is_total, given))

    def before(self, name: str, args: Any, kwargs: dict[str, Any], given: Sequence[torch.Tensor]) -> str | None:
        """Why an operation mixes rows, wherever it is, if it does."""
        if name in _ORDERING and given[0].is_floating_point() and given[0].ndim:
            default = -1 if name.endswith(("topk", "sort", "value")) else 0
            dim = _argument(args, _ORDERING[name], kwargs.get("dim", default)) or 0
            return f"the step calls {name} along the batch" if math.prod(given[0].shape[:dim]) == 1 else None
        if name == "roll" and _argument(args, 2, kwargs.get("dims")) in (0, None, (0,), [0]):
            return "the step calls roll along the batch"
        if name == "randperm":
            return "the step shuffles"
        has_ceiling = name.startswith(("clamp", "clip")) and _argument(args, 2, kwargs.get("max")) is not None
        is_limit = has_ceiling or name in ("minimum", "clamp_max") or (name == "min" and len(given) > 1)
        return "the step limits a sum or a mean over the batch" if is_limit and self.is_total(given[0]) else None

    def after(self, name: str, args: Any, given: Sequence[torch.Tensor], result: Any, *, in_layer: bool) -> str | None:
        """Note an operation's result, and return why it mixes rows, if it does so in the code around the layers."""
        if isinstance(result, torch.Tensor) and not result.ndim and (result.dtype != torch.bool or name == "any"):
            has_rows = any(tensor.ndim and not isinstance(tensor, nn.Parameter) for tensor in given)
            if (has_rows and name not in _SELECTING) or any(map(self.is_total, given)):
                self._totals[result] = True
        if in_layer:
            return None
        values = [tensor for tensor in given if tensor.is_floating_point() and not self.is_total(tensor)]
        is_comparison = name in COMPARING and len(values) == 2 and not any(tensor.ndim for tensor in values)
        is_long = bool(values) and values[0].numel() > 1
        self._has_read_values |= is_comparison or (name in _READING and is_long)
        if not isinstance(result, torch.Tensor):
            return None
        if result.ndim == 2 and result.shape[0] == result.shape[1]:
            self.squares.setdefault(name, set()).add(len(result))
        if self._has_read_values and result.requires_grad and name in ("__getitem__", "index_select", "stack", "add"):
            return "the step chooses rows by values that it has read"
        if name == "__getitem__" and _cuts_off_rows(*args) and result.requires_grad:
            return "the step takes a fixed number of rows or tokens"
        is_spread = (
            (result.requires_grad or name in COMPARING)
            and result.numel() > 1
            and any(tensor.ndim for tensor in given)
            and not (name in _TAKING_A_TYPE or name.startswith("new_"))
        )
        return (
            "a row's values depend on a sum or a mean over the batch"
            if is_spread and any(map(self.is_total, given))
            else None
        )


def pairs_rows(whole: Mixing, parts: Sequence[Mixing]) -> bool:
    """Whether a run makes a square matrix whose side grows with the batch, as of each row against each."""
    for name, sides in whole.squares.items():
        sums = {0}
        for part in parts:
            sums = {total + side for total in sums for side in part.squares.get(name, ())}
        if len(parts) > 1 and any(all(side > max(part.squares[name]) for part in parts) for side in sides & sums):
            return True
    return False


def _argument(args: Any, at: int, default: Any) -> Any:
    return args[at] if len(args) > at else default


def _cuts_off_rows(tensor: torch.Tensor, index: Any) -> bool:
    """Whether an index would leave out rows of a larger batch."""
    first = index[0] if isinstance(index, tuple) and index else index
    return isinstance(first, slice) and isinstance(first.stop, int) and first.stop > len(tensor)
