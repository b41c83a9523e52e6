"""Each of fastNLP's samplers and loaders, against one process whose batch is one batch from every rank."""

import itertools

import fastNLP
import pytest
from fastNLP.core import samplers
from fastNLP.core.dataloaders import MixDataLoader
from fastNLP.core.drivers.torch_driver import TorchDriver
from torch.utils import data

from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.data.sharding.reading import Start
from tests.support import toy
from tests.support.resuming import assert_same_run, run, whole_run
from tests.support.toy import Job


def rows(count, first=0):
    return fastNLP.DataSet({"index": list(range(first, first + count))})


def lengths(count):
    return [index * 7 % 11 for index in range(count)]


def with_sampler(make):
    return lambda n, size, drop: data.DataLoader(range(n), size, sampler=make(rows(n), n), drop_last=drop)


def with_batches(make):
    return lambda n, size, drop: data.DataLoader(range(n), batch_sampler=make(rows(n), n, size, drop))


def mixed(mode, sampler, ratio):
    def make(n, size, drop):
        parts = {"a": rows(n), "b": rows(5, 100), "c": rows(8, 200)}
        own = {name: fastNLP.RandomSampler(part) for name, part in parts.items()} if sampler == "own" else sampler
        return MixDataLoader(parts, mode, sampler=own, batch_size=size, drop_last=drop, ds_ratio=ratio)

    return make


EXACT = {
    "random": with_sampler(lambda ds, n: samplers.RandomSampler(ds, seed=3)),
    "sequential": with_sampler(lambda ds, n: samplers.SequentialSampler(ds)),
    "sorted": with_sampler(lambda ds, n: samplers.SortedSampler(ds, lengths(n))),
    "unrepeated random": with_sampler(lambda ds, n: samplers.UnrepeatedRandomSampler(ds, True)),
    "unrepeated sorted": with_sampler(lambda ds, n: samplers.UnrepeatedSortedSampler(ds, lengths(n))),
    "unrepeated chunks": with_sampler(lambda ds, n: samplers.UnrepeatedSequentialSampler(ds, True)),
    "batches": with_batches(lambda ds, n, size, drop: samplers.RandomBatchSampler(ds, size, False, drop)),
    "buckets": with_batches(
        lambda ds, n, size, drop: samplers.BucketedBatchSampler(ds, lengths(n), size, 2, False, drop)
    ),
    "reproduce": with_batches(
        lambda ds, n, size, drop: samplers.ReproduceBatchSampler(data.BatchSampler(range(n), size, drop), size, drop)
    ),
    "loader": lambda n, size, drop: fastNLP.TorchDataLoader(rows(n), size, shuffle=True, drop_last=drop),
    "prepared": lambda n, size, drop: fastNLP.prepare_dataloader(rows(n), size, shuffle=False, drop_last=drop),
}
SHUFFLED = {
    "shuffled batches": with_batches(lambda ds, n, size, drop: samplers.RandomBatchSampler(ds, size, True, drop)),
    "shuffled buckets": with_batches(
        lambda ds, n, size, drop: samplers.BucketedBatchSampler(ds, lengths(n), size, 2, True, drop)
    ),
}
RATIOS = None, "pad_to_most", "truncate_to_least", {"a": 0.5, "b": 2, "c": 1}
MIXED = {
    f"{mode} {sampler} {ratio}": mixed(mode, sampler, ratio)
    for mode, sampler, ratio in itertools.product(
        ("sequential", "mix", "polling"), (None, "seq", "rand", "own"), RATIOS
    )
    if not (isinstance(ratio, dict) and sampler in ("seq", "rand"))  # which fastNLP itself fails on
}
KINDS = EXACT | SHUFFLED | MIXED


def indices(batch):
    return (batch["index"] if isinstance(batch, dict) else batch).tolist()


def epochs_of_one_process(loader, epochs):
    for epoch in epochs:
        TorchDriver.set_sampler_epoch(None, loader, epoch)
        yield [indices(batch) for batch in loader if len(batch)]


def epochs_of_rank(loader, rank, size):
    loader = loaders.shard_for_training(loader, rank, size, lambda value: value)
    for epoch in range(2):
        loaders.set_epoch(loader, epoch)
        length = len(loader)
        read = loaders.reader_of(loader, rank).open(Start(epoch=epoch))
        batches = [indices(batch) if fetched.count else [] for batch, fetched in read]
        assert len(batches) == length
        yield batches


@pytest.mark.parametrize("kind", KINDS)
def test_steps_and_evaluations(kind):
    make = KINDS[kind]
    for count, size, drop in [(13, 2, False), (13, 3, True), (14, 3, False), (2, 3, False)]:
        ranks = [epochs_of_rank(make(count, 2, drop), rank, size) for rank in range(size)]
        for expected, *shares in zip(epochs_of_one_process(make(count, 2 * size, drop), range(2)), *ranks, strict=True):
            steps = [sorted(itertools.chain(*step)) for step in zip(*shares, strict=True)]
            if kind in SHUFFLED:
                assert sorted(map(len, steps)) == sorted(map(len, expected))
                assert len(set(itertools.chain(*steps))) == sum(map(len, expected))
            else:
                assert steps == list(map(sorted, expected))
    (expected,) = epochs_of_one_process(make(13, 2, False), [-1])
    for rank in range(2):
        share = loaders.shard_for_evaluation(make(13, 2, False), rank, 2, lambda value: value)
        loaders.set_epoch(share, -1)
        assert list(map(indices, share)) == expected[rank::2]


def polling(samples, batch_size=2):
    parts = {"a": samples[:9], "b": samples[9:]}
    return MixDataLoader(parts, mode="polling", batch_size=batch_size, collate_fn=data.default_collate)


@pytest.mark.slow
def test_polling_trains_one_task_a_step_and_resumes(ranks, tmp_path):
    job = Job(loader=polling)
    steps = [indices(batch) for batch in polling(toy.samples(24), 4)] * 2
    whole = ranks.run(2, whole_run, job)
    toy.assert_like_big_batches(whole, job, steps)
    ranks.run(2, run, job, tmp_path, stop=9)
    assert_same_run(ranks.run(2, run, job, tmp_path), whole)
