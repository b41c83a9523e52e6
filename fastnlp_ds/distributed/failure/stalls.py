"""Finding the rank that the others wait for.

NCCL and HCCL return from a collective at once, and the host waits in some later call, so a rank's own stack does not
show that it waits. Each rank counts its calls instead. One that has made fewer in some group is holding the others up.
"""

import contextlib
import json
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from fastnlp_ds import messages

_LONG_WAIT_SECONDS = 180
_SILENT_SECONDS = 30  # far more than hosts' clocks differ by
_LOOKS_TO_BE_SURE = 3
_LEFT = "left"


class Stalls:
    """Compares this rank's progress with the others'. A rank that is making calls seldom writes to the store."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store: Any = store.clone()  # type: ignore[attr-defined]  # the main thread may be blocked in its own
        self._rank = rank
        self._size = size
        self._world = weakref.ref(dist.group.WORLD)
        self._stack_shows_waits = dist.get_backend() == "gloo"
        self.counts: Counter[str] = Counter()
        self.last_calls: dict[str, str] = {}
        self.members: dict[str, Iterable[int]] = {}  # for each count, the ranks that must reach it
        self.seconds_idle = 0
        self._seconds = 0
        self.has_store = True
        self._is_quiet = False
        self.watches_others = False  # whether to keep `waiting_elsewhere` up to date
        self._ahead: list[tuple[int, dict[str, int]]] = []  # at the last looks: a rank, and this one's counts then
        self._a_second_ago: dict[str, int] = {}
        self._left: dict[int, dict[str, int]] = {}  # the last counts of the ranks whose script has ended

    def stop_alerts(self) -> None:
        """Take long waits from now on for no cause for an alert."""
        self._is_quiet = True

    @property
    def is_current(self) -> bool:
        """Whether the default group is still this job's. A later one reuses the groups' names, among any ranks."""
        return self._world() is dist.group.WORLD

    @property
    def num_world_calls(self) -> int:
        """How many collectives this rank has begun in the default group."""
        return self.counts[dist.distributed_c10d._world.pg_names.get(dist.group.WORLD, "")]  # type: ignore[arg-type]

    @property
    def waiting_elsewhere(self) -> int | None:
        """A rank that has for some seconds been in an exchange which needs this one, and which this has not begun."""
        ahead = list(self._ahead)
        counts = dict(self.counts)
        is_certain = len(ahead) >= _LOOKS_TO_BE_SURE and all(each == (ahead[0][0], counts) for each in ahead)
        return ahead[0][0] if is_certain else None

    def look(self, timeout: float) -> None:
        """Call it once a second. After a long wait, one rank says who is behind, and where."""
        counts = dict(self.counts)
        before = self._a_second_ago
        self._a_second_ago = counts
        self.seconds_idle = self.seconds_idle + 1 if counts == before else 0
        self._seconds += 1
        if self.has_store and (self.seconds_idle or self._seconds % max(_SILENT_SECONDS // 3, 1) == 0):
            with self._using_store():
                pairs = {key: list(self.members[key]) for key in counts if key not in self.last_calls}
                place = [time.time(), counts, dict(self.last_calls), _main_stack(), pairs]
                self._store.set(f"place/{self._rank}", json.dumps(place))
                self._read_departures()
                rank = self._find_one_ahead(counts) if self.watches_others and self.seconds_idle else None
                self._ahead = [] if rank is None else [*self._ahead, (rank, counts)][-_LOOKS_TO_BE_SURE:]
                period = max(min(_LONG_WAIT_SECONDS, int(timeout / 2)), 3)
                if self.seconds_idle and self.seconds_idle % period == 0 and not self._is_quiet:
                    self._report_late_ranks(timeout)

    def _find_one_ahead(self, own: dict[str, int]) -> int | None:
        """Rank 0 looks at all others, and they look at it."""
        others = [0] if self._rank else range(1, self._size)
        for rank in others:
            if self._store.check([f"place/{rank}"]):
                _, counts, _, stack, pairs = json.loads(self._store.get(f"place/{rank}"))
                members = self.members | pairs
                is_waiting = not self._stack_shows_waits or ".wait(" in stack.rstrip().rpartition("\n")[2]
                ahead_in = [key for key, count in counts.items() if count > own.get(key, 0)]
                if is_waiting and any(self._rank in members.get(key, ()) for key in ahead_in):
                    return rank
        return None

    def awaited_in_vain(self) -> list[int]:
        """The ranks that have ended without a call that this rank has made."""
        gone = [rank for rank, counts in self._left.items() if self._is_behind(rank, counts)]
        if gone and self._stack_shows_waits and ".wait(" not in _main_stack(limit=1):
            return []  # gloo lets a script leave an asynchronous call unanswered
        return gone

    def leave(self, linger_seconds: float) -> None:
        """Tell the others that this rank makes no more calls, and give them time to read it."""
        deadline = time.monotonic() + linger_seconds
        if self.has_store:
            with self._using_store():
                self._store.append(_LEFT, json.dumps([self._rank, self.counts]) + "\n")
                while time.monotonic() < deadline and len(self._left) < self._size:
                    time.sleep(0.05)
                    self._read_departures()

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        """The store may end with rank 0, and torch prints a page for each call that then fails."""
        try:
            yield
            self.has_store = 0 not in self._left
        except RuntimeError:
            self.has_store = False

    def _read_departures(self) -> None:
        if self._store.check([_LEFT]):
            self._left = dict(map(json.loads, self._store.get(_LEFT).splitlines()))

    def _is_behind(self, rank: int, counts: dict[str, int]) -> bool:
        return any(counts.get(key, 0) < own and rank in self.members[key] for key, own in self._a_second_ago.items())

    def _made_another_call(self, counts: dict[str, int], last_calls: dict[str, str]) -> bool:
        level = [key for key in last_calls if counts.get(key) == self._a_second_ago.get(key)]
        return any(self.last_calls.get(key, last_calls[key]) != last_calls[key] for key in level)

    def _report_late_ranks(self, timeout: float) -> None:
        others = [rank for rank in range(self._size) if rank != self._rank and rank not in self._left]
        known = {r: json.loads(self._store.get(f"place/{r}")) for r in others if self._store.check([f"place/{r}"])}
        places = {rank: place for rank, (when, *place) in known.items() if time.time() - when < _SILENT_SECONDS}
        behind = [rank for rank, (counts, *_) in places.items() if self._is_behind(rank, counts)]
        differing = [  # each of such a pair sees the other so, and the lower one speaks
            rank
            for rank, (counts, calls, *_) in places.items()
            if rank > self._rank and self._made_another_call(counts, calls)
        ]
        if late := behind or differing:
            cause = f"Unless it is only slow, one of the two has missed or added a call. Rank {late[0]} is at:\n"
            cause += places[late[0]][2]
        elif late := [rank for rank in others if rank not in places]:
            cause = (
                f"Rank {late[0]} does not answer: it was stopped, killed or cut off, or is in one long native call. "
            )
        if late and self._store.add(f"named/{late[0]}/{sum(self._a_second_ago.values())}", 1) == 1:
            messages.alert(
                f"This rank has waited {self.seconds_idle} s for rank(s) {messages.some(late)}, and gives up after "
                f"timeout={timeout:g} s. {cause}This rank is at:\n{_main_stack()}"
            )


def _main_stack(limit: int = 10) -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame, limit)) if frame else ""
