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
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

import psutil
import torch.distributed as dist

from .. import messages
from . import host

PREEMPTED = os.EX_TEMPFAIL
_AGREEMENT_SECONDS = 8.0
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_WAITING_MODULES = (dist.distributed_c10d.__name__, host.__name__)
_OUT_OF_HOST_MEMORY = (
    " The system's out-of-memory killer sends that. If memory ran out, try a smaller batch, activation_checkpointing, "
    "or stage 3 under sharded_init."
)
_LONG_WAIT_SECONDS = 180
_TIMED_OUT = re.compile(r"(?i)Timed out waiting|(collective operation|wait|read|write|application) timeout")
_PEER_GONE = re.compile(
    r"(?i)Connection (closed|reset)|Socket (unexpectedly )?closed|Broken pipe|remote process exited|Failed to recv"
)
_FROM_GLOO = re.compile("gloo|pair closure")  # its errors have no class of their own

cleanups: list[Callable[[], None]] = []
"""Run even when the process is ended without unwinding."""


class Supervisor:
    def __init__(self) -> None:
        self.timeout = 0.0
        self._pid = os.getpid()
        self._store: dist.Store | None = None
        self._rank, self._size, self._owns_group = 0, 1, False
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._failed = False
        self._printed = False
        self._num_agreements = 0
        self._judged: tuple[BaseException, bool] | None = None
        self._ticks: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._exiting = threading.Event()
        self._excepthook, sys.excepthook = sys.excepthook, self._on_uncaught
        atexit.register(self._at_exit)

    def joined(self, store: dist.Store, rank: int, size: int, *, owns_group: bool) -> None:
        self._store, self._rank, self._size, self._owns_group = store, rank, size, owns_group
        if size > 1:
            self._ticker.start()

    def every_second(self, method: Callable[[], None]) -> None:
        """Call a bound method from another thread, for as long as its object lives."""
        self._ticks.append(weakref.WeakMethod(method))

    def _tick(self) -> None:
        waiting_in, seconds = None, 0
        with contextlib.suppress(RuntimeError):  # the store has gone with the job
            while not self._exiting.wait(1):
                for tick in [tick for reference in self._ticks if (tick := reference())]:
                    tick()
                frame = sys._current_frames().get(threading.main_thread().ident or 0)
                frame = frame if frame and frame.f_globals.get("__name__") in _WAITING_MODULES else None
                waiting_in, seconds = frame, seconds + 1 if frame is not None and frame is waiting_in else 0
                if frame is not None and seconds == _LONG_WAIT_SECONDS:
                    messages.alert(
                        f"This rank has waited {seconds} s for the others, and gives up after timeout={self.timeout:g} "
                        f"s. Unless they are only slow, one has missed or added a call. This rank is at:\n"
                        + "".join(traceback.format_stack(frame)[-8:])
                    )
                # A rank 0 that started the others outlives its script to wait for them, so its links stay open.
                if seconds >= _GRACE_SECONDS and self.store.check(["left"]):
                    messages.alert("Rank 0's script has ended while this rank waits for it, so this rank stops.")
                    self._end(1)

    @property
    def store(self) -> dist.Store:
        """A way to reach other ranks that works while they are stuck in a collective."""
        assert self._store is not None
        return self._store

    def watch_parent(self, pid: int) -> None:
        def watch() -> None:
            while os.getppid() == pid:
                time.sleep(_POLL_SECONDS * 4)
            messages.alert("Rank 0 is gone, so this rank stops.")
            self._end(1)

        threading.Thread(target=watch, daemon=True).start()

    def watch_children(self, children: dict[int, "subprocess.Popen[bytes]"]) -> None:
        def watch() -> None:
            while (failure := self._failed_child()) is None:
                time.sleep(_POLL_SECONDS * 4)
            time.sleep(_GRACE_SECONDS)  # rank 0 may be about to end by itself, with its own traceback and clean-up
            self._end_for(*failure)

        self._children = children
        if children:
            threading.Thread(target=watch, daemon=True).start()

    def raised_everywhere(self, error: BaseException, step: str) -> bool:
        """Whether every rank raised this kind of error at `step`, so that they can still act together.

        If not, the others are waiting for this rank in some collective, so the job is ended even if `error` is caught.
        """
        if self._judged is None or self._judged[0] is not error:
            self._judged = error, self._size == 1 or self._agree(error, step)
            if _is_collective_error(error, _TIMED_OUT):
                messages.add_note(
                    error,
                    f"A rank kept the others waiting for more than timeout={self.timeout:g} s. Check that every rank "
                    f"makes the same calls (none under `if rank == 0`), or raise deepspeed_kwargs['timeout'].",
                )
            if not self._judged[1]:
                self._failed = True
                self._end_soon(error)
        return self._judged[1]

    @property
    def broken(self) -> bool:
        """After a failure that was not shared, no collective can succeed."""
        return self._judged is not None and not self._judged[1]

    def _agree(self, error: BaseException, step: str) -> bool:
        if self._store is None or self.broken or _is_collective_error(error, _PEER_GONE, _TIMED_OUT):
            return False
        self._num_agreements += 1
        keys = [f"raised/{self._num_agreements}/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + (2.0 if isinstance(error, KeyboardInterrupt) else _AGREEMENT_SECONDS)
        try:
            self._store.set(keys[self._rank], f"{type(error).__name__} {step}")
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
        self._failed = self._printed = True
        if self._size > 1 and _is_collective_error(error, _PEER_GONE):
            messages.alert("Stopping, because another rank ended. Its error is the cause.")
        else:
            if self._size > 1:
                messages.alert("This rank failed:")
            self._excepthook(kind, error, trace)
        if self._size > 1 and os.getpid() == self._pid:
            self._end_soon(error)

    def _end_soon(self, error: BaseException) -> None:
        def end() -> None:
            if not self._printed:
                messages.alert(
                    "This rank failed alone, which ends the job:\n" + "".join(traceback.format_exception(error))
                )
            self._end(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code else 1)

        timer = threading.Timer(2 * _GRACE_SECONDS, end)
        timer.daemon = True
        timer.start()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._exiting.set()
        if self._ticker.is_alive():
            self._ticker.join(_GRACE_SECONDS)  # a thread that is inside torch as Python shuts down aborts the process
        if self._failed:
            # Shutting a group down can hang once a rank has failed. The others get a moment to print their errors.
            deadline = time.monotonic() + _GRACE_SECONDS / 2
            while any(child.poll() is None for child in self._children.values()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if (failure := self._failed_child()) is not None:
                self._report(*failure)
            self._kill_children()
            return
        if self._store is not None and self._children:
            self._store.set("left", "")
        if self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
        # gloo's threads need the interpreter to let go of their last tensors, and abort if it has begun to shut down.
        time.sleep(_POLL_SECONDS * 4 if self._size > 1 else 0)
        while any(child.poll() is None for child in self._children.values()) and not self._failed_child():
            time.sleep(_POLL_SECONDS)
        if (failure := self._failed_child()) is not None and failure[1] != PREEMPTED:
            self._end_for(*failure)
        for child in self._children.values():
            child.wait()

    def _report(self, rank: int, code: int) -> None:
        if code < 0:
            hint = _OUT_OF_HOST_MEMORY if code == -signal.SIGKILL else ""
            messages.alert(f"Rank {rank} was killed by {signal.Signals(-code).name}, which ends the job.{hint}")
        elif code == 0:
            messages.alert(f"Rank {rank} ended before it reached the Trainer. Every rank must run the same script.")
        elif code != PREEMPTED:
            messages.alert(f"Rank {rank} ended with code {code}, which ends the job.")

    def _end_for(self, rank: int, code: int) -> NoReturn:
        self._report(rank, code)
        self._end(128 - code if code < 0 else code or 1)

    def _kill_children(self) -> None:
        for child in self._children.values():
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []:
                    process.kill()
            child.kill()
            child.wait()

    def _end(self, code: int) -> NoReturn:
        try:
            self._kill_children()
            for worker in multiprocessing.active_children():
                worker.kill()
            for step in (*cleanups, sys.stdout.flush, sys.stderr.flush):
                step()
        finally:
            os._exit(code)


def _is_collective_error(error: BaseException, *patterns: re.Pattern[str]) -> bool:
    from_gloo = isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error)) is not None
    return (from_gloo or isinstance(error, dist.DistError)) and any(pattern.search(str(error)) for pattern in patterns)
