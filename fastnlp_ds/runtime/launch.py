"""Starting or joining the ranks, once in a process."""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import utils as zero_utils
from deepspeed.utils import groups
from fastNLP import logger
from fastNLP.envs import FASTNLP_DISTRIBUTED_CHECK, FASTNLP_GLOBAL_RANK, FASTNLP_LAUNCH_TIME
from rich.logging import RichHandler

from .. import accelerator, messages
from ..accelerator import Placement
from ..origin import START_FOLDER
from . import collectives, forking, host, slurm
from .supervisor import Supervisor

_PARENT = "FASTNLP_DS_PARENT"
_SIZES, _RANKS = (
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE", FASTNLP_DISTRIBUTED_CHECK),
    ("RANK", "LOCAL_RANK", FASTNLP_GLOBAL_RANK),
)
_JOB_VARIABLES = (*_SIZES, *_RANKS, _PARENT)
_MIN_JOIN_SECONDS = 1800.0  # a new rank first runs all of the script that precedes the Trainer
_MIN_CONNECT_SECONDS = 20.0
_QUIET_JOIN_SECONDS = 120.0


@dataclass(frozen=True, kw_only=True)
class World:
    placement: Placement
    rank: int
    size: int
    local_rank: int
    supervisor: Supervisor

    @property
    def device(self) -> torch.device:
        return self.placement.devices[self.local_rank]

    @contextmanager
    def device_as_local_rank(self) -> Iterator[None]:
        """ZeRO-3 takes LOCAL_RANK for the device's index, which is wrong for a list such as [2, 5]."""
        os.environ["LOCAL_RANK"] = str(self.local_rank if self.device.index is None else self.device.index)
        try:
            yield
        finally:
            os.environ["LOCAL_RANK"] = str(self.local_rank)


_world: World | None = None


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def under_launcher() -> bool:
    if FASTNLP_DISTRIBUTED_CHECK in os.environ:
        return False
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def plan(device: Any, wanted: str) -> tuple[Placement, int]:
    """Where the ranks of this host run, and the world size. Starts nothing."""
    local_size = world_size = None
    inherited = os.environ.get("RANK") == "0" and os.environ.get(_PARENT, str(os.getpid())) != str(os.getpid())
    for name in _JOB_VARIABLES if inherited and not dist.is_initialized() else ():  # rank 0 of a job ran this script
        os.environ.pop(name, None)
    if "RANK" not in os.environ and not dist.is_initialized() and slurm.num_tasks() > 1:
        os.environ.update(slurm.launcher_variables())
        if os.environ["RANK"] != "0":  # as fastNLP does at import under the launchers that it knows
            logger.setLevel("WARNING")
    if under_launcher():
        world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size)
    running = _world.placement if _world and dist.is_initialized() else None
    placement = accelerator.place(
        device,
        wanted,
        local_rank=local_rank(),
        local_world_size=local_size,
        running=running,
        cards_bound=slurm.num_tasks() == world_size,
    )
    started = os.environ.get(FASTNLP_DISTRIBUTED_CHECK)
    if world_size is None and len(placement.devices) > int(started or 1):
        _command()  # raises where there is no script
    if (running and running.devices != placement.devices) or (started and int(started) != len(placement.devices)):
        have = messages.some(running.devices) if running else f"{started} device(s)"
        raise RuntimeError(
            f"This job already runs on {have}, and cannot change to device={device!r}. "
            f"Give every Trainer and Evaluator in one script the same devices."
        )
    return placement, world_size or len(placement.devices)


def join(placement: Placement, timeout: float, output: str) -> World:
    """`output` is fastNLP's `output_from_new_proc`."""
    global _world
    if _world is None or not dist.is_initialized():
        _log_plainly_to_files()
        if placement.warning:
            messages.warn(placement.warning)
        _world = _start(placement, timeout, output)
    with warnings.catch_warnings(record=True) as refusals:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.14 deprecates the name, and still sets the timeout
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout), dist.group.WORLD)
    if refusals and _world.supervisor.timeout not in (0, timeout):
        messages.warn(f"The timeout stays {_world.supervisor.timeout:g} s: this backend cannot change it once set.")
    else:
        _world.supervisor.timeout = timeout
    return _world


def _log_plainly_to_files() -> None:
    """fastNLP's default handler would wrap every line of a log file into a narrow column."""
    by_rich = any(isinstance(handler, RichHandler) for handler in logger.handlers)
    if by_rich and not sys.stdout.isatty() and "ipykernel" not in sys.modules:
        logger.set_stdout("raw")


def _start(placement: Placement, timeout: float, output: str) -> World:
    limit = timedelta(seconds=max(timeout, _MIN_JOIN_SECONDS))
    if slurm.num_tasks() <= 1:  # srun gives each task its own cores
        accelerator.share_cores(len(placement.devices))
    supervisor = Supervisor()
    store: dist.Store
    owned = not dist.is_initialized()
    if not owned:
        store = dist.distributed_c10d._get_default_store()
        os.environ.setdefault("LOCAL_RANK", "0")
    elif under_launcher():
        store = next(dist.rendezvous("env://", timeout=limit))[0]
        # torchrun keeps its store over restarts, with the addresses of the dead ranks in it.
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    elif os.environ.get("RANK", "0") != "0" and _PARENT in os.environ:
        supervisor.watch_parent(int(os.environ[_PARENT]))
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=limit)
    else:
        store = _spawn(len(placement.devices), limit, output, supervisor)

    if owned:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _meet(store, rank, size, placement.accelerator.kind)
        limit = timedelta(seconds=max(timeout, _MIN_CONNECT_SECONDS))
        with collectives.connecting_quietly():
            dist.init_process_group(
                placement.accelerator.backend, store=store, rank=rank, world_size=size, timeout=limit
            )
    rank, size = dist.get_rank(), dist.get_world_size()
    supervisor.joined(dist.PrefixStore("fastnlp_ds", store), rank, size, owns_group=owned)
    os.environ[FASTNLP_GLOBAL_RANK] = str(rank)
    os.environ["fastnlp_torch_launch_not_ddp"] = "yes"  # noqa: SIM112  fastNLP's mark for a group that is its own
    os.environ[FASTNLP_LAUNCH_TIME] = collectives.share(os.environ[FASTNLP_LAUNCH_TIME])

    # DeepSpeed 0.20 would compile a shared-memory op for the CPU here, which needs a compiler and gains nothing.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.init_distributed(placement.accelerator.backend, dist_init_required=False)
    if placement.accelerator.is_host:
        host.tune_process()
        forking.wait_for_gloo_before_forks()
    # Left alone it makes a second world group, with a timeout and buffers of its own.
    groups._WORLD_GROUP = groups._WORLD_GROUP if not owned and groups._WORLD_GROUP else dist.group.WORLD
    world = World(placement=placement, rank=rank, size=size, local_rank=local_rank(), supervisor=supervisor)
    for name in ("assert_lst_len_same_as_other_ranks", "get_lst_from_rank0"):  # these run during training
        setattr(zero_utils, name, world.device_as_local_rank()(getattr(zero_utils, name)))
    return world


def _meet(store: dist.Store, rank: int, size: int, kind: str) -> None:
    """Wait until every rank is here. With different backends, they would wait for each other until the timeout."""
    store.set(f"kind/{rank}", kind)
    keys, deadline = [f"kind/{other}" for other in range(size)], time.monotonic() + _QUIET_JOIN_SECONDS
    while rank == 0 and not store.check(keys):
        if time.monotonic() > deadline:
            missing = messages.some(other for other, key in enumerate(keys) if not store.check([key]))
            messages.warn(f"Still waiting for rank(s) {missing} of {size} to reach the Trainer. Were all started?")
            break
        time.sleep(0.01)
    kinds = [value.decode() for value in store.multi_get(keys)]
    if odd := [other for other in range(size) if kinds[other] != kinds[0]]:
        store.add("kinds read", 1)
        while rank == 0 and store.add("kinds read", 0) < size:  # the store may end with rank 0
            time.sleep(0.05)
        raise RuntimeError(
            f"Rank 0 runs on {kinds[0]}, but rank {odd[0]} on {kinds[odd[0]]}. Run `fastnlp-ds doctor` on both hosts, "
            f"or name one kind with deepspeed_kwargs={{'accelerator': ...}}."
        )


def _spawn(size: int, limit: timedelta, output: str, supervisor: Supervisor) -> dist.Store:
    # Port 0 lets the system choose, and the port is held from then on, so two jobs cannot pick the same one.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=limit, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), RANK="0", LOCAL_RANK="0")
    os.environ.update(dict.fromkeys(_SIZES, str(size)) | {_PARENT: str(os.getpid())})
    children = {}
    for rank in range(1, size):
        own = dict.fromkeys(_RANKS, str(rank))
        stdout, stderr = _streams(output, rank)
        children[rank] = subprocess.Popen(
            _command(), env=os.environ | own, cwd=START_FOLDER, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    supervisor.watch_children(children)
    return store


def _command() -> list[str]:
    """The command that started this process, with the interpreter's own flags."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if "ipykernel" in sys.modules or not ((file and Path(file).exists()) or sys.argv[:1] == ["-c"]):
        raise RuntimeError(
            "Several ranks are started by running your script again, and a notebook or prompt has no script. "
            "Use one device here, or put the code in a file and run `python train.py`."
        )
    arguments = sys.orig_argv[1:]
    if file and main.__spec__ is None:
        script = next((i for i, word in enumerate(arguments) if Path(word).name == Path(file).name), None)
        if script is not None:
            arguments[script] = file
    return [sys.executable, *arguments]


def _streams(output: str, rank: int) -> tuple[Any, Any]:
    if output in ("all", "only_error", "ignore"):
        return None if output == "all" else subprocess.DEVNULL, subprocess.DEVNULL if output == "ignore" else None
    Path(output).mkdir(parents=True, exist_ok=True)
    return open(Path(output, f"{rank}_std.log"), "w"), open(Path(output, f"{rank}_err.log"), "w")
