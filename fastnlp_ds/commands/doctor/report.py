"""The findings: versions from the packages' metadata, and the rest from the examination's own process."""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata

from fastnlp_ds import __version__
from fastnlp_ds.devices import accelerator

_MARK = "finding: "
_SECONDS = 600
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    topic: str
    text: str
    fatal: bool = False

    def send(self) -> None:
        """Print it for the reporting process to read."""
        print(_MARK + json.dumps(asdict(self)), flush=True)


def examine(wanted: str) -> Iterator[Finding]:
    """Yield the findings as they come."""
    yield Finding("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("fastnlp_ds", __version__)
    for name in ("fastNLP", "deepspeed", "torch", *accelerator.PACKAGES):
        try:
            yield Finding(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            if name not in accelerator.PACKAGES:
                yield Finding(name, f"MISSING. Run `pip install {name}`.", fatal=True)
    yield from _from_examination(wanted)


def _from_examination(wanted: str) -> Iterator[Finding]:
    environment = {key: value for key, value in os.environ.items() if key not in _LAUNCHER_VARIABLES}
    command = [sys.executable, "-m", "fastnlp_ds.commands.doctor.examination", wanted]
    explained = False
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
        )

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(_SECONDS, stop)
        timer.start()
        try:
            for line in process.stdout or []:
                if line.startswith(_MARK):
                    finding = Finding(**json.loads(line.removeprefix(_MARK)))
                    explained |= finding.fatal
                    yield finding
            code = process.wait()
            timed_out = not timer.is_alive()
        finally:
            timer.cancel()
            stop()
        if code and not explained:
            errors.seek(0)
            how = f"it hung for {_SECONDS} s" if timed_out else f"it ended with code {code}"
            yield Finding("training", f"FAILED: {how}.\n{''.join(errors.readlines()[-25:]).rstrip()}", fatal=True)
