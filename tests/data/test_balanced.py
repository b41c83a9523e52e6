import os
import random
from functools import partial

import fastNLP
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastnlp_ds.data import BalancedBatchSampler
from tests.support import toy
from tests.support.refusals import refused
from tests.support.resuming import run, with_layout
from tests.support.toy import STAGE_2, STAGE_3, Job, as_dataset, flat


def by_rank(lengths, batch_size, ranks, epoch=0, **kwargs):
    batches = []
    for rank in range(ranks):
        sampler = BalancedBatchSampler(lengths, lengths, batch_size, **kwargs).set_distributed(ranks, rank)
        sampler.set_epoch(epoch)
        batches.append(list(sampler))
        assert len(batches[-1]) == len(sampler)
    return batches


@given(
    lengths=st.lists(st.integers(1, 50), max_size=70),
    batch_size=st.integers(1, 5),
    ranks=st.integers(1, 4),
    pool=st.integers(1, 4),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_each_sample_comes_once_and_every_rank_has_a_batch(lengths, batch_size, ranks, pool, shuffle, drop_last):
    batches = by_rank(lengths, batch_size, ranks, steps_per_pool=pool, shuffle=shuffle, drop_last=drop_last)
    seen, count = flat(batches), len(lengths)
    if drop_last:
        assert len(set(seen)) == len(seen) == count - count % (batch_size * ranks)
    else:
        assert (seen if count >= ranks else sorted(set(seen))) == list(range(count))
    for step in zip(*batches, strict=True):
        sizes = [len(batch) for batch in step]
        assert 1 <= min(sizes) >= max(sizes) - 1 and max(sizes) <= max(batch_size, 2)


def test_it_pads_little_and_the_ranks_do_equal_work():
    chance = random.Random(0)
    lengths = [int(chance.lognormvariate(2.5, 0.6)) + 3 for _ in range(10_000)]
    steps = zip(*by_rank(lengths, 32, 2), strict=True)
    work = [[len(batch) * max(lengths[i] for i in batch) for batch in step] for step in steps]
    assert sum(map(sum, work)) < 1.15 * sum(lengths)
    assert 2 * sum(map(max, work)) < 1.03 * sum(map(sum, work))


def test_the_order_follows_the_seed_and_the_epoch_alone():
    lengths = list(range(200))
    first = by_rank(lengths, 4, 2, steps_per_pool=5)
    assert first == by_rank(lengths, 4, 2, steps_per_pool=5)
    assert by_rank(lengths, 4, 2, epoch=1, steps_per_pool=5) not in (
        first,
        by_rank(lengths, 4, 2, seed=1, steps_per_pool=5),
    )
    steps = [sorted(one + other) for one, other in zip(*first, strict=True)]
    assert steps == [sorted(batch) for batch in by_rank(lengths, 8, 1, steps_per_pool=5)[0]]
    sampler = BalancedBatchSampler(lengths, lengths, 4)
    assert list(sampler) != list(sampler)


@given(done=st.integers(0, 8))
def test_its_own_state_resumes_in_the_middle_of_an_epoch(done):
    lengths = list(range(30))
    first, second = (BalancedBatchSampler(lengths, lengths, 4, seed=seed) for seed in (1, 2))
    first.set_epoch(3)
    whole, batches = list(first), iter(first)
    for _ in range(done):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert second.batch_idx_in_epoch == done and list(second) == whole[done:] and list(second) == whole


@pytest.mark.parametrize(
    ("arguments", "message"), [(("nope",), "no field 'nope'"), (([1],), "each of the 2"), (("x", 0), "batch_size must")]
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        BalancedBatchSampler(fastNLP.DataSet({"x": [[1], [2, 3]]}), *arguments)


def balanced(batch_size, samples):
    dataset = as_dataset(samples)
    return fastNLP.prepare_torch_dataloader(dataset, batch_sampler=BalancedBatchSampler(dataset, "index", batch_size))


def test_through_the_trainer_on_a_dataset_that_does_not_divide(ranks):
    job = Job(loader=partial(balanced, 2), num_samples=25)
    results = ranks.run(2, toy.train, job)
    toy.assert_like_script(results, job)
    assert flat([batches for _, batches in results]) == sorted(2 * list(range(25)))


def with_own_lengths(samples):
    return DataLoader(samples, batch_sampler=BalancedBatchSampler(samples, [int(os.environ["RANK"])] * len(samples), 2))


def test_lengths_that_differ_by_rank_or_from_the_dataset_are_refused(ranks):
    ranks.run(2, refused, Job(loader=with_own_lengths), "samplers differ")
    sampler = BalancedBatchSampler(samples := [1, 2], samples)
    samples.append(3)
    with pytest.raises(ValueError, match="had 2 samples when the sampler was built"):
        list(sampler)


def plain_loader(batch_size, samples):
    return DataLoader(samples, batch_sampler=BalancedBatchSampler(samples, "index", batch_size, steps_per_pool=2))


def test_a_run_resumes_under_other_ranks_and_accumulation(ranks, tmp_path):
    def job(strategy, size, accumulation):
        return with_layout(
            Job(loader=partial(plain_loader, 12 // size // accumulation), num_samples=48), strategy, size, accumulation
        )

    expected = ranks.run(2, run, job(STAGE_2, 2, 1), None)[0][0]
    ranks.run(2, run, job(STAGE_2, 2, 1), tmp_path, stop=3)
    toy.assert_close(ranks.run(3, run, job(STAGE_3, 3, 2), tmp_path)[0][0], expected)
