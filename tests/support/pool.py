"""Warm ranks. Each job's ranks are forked from a process that has done the imports, and get a launcher's variables.

A rank is used once, so a job that fails, hangs or patches something leaves nothing behind for the next. Jobs that are
marked `reusable` share ranks until one fails. A process that has touched a real card cannot be forked, so on real
cards each rank does its own imports.
"""

import atexit
import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from fastnlp_ds import messages
from fastnlp_ds.devices import accelerator

from . import cards

ROOT = Path(__file__).parents[2]
_PATH = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests/support/site"), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = {"PYTHONPATH": _PATH, "PYTHONDONTWRITEBYTECODE": "", "COLUMNS": "1000", "NVIDIA_TF32_OVERRIDE": "0"}
_STARTING = threading.Lock()
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
SIMULATED_NPU = {
    "PYTHONPATH": f"{_PATH}{os.pathsep}{ROOT / 'tests/support/simulated'}",
    "ASCEND_HOME_PATH": str(ROOT / "tests/support/simulated"),
    "ASCEND_RT_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
}


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    code: int | None = None
    output: str = ""


class RanksFailed(AssertionError):
    pass


def reusable(function):
    """Mark a job's function as one that leaves nothing behind in its process, so that it needs no new ranks."""
    function.reusable = True
    return function


def is_simulated():
    """Whether this process itself has the simulated NPU."""
    return "simulated" in getattr(sys.modules.get("torch_npu"), "__version__", "")


class Pool:
    def __init__(self, environment=None):
        """Without an `environment`, the ranks use this host's cards if it has any, and share them if it has too few."""
        self.num_cards = 0 if environment else accelerator.detect().num_cards()
        self.environment = ENVIRONMENT | (environment or {})
        self.outputs = []
        self.collectives = "ours"  # or "deepspeed", which keeps the code that cards run on CPU ranks too
        self.kept = KeptRanks(self)
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload([] if self.num_cards else ["tests.support.warm"])
        with mock.patch.dict(os.environ, self.environment, OMP_NUM_THREADS="1"):
            self._server.ensure_running()
        if not self.num_cards:
            self.run(1, os.getpid, timeout=600)

    def run(self, size, function, *args, timeout=120, **kwargs):
        """Each rank's result of `function`. Fails with every rank's output unless all succeed."""
        if getattr(function, "reusable", False) and "device" not in kwargs:  # kept ranks have their devices
            return self.kept.run(size, function, *args, timeout=timeout, **kwargs)
        return _values(self.attempt(size, function, *args, timeout=timeout, patient=False, **kwargs))

    def attempt(self, size, function, *args, timeout=120, patient=True, **kwargs):
        """Each rank's Outcome. Ranks still running after `timeout` are killed."""
        with contextlib.closing(self.start(size)) as ranks:
            outcomes = ranks.attempt((function, args, kwargs), timeout, patient=patient, last=True)
        self.outputs = [outcome.output for outcome in outcomes]
        return outcomes

    def start(self, size):
        return _Ranks(self, size)

    def fork(self, function, *args):
        """A started process that has done the imports."""
        process = multiprocessing.get_context("forkserver").Process(target=function, args=args)
        # multiprocessing has one server, and each pool needs its own.
        with _STARTING, mock.patch.object(forkserver, "connect_to_new_process", self._server.connect_to_new_process):
            process.start()
        return process


class KeptRanks:
    """Ranks that run one job after another. After a failure, new ones start."""

    START_SECONDS = 90
    JOB_SECONDS = 40 if accelerator.detect().num_cards() and not is_simulated() else 180  # a real card's time is scarce

    def __init__(self, pool):
        self._pool, self._started = pool, {}

    def run(self, size, function, *args, timeout=JOB_SECONDS, **kwargs):
        jobs, kind = [((function, args, kwargs), timeout)], (size, self._pool.collectives)
        if kind not in self._started:
            self._started[kind] = self._pool.start(size)
            jobs.insert(0, ((os.getpid, (), {}), self.START_SECONDS))
        try:
            for job in jobs:
                values = _values(outcomes := self._started[kind].attempt(*job, patient=False, last=False))
        except BaseException:
            self._started.pop(kind).close()
            raise
        self._pool.outputs = [outcome.output for outcome in outcomes]
        return values

    def close(self):
        while self._started:
            self._started.popitem()[1].close()


def _values(outcomes):
    if any(outcome.error or outcome.code for outcome in outcomes):
        parts = [f"--- rank {i}, code {o.code}\n{o.output}\n{o.error or ''}" for i, o in enumerate(outcomes)]
        raise RanksFailed("\n".join(parts))
    return [outcome.value for outcome in outcomes]


class _Ranks:
    def __init__(self, pool, size):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._folder, self._pipes = Path(tempfile.mkdtemp()), {}
        shared = 0 < pool.num_cards < size
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            process = pool.fork(_rank, rank, size, self._store.port, self._folder, theirs, shared, pool.collectives)
            theirs.close()
            self._pipes[process] = ours

    def attempt(self, job, timeout, *, patient, last):
        """A rank exits after its `last` job or a failed one. After any other it reports through its pipe."""
        (self._folder / "job").write_bytes(pickle.dumps(job))
        busy, deadline = dict(self._pipes), time.monotonic() + timeout
        for pipe in busy.values():
            with contextlib.suppress(OSError):  # its outcome will say that it has gone
                pipe.send(last)
        while busy and time.monotonic() < deadline:
            connection.wait([*(process.sentinel for process in busy), *([] if last else busy.values())], 0.5)
            busy = {process: pipe for process, pipe in busy.items() if process.is_alive() and not _reported(pipe)}
            if not patient and any(process.exitcode for process in self._pipes):
                deadline = min(deadline, time.monotonic() + 2)
        for process in filter(lambda process: process.is_alive(), busy):
            os.kill(process.pid, signal.SIGUSR2)
            process.join(0.5)
            process.kill()
            process.join()
        return [_take_outcome(self._folder, rank, process.exitcode) for rank, process in enumerate(self._pipes)]

    def close(self):
        for process, pipe in self._pipes.items():
            process.kill()
            process.join()
            pipe.close()
        shutil.rmtree(self._folder)


def _reported(pipe):
    with contextlib.suppress(EOFError, OSError):
        return pipe.poll() and pipe.recv()
    return False


def _take_outcome(folder, rank, code):
    result, log = folder / f"{rank}.result", folder / f"{rank}.log"
    value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, "It was killed, or hung.")
    outcome = Outcome(value, error, code, log.read_text() if log.exists() else "")
    result.unlink(missing_ok=True)
    log.write_text("")
    return outcome


def set_up_fastnlp():
    """Repeat what fastNLP's import does by the environment, which has changed since."""
    from fastNLP import logger
    from fastNLP.envs.set_env_on_import import set_env_on_import

    set_env_on_import()
    logger.set_stdout("raw")
    logger.setLevel("INFO" if os.environ.get("RANK", "0") == "0" else "WARNING")


def _rank(rank, size, port, folder, pipe, shared, collectives):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(signal.SIGUSR2, log)  # shows where a rank hung

    from fastnlp_ds.distributed.failure import supervisor
    from fastnlp_ds.tensors import map_tensors

    supervisor._POLL_SECONDS = 0.005
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.pop("FASTNLP_LAUNCH_TIME", None)
    set_up_fastnlp()
    multiprocessing.set_start_method("fork", force=True)  # as in a script. The pool has left its own
    if shared:
        cards.share_cards(size)
    if collectives == "deepspeed":
        cards.keep_deepspeeds_collectives()
    while True:
        last = pipe.recv()
        messages.warn_once.cache_clear()
        function, args, kwargs = pickle.loads((folder / "job").read_bytes())
        try:
            result, code = (map_tensors(function(*args, **kwargs), lambda tensor: tensor.cpu()), None), 0
        except BaseException as error:
            result, code = (None, traceback.format_exc()), error.code if isinstance(error, SystemExit) else 1
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        if last and not code:
            atexit._run_exitfuncs()
        sys.stdout.flush()
        if last or result[1]:
            os._exit(code)
        pipe.send(True)
