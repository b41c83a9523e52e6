"""The script's calls that take all ranks, and making them work when only rank 0 makes them.

The ranks meet as such a call begins, at each barrier, and as the script ends. If rank 0 turns out to be at a call that
the others have passed by, as under `if rank == 0`, they do their part of it, and then go on from where they were.
"""

import atexit
import functools
import gc
import io
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from fastNLP.envs import FASTNLP_NO_SYNC

from fastnlp_ds import overrides
from fastnlp_ds.distributed import call_sites, collectives, consistency
from fastnlp_ds.distributed.consistency import Whereabouts
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.meetings import Meetings

_END = "the end of its script"
_LONGEST_STAY = timedelta(days=1)


@dataclass(frozen=True)
class Part:
    """What the other ranks do for a call: `function(their own copy of target, *arguments)`. The rest is pickled."""

    function: Callable[..., Any]
    target: object
    arguments: tuple[Any, ...] = ()


def same_call(method: Callable[..., Any], owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Part:
    """The part that is the same call of a method, on each rank's own `owner`."""
    named = {key: _for_other_ranks(value) for key, value in kwargs.items()}
    return Part(functools.partial(method, **named), owner, tuple(map(_for_other_ranks, args)))


def _for_other_ranks(argument: Any) -> Any:
    """Only rank 0 calls a `model_save_fn`, which may not be fit to pickle. Each rank fills a buffer of its own."""
    if isinstance(argument, io.IOBase):
        return io.BytesIO()
    return do_nothing if callable(argument) else argument


def do_nothing(*_: Any) -> None:
    """The part of a call for which the other ranks only have to wait."""


def _name(topic: str, number: int | None, site: call_sites.Site) -> str:
    return f"{topic} {number} {[line for *_, line in site]}"


class Calls:
    """A job's meetings in the script. `meet` holds one, and returns where each rank is if they are not all at one."""

    def __init__(
        self, job: Job, meetings: Meetings, meet: Callable[[str, Callable[[], Whereabouts]], list[Whereabouts]]
    ) -> None:
        self._job = job
        self._meetings = meetings
        self._meet = meet
        self._pid = os.getpid()
        self._numbers = weakref.WeakKeyDictionary[Any, int]()
        self._targets = weakref.WeakValueDictionary[int, Any]()
        self._counter = itertools.count()
        self._is_helping = self.has_script_ended = False
        self._kept: object = None
        if job.mesh.size > 1:
            atexit.register(self.stay_for_the_others)
            gc.callbacks.append(self._drop_if_asked)

    def register(self, target: object) -> None:
        """Number an object that all ranks have made, so that rank 0 can name it to the others."""
        if not collectives.alone() and target not in self._numbers:
            self._numbers[target] = number = next(self._counter)
            self._targets[number] = target

    def keep(self, target: object) -> None:
        """Keep one object from automatic collections, since rank 0 may need its engine after the script has dropped it.

        A `gc.collect()` frees it as ever.
        """
        self._kept = target if self._job.mesh.size > 1 else None

    def _drop_if_asked(self, phase: str, _: Any) -> None:
        is_automatic = gc.isenabled() and 0 < gc.get_threshold()[0] < gc.get_count()[0]
        if phase == "start" and not is_automatic:
            self._kept = None

    @contextmanager
    def entered(self, call: str, owner: object, part: Callable[[], Part | None] = lambda: None) -> Iterator[bool]:
        """Begin a call of `owner`'s. Yields whether other ranks have passed it by, and are doing their `part`."""
        if self._is_needless() or collectives.others_are_waiting():
            yield False
            return
        with overrides.variable(FASTNLP_NO_SYNC, "0") if collectives.alone() else nullcontext():  # `rank_zero_call`
            yield self._wait(call, owner, part)

    @contextmanager
    def on_all_ranks(self, call: str, owner: object, part: Part | None) -> Iterator[None]:
        """Begin a call that every rank must make. If only rank 0 has, the others do their `part`."""
        while True:
            with self.entered(call, owner, lambda: part) as others_are_coming:
                if not others_are_coming:
                    yield
                    return

    def wait_at(self, topic: str) -> None:
        """Wait until all ranks are at `topic`, which completes "A rank is at ...", and meanwhile help rank 0."""
        if not self._is_needless():
            self._wait(topic, None, None)

    def pass_by(self, topic: str) -> None:
        """As `wait_at`, for a rank that must not wait, and so cannot help."""
        if not self._is_needless():
            self._meetings.pass_by(_name(topic, None, ()))

    def _is_needless(self) -> bool:
        return self._job.mesh.size == 1 or self._job.supervisor.broken or Job.current() is not self._job

    def _wait(self, topic: str, owner: object, part: Callable[[], Part | None] | None) -> bool:
        stalls = self._job.supervisor.stalls
        number = None if owner is None else self._numbers.get(owner)
        assert stalls is not None
        site = call_sites.here() if part and not self._is_helping else ()

        def place() -> Whereabouts:
            own = part() if part and self._job.mesh.rank == 0 else None
            portable = own and (own.function, self._numbers.get(own.target), own.arguments)
            known = list(self._targets)
            return Whereabouts(
                topic, number, part is not None, portable, known, stalls.num_world_calls, call_sites.describe(site)
            )

        is_watched = part is not None or topic == _END
        while True:
            with overrides.attribute(stalls, "watches_others", is_watched):
                places = self._meet(_name(topic, number, site), place)
            if not places:
                return False
            function, target, arguments = places[0].part
            if places[self._job.mesh.rank].is_with(places[0]):
                return True
            self._help(function, self._targets[target], arguments)

    def _help(self, function: Callable[..., Any], target: object, arguments: tuple[Any, ...]) -> None:
        try:
            with overrides.attribute(self, "_is_helping", True):
                function(target, *arguments)
        except Exception as error:
            if not collectives.is_raised_on_all(error):  # or it is for the rank that made the call to handle
                raise

    def stay_for_the_others(self) -> None:
        """Wait until every rank's script has ended, since rank 0 may still need this one."""
        supervisor = self._job.supervisor
        stalls = self._job.supervisor.stalls
        if self.has_script_ended or os.getpid() != self._pid or supervisor.has_failed or self._is_needless():
            return
        if stalls is None or not stalls.is_current:
            return
        if isinstance(sys.exc_info()[1], Exception):  # the script is cleaning up after an error
            return
        self.has_script_ended = True
        stalls.stop_alerts()
        with suppress(Exception):  # a backend may not be able to change it
            dist.distributed_c10d._set_pg_timeout(_LONGEST_STAY, self._job.mesh.side)
        try:
            self._wait(_END, None, None)
        except consistency.WaitsElsewhere as error:
            supervisor.fail(f"Rank {self._job.mesh.rank}'s script has ended while rank {error.rank} waits for it.")
        except Exception as error:
            if not (isinstance(error, consistency.DifferentPlaces) or supervisor.is_peer_gone(error)):
                supervisor.fail(f"This rank could not do its part of a call that rank 0 made alone: {error!r}")
