"""configs/launch/slurm.sbatch under a real Slurm of one node, which the test starts."""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
import torch

from tests.support import runs, toy
from tests.support.launchers import LAUNCH, PATH, SCRIPT, free_port
from tests.support.pool import ENVIRONMENT

can_start = os.getuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged")))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_start, reason="It needs root, and slurm-wlm.")]

CONFIG = """
    ClusterName=test
    SlurmctldHost={host}(127.0.0.1)
    SlurmctldPort={ports[0]}
    SlurmdPort={ports[1]}
    SlurmUser=root
    AuthInfo=socket={folder}/munge,cred_expire=5
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SlurmdParameters=config_overrides
    SchedulerParameters=sched_interval=1,batch_sched_delay=0
    PreemptType=preempt/partition_prio
    PreemptMode=REQUEUE
    NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
    PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
    PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture
def slurm(cpu_script, tmp_path_factory):
    """A function that runs one of Slurm's commands, and returns its output."""
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    cpu_script.write(CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()]), folder / "slurm.conf")
    cpu_script.write("CgroupPlugin=cgroup/v1\n", folder / "cgroup.conf")
    (folder / "key").write_bytes(os.urandom(128))
    variables = PATH | {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed", "log")]
    cpu_script.start("--foreground", "--force", f"--socket={folder}/munge", *files, by=["munged"])
    wait_until((folder / "munge").exists)
    for daemon in ("slurmctld", "slurmd"):
        cpu_script.start("-D", env=variables, by=[daemon])

    def run(*command, **more):
        environment = {"HOME": str(folder), "PYTHONUNBUFFERED": "1", **ENVIRONMENT, **variables, **more}
        done = subprocess.run(
            command, env=environment, cwd=cpu_script.folder, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    wait_until(lambda: "idle" in run("sinfo"))
    yield run
    run("scancel", "--signal=KILL", "--user=root", "--quiet")


def wait_until(condition, explain=str, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)


@pytest.mark.parametrize("cause", ["the time limit", "an urgent job"])
def test_a_preempted_job_is_requeued_and_ends_as_if_undisturbed(slurm, cpu_script, cpu_ranks, cause):
    slow_exit = "\n    import atexit, os, time; atexit.register(time.sleep, 3 * int(os.environ['SLURM_PROCID']))"
    cpu_script.write(slow_exit + SCRIPT)
    smaller = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gres=none", "--output=log", "--parsable"]
    job = slurm("sbatch", *smaller, LAUNCH / "slurm.sbatch", "train.py", PREEMPT="1", MASTER_ADDR="127.0.0.1")
    (log := cpu_script.folder / "log").touch()
    wait_until(lambda: log.read_text().count("paused") == 2, log.read_text)
    if cause == "the time limit":  # what Slurm sends five minutes before it
        slurm("scancel", "--signal=USR1", job)
    else:
        slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=urgent", "--wrap=true")
        wait_until(lambda: "PreemptTime=None" not in slurm("scontrol", "show", "job", job))
    time.sleep(2)
    (cpu_script.folder / "go on").touch()
    for wanted in ("Restarts=1", "JobState=COMPLETED"):
        wait_until(lambda wanted=wanted: wanted in slurm("scontrol", "show", "job", job), log.read_text)
    assert log.read_text().count("Preempted: saved") == 1 and "Killed" not in log.read_text(), log.read_text()
    toy.assert_close(torch.load(cpu_script.folder / "0.pt"), cpu_ranks.run(2, toy.train, toy.Job())[0][0], 0)


def test_a_run_file_is_requeued_and_finishes(slurm, cpu_script):
    runs.write_run(cpu_script.folder, "classification", steps=400, batch_size=3)
    smaller = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gres=none", "--output=log", "--parsable"]
    command = [LAUNCH / "slurm.sbatch", "-m", "fastnlp_ds", "train", "run.yaml"]
    job = slurm("sbatch", *smaller, *command, MASTER_ADDR="127.0.0.1")
    (log := cpu_script.folder / "log").touch()
    wait_until(lambda: "Step 20:" in log.read_text(), log.read_text)
    slurm("scancel", "--signal=USR1", job)
    for wanted in ("Restarts=1", "JobState=COMPLETED"):
        wait_until(lambda wanted=wanted: wanted in slurm("scontrol", "show", "job", job), log.read_text)
    assert log.read_text().count("Preempted: saved") == log.read_text().count("Step 20:") == 1, log.read_text()
    assert json.loads((cpu_script.folder / "out/metrics.json").read_text()) == {"step": 400}
