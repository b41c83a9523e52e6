"""Running the user's code as if this process were the only rank."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job


@contextmanager
def world_of_one(call: str) -> Iterator[None]:
    """A block in which the default group has only this rank. A call to all ranks in another group is an error.

    `call` names the block in that error.
    """
    job = Job.current()
    if job is None or dist.get_world_size() == 1:
        yield
        return
    world = dist.distributed_c10d._world
    group = _OneRank(0, 1)  # type: ignore[call-arg]
    with ExitStack() as stack:
        stack.enter_context(collectives.as_if_alone(call))
        stack.enter_context(overrides.attribute(job.supervisor.stalls, "_world", weakref.ref(group)))
        world.pg_map[group] = world.pg_map[dist.distributed_c10d._get_default_group()]  # for get_backend
        stack.callback(world.pg_map.pop, group)
        stack.callback(setattr, dist.GroupMember, "WORLD", dist.GroupMember.WORLD)
        dist.GroupMember.WORLD = group
        yield


class _Done(dist.Work):
    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class _OneRank(dist.ProcessGroup):
    """Needs no backend, and so takes tensors on any device."""

    def _keep(self, *_: Any, **__: Any) -> Any:
        return _Done()

    def _copy(self, *args: Any, **_: Any) -> Any:
        outputs, inputs = args[:2]
        with torch.no_grad():
            for output, given in zip(tree_leaves(outputs), tree_leaves(inputs), strict=True):
                output.copy_(given.reshape(output.shape))
        return _Done()

    allreduce = reduce = broadcast = barrier = _keep
    allgather = all_gather_single = _allgather_base = gather = scatter = _copy
    reduce_scatter = reduce_scatter_single = _reduce_scatter_base = _copy
    alltoall = all_to_all_single = alltoall_base = _copy
