"""Writing a checkpoint while training goes on: a copy in host memory, and a thread on each rank that writes it out.

The threads talk through the job's store, since a collective of theirs could cross one of the training's.
"""

import atexit
import contextlib
import functools
import math
import mmap
import os
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fastnlp_ds import messages, overrides
from fastnlp_ds.checkpoint.discovery import WRITER_THREAD
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.files import FileWriter
from fastnlp_ds.checkpoint.format.tensors import Lazy, safetensors_header
from fastnlp_ds.config.memory import gib
from fastnlp_ds.devices.host import free_host_bytes
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job

_SHARE_OF_FREE_MEMORY = 0.8
_POLL_SECONDS = 0.02
_SILENT_SECONDS = 5.0  # after which a rank counts as dead, once the job is ending
_LOST = "A checkpoint that was saved in the background is lost."


class Background:
    """A job's one save under way. No method but `has_room` needs the other ranks' main threads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pid = os.getpid()
        self._buffers: dict[str, torch.Tensor] = {}  # by file. They are used again, which saves faulting them in
        self._copied: dict[str, list[bytes | memoryview]] = {}
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._is_open = False
        self._actions = list[Callable[[], None]]()
        self._store: Any = None
        self._is_ending = False
        self.is_off = False
        atexit.register(self._at_exit)
        job.supervisor.finishers.append(self._finish_before_the_end)

    @classmethod
    @functools.cache
    def of(cls, job: Job) -> "Background":
        """The job's own."""
        return cls(job)

    def switched_off(self) -> contextlib.AbstractContextManager[None]:
        """A block in which every save is made in the foreground."""
        return overrides.attribute(self, "is_off", True)

    def has_room(self, num_bytes: int) -> bool:
        """Whether every rank's host can take its copy, which is so large here. If not, say so. Collective."""
        missing = num_bytes - sum(buffer.nbytes for buffer in self._buffers.values())
        room = _SHARE_OF_FREE_MEMORY * free_host_bytes() / len(self._job.placement.devices) if missing > 0 else 0
        is_short, most = collectives.maximum([missing > room, num_bytes])
        if is_short:
            self._buffers.clear()
            messages.warn_once(
                f"async_save needs {gib(most)} of host memory for each rank, and that is not free. Training waits for "
                f"such checkpoints to be written."
            )
        return not is_short

    def copy(self, name: str, content: Mapping[str, Lazy] | bytes) -> None:
        """Take a copy of what a file will hold."""
        if isinstance(content, bytes):
            self._copied[name] = [content]
            return
        header, ordered = safetensors_header(content)
        sizes = [math.prod(lazy.shape) * lazy.dtype.itemsize for lazy in ordered]
        if name not in self._buffers or len(self._buffers[name]) != sum(sizes):
            self._buffers.pop(name, None)
            self._buffers[name] = _new_buffer(sum(sizes))
        for lazy, part in zip(ordered, self._buffers[name].split(sizes), strict=True):
            if len(part):
                part.view(lazy.dtype).view(lazy.shape).copy_(lazy.fetch().detach())
        self._copied[name] = [header, self._buffers[name].numpy().data]

    def forget_copies(self) -> None:
        """Drop the copies of a save that will not be started."""
        self._copied = {}

    def start(
        self, files: FileWriter, report: Any, commit: Callable[[list[Any]], None], undo: Callable[[], None]
    ) -> None:
        """Write the copies. Rank 0 then calls `commit` with each rank's entries and report, or `undo` if any failed."""
        copied = self._copied
        self._copied = {}
        key = f"save/{next(self._job.numbers)}"
        if self._store is None and self._job.mesh.size > 1:  # a connection of its own, which no wait of the job's holds
            self._store = self._job.supervisor.store.clone()  # type: ignore[attr-defined]
            threading.Thread(target=self._beat, args=[self._store.clone()], daemon=True).start()
        self._buffers = {name: buffer for name, buffer in self._buffers.items() if name in copied}

        def write() -> Any:
            for name, chunks in copied.items():
                files.add(name, chunks.copy)
            return files.entries, report

        def run() -> None:
            try:
                self._failure = self._finish(key, _result_or_failure(write), commit, undo)
            except Exception as error:
                self._failure = f"The ranks lost touch while they wrote a checkpoint: {error}"
            self._run_actions()

        self._is_open = True
        self._thread = threading.Thread(target=run, name=WRITER_THREAD, daemon=True)
        self._thread.start()

    def _finish(self, key: str, own: Any, commit: Callable[[list[Any]], None], undo: Callable[[], None]) -> Any:
        rank = self._job.mesh.rank
        others = range(1, self._job.mesh.size)
        if rank:
            self._put(f"{key}/{rank}", own)
            failure = self._take(f"{key}/outcome/{rank}", 0)
            self._put(f"{key}/seen/{rank}", None)
            return failure
        reports = [
            own,
            *(_result_or_failure(functools.partial(self._take, f"{key}/{other}", other)) for other in others),
        ]
        failure = next((report for report in reports if isinstance(report, str)), None)
        if failure := failure or _result_or_failure(lambda: commit(reports)):
            undo()
        for other in others:
            self._put(f"{key}/outcome/{other}", failure)
        for other in others:  # the store may end with this process
            _result_or_failure(functools.partial(self._take, f"{key}/seen/{other}", other))
        return failure

    def _put(self, key: str, value: Any) -> None:
        content: Any = zlib.compress(pickle.dumps(value))  # the store takes 8 MB at most
        self._store.set(key, content)

    def _beat(self, store: Any) -> None:
        """Show the other ranks that this one lives, for as long as it has a save under way."""
        with contextlib.suppress(RuntimeError):
            while True:
                time.sleep(_SILENT_SECONDS / 10)
                if self._is_open:
                    store.add(f"save/beats/{self._job.mesh.rank}", 1)

    def _take(self, key: str, source: int) -> Any:
        supervisor = self._job.supervisor
        beats = None
        began = heard = time.monotonic()
        while not self._store.check([key]):
            if time.monotonic() > began + supervisor.timeout:
                raise TimeoutError(f"A rank has not finished writing within timeout={supervisor.timeout:g} s.")
            if not self._is_ending or beats != (beats := self._store.add(f"save/beats/{source}", 0)):
                heard = time.monotonic()
            if time.monotonic() > heard + _SILENT_SECONDS:
                raise CheckpointError(f"Rank {source} ended before its part was written.")
            time.sleep(_POLL_SECONDS)
        value = pickle.loads(zlib.decompress(self._store.get(key)))
        self._store.delete_key(key)
        return value

    def then(self, action: Callable[[], None]) -> None:
        """Do something once the save under way is on disk, or now if there is none. After a failure it is not done."""
        with self._lock:
            if self._is_open:
                self._actions.append(action)
                return
        if self._failure is None:
            action()

    def _run_actions(self) -> None:
        with self._lock:
            self._is_open = False
            actions = self._actions
            self._actions = []
        if not self._failure:
            for action in actions:
                action()

    def wait(self, *, free_memory: bool = False) -> None:
        """Wait for the save under way, and raise, once, if it has failed. All ranks get the same outcome."""
        if self._thread is not None:
            self._thread.join()
        failure = self._failure
        self._failure = None
        self._thread = None
        if free_memory:
            self._buffers.clear()
        if failure:
            raise CheckpointError(f"{_LOST} {failure}")

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait for the save under way as a block ends. Its failure does not hide an error that is ending the block."""
        would_hide = False
        try:
            yield
        except BaseException as error:
            would_hide = not isinstance(error, SystemExit)
            raise
        finally:
            if not self._job.supervisor.broken:
                (self.wait_and_warn if would_hide else self.wait)(free_memory=True)

    def wait_and_warn(self, *, free_memory: bool = False) -> None:
        """Wait, and only warn of a failure: before a last save, which that must not cost too."""
        try:
            self.wait(free_memory=free_memory)
        except CheckpointError as error:
            messages.warn(str(error))

    def _finish_before_the_end(self) -> None:
        """A failure ends the job only once the save is on disk, or a rank that it needs has died."""
        self._is_ending = True
        if (thread := self._thread) is not None:
            thread.join(self._job.supervisor.timeout)
        failure = self._failure
        self._failure = None
        if failure:
            messages.alert(f"{_LOST} {failure}")

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or self._job.supervisor.has_failed:
            return
        self._is_ending = True
        try:
            self.wait()
        except CheckpointError as error:
            self._job.supervisor.fail(str(error))


def _new_buffer(num_bytes: int) -> torch.Tensor:
    """Memory that a DataLoader's workers do not inherit. They would keep its old contents at the next save."""
    memory = mmap.mmap(-1, max(num_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_DONTFORK)
    return torch.frombuffer(memory, dtype=torch.uint8)[:num_bytes]


def _result_or_failure(work: Callable[[], Any]) -> Any:
    """The result, or the text of the error."""
    try:
        return work()
    except Exception as error:
        return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
