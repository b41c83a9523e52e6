"""Reading a dataset in a forked process, so that its caches, generators and open files stay as they are."""

import fcntl
import gc
import os
import pickle
import signal
import stat
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_LONGEST_SECONDS = 60


def in_child(read: Callable[[], T]) -> T:
    """What `read` returns in a copy of this process. Raises if it fails there, or takes too long."""
    receiver, sender = Pipe(duplex=False)
    with receiver, sender:
        if not (pid := os.fork()):
            try:
                _answer(read, sender)
            finally:
                os._exit(0)
        sender.close()
        try:
            if not receiver.poll(_LONGEST_SECONDS):
                raise TimeoutError
            found: T = pickle.loads(receiver.recv_bytes())
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return found


def _answer(read: Callable[[], Any], sender: Any) -> None:
    gc.disable()  # the parent's garbage may hold a device's memory
    torch.set_num_threads(1)  # its threads do not exist here
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_SECONDS)  # the parent may be killed
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {sender.fileno(), nowhere}:
        with suppress(OSError):  # the listing's own is closed
            _detach(descriptor, nowhere)
    sender.send_bytes(pickle.dumps(read()))


def _detach(descriptor: int, nowhere: int) -> None:
    """A fork shares each file's position, and each connection. Open a file anew for reading, and drop the rest."""
    is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    own = nowhere
    with suppress(OSError):
        if is_read and stat.S_ISREG(os.fstat(descriptor).st_mode):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor)
    if own != nowhere:
        os.close(own)
