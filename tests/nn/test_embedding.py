"""ShardedEmbedding against nn.Embedding, in one process and in a plain torch.distributed loop."""

import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastnlp_ds import estimate_memory
from fastnlp_ds.nn import ShardedEmbedding, rows
from tests.support import toy
from tests.support.cards import join


def seeded(*args, **kwargs):
    torch.manual_seed(0)
    return ShardedEmbedding(*args, **kwargs)


@given(st.lists(st.integers(0, 4), max_size=3), st.sampled_from([None, 0, -2]), st.sampled_from([None, 1, 9]))
def test_one_process(shape, padding_idx, capacity):
    layer = seeded(9, 3, padding_idx, capacity=capacity)
    plain = nn.Embedding.from_pretrained(layer.full_weight(), freeze=False, padding_idx=padding_idx)
    ids = torch.randint(9, shape, dtype=torch.int32)
    for module in (layer, plain):
        module(ids).exp().sum().backward()
    assert torch.equal(layer(ids), plain(ids)) and (padding_idx is None or not layer.weight[padding_idx].any())
    torch.testing.assert_close(layer.weight.grad.to_dense(), plain.weight.grad)
    plain.load_state_dict(layer.state_dict())


def test_it_holds_nothing_until_it_is_used_and_adagrad_follows():
    assert ShardedEmbedding(10**12, 64).weight.numel() == 64
    layer = ShardedEmbedding.from_pretrained(torch.ones(5, 2))
    optimizer = torch.optim.Adagrad(layer.parameters(), 0.5)
    layer(torch.tensor([1, 3])).sum().backward()
    with torch.sparse.check_sparse_tensor_invariants():
        optimizer.step()
    assert layer.full_weight()[:, 0].tolist() == [1, 0.5, 1, 0.5, 1]
    assert seeded(2000, 8, std=0.1).full_weight().std().item() == pytest.approx(0.1, rel=0.03)


def initialised_too_early():
    layer = ShardedEmbedding(5, 2)
    layer.weight.data.normal_()
    layer(torch.tensor([0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ShardedEmbedding(0, 2), "num_embeddings must be"),
        (lambda: ShardedEmbedding(5, 2, capacity=0), "capacity must be"),
        (lambda: ShardedEmbedding(5, 2, 5), "padding_idx=5"),
        (lambda: ShardedEmbedding(5, 2, hot_ids=[1, 5]), "hot_ids holds 5"),
        (lambda: ShardedEmbedding.from_pretrained(torch.ones(5)), r"\[rows, width\]"),
        (lambda: ShardedEmbedding(5, 2)(torch.ones(1)), "int64 or int32"),
        (initialised_too_early, "pass std="),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def plain_loop():
    rows._CHUNK_NUMEL = 16
    whole = {total: seeded(total, 3, 1).full_weight() for total in (2, 41)}  # before there are ranks
    device, rank, size = join(), dist.get_rank(), dist.get_world_size()
    fallbacks = 0
    for seed in range(12):
        chance, total = random.Random(seed), 41 if seed else 2
        hot = chance.sample(range(total), 6) if seed % 2 else []
        layer = seeded(total, 3, 1, hot_ids=hot, capacity=[None, 4, 50][(seed + 1) % 3]).to(device)
        plain = nn.Embedding.from_pretrained(whole[total].clone(), freeze=False, padding_idx=1)
        optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (layer, plain)]
        for _ in range(3):
            counts = [chance.choice([0, 3, 20]) for _ in range(size)]
            batches = [torch.tensor(chance.choices(range(total), k=count), dtype=torch.int64) for count in counts]
            found = layer(batches[rank].to(device))
            toy.assert_close(found.detach().cpu(), plain(batches[rank]).detach())
            found.sin().sum().backward()
            (plain(torch.cat(batches)).sin().sum() / size).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        toy.assert_close(layer.weight.detach().cpu(), plain.weight.detach()[rank::size])
        toy.assert_close(layer.full_weight(), plain.weight.detach())
        fallbacks += layer.num_fallbacks
    return fallbacks


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.core("size", [3])
def test_every_exchange_in_a_plain_loop_with_empty_batches(ranks, size):
    fallbacks = ranks.run(size, plain_loop)
    assert len(set(fallbacks)) == 1 and fallbacks[0] > 0


def test_a_plain_loop_on_the_simulated_npu(npu_ranks):
    npu_ranks.run(2, plain_loop)


def traffic_and_faults():
    device, rank = join(), dist.get_rank()

    def sent_by(ids, **options):
        layer = seeded(100, 8, **options).to(device)
        with torch.no_grad():
            layer(torch.tensor([1], device=device))
            before = layer.sent_bytes
            layer(torch.tensor(ids, device=device))
        return layer.sent_bytes - before

    assert sent_by([0, 1] * 50) == sent_by([0, 1]) == 8 + 32  # one id out, and one row back
    assert sent_by([0, 1], hot_ids=[0, 1]) == 0
    assert sent_by([0], capacity=5) == sent_by([0, 1, 2, 3], capacity=5) == 5 * (8 + 32)

    layer = seeded(11, 2).to(device)
    for bad in (11, -1):
        with pytest.raises(ValueError, match=f"On rank 1: The id {bad} is out of range"):
            layer(torch.tensor([bad if rank else 0], device=device))
    with pytest.raises(ValueError, match="agree on the sum of hot_ids"):
        seeded(11, 2, hot_ids=[rank + 1]).to(device)(torch.tensor([0], device=device))
    for state in ({f"weight_rank{rank}_of_2": layer.weight.detach()}, {"weight": layer.full_weight()}):
        other = ShardedEmbedding(11, 2).to(device)
        other.load_state_dict(state)
        assert torch.equal(other.full_weight(), layer.full_weight())
    with pytest.raises(RuntimeError, match=r"only this rank's part.*full_weight\(\)"):
        layer.state_dict()
    with pytest.raises(RuntimeError, match="DistributedDataParallel would average"):
        nn.parallel.DistributedDataParallel(seeded(10, 2).to(device))(torch.tensor([0], device=device))


def test_traffic_bad_ids_state_dicts_and_ddp(ranks):
    ranks.run(2, traffic_and_faults)


def test_the_estimate_counts_a_ranks_share_of_rows_and_state():
    model = nn.Sequential(ShardedEmbedding(10**8, 64), nn.Linear(64, 2))
    for estimate in estimate_memory(model, devices=8, precision="bf16", accelerator="cuda").values():
        assert estimate.device_bytes == pytest.approx(10**8 * 64 * 12 / 8, rel=1e-3)
