"""A stream carries on from a checkpoint with no sample lost or repeated, or is refused."""

import itertools
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from fastnlp_ds.data.sharding.reading import Start
from fastnlp_ds.data.streams import streams
from fastnlp_ds.data.streams.stream_state import digest
from fastnlp_ds.data.streams.streams import Place
from tests.support import toy
from tests.support.resuming import run, whole_run
from tests.support.streams import FORK, Buffered, Shuffled, Stateful, Stream, own_share, read, reader_for, streamed
from tests.support.toy import STAGE_3, STAGES, Job, chunks


class Sticky(Stateful):
    """As in Hugging Face's datasets, a state that is loaded holds for every later pass."""

    def __iter__(self):
        self.state = {"at": (self.start or {"at": 0})["at"]}
        for item in self.own()[self.state["at"] :]:
            self.state["at"] += 1
            self.reads += 1
            yield item


@pytest.mark.parametrize("kind", [Stream, Shuffled, Stateful, Sticky])
@given(count=st.integers(1, 12), size=st.integers(1, 3), stop=st.integers(0, 6), epoch=st.integers(0, 1))
def test_a_stream_carries_on_from_any_place_and_its_later_epochs_are_whole(kind, count, size, stop, epoch):
    first, passes, ends = reader_for(kind, count, size, 0, 2), [], []
    for each in range(epoch + 3):
        passes.append(read(first, each))
        ends.append(first.place)
    inside = stop < len(passes[epoch])
    place = Place.from_plain((passes[epoch][stop][1].place if inside else ends[epoch]).to_plain())
    second, begin = reader_for(kind, count, size, 0, 2), epoch + (not inside)
    rest = read(second, begin, place)
    if inside and issubclass(kind, Stateful):
        assert second.loader.dataset.reads == max(count - 2 * size * (stop + 1), 0)
    expected = [passes[begin][stop + 1 if inside else 0 :], passes[begin + 1]]
    assert [[b for b, _ in own] for own in (rest, read(second, begin + 1))] == [[b for b, _ in own] for own in expected]


class Continuing(Stateful):
    """Each iterator goes on where the last one stopped."""

    def __iter__(self):
        self.start = self.start or (self.state if self.state["epoch"] >= 0 else None)
        return super().__iter__()


class Unloadable(Stateful):
    """It fails on a loaded state, as some of Hugging Face's do in a worker."""

    def __iter__(self):
        if self.start and self.start["at"]:
            raise IndexError
        return super().__iter__()


@pytest.mark.parametrize("kind", [Stateful, Sticky, Continuing, Unloadable])
@given(stop=st.integers(1, 3))
def test_a_stream_whose_epochs_are_cut_short_resumes_between_them(kind, stop):
    def cut(reader, epoch, place=None):
        return list(itertools.islice(reader.open(Start(epoch=epoch, place=place)), stop))

    first, second = (reader_for(kind, 40, 2, 0, 2) for _ in range(2))
    place = cut(first, 0)[-1][1].place
    for epoch in (1, 2):
        resumed = cut(second, epoch, place if epoch == 1 else None)
        assert [batch.tolist() for batch, _ in resumed] == [batch.tolist() for batch, _ in cut(first, epoch)]


class Forwarding(data.IterableDataset):
    """A user's wrapper, which augments from the global generators."""

    def __init__(self, items, kind=Buffered):
        self.inner = kind(items)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def __iter__(self):
        for item in self.inner:
            yield item + random.random() + np.random.rand() + float(torch.rand(()))


class CountsEpochsFirst(Forwarding):
    epoch = -1

    def __iter__(self):
        self.inner.epoch = self.epoch = self.epoch + 1
        return super().__iter__()


class CountsEpochsLast(Forwarding):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.epoch = state["epoch"]

    def __iter__(self):
        yield from super().__iter__()
        self.inner.epoch += 1


class ShuffledInPlace(Stream):
    def __iter__(self):
        random.shuffle(self.items)
        return (item + np.random.rand() for item in self.own())


class OwnGenerator(Stream):
    def __init__(self, items):
        super().__init__(items)
        self.chance = random.Random(0)

    def __iter__(self):
        return (item + self.chance.random() for item in self.own())


def as_released(place):
    """A stored place with only the fields that the first release wrote."""
    workers = [{key: each[key] for key in ("samples", "digest", "ended", "snapshot")} for each in place["workers"]]
    return place | {"workers": workers}


def assert_resumes_exactly(new_reader, stops):
    first = new_reader()
    passes = [read(first, epoch) for epoch in range(3)]
    batches = [[batch for batch, _ in each] for each in passes]
    for (epoch, stop), form in itertools.product(stops, (dict, as_released)):
        second, place = new_reader(), Place.from_plain(form(passes[epoch][stop][1].place.to_plain()))
        assert [batch for batch, _ in read(second, epoch, place)] == batches[epoch][stop + 1 :]
        assert [batch for batch, _ in read(second, epoch + 1)] == batches[epoch + 1]


@pytest.mark.parametrize(
    "kind",
    [
        *(Buffered, partial(Buffered, size=2), partial(Buffered, size=200), Forwarding),
        *(partial(Forwarding, kind=Sticky), CountsEpochsFirst, CountsEpochsLast, ShuffledInPlace, OwnGenerator),
    ],
)
def test_a_resume_loses_and_repeats_no_sample_whatever_a_state_leaves_out(kind, capfd):
    assert_resumes_exactly(partial(reader_for, kind, 80, 4, 0, 2), [(0, 0), (1, 2), (0, 6), (1, 8)])
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "persistent", "stop"), [(Forwarding, False, 10), (Forwarding, True, 10), (CountsEpochsLast, True, 0)]
)
@pytest.mark.core("kind", [CountsEpochsLast])
def test_a_shuffle_buffer_in_workers_is_not_lost(kind, persistent, stop):
    readers = []

    def new_reader():
        readers.append(reader_for(kind, 120, 4, 0, 2, persistent_workers=persistent, **FORK))
        return readers[-1]

    assert_resumes_exactly(new_reader, [(1, stop)])
    for reader in readers:
        reader._inner = None  # ends its workers at once. Under the garbage collector each takes five seconds


def test_an_own_share_is_read_again_with_the_draws_that_it_had():
    def new_reader():
        return streams.split(streamed(list(range(9)), ShuffledInPlace), rank=0, ways=None, seed=0, training=True).reader

    first = new_reader()
    _, second_pass = read(first, 0), read(first, 1)
    resumed = read(new_reader(), 1, second_pass[1][1].place)
    assert [batch for batch, _ in resumed] == [batch for batch, _ in second_pass[2:]]


def test_an_exact_state_spares_reading_the_start_again():
    place = read(reader_for(Stateful, 400, 10, 0, 2))[16][1].place
    second = reader_for(Stateful, 400, 10, 0, 2)
    second.loader.dataset.items[:290] = [-1] * 290
    assert [batch for batch, _ in read(second, 0, place)] == [list(range(at, at + 20, 2)) for at in (340, 360, 380)]


@pytest.mark.parametrize("kind", [Stream, Shuffled, Stateful, Buffered])
@pytest.mark.parametrize("items", [range(100, 0, -1), range(5)], ids=["other", "fewer"])
@pytest.mark.parametrize("stop", [1, 8])
def test_a_resume_on_other_samples_is_refused(kind, items, stop):
    place = read(reader_for(kind, 100, 4, 0, 2))[stop][1].place
    second = reader_for(kind, 100, 4, 0, 2)
    second.loader.dataset.items = list(items)
    with pytest.raises(ValueError, match="Use the same data.*resume_training=False.*give it state_dict"):
        read(second, 0, place)


class Live(Stream):
    def __iter__(self):
        return (random.SystemRandom().random() for _ in self.items)


class LiveWithState(Live):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_live_data_resumes_once_it_has_a_state(capfd):
    places = [read(reader_for(kind, 8, 2, 0, 1))[1][1].place for kind in (Live, LiveWithState)]
    with pytest.raises(ValueError, match="For live data the state may be empty"):
        read(reader_for(Live, 8, 2, 0, 1), 0, places[0])
    assert len(read(reader_for(LiveWithState, 8, 2, 0, 1), 0, places[1])) == 4
    assert "loaded unchecked" in capfd.readouterr().err


def reversed_stream(samples, **options):
    return streamed(samples[::-1], **options)


def resume_is_refused(job, folder):
    with pytest.raises(ValueError, match="gives other samples.*resume_training=False"):
        run(job, folder)


@pytest.mark.parametrize("options", [{}, FORK])
@pytest.mark.core("options", [{}])
def test_every_rank_refuses_a_resume_on_other_samples(ranks, tmp_path, options):
    ranks.run(2, run, Job(loader=partial(streamed, **options)), tmp_path, stop=3)
    ranks.run(2, resume_is_refused, Job(loader=partial(reversed_stream, **options)), tmp_path)


def test_samples_that_are_objects_are_told_apart():
    one, same, other = (SimpleNamespace(words=[1, at]) for at in (2, 2, 3))
    assert digest(one) == digest(same) != digest(other)


def noisy_collate(samples):
    batch = data.default_collate(samples)
    return batch | {"x": batch["x"] + torch.rand(batch["x"].shape) + random.random() + np.random.rand()}


def noisy_indices(samples, **options):
    return data.DataLoader(samples, 2, shuffle=True, collate_fn=noisy_collate, **options)


RESUMED = {
    "shuffled": partial(streamed, kind=Shuffled, collate_fn=noisy_collate),
    "shuffled, in workers": partial(streamed, kind=Shuffled, collate_fn=noisy_collate, **FORK),
    "stateful": partial(streamed, kind=Stateful),
    "stateful, in workers": partial(streamed, kind=Stateful, collate_fn=noisy_collate, **FORK),
    "stateful, persistent": partial(streamed, kind=Stateful, collate_fn=noisy_collate, persistent_workers=True, **FORK),
    "sticky, persistent": partial(streamed, kind=Sticky, persistent_workers=True, **FORK),
    "own share": partial(own_share, kind=Shuffled),
    "own share, stateful": partial(own_share, kind=Sticky),
    "indices, in workers": partial(noisy_indices, **FORK),
    "indices, persistent": partial(noisy_indices, persistent_workers=True, **FORK),
    "buffered": partial(streamed, kind=Buffered),
}


@pytest.mark.parametrize("kind", RESUMED)
@pytest.mark.core("kind", ["stateful"])
@pytest.mark.repeats("indices, in workers", "shuffled, in workers", "indices, persistent", "own share")
def test_a_resume_is_exact_with_dropout_and_random_transforms(ranks, tmp_path, kind):
    trainer = {"accumulation_steps": 3, "use_dist_sampler": "own share" not in kind}
    strategy = STAGES[list(RESUMED).index(kind) % 4]
    job = Job(strategy=strategy, loader=RESUMED[kind], model_kwargs={"dropout": 0.2}, trainer=trainer, n_epochs=3)
    for stop in (4, 10):
        ranks.run(2, run, job, tmp_path, stop=stop)
    toy.assert_close(ranks.run(2, run, replace(job, seed=3), tmp_path)[0][0], ranks.run(2, whole_run, job)[0][0], 0)


@pytest.mark.parametrize("kind", [Stream, Sticky])
@pytest.mark.core("kind", [Sticky])
def test_a_finished_run_goes_on_under_a_larger_n_batches_and_another_layout(ranks, tmp_path, kind):
    job = Job(loader=partial(streamed, kind=kind), trainer={"n_batches": 4})
    ranks.run(2, run, job, tmp_path, saver={"last": True})
    longer = replace(job, strategy=STAGE_3, trainer={"n_batches": 18, "accumulation_steps": 2})
    steps = chunks(itertools.islice(itertools.cycle(range(24)), 36), 4)
    toy.assert_like_big_batches(ranks.run(1, run, longer, tmp_path, saver={}), job, steps)
