"""What NVMe offload needs before an engine exists: DeepSpeed's compiled I/O operators, and a folder."""

import atexit
import fcntl
import functools
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ninja
import psutil
from deepspeed.accelerator import get_accelerator
from deepspeed.git_version_info import installed_ops

from fastnlp_ds import messages
from fastnlp_ds.config.presets import AUTO, Config
from fastnlp_ds.config.resolve import nvme_sections
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.distributed import collectives

_OPERATORS = ("pin_memory", "async_io")


def build_problem(accelerator: Accelerator) -> str | None:
    """What is missing for the operators, and how to get it. Builds nothing."""
    from torch.utils import cpp_extension

    if installed_ops.get("async_io"):
        return None
    if problem := accelerator.build_problem():
        return problem
    if shutil.which(cpp_extension.get_cxx_compiler()) and _builder().is_compatible():
        return None
    return (
        "That needs a C++ compiler and libaio's headers. Install them: `apt install g++ libaio-dev` or "
        "`dnf install gcc-c++ libaio-devel`."
    )


def _builder() -> Any:
    return get_accelerator().create_op_builder("AsyncIOBuilder")


@functools.cache
def load_operators(accelerator: Accelerator) -> None:
    """Load the operators, compiling them if this is their first use on the host."""
    if installed_ops.get("async_io"):
        return
    from torch.utils import cpp_extension

    if not shutil.which("ninja"):  # it is installed beside this Python, which need not be on the PATH
        os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", "")])
    if problem := build_problem(accelerator):
        raise RuntimeError(
            f"NVMe offload compiles DeepSpeed's I/O operators. {problem} "
            f"Strategy 'deepspeed_stage_3_offload' needs no compiler."
        )
    folders = [Path(cpp_extension._get_build_directory(name, verbose=False)) for name in _OPERATORS]
    done = threading.Event()
    built = all(any(folder.glob("*.so")) for folder in folders)
    threading.Thread(target=_show_progress, args=(folders, built, done), daemon=True).start()
    try:
        # torch waits for ever on the lock file of a build that was killed. This lock dies with its holder.
        with open(folders[0].parent / "fastnlp_ds.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for folder in folders:
                (folder / "lock").unlink(missing_ok=True)
            _builder().load(verbose=False)
    finally:
        done.set()


def _show_progress(folders: list[Path], built: bool, done: threading.Event) -> None:
    start = time.time()
    if built and done.wait(10):
        return
    messages.info(f"Compiling DeepSpeed's NVMe operators into {folders[0].parent}. This takes a few minutes, once.")
    while not done.wait(20):
        count = sum(file.stat().st_mtime >= start for folder in folders for file in folder.glob("*.o"))
        messages.info(f"Still compiling the NVMe operators: {count} file(s) done after {time.time() - start:.0f} s.")


def prepare(config: Config, accelerator: Accelerator) -> None:
    """If the config offloads to NVMe, check its folder and load the operators."""
    for section in nvme_sections(config)[:1]:
        free_bytes(section["nvme_path"])
        load_operators(accelerator)


def free_bytes(parent: str) -> int:
    """The space on the disk of an `nvme_path`. Raises unless a folder can be made there."""
    folder, remove = _make_folder(parent)
    free = shutil.disk_usage(folder).free
    remove()
    return free


def make_folders(config: Config) -> list[Callable[[], None]]:
    """Put new folders of this rank's own into the config, and return the functions that remove them. Collective."""
    parents = dict.fromkeys(section["nvme_path"] for section in nvme_sections(config))
    folders = {parent: collectives.together(functools.partial(_make_folder, parent)) for parent in parents}
    for section in nvme_sections(config):
        section["nvme_path"] = folders[section["nvme_path"]][0]
    return [remove for _, remove in folders.values()]


def _make_folder(parent: str) -> tuple[str, Callable[[], None]]:
    """A new folder for one engine on one rank, and the function that removes it. It is removed at exit in any case.

    DeepSpeed names its files by rank alone, so engines that shared a folder would overwrite each other's state.
    """
    root = Path(parent).expanduser() if parent and parent != AUTO else _default_parent()
    prefix = f"fastnlp_ds-offload-{socket.gethostname()}-"
    try:
        root.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(root, prefix)
        folder = tempfile.mkdtemp(prefix=prefix, dir=root.absolute())
    except OSError as error:
        raise ValueError(f"Cannot use {root} for NVMe offload ({error.strerror}). Set another offload_dir.") from None
    descriptor = os.open(folder, os.O_RDONLY)
    owner = os.getpid()
    fcntl.flock(descriptor, fcntl.LOCK_SH)

    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder, remove


def _remove_abandoned(root: Path, prefix: str) -> None:
    """Remove what killed jobs of this host left. A live job has written to its folder only after locking it."""
    for folder in root.glob(f"{prefix}*"):
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError:
            continue
        try:
            if os.listdir(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        except OSError:
            continue
        finally:
            os.close(descriptor)


def _default_parent() -> Path:
    temporary = Path(tempfile.gettempdir()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if temporary.is_relative_to(m.mountpoint)]
    in_memory = bool(mounts) and max(mounts, key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")
    return Path("/var/tmp") if in_memory else temporary
