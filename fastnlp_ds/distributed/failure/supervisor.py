"""Ending a job: quietly when it went well, and soon, whole and with the right blame when a rank failed."""

import atexit
import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NoReturn

import psutil
import torch.distributed as dist

from fastnlp_ds import messages
from fastnlp_ds.distributed.failure.stalls import Stalls
from fastnlp_ds.distributed.launch import torchrun

PREEMPTED = os.EX_TEMPFAIL
_AGREEMENT_SECONDS = 8.0
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_OUT_OF_HOST_MEMORY = (
    " The system's out-of-memory killer sends that. If memory ran out, try a smaller batch, activation_checkpointing, "
    "or stage 3 under sharded_init."
)
_STOP_TOGETHER = "Stop on all ranks together, for instance if any(trainer.driver.all_gather(stop, None))."
_TIMED_OUT = re.compile(r"(?i)Timed out waiting|(collective operation|wait|read|write|application) timeout")
_PEER_GONE = re.compile(
    r"(?i)Connection (closed|reset)|Socket (unexpectedly )?closed|Broken pipe|remote process exited|Failed to recv"
)
_FROM_GLOO = re.compile("gloo|pair closure")  # its errors have no class of their own


class Supervisor:
    """Watches the other ranks from this one, and ends the job when one fails."""

    def __init__(self) -> None:
        self.timeout = 0.0
        self.has_failed = False  # whether this process is ending for an error
        self.stalls: Stalls | None = None  # once there are several ranks
        self.cleanups: list[Callable[[], None]] = []  # run however the process ends, short of being killed
        self.finishers: list[Callable[[], None]] = []  # run before a failure ends it, while the other ranks live
        self._pid = os.getpid()
        self._store: dist.Store | None = None
        self._rank = 0
        self._size = 1
        self._owns_group = False
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._printed = self._is_uncaught = False
        self._num_agreements = 0
        self._judged: tuple[BaseException, bool] | None = None
        self._ticks: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._exiting = threading.Event()
        self._excepthook = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._at_exit)

    def joined(self, store: dist.Store, rank: int, size: int, *, owns_group: bool) -> None:
        """Start watching, now that the ranks have met."""
        self._store = store
        self._rank = rank
        self._size = size
        self._owns_group = owns_group
        if size > 1:
            self.stalls = Stalls(store, rank, size)
            self._ticker.start()

    def every_second(self, method: Callable[[], None]) -> None:
        """Call a bound method from another thread, for as long as its object lives."""
        self._ticks.append(weakref.WeakMethod(method))

    def _tick(self) -> None:
        assert self.stalls is not None
        seconds_in_vain = 0
        while not self._exiting.wait(1):
            self.stalls.look(self.timeout)
            with contextlib.suppress(RuntimeError):
                if self.stalls.has_store:
                    self._call_watchers()
            gone = self.stalls.awaited_in_vain()
            seconds_in_vain = seconds_in_vain + 1 if gone and not self.has_failed else 0
            if seconds_in_vain > _GRACE_SECONDS + 1:  # by then gloo, or the watch on the children, has not ended it
                self.fail(f"Rank {gone[0]}'s script has ended while this rank waits for it, so this rank stops.")
        is_last_to_go = self._rank == 0 and not self._children and not torchrun.hosts_the_store()
        self.stalls.leave(_GRACE_SECONDS * 0.8 * is_last_to_go)

    def _call_watchers(self) -> None:
        for method in [method for reference in self._ticks if (method := reference())]:
            method()

    @property
    def store(self) -> dist.Store:
        """A way to reach other ranks that works while they are stuck in a collective."""
        assert self._store is not None
        return self._store

    def watch_parent(self, pid: int) -> None:
        """End this rank when the rank that started it has gone."""

        def watch() -> None:
            while os.getppid() == pid:
                time.sleep(_POLL_SECONDS * 4)
            self.fail("Rank 0 is gone, so this rank stops.")

        threading.Thread(target=watch, daemon=True).start()

    def watch_children(self, children: dict[int, "subprocess.Popen[bytes]"]) -> None:
        """End the job when a rank that this one started fails."""

        def watch() -> None:
            while (failure := self._failed_child()) is None:
                time.sleep(_POLL_SECONDS * 4)
            time.sleep(_GRACE_SECONDS)  # rank 0 may be about to end by itself, with its own traceback and clean-up
            self._end_for_child(*failure)

        self._children = children
        if children:
            threading.Thread(target=watch, daemon=True).start()

    def raised_everywhere(self, error: BaseException, step: str) -> bool:
        """Whether every rank raised this kind of error at `step`, so that they can still act together.

        If not, the others are waiting for this rank in some collective, so the job is ended even if `error` is caught.
        """
        return self._judge(error, f"{type(error).__name__} {step}")

    def _judge(self, error: BaseException, claim: str) -> bool:
        if self._judged is None or self._judged[0] is not error:
            self._judged = error, self._size == 1 or self._agree(error, claim)
            if _is_collective_error(error, _TIMED_OUT):
                messages.add_note(
                    error,
                    f"A rank kept the others waiting for more than timeout={self.timeout:g} s. Check that every rank "
                    f"makes the same calls (none under `if rank == 0`), or raise deepspeed_kwargs['timeout'].",
                )
            if not self._judged[1]:
                self.has_failed = True
                self._end_soon(error)
                if not isinstance(error, Exception | KeyboardInterrupt):  # Python will print nothing
                    self._report_own_error(error)
        return self._judged[1]

    @property
    def broken(self) -> bool:
        """Whether a failure was not shared by all ranks, after which no collective can succeed."""
        return self._judged is not None and not self._judged[1]

    @staticmethod
    def is_peer_gone(error: BaseException) -> bool:
        """Whether an exchange has failed because another rank's process has ended."""
        return _is_collective_error(error, _PEER_GONE)

    def check(self) -> None:
        """Raise if the script has caught such a failure, and goes on."""
        if self._judged and self.broken:
            raise RuntimeError(
                f"This rank cannot go on after the error above, since the others did not fail there too within "
                f"{_AGREEMENT_SECONDS:g} s. Catch only errors that all ranks raise, or check the batch before the "
                f"model runs."
            ) from self._judged[0]

    @contextlib.contextmanager
    def exchanging(self, what: str) -> Iterator[None]:
        """A block that holds collectives. An error in it is judged at once, since the script may catch it."""
        self.check()
        try:
            yield
        except Exception as error:
            self.fail_exchange(error, what)
            raise

    def fail_exchange(self, error: BaseException, what: str) -> None:
        """End the job unless every rank has left this exchange by an error, of whatever kind."""
        if self._judge(error, what):
            self._judged = None  # if it is not caught, its kind matters

    def _agree(self, error: BaseException, claim: str) -> bool:
        if self._store is None or self.broken or _is_collective_error(error, _PEER_GONE, _TIMED_OUT):
            return False
        self._num_agreements += 1
        keys = [f"raised/{self._num_agreements}/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + (2.0 if isinstance(error, KeyboardInterrupt) else _AGREEMENT_SECONDS)
        try:
            self._store.set(keys[self._rank], claim)
            while not (arrived := self._store.check(keys)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            same = arrived and len({self._store.get(key) for key in keys}) == 1
            # The first verdict stands, or a late rank would count on one that has given up.
            verdict: object = self._store.compare_set(f"verdict/{self._num_agreements}", "", str(same))
        except RuntimeError:
            return False
        return verdict == b"True"

    def _failed_child(self) -> tuple[int, int] | None:
        for rank, child in self._children.items():
            code = child.poll()
            if code or (code == 0 and self._store is None):
                return rank, code
        return None

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self.has_failed = self._printed = self._is_uncaught = True
        if self._size > 1 and _is_collective_error(error, _PEER_GONE):
            messages.alert(
                "Stopping, because another rank ended. Its output has the cause. If that shows no error, it was "
                "killed, or its script ended or called sys.exit while this rank still needed it."
            )
        else:
            if self._size > 1:
                messages.alert("This rank failed:")
            self._excepthook(kind, error, trace)
        if self._size > 1 and os.getpid() == self._pid:
            self._end_soon(error)

    def _end_soon(self, error: BaseException) -> None:
        def end() -> None:
            self._report_own_error(error)
            self._end(_exit_code(error))

        timer = threading.Timer(2 * _GRACE_SECONDS, end)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # `ulimit -d` has left no room for its stack
            end()

    def _report_own_error(self, error: BaseException) -> None:
        if not self._printed:
            self._printed = True
            trace = "".join(traceback.format_exception(error))
            if isinstance(error, Exception | KeyboardInterrupt):
                messages.alert(f"This rank failed alone, which ends the job:\n{trace}")
            else:
                messages.alert(f"This rank stopped alone, which ends the job. {_STOP_TOGETHER}\n{trace}")

    def fail(self, message: str) -> NoReturn:
        """End the process with an error, at a time when an exception no longer could."""
        messages.alert(message)
        self._end(1)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.has_failed:
            self._finish()
        self._exiting.set()
        if self._ticker.is_alive():
            self._ticker.join(_GRACE_SECONDS)  # a thread that is inside torch as Python shuts down aborts the process
        if self.has_failed:
            if self._judged and self.broken:  # the script has caught it
                self._report_own_error(self._judged[0])
            # Shutting a group down can hang once a rank has failed. The others get a moment to print their errors.
            deadline = time.monotonic() + _GRACE_SECONDS / 2
            while any(child.poll() is None for child in self._children.values()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if (failure := self._failed_child()) is not None:
                self._report_child(*failure)
            self._kill_children()
            if self._judged and self.broken and not self._is_uncaught:  # or the script's own code, perhaps 0, would do
                self._end(_exit_code(self._judged[0]))
            return
        if self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
        # gloo's threads need the interpreter to let go of their last tensors, and abort if it has begun to shut down.
        time.sleep(_POLL_SECONDS * 4 if self._size > 1 else 0)
        while any(child.poll() is None for child in self._children.values()) and not self._failed_child():
            time.sleep(_POLL_SECONDS)
        if (failure := self._failed_child()) is not None and failure[1] != PREEMPTED:
            self._end_for_child(*failure)
        for child in self._children.values():
            child.wait()

    def _report_child(self, rank: int, code: int) -> None:
        if code < 0:
            hint = _OUT_OF_HOST_MEMORY if code == -signal.SIGKILL else ""
            messages.alert(f"Rank {rank} was killed by {signal.Signals(-code).name}, which ends the job.{hint}")
        elif code == 0:
            messages.alert(f"Rank {rank} ended before it reached the Trainer. Every rank must run the same script.")
        elif code != PREEMPTED:
            messages.alert(f"Rank {rank} ended with code {code}, which ends the job.")

    def _end_for_child(self, rank: int, code: int) -> NoReturn:
        self._report_child(rank, code)
        self._end(128 - code if code < 0 else code or 1)

    def _kill_children(self) -> None:
        for child in self._children.values():
            if child.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for process in psutil.Process(child.pid).children(recursive=True):
                        process.kill()
            child.kill()
            child.wait()

    def _finish(self) -> None:
        for finish in self.finishers:
            finish()

    def _end(self, code: int) -> NoReturn:
        try:
            self._finish()
            self._kill_children()
            for worker in multiprocessing.active_children():
                worker.kill()
            for step in (*self.cleanups, sys.stdout.flush, sys.stderr.flush):
                step()
        finally:
            os._exit(code)


def _exit_code(error: BaseException) -> int:
    return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code else 1


def _is_collective_error(error: BaseException, *patterns: re.Pattern[str]) -> bool:
    from_gloo = isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error)) is not None
    return (from_gloo or isinstance(error, dist.DistError)) and any(pattern.search(str(error)) for pattern in patterns)
