"""What a rank must know of the torchrun that started it."""

import contextlib
import os

import psutil

_DEFAULT_SHUTDOWN_SECONDS = 30


def agent() -> psutil.Process | None:
    """The process that started this rank, if it runs under torchrun."""
    return psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None


def hosts_the_store() -> bool:
    """Whether the job's store lies in torchrun, and so outlives rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def chose_one_thread() -> bool:
    """Whether OMP_NUM_THREADS=1 is torchrun's default. The user's own would be in the environment it began with."""
    with contextlib.suppress(psutil.Error):
        if os.environ.get("OMP_NUM_THREADS") == "1" and (parent := agent()):
            return "OMP_NUM_THREADS" not in parent.environ()
    return False


def shutdown_warning() -> str | None:
    """A warning, if torchrun would kill this rank soon after it has asked it to stop."""
    if (parent := agent()) is None:
        return None
    from torch.distributed.launcher.api import LaunchConfig

    can_wait = hasattr(LaunchConfig, "shutdown_timeout")
    is_told = bool({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "PET_SHUTDOWN_TIMEOUT"} & os.environ.keys())
    with contextlib.suppress(psutil.Error):
        is_told = is_told or any(word.startswith("--shutdown") for word in parent.cmdline())
    if can_wait and is_told:
        return None
    fix = "Start it with TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600" if can_wait else "Use a newer torchrun, which can wait"
    return (
        f"torchrun kills its ranks {_DEFAULT_SHUTDOWN_SECONDS} s after a SIGTERM, which may cut the last batch and the "
        f"save short. {fix}, or signal the ranks themselves."
    )
