"""Warm ranks. Each job's ranks are forked from a process that has done the imports, and get a launcher's variables.

Since no rank is used twice, a job that fails, hangs or patches something leaves nothing behind for the next. A process
that has touched a real card cannot be forked, so on real cards each rank does its own imports.
"""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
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

from fastnlp_ds import accelerator

ROOT = Path(__file__).parents[2]
_PATH = f"{ROOT}{os.pathsep}{ROOT / 'tests/support/site'}"
ENVIRONMENT = {"PYTHONPATH": _PATH, "PYTHONDONTWRITEBYTECODE": "", "COLUMNS": "1000"}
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


class Pool:
    def __init__(self, environment=None):
        """Without an `environment`, the ranks use this host's cards if it has any."""
        self.num_cards = 0 if environment else accelerator.detect().num_cards()
        self.environment = ENVIRONMENT | (environment or {})
        self.outputs = []
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload([] if self.num_cards else ["tests.support.warm"])
        with mock.patch.dict(os.environ, self.environment, OMP_NUM_THREADS="1"):
            self._server.ensure_running()
        self.run(1, os.getpid, timeout=600)

    def check_size(self, size):
        """The tests replace this, to skip what needs more cards than there are."""

    def run(self, size, function, *args, timeout=120, **kwargs):
        """Each rank's result of `function`. Fails with every rank's output unless all succeed."""
        outcomes = self.attempt(size, function, *args, timeout=timeout, patient=False, **kwargs)
        if any(outcome.error or outcome.code for outcome in outcomes):
            parts = [f"--- rank {i}, code {o.code}\n{o.output}\n{o.error or ''}" for i, o in enumerate(outcomes)]
            raise RanksFailed("\n".join(parts))
        return [outcome.value for outcome in outcomes]

    def attempt(self, size, function, *args, timeout=120, patient=True, **kwargs):
        """Each rank's Outcome. Ranks still running after `timeout` are killed."""
        self.check_size(size)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        with tempfile.TemporaryDirectory() as folder:
            job = pickle.dumps((function, args, kwargs))
            new = multiprocessing.get_context("forkserver").Process
            ranks = [new(target=_rank, args=(rank, size, store.port, Path(folder), job)) for rank in range(size)]
            try:
                # multiprocessing has one server, and each pool needs its own.
                with (
                    _STARTING,
                    mock.patch.object(forkserver, "connect_to_new_process", self._server.connect_to_new_process),
                ):
                    for process in ranks:
                        process.start()
                deadline = time.monotonic() + timeout
                while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
                    if not patient and any(process.exitcode for process in ranks):
                        deadline = min(deadline, time.monotonic() + 2)
                    connection.wait([process.sentinel for process in ranks if process.is_alive()], 0.5)
                for process in filter(lambda process: process.is_alive(), ranks):
                    os.kill(process.pid, signal.SIGUSR2)
                    process.join(0.5)
            finally:
                for process in filter(lambda process: process.pid, ranks):
                    process.kill()
                    process.join()
            outcomes = [_outcome(Path(folder), rank, process.exitcode) for rank, process in enumerate(ranks)]
        self.outputs = [outcome.output for outcome in outcomes]
        return outcomes


def _outcome(folder, rank, code):
    result, log = folder / f"{rank}.result", folder / f"{rank}.log"
    value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, "It was killed, or hung.")
    return Outcome(value, error, code, log.read_text() if log.exists() else "")


def _rank(rank, size, port, folder, job):
    import fastnlp_ds  # noqa: F401, I001
    from fastNLP import logger
    from fastNLP.envs.set_env_on_import import set_env_on_import

    from fastnlp_ds.runtime.precision import map_tensors

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(signal.SIGUSR2, log)  # shows where a rank hung
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    del os.environ["FASTNLP_LAUNCH_TIME"]
    set_env_on_import()
    logger.set_stdout("raw")
    logger.setLevel("WARNING" if rank else "INFO")
    function, args, kwargs = pickle.loads(job)
    try:
        result, code = (map_tensors(function(*args, **kwargs), lambda tensor: tensor.cpu()), None), 0
    except BaseException as error:
        result, code = (None, traceback.format_exc()), error.code if isinstance(error, SystemExit) else 1
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    if not code:
        atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)
