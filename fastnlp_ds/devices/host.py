"""The memory and the cores of this rank's host."""

import contextlib
import os
import resource
import sys
from pathlib import Path

_MEMORY_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def free_host_bytes() -> int:
    """What is free on the host, or within this process's control group if that is less, as in containers and Slurm."""
    import psutil

    free = int(psutil.virtual_memory().available)
    lines = Path("/proc/self/cgroup").read_text().splitlines() if os.path.exists("/proc/self/cgroup") else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in _MEMORY_GROUPS:
            root, limit, used = _MEMORY_GROUPS[controllers]
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # no such group here, or its limit is "max"
                    counts = dict(line.split() for line in Path(f"{root}{group}/memory.stat").read_text().splitlines())
                    free = min(free, int(Path(f"{root}{group}/{limit}").read_text()) - int(counts[used]))
    return free


def left_by_ulimit() -> int:
    """What `ulimit -d` still lets this process take. Unlike the host's memory, it is not shared with other ranks."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit - int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024


def share_cores(local_world_size: int, *, overriding: bool = False) -> None:
    """Divide the host's cores among its ranks, unless OMP_NUM_THREADS is set and is not to be overridden."""
    import psutil
    import torch

    if overriding:
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(torch.get_num_threads(), cores // local_world_size))
    elif local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))
