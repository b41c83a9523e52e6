"""Measuring the memory that a pass takes, by following each tensor from the operator that makes it to its end."""

import weakref
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.tensors import is_raw, tensors_in
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.zero.stage3 import chunks

_GRADIENTS_AT_ONCE = 2  # of the largest tensor's size, that backward holds besides what was kept
_CHECKPOINTS = ("torch.utils.checkpoint", chunks.__name__)
_ALONG_A_DIMENSION = {"gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
_ALONG_A_DIMENSION |= {"scatter", "scatter_add", "scatter_reduce"}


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
    """Counts the tensors that a block makes while it `is_counting`.

    It also checks indices on the host. A trial's few rows may lack the one that an index names, and a card that meets
    such an index cannot be used again.
    """

    def __init__(self, lengths: Container[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = Tally()
        self.is_counting = True
        self.lengths = lengths  # of the rows
        self._ends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what stops counting a storage
        self._of_weights: weakref.WeakSet[Any] = weakref.WeakSet()

    def keep(self, tensor: torch.Tensor) -> None:
        """Count a tensor from now on, as autograd would keep it."""
        with torch._C.DisableTorchFunction():
            if tensor.layout is torch.strided and (end := self._ends.get(tensor.untyped_storage())):
                end.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_gather = is_raw()  # as DeepSpeed does with weights. Subclasses of Tensor also compute in such a block
        with torch._C.DisableTorchFunction():
            check_indices(func.overloadpacket.__name__.rstrip("_"), args)
            result = func(*args, **kwargs or {})
            given = _strided((args, kwargs))
            if self.is_counting and (not may_gather or any(map(self._has_rows, given))):
                self._note(given, _strided(result))
        return result

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage not in self._of_weights and (storage in self._ends or tensor.dtype in (torch.int64, torch.int32))

    def add(self, tensor: torch.Tensor) -> None:
        """Count a tensor that was made while it was not counting."""
        with torch._C.DisableTorchFunction():
            self._note([], [tensor])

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
            self.total.add(kind, storage.nbytes(), checkpointed_block())
            self._ends[storage] = weakref.finalize(storage, self.total.live.subtract, {kind: storage.nbytes()})


def lengths_in(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The lengths that the rows of these tensors have."""
    return {Size.of(tensor).length for tensor in tensors} - {1}


def check_indices(name: str, args: Any) -> None:
    """Raise if an operator of this name is about to get an index that is out of range."""
    limits = []
    if name in ("index", "index_put", "_index_put_impl"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            limits += [] if index is None or is_mask else [(index, args[0].shape[dim])]
            dim += index.ndim if is_mask else 1
    elif name in _ALONG_A_DIMENSION and args[0].ndim:
        limits = [(args[2], args[0].shape[args[1]])]
    elif name == "embedding":
        limits = [(args[1], len(args[0]))]
    elif name.startswith("nll_loss") and name.endswith("forward"):
        limits = [(args[1].masked_fill(args[1] == args[4], 0), args[0].shape[min(args[0].ndim - 1, 1)])]
    for index, size in limits:
        if index.device.type != CPU and index.numel() and not -size <= int(index.min()) <= int(index.max()) < size:
            raise IndexError(f"An index of {name} is out of range for {size} entries.")


def _strided(value: Any) -> list[torch.Tensor]:
    return [
        tensor
        for tensor in tensors_in(value)
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    ]


def checkpointed_block() -> Any:
    """What tells the block of torch's `checkpoint` that is running from the others, if one is."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return id(hooks[0]) if hooks and getattr(hooks[0], "__module__", "") in _CHECKPOINTS else None
