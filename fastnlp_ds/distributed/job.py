"""The state that lasts from the moment a process joins its ranks until it ends."""

import itertools
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.distributed.mesh import Mesh
from fastnlp_ds.distributed.placement import Placement
from fastnlp_ds.distributed.supervisor import Supervisor

MIN_CONNECT_SECONDS = 20.0


@dataclass(kw_only=True)
class Job:
    """This rank's view of the running job. A process has at most one, which `launch.join` makes."""

    placement: Placement
    local_rank: int
    mesh: Mesh
    supervisor: Supervisor
    runtimes: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)  # the same on all ranks, for store keys
    in_sharded_init: bool = False
    background: Any = None  # the checkpoint layer's Background
    breaks: Any = None  # the evaluation layer's Breaks, while a PreemptionCallback listens
    access: Any = None  # the training layer's Access, from the first engine on
    built_under: Any = field(default_factory=WeakIdKeyDictionary)  # the options of sharded_init, by parameter
    latest: ClassVar["Job | None"] = None

    @classmethod
    def current(cls) -> "Job | None":
        """The job, unless none has started or its process group has been destroyed."""
        return cls.latest if dist.is_initialized() else None

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.placement.devices[self.local_rank]

    @property
    def group_timeout(self) -> timedelta:
        """The timeout for a new process group, which must also cover its connecting."""
        return timedelta(seconds=max(self.supervisor.timeout, MIN_CONNECT_SECONDS))


def in_user_code() -> bool:
    """Whether a callback or another function of the user's is running, and not a driver's method within it."""
    return bool(Job.latest and Job.latest.access and Job.latest.access.in_user_code)
