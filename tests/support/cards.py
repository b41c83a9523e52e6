"""Changes to a rank's process that bring a test nearer to a host with several cards. Call them before it joins."""

import linecache
import os

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.accelerator import Accelerator

from .over_gloo import OverGloo


def share_cards(num_ranks):
    """Put more ranks on this host's cards than it has cards. They talk over gloo, as NCCL and HCCL would refuse."""
    found = accelerator.detect()
    kind, num_cards, backend = found.kind, found.num_cards(), "gloo"
    if kind not in dist.Backend.backend_capability[backend]:
        backend = ThroughHost.NAME
        ThroughHost._device_types = property(lambda self: [torch.device(kind)])
        dist.Backend.register_backend(backend, ThroughHost, devices=[kind])
    accelerator._BACKENDS[kind] = backend
    device = Accelerator.device
    Accelerator.device = lambda self, index: device(self, index % num_cards)
    Accelerator.num_cards = lambda self: num_ranks if self.kind == kind else 0


class ThroughHost(OverGloo):
    """Copies to the host and back on the current stream, so work on any other must have been waited for."""

    NAME = "gloo_through_host"

    def getBackendName(self):
        return self.NAME

    def run(self, name, collective, *args, **kwargs):
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().contiguous(), args)
        work = collective(*copies, **kwargs)
        work.wait()
        for output, values in zip(tree_leaves(args[0]), tree_leaves(copies[0]), strict=True):
            output.data.copy_(values)
        return work


def keep_deepspeeds_collectives():
    """Have CPU ranks reduce and gather with DeepSpeed's own code, as cards do."""
    from fastnlp_ds.zero.patches import cpu_collectives

    cpu_collectives.tune_process = cpu_collectives.tune_engine = lambda *_: None


def uses_deepspeeds_collectives(engine):
    from deepspeed.comm import comm
    from deepspeed.runtime.zero import stage3

    functions = [comm.cdb.all_gather_function, stage3.reduce_scatter_coalesced]
    functions += [getattr(engine.optimizer, name, len) for name in ("allreduce_and_scatter", "flatten")]
    return not any((function.__module__ or "").startswith("fastnlp_ds") for function in functions)


def join():
    found = accelerator.detect()
    device = found.device(int(os.environ["RANK"]))
    found.activate(device, 60)
    dist.init_process_group(found.backend)
    return device


def bounds_memory(place):
    """Stage 3 lets the host run two fetches or two buckets ahead of the card, and waits for the event before those."""
    path, line = place.rsplit(":", 1)
    return "_events.popleft().synchronize()" in linecache.getline(path, int(line))
