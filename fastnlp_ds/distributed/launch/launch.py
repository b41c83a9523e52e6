"""Starting or joining the ranks, once in a process."""

import contextlib
import fcntl
import logging
import os
import socket
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from fastNLP import logger
from fastNLP.envs import FASTNLP_DISTRIBUTED_CHECK, FASTNLP_GLOBAL_RANK, FASTNLP_LAUNCH_TIME

from fastnlp_ds import messages
from fastnlp_ds.devices import host
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.failure import interception
from fastnlp_ds.distributed.failure.supervisor import Supervisor
from fastnlp_ds.distributed.job import MIN_CONNECT_SECONDS, Job
from fastnlp_ds.distributed.launch import forking, slurm, torchrun
from fastnlp_ds.distributed.launch.placement import Placement, place
from fastnlp_ds.distributed.mesh import Mesh, connecting_quietly
from fastnlp_ds.origin import START_FOLDER, in_notebook

_PARENT = "FASTNLP_DS_PARENT"
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", FASTNLP_DISTRIBUTED_CHECK)
_RANKS = ("RANK", "LOCAL_RANK", FASTNLP_GLOBAL_RANK)
_JOB_VARIABLES = (*_SIZES, *_RANKS, _PARENT)
_MIN_JOIN_SECONDS = 1800.0  # a new rank first runs all of the script that precedes the Trainer
_QUIET_JOIN_SECONDS = 120.0


def local_rank() -> int:
    """This rank's number on its host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def under_launcher() -> bool:
    """Whether another program, or the user's own code, has started the ranks."""
    if FASTNLP_DISTRIBUTED_CHECK in os.environ:
        return False
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def plan(device: Any, wanted: str) -> tuple[Placement, int]:
    """Where the ranks of this host run, and the world size. Starts nothing."""
    local_size = world_size = None
    inherited = os.environ.get("RANK") == "0" and os.environ.get(_PARENT, str(os.getpid())) != str(os.getpid())
    if inherited and not dist.is_initialized():  # rank 0 of a job ran this script
        for name in _JOB_VARIABLES:
            os.environ.pop(name, None)
    if "RANK" not in os.environ and not dist.is_initialized() and slurm.num_tasks() > 1:
        os.environ.update(slurm.launcher_variables())
        if os.environ["RANK"] != "0":  # as fastNLP does at import under the launchers that it knows
            logger.setLevel("WARNING")
    if under_launcher():
        world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size)
    running = job.placement if (job := Job.current()) else None
    placement = place(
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


def join(placement: Placement, timeout: float, output: str) -> Job:
    """Start or join the ranks, unless that is done, and set their timeout. `output` is `output_from_new_proc`."""
    job = Job.current() or _start(placement, timeout, output)
    with warnings.catch_warnings(record=True) as refusals:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.14 deprecates the name, and still sets the timeout
        for group in job.mesh.groups():
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout), group)
    if refusals and job.supervisor.timeout not in (0, timeout):
        messages.warn(f"The timeout stays {job.supervisor.timeout:g} s: this backend cannot change it once set.")
    else:
        job.supervisor.timeout = timeout
    return job


def _start(placement: Placement, timeout: float, output: str) -> Job:
    if placement.warning:
        messages.warn(placement.warning)
    limit = timedelta(seconds=max(timeout, _MIN_JOIN_SECONDS))
    if slurm.num_tasks() <= 1 or torchrun.agent():  # a rank that is a task of srun has its own cores
        host.share_cores(len(placement.devices), overriding=torchrun.chose_one_thread())
    supervisor = Supervisor()
    store: dist.Store
    owned = not dist.is_initialized()
    if not owned:
        store = dist.distributed_c10d._get_default_store()
        os.environ.setdefault("LOCAL_RANK", "0")
    elif under_launcher():
        store = next(dist.rendezvous("env://", timeout=limit))[0]
    elif os.environ.get("RANK", "0") != "0" and _PARENT in os.environ:
        supervisor.watch_parent(int(os.environ[_PARENT]))
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=limit)
    else:
        store = _spawn(len(placement.devices), limit, output, supervisor)

    rank = int(os.environ["RANK"]) if owned else dist.get_rank()
    size = int(os.environ["WORLD_SIZE"]) if owned else dist.get_world_size()
    store = _meet(store, rank, size, placement.accelerator.kind, limit)
    if size > len(placement.devices):
        _choose_gloo_interface(store, is_last=rank == size - 1)
    limit = timedelta(seconds=max(timeout, MIN_CONNECT_SECONDS))
    if owned:
        with connecting_quietly():
            backend = placement.accelerator.backend
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    earlier = forking.threads()
    mesh = Mesh(limit)
    # On cards only the side group's threads are gloo's, and the cards' own libraries may spin for ever.
    forking.wait_for_gloo_before_forks(None if placement.accelerator.on_cpu else frozenset(forking.threads() - earlier))
    Job.latest = job = Job(placement=placement, local_rank=local_rank(), mesh=mesh, supervisor=supervisor)
    supervisor.joined(dist.PrefixStore("fastnlp_ds", store), rank, size, owns_group=owned)
    if size > 1:
        interception.install()
    os.environ[FASTNLP_GLOBAL_RANK] = str(rank)
    os.environ["fastnlp_torch_launch_not_ddp"] = "yes"  # noqa: SIM112  fastNLP's mark for a group that is its own
    os.environ[FASTNLP_LAUNCH_TIME] = collectives.share(os.environ[FASTNLP_LAUNCH_TIME])
    return job


def _choose_gloo_interface(store: dist.Store, *, is_last: bool) -> None:
    """Have gloo use the route to the master. It would go by the host's name, which often stands for the loopback."""
    if is_last:  # on the master's own host its name may stand for the loopback too
        address = ""
        with contextlib.suppress(OSError, KeyError):
            address = socket.gethostbyname(os.environ["MASTER_ADDR"])
        store.set("master address", address)
    if not (address := store.get("master address").decode()):
        return
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # which sends nothing
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == probe.getsockname()[0] for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _meet(store: dist.Store, rank: int, size: int, kind: str, limit: timedelta) -> dist.Store:
    """Wait until every rank is here, and return a part of the store that no earlier start of this job has used.

    torchrun keeps its store over restarts, with the addresses of dead ranks in it, and its hosts count the restarts
    differently. So each rank draws a ticket, and rank 0 answers every ticket with its own, which names that part.
    """
    tickets = dist.PrefixStore("fastnlp_ds/tickets", store)
    ticket = tickets.add("drawn", 1)
    store = dist.PrefixStore(f"start{ticket if rank == 0 else int(tickets.get(str(ticket)))}", store)
    store.set(f"kind/{rank}", kind)
    keys = [f"kind/{other}" for other in range(size)]
    began = time.monotonic()
    num_answered = 0
    has_warned = False
    while rank == 0 and not store.check(keys):
        for number in range(num_answered + 1, (num_answered := tickets.add("drawn", 0)) + 1):
            tickets.set(str(number), str(ticket))
        is_over = (waited := time.monotonic() - began) > limit.total_seconds()
        if is_over or (waited > _QUIET_JOIN_SECONDS and not has_warned):
            missing = messages.some(other for other, key in enumerate(keys) if not store.check([key]))
            if is_over:
                raise RuntimeError(f"Rank(s) {missing} of {size} never reached the Trainer. Were all started?")
            messages.warn(f"Still waiting for rank(s) {missing} of {size} to reach the Trainer. Were all started?")
            has_warned = True
        time.sleep(0.01)
    # With different backends, they would wait for each other until the timeout.
    kinds = [value.decode() for value in store.multi_get(keys)]
    if odd := [other for other in range(size) if kinds[other] != kinds[0]]:
        store.add("kinds read", 1)
        while rank == 0 and store.add("kinds read", 0) < size:  # the store may end with rank 0
            time.sleep(0.05)
        raise RuntimeError(
            f"Rank 0 runs on {kinds[0]}, but rank {odd[0]} on {kinds[odd[0]]}. Run `fastnlp-ds doctor` on both hosts, "
            f"or name one kind with deepspeed_kwargs={{'accelerator': ...}}."
        )
    return store


def _spawn(size: int, limit: timedelta, output: str, supervisor: Supervisor) -> dist.Store:
    # Port 0 lets the system choose, and the port is held from then on, so two jobs cannot pick the same one.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=limit, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), RANK="0", LOCAL_RANK="0")
    os.environ.update(dict.fromkeys(_SIZES, str(size)) | {_PARENT: str(os.getpid())})
    _append_to_log_files()
    children = {}
    for rank in range(1, size):
        own = dict.fromkeys(_RANKS, str(rank))
        stdout, stderr = _streams(output, rank)
        children[rank] = subprocess.Popen(
            _command(), env=os.environ | own, cwd=START_FOLDER, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    supervisor.watch_children(children)
    return store


def _append_to_log_files() -> None:
    """The new ranks will append to the files of `logger.add_file`, and rank 0 would write over their lines."""
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler) and handler.stream:
            fcntl.fcntl(handler.stream, fcntl.F_SETFL, os.O_APPEND)


def _command() -> list[str]:
    """The command that started this process, with the interpreter's own flags."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if in_notebook() or not ((file and Path(file).exists()) or sys.argv[:1] == ["-c"]):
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
