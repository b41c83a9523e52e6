"""Warm ranks. Each job's ranks are forked from a process that has done the imports, and get a launcher's variables.

Since no rank is used twice, a job that fails, hangs or patches something leaves nothing behind for the next.
"""

import atexit
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    code: int | None = None
    output: str = ""


class RanksFailed(AssertionError):
    pass


class Pool:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tests.support.warm"])
        self.outputs = []

    def start(self):
        before = dict(os.environ)
        os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", COLUMNS="1000")
        try:
            self.run(1, os.getpid)
        finally:
            os.environ.clear()
            os.environ.update(before)

    def run(self, size, function, *args, timeout=120, **kwargs):
        """Each rank's result of `function`. Fails with every rank's output unless all succeed."""
        outcomes = self.attempt(size, function, *args, timeout=timeout, patient=False, **kwargs)
        if any(outcome.error or outcome.code for outcome in outcomes):
            parts = [f"--- rank {i}, code {o.code}\n{o.output}\n{o.error or ''}" for i, o in enumerate(outcomes)]
            raise RanksFailed("\n".join(parts))
        return [outcome.value for outcome in outcomes]

    def attempt(self, size, function, *args, timeout=120, patient=True, **kwargs):
        """Each rank's Outcome. Ranks still running after `timeout` are killed."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        with tempfile.TemporaryDirectory() as folder:
            job = pickle.dumps((function, args, kwargs))
            ranks = [
                self._context.Process(target=_rank, args=(rank, size, store.port, Path(folder), job))
                for rank in range(size)
            ]
            try:
                for process in ranks:
                    process.start()
                deadline = time.monotonic() + timeout
                while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
                    if not patient and any(process.exitcode for process in ranks):
                        deadline = min(deadline, time.monotonic() + 2)
                    time.sleep(0.01)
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
    from fastNLP import logger
    from fastNLP.envs.set_env_on_import import set_env_on_import

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    del os.environ["FASTNLP_LAUNCH_TIME"]
    set_env_on_import()
    logger.set_stdout("raw")
    logger.setLevel("WARNING" if rank else "INFO")
    function, args, kwargs = pickle.loads(job)
    try:
        result, code = (function(*args, **kwargs), None), 0
    except BaseException as error:
        result, code = (None, traceback.format_exc()), error.code if isinstance(error, SystemExit) else 1
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    if not code:
        atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)
