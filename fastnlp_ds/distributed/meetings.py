"""Letting one rank ask for something that takes all ranks, while the others are anywhere in the user's code.

Once the user's code has run, a meeting is due: before its next collective, each rank waits for the others and serves
their requests. Code that asks for nothing costs one all-reduce of a few integers.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from fastNLP.envs import FASTNLP_NO_SYNC

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.consistency import Whereabouts
from fastnlp_ds.distributed.job import Job

FAILED = "an exception"
_BLOCKED_SECONDS = 8
_ABSENT = 2**62  # in a message's last place
_FROM_DRIVER = "_raised_in_driver"


def mark_as_drivers(error: BaseException) -> None:
    """Note that an error comes from work in which the other ranks may still be, so that they will attend no meeting."""
    vars(error)[_FROM_DRIVER] = True


def is_drivers(error: BaseException) -> bool:
    """Whether an error has that mark."""
    return _FROM_DRIVER in vars(error)


def _can_help_rank_zero(places: list[Whereabouts]) -> bool:
    """Whether all ranks are at one moment of the script, and still have the object that rank 0 needs them for."""
    first = places[0]
    return bool(first.part) and all(p.moment == first.moment and first.part[1] in (p.targets or ()) for p in places)


class Meetings:
    """A job's meetings. A request is a positive integer, and `answer` is run with it on all ranks.

    :param before_collective: is called when a meeting is due and all ranks are about to exchange something.
    """

    def __init__(self, job: Job, answer: Callable[[int], Any], before_collective: Callable[[], None]) -> None:
        self._job = job
        self._answer = answer
        self._before_collective = before_collective
        self.due = False
        self.seconds = 0.0  # that this rank has waited in them
        self._thread = threading.get_ident()
        self._busy = False
        self._num_rounds = 0
        self._seconds_away: int | None = None  # since a call among only some ranks, if no meeting has followed
        self._key = f"blocked/{next(job.numbers)}"
        if job.mesh.size > 1:
            job.supervisor.every_second(self._publish_if_blocked)

    def set_due(self, due: bool) -> None:
        """Say whether the ranks must meet before their next collective, as they must once user code has run."""
        self.due = due

    @contextmanager
    def in_session(self) -> Iterator[None]:
        """A block of the meeting's own work: on plain tensors, and with collectives even under `rank_zero_call`."""
        busy = self._busy
        self._busy = True
        muted = os.environ.pop(FASTNLP_NO_SYNC, None)
        try:
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException as error:
            mark_as_drivers(error)
            raise
        finally:
            self._busy = busy
            os.environ.update({} if muted is None else {FASTNLP_NO_SYNC: muted})

    def ask(self, request: int) -> Any:
        """The answer to a request, once the others are there to serve it."""
        if self._job.mesh.size > 1 and (self._job.supervisor.broken or threading.get_ident() != self._thread):
            cause = "another rank has failed" if self._job.supervisor.broken else "this is not the Trainer's thread"
            raise RuntimeError(f"This weight or gradient lies on all ranks, and cannot be gathered: {cause}.")
        with self.in_session():
            while True:
                served, *_ = self._round([request])
                answer = self._answer(served)
                if served == request:
                    return answer

    def attend(
        self, topic: str, *flags: bool, place: Callable[[], Whereabouts] | None = None
    ) -> tuple[list[bool], list[Whereabouts]]:
        """Serve requests until all ranks have come, and return which of a few flags any rank has set.

        All must be at `topic`, unless they can help rank 0 with a call. Then each one's `place` is returned too.
        """
        digest = consistency.digest(topic)
        places = []
        with self.in_session():
            while (found := self._round([0, digest, -digest, *flags], place))[0]:
                self._answer(found[0])
            if place and found[1] != -found[2] and found[-1] == _ABSENT:
                raise consistency.not_on_every_rank(place().topic, "another has begun an asynchronous barrier")
            if found[1] != -found[2]:
                places = collectives.gather(place() if place else Whereabouts(topic))
            if place and all(each.is_with(places[0]) for each in places):
                places = []
            if places and not _can_help_rank_zero(places):
                self.due = False
                if topic != FAILED and any(each.topic == FAILED for each in places):
                    collectives.barrier()  # which fails once that rank has ended, so that the blame is its own
                raise consistency.at_different_places(places)
        return list(map(bool, found[3 : 3 + len(flags)])), places

    def pass_by(self, topic: str) -> None:
        """Tell ranks that may be waiting at `topic` that this one has been there, without waiting for them."""
        digest = consistency.digest(topic)
        message = [0, digest, -digest] + [0] * (consistency.MESSAGE_LENGTH - 4) + [_ABSENT]
        with self.in_session():
            tensor = torch.tensor(message, dtype=torch.int64, device=CPU)
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._job.mesh.side, async_op=True)
        self._num_rounds += 1

    def _round(self, message: list[int], place: Callable[[], Whereabouts] | None = None) -> list[int]:
        message = message + [0] * (consistency.MESSAGE_LENGTH - len(message))
        self._seconds_away = None
        if self._job.mesh.size == 1:
            return message
        began = time.perf_counter()
        tensor = torch.tensor(message, dtype=torch.int64, device=CPU)
        work: Any = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._job.mesh.side, async_op=True)
        while message[0] and not work.is_completed():
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
            if not work.is_completed() and self._job.supervisor.store.check([f"{self._key}/{self._num_rounds}"]):
                raise RuntimeError(
                    "This rank reads a weight or gradient that lies on all ranks, while another waits in a "
                    "torch.distributed call among only some of them, and cannot serve it. Read it before that call, "
                    "with trainer.driver.barrier() in between."
                )
        stalls = self._job.supervisor.stalls
        while place and stalls and stalls.watches_others and not work.is_completed():
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=0.5))
            if not work.is_completed() and (rank := stalls.waiting_elsewhere) is not None:
                raise consistency.WaitsElsewhere(place().topic, rank)
        work.wait()
        self._num_rounds += 1
        self.seconds += time.perf_counter() - began
        return tensor.tolist()

    def _publish_if_blocked(self) -> None:
        if (away := self._seconds_away) is not None:
            self._seconds_away = away + 1
        if self.due and not self._busy and (away == _BLOCKED_SECONDS or self._is_blocked_in_torch()):
            self._job.supervisor.store.set(f"{self._key}/{self._num_rounds}", "")

    def _is_blocked_in_torch(self) -> bool:
        """Whether this rank has long been in a call that is no group's method, such as `new_group`."""
        frame = sys._current_frames().get(self._thread)
        stalls = self._job.supervisor.stalls
        is_in_torch = frame is not None and frame.f_globals is vars(dist.distributed_c10d)
        return is_in_torch and stalls is not None and stalls.seconds_idle >= _BLOCKED_SECONDS

    @property
    def can_meet(self) -> bool:
        """Whether this is the script's thread, and it is in no meeting."""
        return not self._busy and threading.get_ident() == self._thread

    def before_call(self, *, among_all: bool) -> None:
        """Hold a meeting that is due before a process group's call, if all ranks will make it."""
        if not (self.due and self.can_meet):
            return
        if among_all:
            self._before_collective()
        else:
            self._seconds_away = 0
