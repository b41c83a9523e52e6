"""The simulated card's streams: a missing wait fails every time, and the host's waits are counted."""

import os

import pytest
import torch
import torch.distributed as dist


def copy_without_waiting():
    own, side = torch.arange(3.0).to("npu"), torch.npu.Stream()
    host = own.to("cpu", non_blocking=True)
    copied = torch.npu.current_stream().record_event()
    back = host.to("npu", non_blocking=True)
    assert host.isnan().all() and not copied.query()
    copied.synchronize()
    assert host.tolist() == back.tolist() == [0, 1, 2] and copied.query()

    with torch.npu.stream(side):
        doubled = own.copy_((host * 5).pin_memory(), non_blocking=True) * 2
    assert own.isnan().all()
    torch.npu.current_stream().wait_stream(side)
    return own.tolist(), doubled.tolist()


def test_a_non_blocking_copy_lands_only_for_those_who_wait(npu_ranks):
    assert npu_ranks.run(1, copy_without_waiting) == [([0, 5, 10], [0, 10, 20])]


def reduce_without_waiting():
    torch.npu.set_device(int(os.environ["RANK"]))
    dist.init_process_group("hccl")
    own = torch.ones(2, device="npu")
    work = dist.all_reduce(own, async_op=True)
    assert own.isnan().all()
    with torch.npu.stream(torch.npu.Stream()):
        work.wait()
        elsewhere = own + 1
    assert own.isnan().all()
    work.wait()
    return own.tolist(), elsewhere.tolist()


def test_a_collective_lands_only_for_the_streams_that_wait(npu_ranks):
    assert npu_ranks.run(2, reduce_without_waiting) == [([2, 2], [3, 3])] * 2


def count_waits():
    from torch_npu.streams import WAITS

    own, pinned = torch.ones(2, device="npu"), torch.ones(2).pin_memory()
    waiting = [own[0].item, own.tolist, own.cpu, own.nonzero, torch.npu.synchronize, lambda: own.copy_(pinned)]
    waiting += [lambda: own[own > 0], lambda: own.long().bincount(), lambda: torch.tensor([1], device="npu")]
    free = [own.sum, lambda: own.copy_(pinned, non_blocking=True), lambda: pinned.copy_(own, non_blocking=True)]
    for call in waiting + free:
        WAITS.clear()
        call()
        assert len(WAITS) == (call in waiting), (call, WAITS)
    own = torch.nn.Parameter(own)
    own.grad = torch.ones_like(own)
    with pytest.warns(match="fall back to run on the CPU"):
        torch.optim.Adam([own], fused=True).step()


def test_the_hosts_waits_are_counted(npu_ranks):
    npu_ranks.run(1, count_waits)
