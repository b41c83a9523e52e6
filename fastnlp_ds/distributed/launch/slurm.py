"""Tasks that Slurm's srun started, described as torchrun would describe them."""

import os
import re

_PORTS = range(15000, 25000)  # below the range that the system hands out, and clear of HCCL's


def num_tasks() -> int:
    """The number of tasks in this job step. A batch script is no step, and a shell is no rank."""
    return 0 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))


def launcher_variables() -> dict[str, str]:
    """The environment variables that torchrun would give this task."""
    slurm = {key.removeprefix("SLURM_"): value for key, value in os.environ.items() if key.startswith("SLURM_")}
    port = _PORTS[(int(slurm["JOB_ID"]) * 16 + int(slurm.get("STEP_ID", 0))) % len(_PORTS)]
    return {
        "RANK": slurm["PROCID"],
        "LOCAL_RANK": slurm["LOCALID"],
        "WORLD_SIZE": str(num_tasks()),
        "LOCAL_WORLD_SIZE": str(_counts(slurm["STEP_TASKS_PER_NODE"])[int(slurm["NODEID"])]),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _first_host(slurm["STEP_NODELIST"]),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
    }


def _counts(tasks_per_node: str) -> list[int]:
    """Such as "8(x2),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(nodelist: str) -> str:
    """Such as "rack[1-2]-npu[07,09-12],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
