"""Real scripts in real processes, started as a user would start them."""

import os
import subprocess
import sys
import textwrap
import time
import uuid

import psutil

from .pool import ENVIRONMENT

TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


class Started:
    def __init__(self, arguments, folder, environment, by=(sys.executable,), **popen):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FASTNLP")}
        own = ENVIRONMENT | {"PYTHONUNBUFFERED": "1", "TEST_JOB": self._mark}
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
        for process in psutil.process_iter(["environ", "status"]):
            if (process.info["environ"] or {}).get("TEST_JOB") == self._mark and process.info["status"] != "zombie":
                found.append(process)
        return found

    def finish(self, timeout=180):
        """The exit code, once the job has ended and left no process behind."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None or self.processes():
            assert time.monotonic() < deadline, f"Still running: {self.processes()}\n{self.output}"
            time.sleep(0.1)
        return self.process.returncode


class Scripts:
    def __init__(self, folder, environment):
        self.folder, self._environment, self._started = folder, environment, []

    def write(self, source, name="train.py"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def start(self, *arguments, env=None, **popen):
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
