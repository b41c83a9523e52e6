"""Measuring the memory that a pass takes, by following each tensor from the operator that makes it to its end."""

import weakref
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastnlp_ds.tensors import is_raw, tensors_in
from fastnlp_ds.training.chunks.costs import Cost, Size

_GRADIENTS_AT_ONCE = 2  # of the largest tensor's size, that backward holds besides what was kept


@dataclass
class Tally:
    """The bytes of some tensors. `fixed` ones come from weights alone, and `paired` ones pair each token with each."""

    live: Counter[str] = field(default_factory=Counter)
    peak: Counter[str] = field(default_factory=Counter)
    largest: int = 0
    recomputed: Counter[Any] = field(default_factory=Counter)  # by the checkpointed block, which backward runs again

    def add(self, kind: str, num_bytes: int, block: Any = None) -> None:
        """Count a new tensor."""
        self.live[kind] += num_bytes
        if self.live.total() > self.peak.total():
            self.peak = self.live.copy()
        if kind != "fixed":
            self.largest = max(self.largest, num_bytes)
            self.recomputed[block] += num_bytes if block else 0

    def cost(self, size: Size) -> Cost:
        """What these tensors cost, with backward's, if they were made for this size."""
        transient = max(self.recomputed.values(), default=0) + _GRADIENTS_AT_ONCE * self.largest
        kept = self.peak["plain"] + self.peak["paired"]
        for_entry = (kept + transient) / max(size.entries, 1)
        return Cost(for_entry, self.peak["fixed"], size.length, self.peak["paired"] / max(kept, 1))


class Meter(TorchDispatchMode):
    """Counts the tensors that a block makes, in each of the `tallies` that are there at the time."""

    def __init__(self, lengths: Container[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = Tally()
        self.tallies = [self.total]
        self.lengths = lengths  # of the rows
        self._ends: dict[int, Any] = {}  # by the id of a storage, what stops counting it
        self._of_weights: weakref.WeakSet[Any] = weakref.WeakSet()

    def keep(self, tensor: torch.Tensor) -> None:
        """Count a tensor from now on, as autograd would keep it."""
        with torch._C.DisableTorchFunction():
            if tensor.layout is torch.strided and (end := self._ends.get(id(tensor.untyped_storage()))):
                end.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not is_raw():  # in which DeepSpeed gathers weights
            with torch._C.DisableTorchFunction():
                self._note(_strided((args, kwargs)), _strided(result))
        return result

    def _note(self, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self._of_weights.update(tensor.untyped_storage() for tensor in given if isinstance(tensor, nn.Parameter))
        known = [tensor.untyped_storage() for tensor in given]
        is_fixed = bool(known) and all(storage in self._of_weights for storage in known)
        for tensor in made:
            storage = tensor.untyped_storage()
            if any(storage is other for other in known):
                continue
            known.append(storage)
            is_paired = tensor.ndim > 2 and sum(size in self.lengths for size in tensor.shape[1:]) > 1
            kind = "fixed" if is_fixed else "paired" if is_paired else "plain"
            if is_fixed:
                self._of_weights.add(storage)
            for tally in self.tallies:
                tally.add(kind, storage.nbytes(), _checkpointed_block())
            self._ends[id(storage)] = weakref.finalize(storage, _subtract, list(self.tallies), kind, storage.nbytes())


def _subtract(tallies: list[Tally], kind: str, num_bytes: int) -> None:
    for tally in tallies:
        tally.live[kind] -= num_bytes


def _strided(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.layout is torch.strided and not tensor.is_nested]


def _checkpointed_block() -> Any:
    """What tells the block of torch's `checkpoint` that is running from the others, if one is."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return id(hooks[0]) if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None
