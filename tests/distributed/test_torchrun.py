"""Real torchrun agents: restarts over two of them, their signals, and their default of one thread."""

import functools
import os
import signal

import pytest
import torch
from torch.distributed.launcher import LaunchConfig

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.distributed.launch import torchrun
from tests.support import toy
from tests.support.launchers import LAUNCH, PATH, SCRIPT, free_port
from tests.support.scripts import TORCHRUN


def start_agent(script, kind, port, number, **variables):
    variables |= PATH | {"OMP_NUM_THREADS": "1"}
    if kind == "static":
        variables |= {"NODE_RANK": str(number), "RANKS_PER_HOST": "1", "MAX_RESTARTS": "3", "MASTER_PORT": port}
        return script.start("train.py", env=variables | {"MASTER_ADDR": "127.0.0.1"}, by=[LAUNCH / "torchrun.sh"])
    flags = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    flags += [f"--rdzv-conf=is_host={not number},keep_alive_interval=2", "--rdzv-id=job", "--local-addr=127.0.0.1"]
    return script.start("-m", "torch.distributed.run", *flags, "train.py", env=variables)


def assert_ends_as_if_undisturbed(script, ranks, agents):
    assert [agent.finish() for agent in agents] == [0, 0], [agent.output for agent in agents]
    toy.assert_close(torch.load(script.folder / "0.pt"), ranks.run(2, toy.train, toy.Job())[0][0], 0)


@pytest.mark.slow
def test_two_agents_restart_when_ones_worker_fails(cpu_script, cpu_ranks):
    """The other's worker is busy, so its agent restarts for the change of membership, which it does not count."""
    cpu_script.write(SCRIPT)
    port = free_port()
    agents = [start_agent(cpu_script, "c10d", port, n, **{name: "1"}) for n, name in enumerate(["BUSY", "FAILS"])]
    for agent in agents:
        agent.wait_for("paused")
    (cpu_script.folder / "go on").touch()
    assert_ends_as_if_undisturbed(cpu_script, cpu_ranks, agents)


@pytest.mark.parametrize("kind", ["static", "c10d"])
@pytest.mark.slow
@pytest.mark.repeats("static")
def test_an_agent_is_replaced(cpu_script, cpu_ranks, kind):
    cpu_script.write(SCRIPT)
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or c10d's new agent never starts a worker
    start = functools.partial(start_agent, cpu_script, kind, free_port(), **unshared)
    kept, lost = start(0), start(1)
    for agent in (kept, lost):
        agent.wait_for("paused")
    for process in lost.processes():
        process.kill()
    (cpu_script.folder / "go on").touch()
    assert_ends_as_if_undisturbed(cpu_script, cpu_ranks, [kept, start(1)])


@pytest.mark.parametrize("by_file", [True, False], ids=["torchrun.sh", "bare torchrun"])
@pytest.mark.slow
def test_sigusr1_to_torchrun_saves(cpu_script, by_file):
    cpu_script.write(SCRIPT)
    variables = PATH | {"PREEMPT": "1", "ASYNC": "1", "NODE_RANK": "0", "NUM_HOSTS": "1", "RANKS_PER_HOST": "2"}
    if by_file:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        job = cpu_script.start("train.py", env=variables, by=[LAUNCH / "torchrun.sh"])
    else:
        job = cpu_script.start(*TORCHRUN, "--nproc-per-node=2", "train.py", env=variables)
    job.wait_for("paused", count=2)
    os.kill(job.process.pid, signal.SIGUSR1)
    job.wait_for("closing signal SIGUSR1", count=2) if by_file else job.process.wait(30)
    (cpu_script.folder / "go on").touch()
    job.finish()
    assert latest_checkpoint(cpu_script.folder / "out").endswith("batch_5-preempted"), job.output
    assert ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600" in job.output) != by_file


@pytest.mark.parametrize(
    ("chosen", "expected"), [({}, 3), ({"OMP_NUM_THREADS": "1"}, 1), ({"SLURM_STEP_NUM_TASKS": "2"}, 3)]
)
@pytest.mark.slow
def test_ranks_share_the_cores_unless_the_user_chose_one_thread(cpu_script, monkeypatch, chosen, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    six_cores = (
        "\n    import os, psutil; os.sched_getaffinity, psutil.cpu_count = lambda _: range(6), lambda logical=0: 6"
    )
    cpu_script.write(six_cores + SCRIPT)
    job = cpu_script.start(*TORCHRUN, "--nproc-per-node=2", "train.py", env=chosen)
    job.wait_for("paused", count=2)
    assert job.output.count(f"paused with {expected} thread(s)") == 2


def test_a_torchrun_that_ignores_the_longer_wait_is_warned_of(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    monkeypatch.setattr(LaunchConfig, "shutdown_timeout", 30, raising=False)  # which torch 2.9 lacks
    assert torchrun.shutdown_warning() is None
    monkeypatch.delattr(LaunchConfig, "shutdown_timeout")
    assert "Use a newer torchrun" in torchrun.shutdown_warning()
