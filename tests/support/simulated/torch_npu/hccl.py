"""The "hccl" backend: gloo underneath, behind HCCL's rules."""

import functools
import socket

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from . import npu
from .kernels import on_npu, to_host

COMMUNICATORS = {}
_REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_WIDENED = {torch.bool, torch.uint8}
_GLOO_NAMES = {
    **{name: name for name in ("allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "send", "recv")},
    **{name: name for name in ("alltoall_base", "_allgather_base", "_reduce_scatter_base")},
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}


class Hccl(dist.ProcessGroup):
    _device_types = property(lambda self: [torch.device("npu")])
    used = False
    group_name = property(lambda self: self._name)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._store = dist.ProcessGroupGloo(store, rank, size, timeout), store

    @functools.cached_property
    def _card(self):
        """The communicator is made at the first collective, on the device that is current then."""
        self._store.set(f"card{self.rank()}", f"{socket.gethostname()} {npu.physical_cards()[npu.current_device()]}")
        if len({self._store.get(f"card{other}") for other in range(self.size())}) < self.size():
            raise RuntimeError("HCCL error: two ranks use the same device")
        return npu.current_device()

    def _get_backend(self, device):
        return self

    def get_hccl_comm_name(self, rank, *, init_comm=True):
        assert rank == dist.get_rank(), "the global rank is wanted"
        COMMUNICATORS[f"group_name_{self._name}"] = self
        return f"group_name_{self._name}"

    def getBackendName(self):
        return "hccl"

    def _set_group_name(self, name):
        self._name = name

    def barrier(self, opts=None):
        return self._gloo.barrier()

    def _checked(self, name, *args, **kwargs):
        self.used = True
        for tensor in (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
            if not on_npu(tensor):
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type} ({name})")
            if tensor.device.index != self._card:
                raise RuntimeError(f"HCCL {name}: a tensor on {tensor.device}, in a group on npu:{self._card}")
            if not tensor.is_contiguous() and "all_to_all" in name.replace("alltoall", "all_to_all"):
                raise RuntimeError(f"HCCL {name}: tensors must be contiguous")
            allowed = _REDUCIBLE | (set() if "scatter" in name else _WIDENED)
            if tensor.is_complex() or ("reduce" in name and tensor.dtype not in allowed):
                raise RuntimeError(f"HCCL {name}: unsupported data type {tensor.dtype}")
        work = getattr(self._gloo, _GLOO_NAMES[name])(*tree_map(to_host, args), **kwargs)
        work.wait()
        return work


def install():
    for name in _GLOO_NAMES:
        setattr(Hccl, name, lambda self, *args, name=name, **kwargs: self._checked(name, *args, **kwargs))
    dist.Backend.register_backend("hccl", Hccl, devices=["npu"])
