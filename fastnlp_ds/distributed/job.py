"""The state that lasts from the moment a process joins its ranks until it ends."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
import torch.distributed as dist

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.distributed.failure.supervisor import Supervisor
from fastnlp_ds.distributed.launch.placement import Placement
from fastnlp_ds.distributed.mesh import Mesh

if TYPE_CHECKING:
    from fastnlp_ds.distributed.calls import Calls
    from fastnlp_ds.distributed.meetings import Meetings

MIN_CONNECT_SECONDS = 20.0


class UserCodeAccess(Protocol):
    """What lower layers need of `training.full_tensors.user_code.Access`."""

    in_user_code: bool
    meetings: "Meetings"
    calls: "Calls"

    def keep_edits_of(self, source: int, parameters: Iterable[torch.Tensor]) -> None: ...


@dataclass(kw_only=True, eq=False)
class Job:
    """This rank's view of the running job. A process has at most one, which `launch.join` makes."""

    placement: Placement
    local_rank: int
    mesh: Mesh
    supervisor: Supervisor
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)  # the same on all ranks, for store keys
    access: UserCodeAccess | None = None  # from the first engine on
    latest: ClassVar["Job | None"] = None

    @classmethod
    def current(cls) -> "Job | None":
        """The job, unless none has started or its process group has been destroyed."""
        return cls.latest if dist.is_initialized() else None

    def set_access(self, access: UserCodeAccess) -> None:
        """Take the record of whose code is running, which the first engine brings."""
        self.access = access

    @property
    def accelerator(self) -> Accelerator:
        """The kind of its devices."""
        return self.placement.accelerator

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
