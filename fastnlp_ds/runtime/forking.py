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


@functools.cache
def wait_for_gloo_before_forks() -> None:
    if sys.version_info < (3, 12):
        os.register_at_fork(before=_wait)


def _wait() -> None:
    deadline = time.monotonic() + _MAX_SECONDS
    time.sleep(_POLL_SECONDS)  # which hands the interpreter to a thread that is waiting for it
    while _is_a_native_thread_busy() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_a_native_thread_busy() -> bool:
    """gloo's threads have no names in torch 2.9."""
    pythons = {thread.native_id for thread in threading.enumerate()} | {threading.get_native_id()}
    for thread in psutil.Process().threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            if thread.id not in pythons and psutil.Process(thread.id).status() != psutil.STATUS_SLEEPING:
                return True
    return False
