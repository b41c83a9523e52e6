"""IterableDatasets, with and without a length, against one process on the same stream."""

import itertools
from functools import partial

import pytest
from fastNLP import Callback, TorchWarmupCallback
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from tests.support import toy
from tests.support.refusals import refused
from tests.support.streams import FORK, Shuffled, Stream, own_share, read, reader_for, streamed
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job, chunks


class Sized(Stream):
    def __len__(self):
        return len(self.items)


@given(count=st.integers(1, 20), size=st.integers(1, 4), ways=st.integers(1, 3), drop_last=st.booleans())
def test_the_ranks_shares_make_up_one_processs_batches(count, size, ways, drop_last):
    shares = [read(reader_for(Stream, count, size, rank, ways, drop_last=drop_last)) for rank in range(ways)]
    joined = [sorted(at for batch, _ in step for at in batch) for step in zip(*shares, strict=True)]
    assert joined == [b.tolist() for b in streamed(list(range(count)), Stream, size * ways, drop_last=drop_last)]


@given(count=st.integers(2, 20), ways=st.integers(2, 3))
def test_a_stream_that_shuffles_from_the_global_generators_is_split_rightly(count, ways):
    orders = []
    for epoch in (0, 1):
        shares = [read(reader_for(Shuffled, count, 1, rank, ways), epoch) for rank in range(ways)]
        orders.append([at for step in zip(*shares, strict=True) for batch, _ in step for at in batch])
        assert sorted(orders[-1]) == list(range(count))
        assert orders[-1] == [batch[0] for batch, _ in read(reader_for(Shuffled, count, 1, 0, 1), epoch)]
    assert count < 8 or orders[0] != orders[1]


def ready(samples, kind):
    batches = [toy.collate(samples, range(*span)) for span in itertools.pairwise([0, 3, 4, 9, 11, 12])]
    return data.DataLoader(kind(batches), None)


@pytest.mark.parametrize("kind", [Stream, list])
def test_ready_batches_weigh_by_their_rows(ranks, kind):
    job = Job(loader=partial(ready, kind=kind))
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, [[0, 1, 2, 3], list(range(4, 11)), [11]] * 2)


@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [(STAGE_0, Stream, FORK), (STAGE_1, Sized, {}), (STAGE_2, Stream, {"drop_last": True}), (STAGE_3, Stream, {})],
)
@pytest.mark.core("strategy", [STAGE_0, STAGE_3])
def test_a_stream_trains_by_epochs_as_in_one_process(ranks, strategy, kind, options):
    job = Job(strategy=strategy, loader=partial(streamed, kind=kind, **options), num_samples=17)
    steps = [batch.tolist() for batch in streamed(list(range(17)), kind, 4, **options)]
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, steps * 2)


def warm_up(optimizer):
    return [TorchWarmupCallback(0.5)]


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("bar", ["rich", "raw"])
@pytest.mark.core(("endless", "bar"), [(True, "rich"), (False, "raw")])
def test_a_stream_stops_at_exactly_n_batches(ranks, endless, bar):
    trainer = {"n_batches": 7, "progress_bar": bar}
    job = Job(loader=partial(streamed, endless=endless), num_samples=12, trainer=trainer, callbacks=warm_up)
    steps = chunks(itertools.islice(itertools.cycle(range(12)), 28), 4)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, steps)


@pytest.mark.parametrize(
    ("strategy", "kind", "cut"),
    [(STAGE_0, Stream, 15), (STAGE_1, None, 15), (STAGE_2, Sized, 15), (STAGE_3, Stream, 0)],
)
@pytest.mark.core("strategy", [STAGE_1, STAGE_3])
def test_when_one_ranks_share_ends_the_others_finish_theirs(ranks, strategy, kind, cut):
    trainer = {"use_dist_sampler": False, "accumulation_steps": 2}
    job = Job(strategy=strategy, loader=partial(own_share, kind=kind, cut=cut), num_samples=20, trainer=trainer)
    pairs = itertools.zip_longest(chunks(range(cut), 2), chunks(range(cut, 20), 2), fillvalue=[])
    steps = toy.steps_of([one + other for one, other in pairs] * 2, 2)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, steps)


class Stops(list):
    def __getitem__(self, index):
        if index == 7:
            raise StopIteration
        return super().__getitem__(index)


def stopping(samples):
    return data.DataLoader(Stops(samples), 2)


def test_stop_iteration_from_getitem_does_not_hang_the_other_ranks(ranks):
    job = Job(loader=stopping, num_samples=16, n_epochs=1, trainer={"accumulation_steps": 2})
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, [[0, 1, 2, 3, 4, 6], [8, 10, 12, 14]])
    assert ranks.outputs[1].count("ended after 1 of its 4 batches") == 1


def test_a_stream_that_splits_itself_is_not_split_again(ranks):
    ranks.run(2, refused, Job(loader=own_share), "use_dist_sampler=False")


class OwnWarmUp(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        trainer.optimizers.param_groups[0]["lr"] = trainer.global_forward_batches / trainer.n_batches


def own_warm_up(optimizer):
    return [OwnWarmUp()]


def test_a_share_of_an_unknown_total_is_refused(ranks):
    ranks.run(2, refused, Job(loader=streamed, callbacks=warm_up), "TorchWarmupCallback needs the run's total")
    ranks.run(2, refused, Job(loader=streamed, callbacks=own_warm_up), "has no length", TypeError)


def constant_warm_up(optimizer):
    return [TorchWarmupCallback(5, "constant")]


def test_a_warm_up_in_batches_needs_no_total(ranks):
    job = Job(loader=streamed, callbacks=constant_warm_up)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, chunks(range(24), 4) * 2)
