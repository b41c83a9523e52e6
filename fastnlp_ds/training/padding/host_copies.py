"""Knowing on the host what a card holds of a batch, and of the masks that the step makes of it, without a wait."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.devices.accelerator import CPU, KINDS
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.zero.parameters import name_of

_CONVERTING = {"to", "type_as", "type", "bool", "byte", "int", "long", "float", "half", "clone", "contiguous", *KINDS}
_COMPUTING = {"eq", "ne", "lt", "le", "gt", "ge", "invert", "and", "or", "add", "sub", "rsub", "mul", "sum"}
_COMPUTING |= {"logical_not", "logical_and", "logical_or", "masked_fill", "where", "cat", "stack", "repeat", "getitem"}
_COMPUTING |= {"reshape", "arange", "ones", "ones_like", "new_ones", "zeros_like"}
_MOST_ELEMENTS = 2**22
_known = WeakIdKeyDictionary()  # by a card's storage: its copy, and the version at which they were alike


def note(on_host: list[torch.Tensor], on_card: list[torch.Tensor]) -> None:
    """Note that these tensors hold the same, as a batch's do before and after its move."""
    for before, after in zip(on_host, on_card, strict=True) if len(on_host) == len(on_card) else ():
        is_alike = before.shape == after.shape and before.dtype == after.dtype and before.layout is torch.strided
        if (
            is_alike
            and before.device.type == CPU
            and after.device.type != CPU
            and after.is_contiguous()
            and after.nbytes == after.untyped_storage().nbytes()
            and not after.is_inference()
        ):
            _known[after.untyped_storage()] = before, after._version


def find(tensor: torch.Tensor) -> torch.Tensor | None:
    """The values on the host of such a tensor, or of an alias such as stage 3 passes on, unless it has changed."""
    if tensor.device.type == CPU:
        return tensor
    if tensor.layout is not torch.strided or tensor.is_inference() or tensor.untyped_storage() not in _known:
        return None
    before, version = _known[tensor.untyped_storage()]
    if tensor._version != version or tensor.dtype != before.dtype:
        return None
    whole = before.contiguous()
    return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())  # type: ignore[no-any-return]


class HostCopies(TorchFunctionMode):
    """Reads a card's tensors from their copies. As a mode, it repeats on the host what is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self.has_waited = False  # whether a mask has had no copy, so that the mode is worth its cost

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of any tensor. It waits for the card if they have no copy."""
        found = find(tensor)
        self.has_waited |= found is None
        return tensor.to(CPU) if found is None else found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        name = name_of(func).removeprefix("__").removesuffix("__")
        if (name in _CONVERTING or name in _COMPUTING) and isinstance(result, torch.Tensor):
            with torch._C.DisableTorchFunction():
                self._repeat(name, func, args, kwargs, result)
        return result

    def _repeat(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        is_small = result.ndim <= 3 and result.numel() <= _MOST_ELEMENTS
        if result.device.type == CPU or result.requires_grad or result._is_view() or not is_small or "out" in kwargs:
            return
        given = tensors_in(args[:1] if name in _CONVERTING else (args, kwargs))
        copies = [find(tensor) for tensor in given]
        if any(copy is None for copy in copies) or any(tensor is result for tensor in given):
            return
        remaining: Any = iter(copies)
        if name in _CONVERTING:
            note([next(remaining).to(result.dtype, copy=True)], [result])
        else:
            args, kwargs = map_tensors((args, kwargs), lambda _: next(remaining))
            note([func(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))], [result])
