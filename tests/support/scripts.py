"""Real scripts in real processes, started as a user would start them."""

import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
import time
import uuid
from types import SimpleNamespace

import psutil
import pytest

from . import warm_script
from .pool import ENVIRONMENT

TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
WARM_THEN_COLD = ["warm", pytest.param("cold", marks=pytest.mark.slow)]
"""Values for a script fixture. A warm script is forked from the pool, and can have two ranks at most."""


class Started:
    def __init__(self, arguments, folder, environment, by=(sys.executable,), **popen):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FASTNLP")}
        own = ENVIRONMENT | {
            "PYTHONUNBUFFERED": "1",
            "TEST_JOB": self._mark,
            "TEST_WITHOUT": "transformers torchmetrics",
        }
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                [*map(str, [*by, *arguments])],
                cwd=folder,
                env=inherited | own | environment,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | popen,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, count=1, timeout=120):
        deadline = time.monotonic() + timeout
        while self.output.count(text) < count:
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def processes(self):
        """The job's live processes, whoever their parent is now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if self._is_ours(process) and process.status() != "zombie":
                    found.append(process)
        return found

    def _is_ours(self, process):
        return process.environ().get("TEST_JOB") == self._mark

    def finish(self, timeout=180):
        """The exit code, once the job has ended and left no process behind."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None or self.processes():
            assert time.monotonic() < deadline, f"Still running: {self.processes()}\n{self.output}"
            time.sleep(0.1)
        return self.process.poll()


class Forked(Started):
    def __init__(self, arguments, folder, environment, pool):
        self._log = folder / f"{uuid.uuid4().hex}.log"
        self._log.touch()
        process = pool.fork(warm_script.run, [*map(str, arguments)], folder, environment, self._log)
        self.process = SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode, wait=process.join)

    def _is_ours(self, process):
        return os.getsid(process.pid) == self.process.pid


class Scripts:
    def __init__(self, folder, environment, pool=None):
        self.folder, self._environment, self._pool, self._started = folder, environment, pool, []

    def write(self, source, name="train.py"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def start(self, *arguments, env=None, **popen):
        if self._pool:
            assert not popen
            self._started.append(Forked(arguments, self.folder, env or {}, self._pool))
        else:
            self._started.append(Started(arguments, self.folder, self._environment | (env or {}), **popen))
        return self._started[-1]

    def run(self, *arguments, **kwargs):
        """The output of a job that must succeed."""
        job = self.start(*arguments, **kwargs)
        assert job.finish() == 0, job.output
        return job.output

    def close(self):
        for job in self._started:
            for process in job.processes():
                process.kill()
            job.process.wait()


def run_example(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    importlib.import_module(name).main()
