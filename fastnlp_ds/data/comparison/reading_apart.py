"""Reading a dataset in a forked process, so that its caches, generators and open files stay as they are."""

import fcntl
import gc
import multiprocessing
import os
import signal
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil
import torch

T = TypeVar("T")
_LONGEST_SECONDS = 60


def in_child(read: Callable[[], T], *, is_isolated: bool) -> T:
    """What `read` returns in a copy of this process. Raises EOFError if it fails there, and TimeoutError if it is slow.

    An isolated copy can write no open file, and has no connections. Any other is as a DataLoader's worker.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_read_and_send, args=(read, sender, is_isolated), daemon=True)
    child.start()
    sender.close()
    try:
        earlier = None
        for _ in range(_LONGEST_SECONDS):
            if receiver.poll(1):
                found: T = receiver.recv()
                return found
            process = psutil.Process(child.pid)
            now = [thread.user_time for thread in process.threads()], process.num_ctx_switches()
            if is_isolated and now == earlier and process.status() == psutil.STATUS_SLEEPING:
                raise EOFError  # it waits for a thread that only the parent has
            earlier = now
        raise TimeoutError
    finally:
        child.kill()
        child.join()
        receiver.close()


def _read_and_send(read: Callable[[], Any], sender: Any, is_isolated: bool) -> None:
    gc.disable()  # the parent's garbage may hold a device's memory
    torch.set_num_threads(1)  # its threads do not exist here
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * _LONGEST_SECONDS)  # the parent may be killed
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {sender.fileno(), nowhere}:
        with suppress(OSError):  # the listing's own is closed
            if not _reopen(descriptor, read_only=is_isolated) and is_isolated:
                os.dup2(nowhere, descriptor)
    with suppress(Exception):
        sender.send(read())
    os._exit(0)


def _reopen(descriptor: int, *, read_only: bool) -> bool:
    """Give a file that is being read a position of its own, which a fork would share."""
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    if access == os.O_WRONLY or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return False
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY if read_only else access)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor)
    os.close(own)
    return True
