"""The "hccl" backend: gloo underneath, behind HCCL's rules. A collective returns at once, and has its own stream."""

import functools
import os
import socket
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.over_gloo import OverGloo

from . import npu, streams
from .kernels import on_npu, to_host

COMMUNICATORS = {}
_REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_WIDENED = {torch.bool, torch.uint8}


class _Work(dist.Work):
    """To wait for it holds up the current stream, and not the host."""

    def __init__(self, event, outputs):
        super().__init__()
        self._event, self._outputs = event, outputs

    def wait(self, timeout=None):
        self._event.wait()
        return True

    def is_completed(self):
        return self._event.query()

    def get_future(self):
        self.wait()
        (future := torch.futures.Future()).set_result(self._outputs)
        return future


def _is_only_read(name, rank, options):
    is_root = rank == getattr(options, "rootRank", None)
    return name == "send" or (name == "broadcast" and is_root) or (name == "reduce" and not is_root)


class Hccl(OverGloo):
    _device_types = property(lambda self: [torch.device("npu")])
    used = False

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self._stream = streams.Stream()
        if int(os.environ.get("HCCL_EXEC_TIMEOUT", 0)) >= timeout.total_seconds() != 1800:  # it adapts the default
            warnings.warn("The watchdog timeout is less than or equal to HCCL execution timeout!", stacklevel=1)

    @functools.cached_property
    def _card(self):
        """The communicator is made at the first collective, on the device that is current then."""
        self._store.set(f"card{self.rank()}", f"{socket.gethostname()} {npu.physical_cards()[npu.current_device()]}")
        if len({self._store.get(f"card{other}") for other in range(self.size())}) < self.size():
            raise RuntimeError("HCCL error: two ranks use the same device")
        return npu.current_device()

    def get_hccl_comm_name(self, rank, *, init_comm=True):
        assert rank == dist.get_rank(), "the global rank is wanted"
        COMMUNICATORS[f"group_name_{self._name}"] = self
        return f"group_name_{self._name}"

    def getBackendName(self):
        return "hccl"

    def run(self, name, collective, *args, **kwargs):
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
        copies = tree_map_only(torch.Tensor, lambda tensor: to_host(tensor).clone(), args)
        work = collective(*copies, **kwargs)
        only_read = _is_only_read(name, self.rank(), kwargs.get("opts", args[-1]))
        outputs, values = ([] if only_read else tree_leaves(each[0]) for each in (args, copies))
        targets = list(map(to_host, outputs))
        self._stream.wait_stream(streams.current_stream())
        self._stream.begin(targets, values, work.wait)
        return _Work(self._stream.record_event(), outputs)

    def barrier(self, opts=None):
        streams.current_stream().wait_stream(self._stream)
        streams.current_stream().synchronize()
        return super().barrier(opts)

    def shutdown(self):
        self._stream.synchronize()


def install():
    dist.Backend.register_backend("hccl", Hccl, devices=["npu"])
