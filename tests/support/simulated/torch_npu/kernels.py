"""Tensors on "npu" live in host memory, and every operator runs the CPU's kernel on aliases of that memory."""

import ctypes
import functools
import weakref

import torch
from torch.utils._pytree import tree_map

from . import npu

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_libraries = []


def on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def to_host(value):
    """A CPU tensor on the same memory."""
    if not on_npu(value):
        return value
    alias, storage = torch.empty(0, dtype=value.dtype, device="cpu"), value.untyped_storage()
    if not hasattr(storage, "host"):  # torch made it around memory of ours, as it does to save a tensor
        storage.host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), alias.device, storage.nbytes())
    return alias.set_(storage.host, value.storage_offset(), value.shape, value.stride())


@functools.cache
def _blank(index, dtype):
    """torch makes a Python backend's tensors on index 0 alone, but DLPack can name any index."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(pointer + 8)[:] = 12, index  # its device: kDLExtDev, and the index
    with torch.inference_mode(False):
        return torch._C._from_dlpack(capsule)


def _attach(tensor, host):
    memory, index = host.untyped_storage(), tensor.device.index
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    npu.count_bytes(index, memory.nbytes())
    weakref.finalize(storage, npu.count_bytes, index, -memory.nbytes())
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)


def to_card(value, index):
    if not isinstance(value, torch.Tensor):
        return value
    return _attach(aten.view.default.redispatch(_CPU_KERNEL, _blank(index, value.dtype), [1]), value)


def _run(op, *args, **kwargs):
    name, lent, indices = op._schema.name.removeprefix("aten::"), {}, set()

    def down(value):
        if isinstance(value, torch.device) and value.type == "npu":
            indices.add(npu.index_of(value))
            return torch.device("cpu")
        if on_npu(value):
            indices.add(value.device.index)
            alias = to_host(value)
            lent[id(alias)] = value, alias, (alias.data_ptr(), alias.shape)
            return alias
        if isinstance(value, torch.Tensor) and value.dim() and name not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found npu and cpu ({op})")
        return value

    host_args, host_kwargs = tree_map(down, (list(args), kwargs))
    if len(indices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found npu {sorted(indices)} ({op})")
    index = indices.pop() if indices else npu.current_device()
    for place, (value, declared) in enumerate(zip(host_args, op._schema.arguments, strict=False)):
        # On the way here a number that stood for a tensor was unwrapped, and out= operators take no number.
        if isinstance(value, int | float) and str(declared.type) == "Tensor" and "out" in op._overloadname:
            other = next(item for item in host_args if isinstance(item, torch.Tensor))
            host_args[place] = torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")

    if torch.Tag.nondeterministic_seeded in op.tags:
        saved = torch.get_rng_state()
        torch.set_rng_state(npu.get_rng_state(index))
        result = op(*host_args, **host_kwargs)
        npu.set_rng_state(torch.get_rng_state(), index)
        torch.set_rng_state(saved)
    else:
        result = op(*host_args, **host_kwargs)
    for tensor, alias, before in lent.values():
        if (alias.data_ptr(), alias.shape) != before:
            _attach(tensor, alias)
    return tree_map(lambda value: lent[id(value)][0] if id(value) in lent else to_card(value, index), result)


def _copy_from(source, target, non_blocking=False):
    to_host(target).copy_(to_host(source))
    return target


def _to_copy(tensor, **options):
    device = options.get("device") or tensor.device
    if options.get("device") is None and options.get("dtype") == torch.float64 != tensor.dtype:
        options["dtype"] = torch.float32  # as torch_npu does, unless a device is named too
    options |= {"device": torch.device("cpu"), "non_blocking": False, "pin_memory": None}
    copy = aten._to_copy.default(to_host(tensor), **options)
    return to_card(copy, npu.index_of(device)) if device.type == "npu" else copy.to(device)


def _convolution_backward(gradient, inputs, weight, *settings):
    return _run(aten.convolution_backward.default, gradient, inputs, weight, [len(weight)], *settings)


def _on_current_card(function):
    """torch would read "npu" as npu:0, since a Python backend cannot tell it the current device."""

    def indexed(value):
        return f"npu:{npu.current_device()}" if isinstance(value, str | torch.device) and str(value) == "npu" else value

    return lambda *args, **kwargs: function(*map(indexed, args), **{k: indexed(v) for k, v in kwargs.items()})


def install():
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, operators])
    everything.fallback(_run, "PrivateUse1")
    only_metadata = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default)
    sets = (aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor, aten.set_.source_Storage)
    for op in (*only_metadata, *sets, aten.view_as_real.default, aten.view_as_complex.default):
        operators.impl(op, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        operators.impl(op, functools.partial(_run, op), "PrivateUse1")
    operators.impl("convolution_overrideable", functools.partial(_run, aten.convolution.default), "PrivateUse1")
    operators.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    operators.impl("_copy_from", _copy_from, "PrivateUse1")
    operators.impl("_to_copy", _to_copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or Module.to would replace the parameters
        operators.impl("_has_compatible_shallow_copy_type", lambda one, other: True, key)
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.Tensor.to, torch.tensor, torch.as_tensor = map(
        _on_current_card, (torch.Tensor.to, torch.tensor, torch.as_tensor)
    )
    deepcopy = torch.Tensor.__deepcopy__  # which would ask a Python backend for an allocator
    torch.Tensor.__deepcopy__ = lambda t, memo: t.detach().clone() if on_npu(t) else deepcopy(t, memo)
    empty = torch.empty
    torch.empty = functools.wraps(empty)(lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
