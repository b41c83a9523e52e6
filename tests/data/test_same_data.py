"""Ranks that share out a dataset have the same one, and so has a run that resumes inside an epoch."""

import dataclasses
import multiprocessing
import os
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastNLP import DataSet, Instance, TorchDataLoader
from torch.utils import data

from fastnlp_ds.data.comparison import fingerprints, same_data
from tests.support import toy
from tests.support.pool import reusable
from tests.support.resuming import run
from tests.support.toy import Job

UNSEEDED = """
    import os, sys, torch
    from tests.support import toy

    train, dev = torch.utils.data.random_split(toy.samples(40), [24, 16])
    held_out = [sample["index"] for sample in dev]
    recorder, model = toy.Recorder(), toy.Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    arguments = {"driver": "torch", "device": [0, 1], "deepspeed_kwargs": {}, "n_epochs": 1, "callbacks": [recorder]}
    toy.Trainer(model, toy.in_order(train), optimizer, **arguments).run()
    torch.save((recorder.batches, held_out, torch.rand(4).tolist()), os.environ["RANK"])
"""


@pytest.mark.slow
def test_ranks_that_rank_0_starts_have_its_unseeded_split_and_then_their_own_draws(script, tmp_path):
    script.write(UNSEEDED)
    script.run("train.py")
    batches, held_out, draws = zip(*(torch.load(tmp_path / rank) for rank in "01"), strict=True)
    assert held_out[0] == held_out[1] and sorted(toy.flat(batches) + held_out[0]) == list(range(40))
    assert draws[0] != draws[1]


@reusable
def predict_other_rows():
    trainer, rank = Job().new_trainer(), int(os.environ["RANK"])
    for rows, message in [(toy.samples(12 + 6 * rank), r"\[12, 18\] samples"), (toy.samples(12, rank), "differ in")]:
        with pytest.raises(ValueError, match=f"{message}.*Seed"):
            trainer.driver.predict(toy.in_order(rows))
    split = data.random_split(toy.samples(40), [24, 16], torch.Generator().manual_seed(rank))[0]
    with pytest.raises(ValueError, match="another split.*Seed"):
        Job(loader=lambda _: toy.in_order(split)).new_trainer()
    own_share = data.Subset(toy.samples(24), range(rank, 24, 2))
    with pytest.raises(ValueError, match="use_dist_sampler=False"):
        Job(loader=lambda _: toy.in_order(own_share)).new_trainer()


def test_other_rows_are_refused_on_every_rank(ranks):
    ranks.run(2, predict_other_rows)


class Augmented(data.Dataset):
    def __init__(self, rows, chance, rate):
        self.rows, self.chance, self.rate, self.num_reads = rows, chance, rate, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.num_reads += 1
        return masked(self.rows[index], self.chance or random, self.rate)


def masked(row, chance, rate=0.3):
    return row | {"words": [0 if chance.random() < rate else word for word in row["words"]]}


def rows_of(seed=0):
    chance = random.Random(seed)
    return [{"words": chance.choices(range(1, 30), k=6), "label": chance.randrange(3)} for _ in range(100)]


def numbered(rows):
    return [row | {"id": f"train-{at}", "index": at, "parity": at % 2} for at, row in enumerate(rows)]


def on_two_ranks(build):
    return same_data.check_ranks([fingerprints.of(build(rank)) for rank in range(2)])


def sentences(seed):
    """They are sorted by their labels, which therefore tell no row from another."""
    chance = random.Random(seed)
    return [{"words": chance.choices(range(1, 3000), k=20), "label": at // 50} for at in range(100)]


def points(seed, classes):
    """Those of a class lie close together."""
    centres = 5 * torch.randn(10, 8, generator=torch.Generator().manual_seed(0))
    return data.TensorDataset(centres[classes] + torch.randn(100, 8, generator=torch.Generator().manual_seed(seed)))


def with_noise(dataset):
    return data.TensorDataset(dataset.tensors[0] + 0.05 * torch.randn_like(dataset.tensors[0]))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.core("seed", range(3))
def test_random_augmentation_is_the_same_data(seed):
    rows, chance = rows_of(seed), random.Random(seed)
    on_two_ranks(lambda rank: Augmented(rows, None, 0.3))
    for rate in (0.3, 0.01, 0.001):
        on_two_ranks(lambda rank, rate=rate: Augmented(rows, random.Random(chance.random()), rate))
    assert list(on_two_ranks(lambda rank: [masked(row, chance) for row in rows]).columns) == ["label"]
    on_two_ranks(lambda rank: [masked(row, chance) for row in sentences(seed)])
    on_two_ranks(lambda rank: [{"text": str(masked(row, chance, 0.15)["words"])} for row in sentences(seed)])
    on_two_ranks(lambda rank: [row | {"label": chance.randrange(2)} for row in rows])  # as for drawn negatives
    torch.manual_seed(seed)
    on_two_ranks(lambda rank: with_noise(points(seed, torch.arange(100) // 50)))


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_are_only_alike_are_other_data(seed):
    for classes in (torch.arange(100) // 10, torch.arange(100) % 10, torch.arange(100) % 2):
        with pytest.raises(ValueError, match="different data"):
            on_two_ranks(lambda rank, classes=classes: points(2 * seed + rank, classes))
    with pytest.raises(ValueError, match="different data"):
        on_two_ranks(lambda rank: sentences(2 * seed + rank))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rank: numbered(random.Random(rank).sample(rows_of(), 80)), "differ in words, label"),
        (lambda rank: numbered([{"words": row["words"]} for row in rows_of(rank)]), "differ in words"),
        (lambda rank: Augmented(rows_of(rank), random.Random(), 0.3), "differ in label"),
        (lambda rank: DataSet({"text": [str(row) for row in rows_of(rank)]}), "differ in text"),
        (lambda rank: data.TensorDataset(torch.arange(50.0) + rank), "differ in 0"),
        (lambda rank: [row | {"words": [(w + rank) % 30 for w in row["words"]]} for row in rows_of()], "Sort any set"),
    ],
    ids=["split", "no labels", "augmented", "fastNLP", "tensors", "vocabulary"],
)
def test_other_data_is_not(build, message):
    with pytest.raises(ValueError, match=message):
        on_two_ranks(build)


def test_the_check_leaves_a_dataset_and_the_generators_as_they_were():
    dataset, state = Augmented(rows_of(), random.Random(0), 0.3), random.getstate()
    assert fingerprints.of(data.Subset(dataset, range(50))).columns
    assert (dataset.num_reads, dataset.chance.random(), random.getstate()) == (0, random.Random(0).random(), state)


@pytest.mark.parametrize("seed", range(10))
def test_rows_that_have_shifted_among_like_neighbours_are_other_data(seed):
    chance = random.Random(seed)
    text = chance.choices(range(5000), k=1100)
    windows = [text[at : at + 64] for at in range(1000)]
    questions = [chance.choices(range(5000), k=8) + windows[at - at % 20] for at in range(1000)]
    for rows in (windows, questions):
        with pytest.raises(ValueError, match="different data"):
            on_two_ranks(lambda rank, rows=rows: [rows[at] for at in sorted(chance.sample(range(1000), 950))])


class Fetched(data.Dataset):
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.fetch(index)


def test_rows_that_take_a_connection_or_a_thread_are_read_too(tmp_path):
    rows, database = rows_of(), sqlite3.connect(tmp_path / "cache")
    database.execute("create table reads (place)")

    def logged(index):
        database.execute("insert into reads values (?)", [index]).connection.commit()
        return rows[index]

    with multiprocessing.get_context("fork").Manager() as manager, ThreadPoolExecutor(1) as pool:
        shared, expected = manager.list(rows), fingerprints.of(rows)
        assert pool.submit(len, shared).result() == len(shared)
        assert fingerprints.of(Fetched(shared.__getitem__), has_workers=True) == expected
        for fetch in (shared.__getitem__, logged, lambda index: pool.submit(rows.__getitem__, index).result()):
            assert fingerprints.of(Fetched(fetch)) == expected


class Lines(data.Dataset):
    """It reads on in an open file, and keeps what it has read."""

    def __init__(self, file):
        self.file, self.lines = file, []

    def __len__(self):
        return 5000

    def __getitem__(self, index):
        while len(self.lines) <= index:
            self.lines.append(self.file.readline())
        return self.lines[index]


def test_the_check_leaves_an_open_file_as_it_was(tmp_path):
    lines = [f"line {number}\n" for number in range(5000)]
    (tmp_path / "lines").write_text("".join(lines))
    with open(tmp_path / "lines") as file:
        dataset = Lines(file)
        assert dataset[0] == lines[0]
        assert fingerprints.of(dataset) == fingerprints.of(lines) and len(dataset.lines) == 1
        assert [dataset[index] for index in range(5000)] == lines


def resume_on(before, after, inside_epoch=False):
    saved, now = (same_data.describe(loader, fingerprints.of(loader.dataset)) for loader in (before, after))
    same_data.check_resumed(saved, now, after, inside_epoch=inside_epoch)


@pytest.mark.parametrize("seed", range(5))
def test_a_resume_knows_another_split_however_it_was_made(seed):
    rows, chance = sentences(seed), random.Random(seed)
    for build in (
        lambda: TorchDataLoader(DataSet([Instance(**row) for row in chance.sample(rows, 70)])),
        lambda: data.DataLoader(rows, sampler=data.SubsetRandomSampler(chance.sample(range(100), 70))),
    ):
        with pytest.raises(ValueError, match="another split"):
            resume_on(build(), build())
    for later in (chance.sample(rows, 100), sentences(seed + 10)):
        resume_on(data.DataLoader(rows), data.DataLoader(later))
        with pytest.raises(ValueError, match="other data"):
            resume_on(data.DataLoader(rows), data.DataLoader(later), inside_epoch=True)
    resume_on(*(data.DataLoader([masked(row, chance) for row in rows]) for _ in range(2)), inside_epoch=True)


def other_rows(samples):
    return toy.in_order(toy.samples(24, seed=1))


def a_sampled_split(samples):
    return data.DataLoader(toy.samples(40), 2, sampler=data.SubsetRandomSampler(torch.randperm(40)[:24]))


def a_split(samples):
    return toy.in_order(data.random_split(toy.samples(40), [24, 16])[0])


def faster(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=0.01)


@reusable
def resume_on_other_data(folder):
    job = Job(loader=toy.in_order)
    run(job, folder / "inside", 2)
    with pytest.raises(ValueError, match="inside an epoch of other data: the rows differ in words, x, target"):
        run(dataclasses.replace(job, loader=other_rows), folder / "inside")
    run(job, folder / "between", 6)
    run(dataclasses.replace(job, loader=other_rows, optimizer=faster), folder / "between")
    run(Job(loader=a_split, seed=5), folder / "split", 6)
    with pytest.raises(ValueError, match=r"another split.*torch.manual_seed\(5\)"):
        run(Job(loader=a_split, seed=6), folder / "split")
    run(Job(loader=a_split, seed=5), folder / "split")
    run(Job(loader=a_sampled_split, seed=5), folder / "sampled", 2)
    with pytest.raises(ValueError, match="another split"):
        run(Job(loader=a_sampled_split, seed=6), folder / "sampled")


def test_a_resume_refuses_other_rows_and_tells_of_another_rate(ranks, tmp_path):
    ranks.run(2, resume_on_other_data, tmp_path)
    assert ranks.outputs[0].count("goes on with other data") == ranks.outputs[0].count("optimizer settings") == 1
    assert "the learning rate is 0.1 and not the script's 0.2" in ranks.outputs[0]
