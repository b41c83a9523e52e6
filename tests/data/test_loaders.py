import os

import fastNLP
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from fastnlp_ds.data.sharding import loaders
from tests.support import toy
from tests.support.refusals import refused
from tests.support.toy import Job, as_dataset, assert_like_plain, flat

KINDS = {
    "sequential": lambda items, size: data.DataLoader(items, size),
    "shuffled": lambda items, size: data.DataLoader(items, size, shuffle=True),
    "generator": lambda items, size: data.DataLoader(items, size, shuffle=True, generator=torch.Generator()),
    "subset": lambda items, size: data.DataLoader(items, size, sampler=data.SubsetRandomSampler(items)),
    "unbatched": lambda items, size: data.DataLoader([torch.tensor([i]) for i in items], None, shuffle=True),
    "lists": lambda items, size: data.DataLoader(items, batch_sampler=[items[i : i + size] for i in items[::size]]),
    "random": lambda items, size: data.DataLoader(items, size, sampler=fastNLP.RandomSampler(items)),
    "sorted": lambda items, size: data.DataLoader(items, size, sampler=fastNLP.SortedSampler(items, items)),
    "bucketed": lambda items, size: data.DataLoader(
        items, batch_sampler=fastNLP.BucketedBatchSampler(items, items, size)
    ),
    "unrepeated": lambda items, size: data.DataLoader(
        items, size, sampler=fastNLP.UnrepeatedRandomSampler(items, True)
    ),
}


def epoch_by_rank(shard, kind, count, batch_size, world_size, epoch):
    batches, sent = [], []
    for rank in range(world_size):
        torch.manual_seed(rank)
        received = iter(sent)
        share = (lambda _, received=received: next(received)) if rank else (lambda value: sent.append(value) or value)
        loader = shard(KINDS[kind](list(range(count)), batch_size), rank, world_size, share)
        loaders.set_epoch(loader, epoch)
        batches.append([batch.tolist() for batch in loader])
        assert len(batches[-1]) == len(loader)
    return batches


@pytest.mark.parametrize("kind", KINDS)
@given(count=st.integers(1, 30), batch_size=st.integers(1, 5), world_size=st.integers(1, 4))
def test_evaluation_sees_each_sample_once(kind, count, batch_size, world_size):
    assert flat(epoch_by_rank(loaders.shard_for_evaluation, kind, count, batch_size, world_size, -1)) == list(
        range(count)
    )


@pytest.mark.parametrize("kind", KINDS)
@given(count=st.integers(4, 30), batch_size=st.integers(1, 5), world_size=st.integers(1, 4))
def test_training_sees_every_sample_in_equally_many_batches(kind, count, batch_size, world_size):
    batches = epoch_by_rank(loaders.shard_for_training, kind, count, batch_size, world_size, 1)
    assert len({len(rank) for rank in batches}) == 1
    assert set(flat(batches)) == set(range(count))
    assert len(flat(batches)) - count <= (world_size - 1) * (batch_size if kind == "lists" else 1)


@pytest.mark.parametrize("kind", ["shuffled", "generator", "subset", "random", "bucketed"])
def test_each_epoch_has_its_own_repeatable_order(kind):
    first, again, second = (epoch_by_rank(loaders.shard_for_training, kind, 30, 2, 2, epoch) for epoch in (0, 0, 1))
    assert first == again != second


def prepared(samples):
    return fastNLP.prepare_dataloader(as_dataset(samples), batch_size=2, shuffle=True)


def bucketed(samples):
    dataset = as_dataset(samples)
    return fastNLP.TorchDataLoader(dataset, batch_sampler=fastNLP.BucketedBatchSampler(dataset, "index", 2, 3))


def distributed(samples):
    return data.DataLoader(samples, 2, sampler=data.DistributedSampler(samples, 2, int(os.environ["RANK"])))


@pytest.mark.parametrize("loader", [prepared, bucketed, distributed])
@pytest.mark.core("loader", [prepared, distributed])
def test_training_on_fastnlps_datasets_and_samplers(ranks, loader):
    job = Job(loader=loader)
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job)
    assert flat([batches for _, batches in results]) == sorted(2 * list(range(24)))


def own_share(samples):
    return data.DataLoader(samples, 2, sampler=data.SubsetRandomSampler(range(int(os.environ["RANK"]), 24, 2)))


def uneven(samples):
    return data.DataLoader(samples[: 24 - 4 * int(os.environ["RANK"])], 2)


@pytest.mark.parametrize(("loader", "message"), [(own_share, "samplers differ"), (uneven, r"\[24, 20\] samples")])
def test_ranks_with_different_data_are_refused(ranks, loader, message):
    ranks.run(2, refused, Job(loader=loader), message)
