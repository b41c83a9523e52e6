"""A rank that is stuck or has left is named, also where a collective returns at once, as on the simulated card."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from fastnlp_ds.distributed.failure import stalls, supervisor
from fastnlp_ds.distributed.job import Job as Ranks
from tests.support.toy import Job


def joined_device():
    stalls._LONG_WAIT_SECONDS, supervisor._GRACE_SECONDS = 3, 1.0
    return Job().new_trainer().driver.data_device


def read_a_slow_disk():
    time.sleep(6)


def one_is_late(how):
    own = torch.ones(1, device=joined_device())
    if dist.get_rank() == 1 and how == "slow":
        read_a_slow_disk()
    elif dist.get_rank() == 1:
        stalls._SILENT_SECONDS = 0
        os.system(f"(sleep 6; kill -CONT {os.getpid()}) &")
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
    else:
        stalls._SILENT_SECONDS = 2
    dist.all_reduce(own)
    return own.item()


@pytest.mark.parametrize(
    ("how", "message"),
    [("slow", "in read_a_slow_disk"), pytest.param("stopped", "Rank 1 does not answer", marks=pytest.mark.slow)],
)
def test_one_rank_names_the_one_that_is_behind_and_where_it_is(npu_ranks, how, message):
    assert npu_ranks.run(3, one_is_late, how) == [3] * 3
    output = "".join(npu_ranks.outputs)
    assert output.count("s for rank(s) 1, and gives up") == 1 and message in output and "own.item()" in output, output


def leave_early(rank, call):
    own = torch.ones(1, device=joined_device())
    if dist.get_rank() == rank:  # as a process whose script has ended, and whose links stay open
        Ranks.latest.supervisor._exiting.set()
        time.sleep(8)
        os._exit(0)
    dist.recv(own, rank) if call == "recv" else dist.all_reduce(own)
    return own.item()


@pytest.mark.parametrize(("rank", "call"), [(1, "all_reduce"), (0, "all_reduce"), (0, "recv")])
@pytest.mark.slow
@pytest.mark.repeats("0-all_reduce")
def test_a_rank_that_waits_for_one_that_has_left_stops(npu_ranks, rank, call):
    outcome = npu_ranks.attempt(2, leave_early, rank, call)[1 - rank]
    assert outcome.code == 1 and f"Rank {rank}'s script has ended" in outcome.output, outcome


def work_alone_afterwards():
    own = torch.ones(1, device=joined_device())
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    dist.all_reduce(own)
    (dist.recv if dist.get_rank() else dist.send)(own, 1 - dist.get_rank())
    if dist.get_rank():
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(own, group=alone)
        time.sleep(6)
    return own.item()


@pytest.mark.slow
def test_a_rank_that_waits_for_nobody_is_left_in_peace(npu_ranks):
    assert npu_ranks.run(2, work_alone_afterwards) == [2, 2]
    assert "[fastnlp_ds rank" not in "".join(npu_ranks.outputs)


def go_on_alone(how):
    own = torch.ones(1, device=joined_device())
    if how == "in a new world":
        dist.all_reduce(own)
        own.item()
        dist.destroy_process_group()
    if os.environ["RANK"] == "0":
        if how == "in a new world":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        work = dist.barrier(async_op=True) if how == "in a new world" else dist.irecv(own, 1)
        time.sleep(6)
        return work is not None
    return True


@pytest.mark.slow
def test_a_rank_may_outlive_the_others_in_a_new_world(npu_ranks):
    assert npu_ranks.run(2, go_on_alone, "in a new world") == [True, True]


@pytest.mark.slow
def test_a_rank_may_outlive_the_one_whose_message_it_never_awaits(cpu_ranks):
    assert cpu_ranks.run(2, go_on_alone, "with a receive that it never awaits") == [True, True]


def rest_while_others_talk():
    own, pair = torch.ones(1, device=joined_device()), dist.new_group([1, 2])
    stalls._SILENT_SECONDS = 3
    for _ in range(60):
        time.sleep(0.1)
        if dist.get_rank():
            dist.broadcast(own, 1, group=pair)
    dist.barrier()


@pytest.mark.slow
def test_ranks_that_are_busy_among_themselves_are_not_blamed(cpu_ranks):
    cpu_ranks.run(3, rest_while_others_talk)
    assert "[fastnlp_ds rank" not in "".join(cpu_ranks.outputs)


def make_different_calls():
    own = torch.ones(1, device=joined_device())
    threading.Timer(6, os._exit, [0]).start()
    dist.all_reduce(own) if dist.get_rank() else dist.broadcast(own, 1)


@pytest.mark.slow
def test_ranks_that_make_as_many_calls_of_different_kinds_are_named(cpu_ranks):
    output = "".join(outcome.output for outcome in cpu_ranks.attempt(2, make_different_calls))
    assert output.count("missed or added a call") == 1 and "in all_reduce" in output and "in broadcast" in output
