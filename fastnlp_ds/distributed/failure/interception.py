"""Seeing every call to a process group, to count it and to hold a meeting that is due before it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.failure.stalls import Stalls
from fastnlp_ds.distributed.job import Job, UserCodeAccess

_BARRIER = "torch.distributed.barrier()"
_PAIRWISE = ("send", "recv", "recv_anysource")
_COLLECTIVES = ("allreduce", "allgather", "all_gather", "_allgather", "alltoall", "all_to_all", "barrier", "broadcast")
_CALLS = (*_COLLECTIVES, "gather", "reduce", "_reduce_scatter", "scatter", *_PAIRWISE)
_watchers: list[Callable[[], None]] = []


@contextmanager
def watching(watcher: Callable[[], None]) -> Iterator[None]:
    """Call `watcher` before each call to a process group in a block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def install() -> None:
    """Wrap the groups' methods, which torch.distributed's functions call however they were imported."""
    for kind in type(dist.group.WORLD).__mro__:  # a backend that is written in Python overrides them
        _wrap_methods(kind)


@functools.cache
def _wrap_methods(kind: Any) -> None:
    for name in [name for name in vars(kind) if name.startswith(_CALLS)]:
        setattr(kind, name, _intercepted(name, getattr(kind, name)))
    if "shutdown" in vars(kind):
        kind.shutdown = _with_last_meeting(kind.shutdown)


def _intercepted(name: str, method: Any) -> Any:
    def run(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (job := Job.latest) is None or (stalls := job.supervisor.stalls) is None or not stalls.is_current:
            return method(group, *args, **kwargs)
        for watcher in _watchers:
            watcher()
        if job.access:
            _before_call(job, job.access, name, group, args, kwargs)
        stalls.counts[key := _key(name, group, args, stalls)] += 1  # before, as a group's first call may block
        if name not in _PAIRWISE:
            stalls.last_calls[key] = name
        try:
            return method(group, *args, **kwargs)
        except Exception:
            stalls.counts[key] -= 1
            stalls.last_calls.pop(key, None)
            raise

    return run


def _before_call(
    job: Job, access: UserCodeAccess, name: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    meetings = access.meetings
    among_all = name not in _PAIRWISE and group.size() == job.mesh.size
    if among_all and meetings.can_meet and (call := collectives.others_are_waiting()):
        raise RuntimeError(
            f"{call} runs on one rank only, so the torch.distributed call within it would wait for ever. Take that "
            f"out, or do this work on every rank."
        )
    # A group of the user's own may have a longer timeout than the meetings have.
    if name != "barrier" or group is not dist.group.WORLD or not meetings.can_meet:
        meetings.before_call(among_all=among_all)
    elif any(getattr(options, "asyncOp", False) for options in (*args, *kwargs.values())) and not meetings.due:
        access.calls.pass_by(_BARRIER)
    else:
        access.calls.wait_at(_BARRIER)


def _with_last_meeting(shutdown: Any) -> Any:
    """`destroy_process_group` ends a rank's part in the job, as the end of its script does."""

    def run(group: Any) -> Any:
        if (job := Job.latest) and job.access and any(group is own for own in job.mesh.groups()):
            job.access.calls.stay_for_the_others()
        return shutdown(group)

    return run


def _key(name: str, group: Any, args: tuple[Any, ...], stalls: Stalls) -> str:
    """A name for the calls that this one must be matched among. It is the same on all ranks that take part."""
    world = dist.distributed_c10d._world
    key = world.pg_names.get(group, "")
    ranks = world.pg_group_ranks.get(group, {})
    if name in _PAIRWISE:
        is_known = key and name != "recv_anysource" and len(args) > 1
        pair = [group.rank(), args[1]][:: 1 if name == "send" else -1] if is_known else []
        key = f"{key} {pair}"
        if key not in stalls.members:  # only a receiver waits: a send may meet a receive from any source
            stalls.members[key] = [rank for rank, own in ranks.items() if name == "recv" and own in pair]
    stalls.members.setdefault(key, ranks)
    return str(key)
