"""dispatch and combine on real ranks, against a sum that each rank can work out alone."""

import os
import random

import pytest
import torch
import torch.distributed as dist

from fastnlp_ds.nn import combine, dispatch, npu
from tests.support.cards import join


def draw(seed, num_tokens, hidden, k, num_experts, dtype=torch.float32, among=None):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.rand(num_tokens, among or num_experts, generator=generator).argsort(1)[:, :k]
    x = torch.randn(num_tokens, hidden, generator=generator).to(dtype)
    return x, ids, torch.rand(num_tokens, k, generator=generator)


def scale_of(expert):
    """Powers of two and signs, so that experts differ and round nothing."""
    return (-1) ** expert * 2.0 ** (expert // 2 % 4 - 2)


def through_experts(x, ids, weights, /, num_experts, group=None, **options):
    sent = dispatch(x, ids, num_experts=num_experts, group=group, **options)
    counts = sent.tokens_per_expert.tolist()
    first = (dist.get_rank(group) if dist.is_initialized() else 0) * len(counts)
    outputs = [rows * scale_of(first + own) for own, rows in enumerate(sent.tokens.split(counts)) if len(rows)]
    return sent, combine(torch.cat(outputs) if outputs else x.new_empty(0, x.shape[1]), sent, weights)


def expected_of(x, ids, weights):
    return x.double() * (weights.double() * ids.double().cpu().apply_(lambda e: scale_of(int(e)))).sum(1, keepdim=True)


def check(device, batches, num_experts, group=None, tolerance=1e-5, gradients=True, early_weights=False, **options):
    rank, size = (dist.get_rank(group), len(batches)) if dist.is_initialized() else (0, 1)
    x, ids, weights = batches[rank]
    gradients = gradients and len(x)  # a rank without tokens need not ask for them
    leaves = [
        [t.to(place, copy=True).requires_grad_(bool(gradients)) for t in (x, weights)] for place in (device, "cpu")
    ]
    options |= {"weights": leaves[0][1]} if early_weights else {}
    sent, out = through_experts(leaves[0][0], ids.to(device), leaves[0][1], num_experts, group, **options)
    own = range(rank * num_experts // size, (rank + 1) * num_experts // size)
    blocks = [[theirs[(chosen == expert).nonzero()[:, 0]] for theirs, chosen, _ in batches] for expert in own]
    assert sent.tokens_per_expert.tolist() == [sum(map(len, block)) for block in blocks]
    assert torch.equal(sent.tokens.detach().cpu(), torch.cat([rows for block in blocks for rows in block]))
    expected = expected_of(leaves[1][0], ids, leaves[1][1])
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.detach().cpu().double(), expected.detach(), rtol=tolerance, atol=1e-5)
    if out.requires_grad:
        (out * x.to(device)).sum().backward()
    if gradients:
        (expected * x).sum().backward()
        for actual, wanted in zip(*leaves, strict=True):
            torch.testing.assert_close(actual.grad.cpu(), wanted.grad, rtol=1e-4, atol=1e-4)
    return sent.fused


def random_cases():
    device, size = join(), int(os.environ["WORLD_SIZE"])
    for seed in range(25):
        chance = random.Random(seed)
        num_experts = size * chance.randint(1, 3)
        k = chance.randint(1, num_experts)
        among, sizes = chance.randint(k, num_experts), [chance.choice([0, 0, 1, 7, 30]) for _ in range(size)]
        batches = [draw(seed * 9 + r, count, 5, k, num_experts, among=among) for r, count in enumerate(sizes)]
        check(device, batches, num_experts)
    if size == 4:
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
        check(device, [draw(rank, 6, 5, 2, 6) for rank in dist.get_process_group_ranks(group)], 6, group)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.core("size", [4])
def test_order_values_and_gradients_with_uneven_and_empty_ranks(ranks, size):
    ranks.run(size, random_cases)


def test_one_process_with_repeated_choices_and_second_derivatives():
    x, _, weights = draw(0, 4, 3, 2, 3, torch.float64)
    ids, leaves = (
        torch.tensor([[0, 0], [2, 1], [2, 2], [1, 0]]),
        (x.requires_grad_(), weights.double().requires_grad_()),
    )
    torch.testing.assert_close(through_experts(x, ids, weights, 3)[1], expected_of(x, ids, weights))
    assert torch.autograd.gradcheck(lambda x, weights: through_experts(x, ids, weights, 3)[1], leaves)
    assert torch.autograd.gradgradcheck(lambda x, weights: through_experts(x, ids, weights, 3)[1], leaves)


def one_rank_is_wrong():
    device = join()
    x, ids, weights = (tensor.to(device) for tensor in draw(0, 4, 3, 2, 4))
    good = {"x": x, "expert_ids": ids, "num_experts": 4}
    for change, message in [
        ({"expert_ids": ids + 1}, "On rank 1: expert_ids holds 4"),
        ({"expert_ids": ids - 1}, "holds -1"),
        ({"expert_ids": ids.float()}, "int32 or int64"),
        ({"expert_ids": ids[:, 0]}, r"shape \[4, k\]"),
        ({"x": x[None]}, "Flatten"),
        ({"x": x[:, :2]}, r"agree on the hidden size, and they have \[3, 2\]"),
        ({"x": x.bfloat16()}, "agree on the dtype"),
        ({"num_experts": 6}, "agree on num_experts"),
        ({"num_experts": 5}, "multiple of the 2 rank"),
        ({"comm_alg": "ful-mesh"}, "Did you mean 'fullmesh'"),
        ({"performance_info": ids[0, :1]}, r"int64 \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            dispatch(**good | (change if dist.get_rank() else {}))
    sent = dispatch(**good)
    for wrong, message in [
        ((sent.tokens[1:], sent, weights), "a row for each"),
        ((sent.tokens, sent, weights[:, :1]), "like expert_ids"),
        ((sent.tokens[:, 1:], sent, weights), "agree on the output's width"),
    ]:
        with pytest.raises(ValueError, match=message):
            combine(*(wrong if dist.get_rank() else (sent.tokens, sent, weights)))
    check(device, [draw(rank, 4, 3, 2, 4) for rank in range(2)], 4)


def test_bad_input_on_one_rank_fails_on_all_and_they_go_on(ranks):
    ranks.run(2, one_rank_is_wrong)


def wide_tokens():
    device = join()
    for dtype, tolerance in ((torch.float16, 2**-8), (torch.bfloat16, 2**-7)):
        batches = [draw(rank, 8, 7168, 8, 16, dtype) for rank in range(16)]
        check(device, batches, 16, tolerance=tolerance, gradients=False)


@pytest.mark.slow
def test_sixteen_ranks_in_16_bits(cpu_ranks):
    cpu_ranks.run(16, wide_tokens)


def training_on_the_npu():
    from torch_npu.operators import CALLS

    random_cases()
    x, ids, weights = draw(0, 4, 32, 2, 4, torch.bfloat16)
    x = x.to("npu").requires_grad_()
    sent = dispatch(x, ids.to("npu"), 4, weights=weights.to("npu"), comm_alg="fullmesh")
    combine(sent.tokens, sent, weights.to("npu")).sum().backward()
    torch.testing.assert_close(x.grad.cpu().float(), weights.sum(1, keepdim=True).expand(4, 32), rtol=2**-6, atol=0)
    return set(CALLS)


def test_training_on_the_npu_permutes_and_never_fuses(npu_ranks):
    assert npu_ranks.run(2, training_on_the_npu) == [{"npu_moe_token_permute", "npu_moe_token_unpermute"}] * 2


def fused_on(chip, hidden, comm_alg, has_v2):
    import torch_npu

    size = int(os.environ["WORLD_SIZE"])
    os.environ |= {"SIMULATED_NPU_NAME": chip, "SIMULATED_NPU_COUNT": "16"}
    del os.environ["ASCEND_RT_VISIBLE_DEVICES"]
    device = join()
    if not has_v2:
        del torch_npu.npu_moe_distribute_dispatch_v2, torch_npu.npu_moe_distribute_combine_v2
    waits = torch.zeros(size, dtype=torch.int64, device=device) if has_v2 else None
    options = {"comm_alg": comm_alg, "performance_info": waits, "early_weights": True, "gradients": False}
    batches = [draw(rank, 2 + rank % 3, hidden, 3, 2 * size, torch.bfloat16) for rank in range(size)]
    with torch.no_grad():
        assert check(device, batches, 2 * size, tolerance=2**-7, **options)
    assert waits is None or waits.tolist() == [2] * size  # the simulated operators each add a microsecond
    return sorted(torch_npu.operators.CALLS)


@pytest.mark.parametrize(
    ("size", "chip", "hidden", "comm_alg", "has_v2"),
    [
        (2, "Ascend910B3", 64, None, True),
        (4, "Ascend910_9391", 1024, None, True),
        (2, "Ascend910_9391", 1024, "fullmesh_v2", True),
        (8, "Ascend910_9391", 7168, None, False),
        (16, "Ascend910B3", 64, "hierarchy", True),
        (16, "Ascend910B3", 64, None, False),
    ],
)
@pytest.mark.slow
def test_the_fused_pair(npu_ranks, size, chip, hidden, comm_alg, has_v2):
    names = [f"npu_moe_distribute_{name}{'_v2' * has_v2}" for name in ("combine", "dispatch")]
    assert npu_ranks.run(size, fused_on, chip, hidden, comm_alg, has_v2) == [names] * size


@torch.no_grad()
def outside_the_limits():
    device = join()

    def fused(sizes=(4, 4), hidden=32, dtype=torch.float16, repeat=False, early_weights=True):
        batches = [draw(rank, count, hidden, 2, 4, dtype) for rank, count in enumerate(sizes)]
        batches[1][1][:1, 0] = batches[1][1][:1, 1 if repeat else 0]
        batches = [(x, ids, (weights * 8).round() / 8) for x, ids, weights in batches]
        return check(device, batches, 4, tolerance=2**-8, gradients=False, early_weights=early_weights)

    assert fused() and fused((256, 1))
    assert not any([fused((4, 0)), fused((257, 4)), fused(hidden=33), fused(dtype=torch.float32), fused(repeat=True)])
    assert not fused(early_weights=False)
    x, ids, weights = (tensor.to(device) for tensor in draw(0, 4, 32, 2, 4, torch.float16))
    sent = dispatch(x, ids, 4, weights=weights)
    with pytest.raises(ValueError, match="same weights"):
        combine(sent.tokens, sent, weights + dist.get_rank())
    with pytest.raises(ValueError, match="operators that pass none"), torch.enable_grad():
        combine(sent.tokens, sent, weights)
    os.environ["HCCL_BUFFSIZE"] = "4"
    assert not dispatch(x, ids, 4, weights=weights, comm_alg="fullmesh").fused


def test_all_ranks_leave_the_fused_pair_when_one_is_outside_its_limits(npu_ranks):
    npu_ranks.run(2, outside_the_limits)
    assert "comm_alg and performance_info had no effect" in npu_ranks.outputs[0]


@torch.no_grad()
def is_fused_with(chip, version, size_mib, tokens, hidden, num_experts):
    import torch_npu

    os.environ |= {"SIMULATED_NPU_NAME": chip, "HCCL_BUFFSIZE": str(size_mib)}
    torch_npu.__version__, size = version, int(os.environ["WORLD_SIZE"])
    batches = [draw(rank, tokens, hidden, 2, num_experts, torch.bfloat16) for rank in range(size)]
    batches = [(x, ids, (weights * 8).round() / 8) for x, ids, weights in batches]  # as bf16 holds them
    return check(join(), batches, num_experts, tolerance=2**-7, gradients=False, early_weights=True)


@pytest.mark.parametrize(
    ("chip", "version", "size_mib", "expected"),
    [
        ("Ascend910_9391", "2.13.0", 10, False),  # room by an A2's formula, and not by its own
        ("Ascend910_9391", "2.13.0", 11, True),
        ("Ascend910B3", "2.13.0", 10, True),
        ("Ascend910B3", "2.9.0", 200, False),
    ],
)
def test_the_limits_follow_the_chip_and_the_release(npu_ranks, chip, version, size_mib, expected):
    assert npu_ranks.run(2, is_fused_with, chip, version, size_mib, 32, 1024, 64) == [expected] * 2


def test_the_buffers_that_ascend_documents():
    variants = {(variant.chip, variant.suffix, variant.comm_alg): variant for variant in npu._VARIANTS}
    mib = {key: variant.buffer_bytes(256, 4096, 2, 64, 8) / 2**20 for key, variant in variants.items()}
    assert (mib["A2", "_v2", "fullmesh"], mib["A3", "_v2", ""]) == (68, 284)
    assert mib["A3", "_v2", "hierarchy"] == 404 + 130.5 and not variants["A3", "_v2", "hierarchy"].reports_waits
