"""Copies between the host and a card, and pinned memory.

`COPIED` counts the bytes that went "up" to a card and "down" from one. `PINNED` lists the pinned blocks that are
alive, each as large as torch's allocator makes it.
"""

import functools
import weakref
from collections import Counter

import torch

from . import npu, streams
from .kernels import aten, on_npu, to_card, to_host

COPIED, PINNED = Counter(), []
_libraries = []


def _is_pinned(tensor, device=None):
    return not on_npu(tensor) and hasattr(tensor.untyped_storage(), "is_locked")


def _pinned(tensor):
    storage = tensor.untyped_storage()
    storage.is_locked = True
    PINNED.append(size := 1 << (storage.nbytes() - 1).bit_length())
    weakref.finalize(storage, PINNED.remove, size)
    return tensor


def _alias(host):
    alias = torch.empty(0, dtype=host.dtype, device="cpu")
    return alias.set_(host.untyped_storage(), host.storage_offset(), host.shape, host.stride())


def _copy_from(source, target, non_blocking=False):
    stream, (down, up) = streams.current_stream(), (not on_npu(tensor) for tensor in (target, source))
    if not (down or up) or not target.numel():
        to_host(target).copy_(to_host(source))
        return target
    COPIED["down" if down else "up"] += (target if down else source).nbytes
    is_pinned = _is_pinned(target if down else source)
    if not non_blocking or (down and not is_pinned):
        stream.synchronize()
        to_host(target).copy_(to_host(source))
        return target
    if not is_pinned:  # an NPU waits here and a GPU does not, so it costs a wait and completes nothing
        streams.count_wait()
    values = to_host(source).clone() if down else streams.as_the_stream_sees(source.detach())
    stream.begin([_alias(to_host(target))], [values], to_host=down)
    return target


def _to_copy(tensor, non_blocking=False, pin_memory=None, **options):
    device = options.get("device") or tensor.device
    if options.get("device") is None and options.get("dtype") == torch.float64 != tensor.dtype:
        options["dtype"] = torch.float32  # as torch_npu does, unless a device is named too
    copy = aten._to_copy.default(to_host(tensor), **options | {"device": torch.device("cpu")})
    if device.type not in ("cpu", "npu"):
        return copy.to(device)
    if device.type == "cpu":
        return _copy_from(tensor, _pinned(copy) if non_blocking else copy, non_blocking)
    copy = to_card(copy, npu.index_of(device))
    return copy if on_npu(tensor) else _copy_from(tensor, copy, non_blocking)


def install():
    _libraries.append(operators := torch.library.Library("aten", "IMPL"))
    operators.impl("_copy_from", _copy_from, "PrivateUse1")
    operators.impl("_to_copy", _to_copy, "PrivateUse1")
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor if _is_pinned(tensor) else _pinned(tensor.clone())
    empty = torch.empty

    @functools.wraps(empty)
    def empty_and_pinned(*args, pin_memory=False, **kwargs):
        return _pinned(empty(*args, **kwargs)) if pin_memory else empty(*args, **kwargs)

    torch.empty = empty_and_pinned
