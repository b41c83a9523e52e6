"""Tensors on "npu" live in host memory, and every operator runs the CPU's kernel on aliases of that memory."""

import ctypes
import functools
import warnings
import weakref

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map

from . import npu, streams

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_READ_BY_HOST = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim")
_READ_BY_HOST += ("unique_consecutive", "repeat_interleave")  # for a value, or for the size of the result
_libraries = []


def on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def to_host(value):
    """A CPU tensor on the same memory."""
    if not on_npu(value):
        return value
    streams.settle()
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


def _makes_host_wait(op, name, args, kwargs):
    if name.startswith(("_fused_adam", "_fused_sgd", "_fused_adagrad")) and op is not aten._fused_adamw_.default:
        warnings.warn(f"'{op}' is not supported on the NPU backend and will fall back to run on the CPU.", stacklevel=1)
        return True
    if name in _TAKE_HOST_INDICES:  # to read by a mask, torch has called nonzero already
        given = [index for index in args[1] if index is not None]
        return any(not on_npu(index) or (index.dtype == torch.bool and name != "index") for index in given)
    return name in _READ_BY_HOST and kwargs.get("output_size") is None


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

    if _makes_host_wait(op, name, args, kwargs):
        streams.current_stream().synchronize()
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


def _convolution_backward(gradient, inputs, weight, *settings):
    return _run(aten.convolution_backward.default, gradient, inputs, weight, [len(weight)], *settings)


def _addmm_widely(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """The CPU has no kernel for it."""
    assert left.dtype == right.dtype in (torch.float16, torch.bfloat16) and out_dtype == out.dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)
    keep, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, keep, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new + keep * (state - new), inputs


def _load_storage(storage, location):
    """torch.load would ask a Python backend for an allocator."""
    if location.startswith("npu"):
        values = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return to_card(values, npu.index_of(torch.device(location))).untyped_storage()


def _autocast(op, dtype, *args, **kwargs):
    """Runs an operator in `dtype`, or else in the type that autocast was given."""
    dtype = dtype or torch.get_autocast_dtype("npu")
    with torch.autocast("npu", enabled=False):
        return op(
            *(value.to(dtype) if on_npu(value) and value.is_floating_point() else value for value in args), **kwargs
        )


def _on_current_card(function):
    """torch would read "npu" as npu:0, since a Python backend cannot tell it the current device."""

    def indexed(value):
        return f"npu:{npu.current_device()}" if isinstance(value, str | torch.device) and str(value) == "npu" else value

    @functools.wraps(function)
    def run(*args, **kwargs):
        return function(*map(indexed, args), **{k: indexed(v) for k, v in kwargs.items()})

    return run


def install():
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, operators])
    everything.fallback(_run, "PrivateUse1")
    only_metadata = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default)
    sets = (aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor, aten.set_.source_Storage)
    for op in (*only_metadata, *sets, aten.view_as_real.default, aten.view_as_complex.default):
        operators.impl(op, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.mse_loss.default, aten._fused_adamw_.default):
        operators.impl(op, functools.partial(_run, op), "PrivateUse1")
    operators.impl(aten.addmm.dtype_out, _addmm_widely, "PrivateUse1")
    operators.impl("convolution_overrideable", functools.partial(_run, aten.convolution.default), "PrivateUse1")
    operators.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or Module.to would replace the parameters
        operators.impl("_has_compatible_shallow_copy_type", lambda one, other: True, key)
        operators.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        operators.impl("_thnn_fused_gru_cell", _gru_cell, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products = aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.scaled_dot_product_attention
    for op in (product.default for product in products):
        operators.impl(op, functools.partial(_autocast, op, None), "AutocastPrivateUse1")
    for op in (aten.layer_norm.default, aten.log_softmax.int, aten.cross_entropy_loss.default):
        operators.impl(op, functools.partial(_autocast, op, torch.float32), "AutocastPrivateUse1")
    torch.serialization.register_package(0, lambda storage: None, _load_storage)
    _device_constructors()  # it keeps what it finds, and `with torch.device(...)` must know the unwrapped functions
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.to, torch.tensor, torch.as_tensor = map(
        _on_current_card, (torch.Tensor.to, torch.tensor, torch.as_tensor)
    )
    deepcopy = torch.Tensor.__deepcopy__  # which would ask a Python backend for an allocator
    torch.Tensor.__deepcopy__ = lambda t, memo: t.detach().clone() if on_npu(t) else deepcopy(t, memo)
