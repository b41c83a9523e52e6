"""What torch_npu changes in torch as it is imported. Where its releases from 2.9 to 2.14 differ, this is the strictest.

Its replacements are Python functions of its own modules, so a test of a function's home or identity fails on them.
Left out are those that need a switch, such as private memory formats, and those of DataParallel, FSDP and DLPack.
"""

import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from . import npu
from .kernels import on_npu

_lstm, _sync_batch_norm = nn.LSTM.forward, nn.SyncBatchNorm.forward
_load, _save, _gather = torch.load, torch.save, dist.gather
_start_workers = _MultiProcessingDataLoaderIter.__init__


def lstm_forward(self, input1, hx=None):
    """Until 2.12. Its input has another name, and it does not look whether a weight has been replaced."""
    with mock.patch.object(self, "_update_flat_weights", lambda: None):
        return _lstm(self, input1, hx)


def sync_batch_norm_forward(self, input1):
    """In 2.9."""
    return _sync_batch_norm(self, input1)


def to(self, *args, **kwargs):
    """Each tensor is converted by a function of this module, and not of torch's."""
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    return self._apply(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking))


def tensor_type(self, dtype=None, non_blocking=False):
    return self.type_raw(dtype, non_blocking)


def load(f, map_location=None, pickle_module=None, *, mmap=None, **options):
    """In 2.9.0."""
    if mmap and not isinstance(f, str):
        raise TypeError("f must be a string filename in order to use mmap argument")
    return _load(f, map_location, pickle_module, mmap=mmap, **options)


def save(obj, f, *args, _use_new_zipfile_serialization=True, **options):
    """In 2.9, which writes a zip file whatever it is asked for."""
    return _save(obj, f, *args, **options)


def gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
    """HCCL has no gather, so all ranks get all. The ranks of a group cannot be named by `group_dst`."""
    if not on_npu(tensor):
        return _gather(tensor, gather_list, dst, group, async_op)
    warnings.warn("HCCL has no gather. It runs as an all-gather.", stacklevel=2)
    outputs = gather_list or [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    return dist.all_gather(outputs, tensor, group, async_op)


def start_workers(self, loader):
    """A DataLoader waits for the card before it starts its workers."""
    if os.environ.get("ASCEND_RT_VISIBLE_DEVICES") != "":
        npu.synchronize()
    _start_workers(self, loader)


def install():
    nn.LSTM.forward, nn.SyncBatchNorm.forward, nn.Module.to = lstm_forward, sync_batch_norm_forward, to
    torch.Tensor.type_raw, torch.Tensor.type = torch.Tensor.type, tensor_type
    torch.load, torch.save, dist.gather = load, save, gather
    _MultiProcessingDataLoaderIter.__init__ = start_workers
