"""Forking a DataLoader's workers just after a collective.

gloo's threads let go of a collective's tensors after it has returned, and enter the interpreter to do so. Before Python
3.12, a child that is forked at that moment inherits the lock on the interpreter's threads, and waits for it for ever.
"""

import contextlib
import functools
import os
import sys
import threading
import time

import psutil

_POLL_SECONDS = 0.002
_MAX_SECONDS = 0.5  # another library's thread may never rest


def threads() -> set[int]:
    """The ids of this process's threads."""
    return {thread.id for thread in psutil.Process().threads()}


@functools.cache
def wait_for_gloo_before_forks(among: frozenset[int] | None) -> None:
    """Make every fork wait until gloo's threads are at rest. They have no names in torch 2.9: None means any."""
    if sys.version_info < (3, 12):
        os.register_at_fork(before=functools.partial(_wait, among))


def _wait(among: frozenset[int] | None) -> None:
    deadline = time.monotonic() + _MAX_SECONDS
    time.sleep(_POLL_SECONDS)  # which hands the interpreter to a thread that is waiting for it
    while _is_a_native_thread_busy(among) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_a_native_thread_busy(among: frozenset[int] | None) -> bool:
    pythons = {thread.native_id for thread in threading.enumerate()} | {threading.get_native_id()}
    for thread in (threads() if among is None else among) - pythons:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(thread).status() != psutil.STATUS_SLEEPING:
                return True
    return False
