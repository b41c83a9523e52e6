"""A process group for a device that gloo does not know."""

import functools

import torch.distributed as dist

_GLOO_NAMES = {
    **{name: name for name in ("allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "send", "recv")},
    **{name: name for name in ("alltoall_base", "_allgather_base", "_reduce_scatter_base")},
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}


class OverGloo(dist.ProcessGroup):
    """Hands every collective to `run`, which brings its tensors to the host and calls gloo's."""

    group_name = property(lambda self: self._name)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._store = dist.ProcessGroupGloo(store, rank, size, timeout), store

    def run(self, name, collective, *args, **kwargs):
        raise NotImplementedError

    def _call(self, name, *args, **kwargs):
        return self.run(name, getattr(self._gloo, _GLOO_NAMES[name]), *args, **kwargs)

    def _get_backend(self, device):
        return self

    def _set_group_name(self, name):
        self._name = name

    def barrier(self, opts=None):
        return self._gloo.barrier()


for _name in _GLOO_NAMES:
    setattr(OverGloo, _name, functools.partialmethod(OverGloo._call, _name))
