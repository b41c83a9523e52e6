"""RebalancingSampler: the same steps as random batches, dealt better."""

import itertools
from functools import partial

import fastNLP
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastnlp_ds.data import RebalancingSampler
from fastnlp_ds.data.rebalancing import deal
from tests.support import reference, toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3, STAGES, Job

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=11).map(lambda found: np.sort(found)[::-1].astype(float))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(LENGTHS, st.integers(1, 2), st.integers(2, 3))
def test_no_cut_has_a_lighter_heaviest_hand_or_then_less_padding(lengths, rounds, ranks):
    hands = deal(lengths, rounds, ranks, packed=False)
    assert len(hands) == rounds * ranks and sorted(itertools.chain(*hands)) == list(range(len(lengths)))
    costs = [len(hand) * lengths[hand].max() for hand in hands if hand]
    assert costs == sorted(costs, reverse=True) and len(costs) == min(len(lengths), len(hands))
    cuts = itertools.combinations(range(1, len(lengths)), len(costs) - 1)
    others = [[(b - a) * lengths[a] for a, b in itertools.pairwise([0, *cut, len(lengths)])] for cut in cuts]
    assert (max(costs), sum(costs)) == min((max(other), sum(other)) for other in others)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("rounds", "ranks"), [(4, 1), (2, 8), (1, 64)])
def test_a_large_step_is_dealt_whole_and_no_hand_is_heavier_than_a_plain_batch(rounds, ranks, packed):
    lengths = np.sort(np.random.default_rng(0).lognormal(4, 0.7, 2048).round())[::-1]
    hands = deal(lengths, rounds, ranks, packed=packed)
    assert all(hands) and sorted(itertools.chain(*hands)) == list(range(2048))
    costs = [lengths[hand].sum() if packed else len(hand) * lengths[hand].max() for hand in hands]
    assert max(costs) <= (1.01 * np.mean(costs) if packed else 2048 / len(hands) * lengths[0])
    assert sum(costs) < 1.7 * lengths.sum()


def rebalanced(samples, batch_size=2, packed=False, **arguments):
    lengths = [1 + sample["index"] ** 3 % 23 for sample in samples]
    return DataLoader(
        samples, batch_size, sampler=RebalancingSampler(samples, lengths, packed=packed, seed=5), **arguments
    )


def random(samples, batch_size=2, **arguments):
    return DataLoader(samples, batch_size, sampler=fastNLP.RandomSampler(samples, seed=5), **arguments)


def steps_of(results, accumulation):
    batches = [sorted(itertools.chain(*each)) for each in zip(*(batches for _, batches in results), strict=True)]
    return [sorted(itertools.chain(*step)) for step in toy.chunks(batches, accumulation)]


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize(("count", "packed"), [(24, True), (21, False)])
@pytest.mark.core(("strategy", "count"), [(STAGE_3, 21)])
def test_the_weights_are_those_of_one_process_with_random_batches(ranks, strategy, count, packed):
    loader, trainer = partial(rebalanced, packed=packed), {"accumulation_steps": 2}
    job = Job(strategy=strategy, model=toy.Tagger, loader=loader, num_samples=count, trainer=trainer)
    results = ranks.run(2, toy.train, job)
    assert len({len(batch) for _, batches in results for batch in batches}) > 1
    model = job.new_model()
    reference.run(model, toy.sgd(model), random(toy.samples(count), 8), [], n_epochs=2)
    toy.assert_close(results[0][0], toy.weights_of(model), 1e-5)


@pytest.mark.parametrize(
    ("count", "arguments"), [(17, {}), (19, {"drop_last": True}), (1, {}), (26, {"num_workers": 1})]
)
@pytest.mark.core("count", [17])
def test_steps_that_span_epochs_or_lack_samples_stay_the_same(ranks, count, arguments):
    job = partial(Job, num_samples=count, n_epochs=3, trainer={"accumulation_steps": 3})
    dealt, plain = (ranks.run(2, toy.train, job(loader=partial(kind, **arguments))) for kind in (rebalanced, random))
    assert steps_of(dealt, 3) == steps_of(plain, 3)
    toy.assert_close(dealt[0][0], plain[0][0], 1e-6)


@reusable
def stop_or_resume(job, folder, resumes):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, **{} if resumes else {"n_batches": 2})
    trainer.run(resume_from=folder if resumes else None)
    if not resumes:
        trainer.save_checkpoint(folder)
    return toy.weights_of(trainer.model), recorder.batches


def test_a_resume_on_other_ranks_goes_on_with_the_same_steps(ranks, tmp_path):
    ranks.run(2, stop_or_resume, Job(loader=rebalanced, trainer={"accumulation_steps": 2}), tmp_path, False)
    job = Job(strategy=STAGE_2, loader=rebalanced, trainer={"accumulation_steps": 4})
    (weights, batches), *_ = ranks.run(1, stop_or_resume, job, tmp_path, True)
    assert len(set(map(len, batches))) > 1
    model = job.new_model()
    reference.run(model, toy.sgd(model), rebalanced(toy.samples(24), 8), [], n_epochs=2)
    toy.assert_close(weights, toy.weights_of(model), 1e-5)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="takes no batch_size"):
        RebalancingSampler([1, 2], [1, 2], batch_size=2)
    with pytest.raises(ValueError, match="finite"):
        RebalancingSampler([1, 2], [1, float("nan")])
