"""Keeping two live jobs from saving into one folder.

A job claims a folder with a small file in it, which names the job and is touched every second. That needs no locks of
the file system's, which clusters may lack, or may keep for a host that has died. Only rank 0 claims.
"""

import json
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError, writing

NAME = ".in-use"
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # after which a job on another host counts as dead
_MOST_HELD = 32


class Claims:
    """The folders that this process holds. They are given up when the outermost `held` block ends."""

    def __init__(self) -> None:
        self._files: dict[Path, bytes] = {}
        self._depth = 0
        self._toucher: threading.Thread | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """A block, such as a run or a save, for which the folders that are claimed in it stay claimed."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                for path in list(self._files):
                    self._give_up(path)

    def claim(self, folder: Path) -> None:
        """Hold a folder that exists, or raise if another live job does. Outside a `held` block this does nothing."""
        folder = folder.resolve()
        if not self._depth or any(self._is_ours(each / NAME) for each in (folder, *folder.parents)):
            return
        path = folder / NAME
        record = json.dumps(_describe_this_job(path)).encode()
        with suppress(OSError):  # the folder is missing or cannot be written to, which a save will report
            while not _create(path, record):
                _remove_if_stale(path)
            self._files[path] = record
        if len(self._files) > _MOST_HELD:
            self._give_up(next(iter(self._files)))
        if self._toucher is None:
            self._toucher = threading.Thread(target=self._keep_touching, daemon=True)
            self._toucher.start()

    def _is_ours(self, path: Path) -> bool:
        """Another job takes a folder over if this one was suspended for long."""
        with suppress(OSError):
            return path in self._files and path.read_bytes() == self._files[path]
        return False

    def _give_up(self, path: Path) -> None:
        with suppress(OSError):
            if self._is_ours(path):
                path.unlink()
        del self._files[path]

    def _keep_touching(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            for path in filter(self._is_ours, list(self._files)):
                with suppress(OSError):
                    os.utime(path)


OWN = Claims()


def _describe_this_job(path: Path) -> dict[str, Any]:
    return {
        "host": platform.node(),
        "namespace": os.readlink("/proc/self/ns/pid"),  # containers may share a host's name
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "file": str(path),  # so that a copy of the folder is free
    }


def _create(path: Path, record: bytes) -> bool:
    try:
        with open(path, "xb") as file:
            file.write(record)
    except FileExistsError:
        return False
    return True


def _look(path: Path) -> tuple[bytes, int] | None:
    """A claim's content and the time of its last touch. Opening it makes NFS ask the server."""
    try:
        with open(path, "rb") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _remove_if_stale(path: Path) -> None:
    """Remove another job's claim if that job has ended, and raise if it has not. No clocks are compared."""
    if (first := _look(path)) is None:
        return
    own = _describe_this_job(path)
    holder = dict[str, Any]()
    with suppress(ValueError):  # it is still empty
        holder = json.loads(first[0])
    is_in_sight = all(holder.get(key) == own[key] for key in ("host", "namespace"))
    if is_in_sight and not _is_running(holder):
        return path.unlink(missing_ok=True)
    if is_in_sight and holder["file"] == own["file"]:
        raise _in_use(path.parent, holder)
    messages.info(f"Waiting up to {_SILENT_SECONDS:g} s to see whether the job that last used {path.parent} has ended.")
    deadline = time.monotonic() + _SILENT_SECONDS
    while (now := _look(path)) == first and time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 5)
    if now == first:
        path.unlink(missing_ok=True)
    elif holder and now is not None and now[0] == first[0]:
        raise _in_use(path.parent, holder)


def _is_running(holder: dict[str, Any]) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(holder["pid"])
        is_same = process.pid != os.getpid() and abs(process.create_time() - holder["started"]) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _in_use(folder: Path, holder: dict[str, Any]) -> CheckpointError:
    slurm = f", Slurm job {holder['slurm_job']}" if holder["slurm_job"] else ""
    started = datetime.fromtimestamp(holder["started"]).isoformat(" ", "seconds")
    return CheckpointError(
        f"Another job is saving into {folder}: process {holder['pid']} on {holder['host']}{slurm}, which started at "
        f"{started}. The two would replace each other's checkpoints. Stop that job, or give this one another folder."
    )


def check_visible(folder: Path, rank: int) -> None:
    """Raise unless this rank can see a new folder that rank 0 has made."""
    for parent in reversed(folder.absolute().parents):  # opening a folder makes NFS forget that an entry was missing
        with suppress(OSError):
            os.scandir(parent).close()
    if not folder.is_dir():
        raise CheckpointError(
            f"Rank {rank} on {platform.node()} cannot see {folder.absolute()}, which rank 0 has made. Save to a "
            f"folder that all hosts share, under the same path."
        )


def claim_new(folder: Path) -> None:
    """Make a folder to save into, and raise if another live job saves there."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    OWN.claim(folder)
