"""Running a script twice, each time in processes of its own, and saying how that went."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from fastnlp_ds.commands.check.settings import HASH_SEED, VARIABLE, Outcome, Settings

_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_NO_TRACKING = {"FITLOG_FLAG": "NO_COMMIT", "WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled"}
_OUT_OF_MEMORY = re.compile(r"(?i)(MemoryError|Error: .*(out of memory|can(no|')t allocate memory|bad_alloc))")
_SHOWN_LINES = 40
_GRACE_SECONDS = 3.0


def check(script: Path, arguments: list[str], *, ranks: int | None, steps: int) -> bool:
    """Print the gaps between the two runs, and return whether they are rounding. Raises if there are none to print."""
    if not script.is_file():
        raise FileNotFoundError(f"There is no script {script}.")
    if min(steps, 1 if ranks is None else ranks) < 1:
        raise ValueError("--ranks and --steps must be 1 or more.")
    if all(name in os.environ for name in _LAUNCHERS):
        raise ValueError("The check starts its own ranks. Run it without a launcher, and pass --ranks.")
    command = [sys.executable, "-m", "fastnlp_ds.commands.check.runner", str(script.absolute()), *arguments]
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fastnlp-check-"))).resolve()
        (record := root / "record").mkdir()
        settings = Settings(folder=root / "a", record=record, steps=steps, is_reference=False, command_pid=os.getpid())
        print(f"Running {script} as written...", flush=True)
        outcome = _run(command, settings, ranks)
        if outcome.kind == "needs_ranks":
            ranks = int(outcome.text)
            print(f"It names no device, so it gets {ranks} rank(s), as from torchrun. --ranks chooses.", flush=True)
            _run(command, replace(settings, folder=root / "b"), ranks)
        print("Running it in one process, without deepspeed_kwargs...", flush=True)
        outcome = _run(command, replace(settings, folder=root / "c", is_reference=True), ranks and 1)
    print(f"\n{outcome.text}")
    return outcome.kind == "passed"


def _run(command: list[str], settings: Settings, ranks: int | None) -> Outcome:
    """Run the script until the check ends it. With `ranks` None, it is started as `python` would start it."""
    (settings.folder / "tmp").mkdir(parents=True)
    log = settings.folder / "output.log"
    common = os.environ | _NO_TRACKING | {VARIABLE: settings.to_variable(), "TMPDIR": str(settings.folder / "tmp")}
    common |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    environments = [common] if ranks is None else [common | own for own in _launcher_variables(ranks)]
    environments[0].setdefault("PYTHONHASHSEED", HASH_SEED)
    with ExitStack() as stack:
        file = stack.enter_context(open(log, "ab"))
        processes = []
        for variables in environments:
            process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
            stack.callback(_end_session, process)
            processes.append(process)
        code = _wait(processes)
    outcome = settings.outcome()
    if outcome is None:
        raise ValueError(_failure(log, code, is_reference=settings.is_reference))
    if outcome.kind == "impossible":
        raise ValueError(f"The script cannot be checked. {outcome.text}")
    return outcome


def _launcher_variables(ranks: int) -> list[dict[str, str]]:
    """What torchrun would give each rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


def _wait(processes: list["subprocess.Popen[bytes]"]) -> int:
    """Wait until rank 0 has ended or another has failed, and return the first exit code that is not 0."""
    while processes[0].poll() is None and not any(process.poll() for process in processes):
        time.sleep(0.1)
    code = next(filter(None, (process.poll() for process in processes)), 0)
    with suppress(subprocess.TimeoutExpired):
        processes[0].wait(_GRACE_SECONDS)  # it may be about to print the same error
    return code


def _end_session(process: "subprocess.Popen[bytes]") -> None:
    """End a process, and the ranks and workers that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _failure(log: Path, code: int, *, is_reference: bool) -> str:
    """Why a run has ended before the check ended it, with the end of its output."""
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:])
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with exit code {code}"
    output = f" Its output ends with:\n\n{tail}" if tail else ""
    if is_reference and (code == -signal.SIGKILL or _OUT_OF_MEMORY.search(tail)):
        cause = "was killed, as happens when the host runs out of memory" if code < 0 else "ran out of memory"
        return (
            f"One process cannot hold the batch of all ranks, with the model and the optimizer in fp32: it {cause}. "
            f"Nothing was compared. Check the script with a smaller batch size, fewer ranks or a smaller model."
        )
    if code == 0:
        return f"The script ended before any Trainer's run(), so there was nothing to check.{output}"
    if is_reference:
        return f"The script runs as written, but in one process without deepspeed_kwargs it {how}.{output}"
    return f"The script {how} as written, so nothing was compared.{output}"
