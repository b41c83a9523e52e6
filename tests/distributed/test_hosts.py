"""Several hosts, on the launchers that users have, through the files in configs/launch."""

import os
import re
import subprocess
import time
import uuid

import pytest
import torch
from fastNLP import LoadBestModelCallback

from fastnlp_ds.distributed.launch import launch, slurm
from tests.support import toy
from tests.support.launchers import LAUNCH, PATH, free_port
from tests.support.pool import reusable
from tests.support.resuming import Counted, peaked
from tests.support.toy import Job


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by one link."""
    names = [f"fastnlp-ds-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Network namespaces cannot be made here: {error}")
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True, timeout=30)


TWO_HOSTS = """
    import os, fastnlp_ds, pytest, torch
    from tests.support import toy

    recorder = toy.Recorder()
    trainer = toy.Job(strategy=toy.STAGE_3).new_trainer(recorder)
    trainer.run()
    torch.save((toy.weights_of(trainer.model), recorder.batches), f"{os.environ['RANK']}.pt")
    trainer.save_checkpoint("shared")
    trainer.load_checkpoint("shared")

    os.chdir(f"disk{os.environ['RANK']}")
    with pytest.raises(RuntimeError, match="Rank 1 on .* cannot see .*disk1/out.* folder that all hosts share"):
        trainer.save_checkpoint("out")

    trainer = toy.Job(n_epochs=10**6, options={"timeout": 4}).new_trainer()
    print("training for ever")
    trainer.run()
"""


@pytest.mark.slow
def test_two_hosts_train_under_torchrun_and_a_lost_link_ends_both_at_the_timeout(cpu_script, hosts):
    cpu_script.write(TWO_HOSTS)
    jobs = []
    for rank, host in enumerate(hosts):
        (cpu_script.folder / f"disk{rank}").mkdir()
        variables = {"NODE_RANK": str(rank), "RANKS_PER_HOST": "1", "MASTER_ADDR": "10.77.0.1"}
        variables |= PATH | {"OMP_NUM_THREADS": "1"}
        jobs.append(
            cpu_script.start("train.py", env=variables, by=["ip", "netns", "exec", host, LAUNCH / "torchrun.sh"])
        )
    for job in jobs:
        job.wait_for("training for ever", timeout=240)
    toy.assert_like_plain([torch.load(cpu_script.folder / f"{rank}.pt") for rank in range(2)], Job())
    time.sleep(1)
    ip("-n", hosts[1], "link", "set", "wire", "down")
    for job in jobs:
        assert job.finish(timeout=60) != 0
        assert "waiting for more than timeout=4 s" in job.output, job.output


TRAIN = """
    import argparse, os, fastnlp_ds, torch
    from tests.support import toy

    argparse.ArgumentParser().parse_args()
    torch.save(toy.train(toy.Job()), f"{os.environ['RANK']}.pt")
"""


@pytest.mark.slow
def test_the_deepspeed_launcher(script):
    script.write(TRAIN)
    script.write("localhost slots=2\n", "hostfile")
    variables = PATH | {"HOSTFILE": "hostfile", "MASTER_PORT": free_port()}
    flags = ["--no_ssh_check", "--master_addr", "127.0.0.1"]
    script.run(*flags, "train.py", env=variables, by=[LAUNCH / "deepspeed.sh"])
    toy.assert_like_plain([torch.load(script.folder / f"{rank}.pt") for rank in range(2)], Job())


def under_simulated_srun(tasks_per_node, port, bound=False):
    """Swaps the pool's variables for those that srun gives a task."""
    rank, size = int(os.environ["RANK"]), os.environ["WORLD_SIZE"]
    node, local = divmod(rank, 2)
    for name in [name for name in os.environ if re.search("RANK|WORLD_SIZE|MASTER_|TORCHELASTIC", name)]:
        del os.environ[name]
    step = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": rank, "LOCALID": local, "NODEID": node, "STEP_NUM_TASKS": size}
    step |= {"STEP_TASKS_PER_NODE": tasks_per_node, "STEP_NODELIST": "127.0.0.[1-2]"}
    os.environ.update({f"SLURM_{key}": str(value) for key, value in step.items()}, MASTER_PORT=port)
    if bound:
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(rank)
    return toy.train(Job())


def test_srun_with_unequal_hosts(cpu_ranks):
    toy.assert_like_plain(cpu_ranks.run(3, under_simulated_srun, "2,1", free_port()), Job())


def test_srun_that_shows_each_task_one_card(npu_ranks):
    toy.assert_like_plain(npu_ranks.run(2, under_simulated_srun, "2", free_port(), bound=True), Job())


@pytest.mark.parametrize(
    ("nodelist", "counts", "master", "local_size"),
    [
        ("npu[07-09,12],login", "8(x2),4,1(x2)", "npu07", "4"),
        ("a-1,b[2-3]", "2(x3)", "a-1", "2"),
        ("r[1-2]n[3,4]", "1(x4)", "r1n3", "1"),
    ],
)
def test_slurms_lists(monkeypatch, nodelist, counts, master, local_size):
    step = {"JOB_ID": "9", "PROCID": "5", "LOCALID": "0", "NODEID": "2", "STEP_NUM_TASKS": "6"}
    for key, value in (step | {"STEP_NODELIST": nodelist, "STEP_TASKS_PER_NODE": counts}).items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    variables = slurm.launcher_variables()
    assert (variables["MASTER_ADDR"], variables["LOCAL_WORLD_SIZE"]) == (master, local_size)
    assert slurm.num_tasks() == 6
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert slurm.num_tasks() == 0
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    assert slurm.launcher_variables()["MASTER_PORT"] != variables["MASTER_PORT"]


def keep_best_on_own_disk(folder):
    os.makedirs(folder / os.environ["RANK"])
    os.chdir(folder / os.environ["RANK"])
    trainer = Job(model=Counted).new_trainer(LoadBestModelCallback(save_folder="best"), **peaked())
    with pytest.raises(RuntimeError, match="Rank 1 on .* cannot see"):
        trainer.run()
    return trainer.global_forward_batches


def test_an_unshared_folder_for_the_best_model_is_refused_at_its_first_save(ranks, tmp_path):
    assert max(ranks.run(2, keep_best_on_own_disk, tmp_path)) < 6


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1 * (1 + int(os.environ["RANK"])))


@reusable
def set_up_differently(on_rank_1, message):
    changes = on_rank_1 if os.environ["RANK"] == "1" else {}
    resume_from = changes.pop("resume_from", None)
    with pytest.raises(ValueError, match=message):
        Job(**{"optimizer": adam if "lr" in message else toy.sgd} | changes).new_trainer().run(resume_from=resume_from)
    return toy.train(Job())


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        ({"model_kwargs": {"rows": 24}}, r"Rank 1 built another model .* embedding\.weight"),
        ({"strategy": toy.STAGE_1}, r"Rank 1 has another config .* \(zero_optimization.stage is 1, and 2 on rank 0"),
        ({"batch_size": 3}, "another config .* train_micro_batch_size_per_gpu"),
        ({}, "another optimizer .*group 0.lr is 0.2, and 0.1"),
        ({"n_epochs": 3}, "another Trainer .* n_epochs"),
        ({"resume_from": "out"}, "having a checkpoint to resume from"),
    ],
)
@pytest.mark.core("on_rank_1", [{"strategy": toy.STAGE_1}])
def test_ranks_that_are_set_up_differently_are_refused_together(ranks, on_rank_1, message):
    toy.assert_like_plain(ranks.run(2, set_up_differently, on_rank_1, message), Job())


@pytest.mark.parametrize(("chosen", "expected"), [({}, "lo"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_gloo_takes_the_route_to_the_master_unless_told_otherwise(monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", **chosen})
    launch._choose_gloo_interface(torch.distributed.HashStore(), is_last=True)
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


@pytest.mark.parametrize("code", [0, 1])
def test_a_preemption_of_the_last_run_does_not_requeue_this_one(tmp_path, code):
    (tmp_path / ".preempted-7").touch()
    (tmp_path / "srun").write_text(f"#!/bin/sh\nexit {code}\n")
    (tmp_path / "srun").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", LAUNCH / "slurm.sbatch"], cwd=tmp_path, env=variables).returncode == code
