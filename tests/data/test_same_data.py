"""Ranks that share out a dataset have the same one, and so has a run that resumes inside an epoch."""

import dataclasses
import os
import random

import pytest
import torch
from fastNLP import Accuracy, DataSet
from torch.utils import data

from fastnlp_ds.data import fingerprints, same_data
from tests.support import toy
from tests.support.pool import reusable
from tests.support.resuming import run
from tests.support.toy import Job


def split_by_rank(count=40):
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))  # as each process's own seed would
    return data.random_split(toy.samples(count), [24, count - 24], generator)


@reusable
def train_on_an_unseeded_split(evaluation_is_shared_out):
    (train, dev), recorder = split_by_rank(), toy.Recorder()
    evaluation = {"evaluate_dataloaders": toy.in_order(dev), "metrics": {"acc": Accuracy()}}
    job = Job(loader=lambda _: toy.in_order(train), n_epochs=1)
    job.new_trainer(recorder, **evaluation, evaluate_use_dist_sampler=evaluation_is_shared_out).run()
    return recorder.batches, [sample["index"] for sample in dev]


@pytest.mark.parametrize("evaluation_is_shared_out", [True, False])
def test_all_ranks_get_rank_0s_random_split(ranks, evaluation_is_shared_out):
    (first, dev), (second, other_dev) = ranks.run(2, train_on_an_unseeded_split, evaluation_is_shared_out)
    assert dev == other_dev and sorted(toy.flat([first, second]) + dev) == list(range(40))


@reusable
def predict_other_rows():
    trainer, rank = Job().new_trainer(), int(os.environ["RANK"])
    for rows, message in [(toy.samples(12 + 6 * rank), r"\[12, 18\] samples"), (toy.samples(12, rank), "differ in")]:
        with pytest.raises(ValueError, match=f"{message}.*Seed"):
            trainer.driver.predict(toy.in_order(rows))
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
    found = [fingerprints.of(build(rank)) for rank in range(2)]
    return same_data.check_ranks(None, lambda _: found)


@pytest.mark.parametrize("seed", range(20))
def test_random_augmentation_is_the_same_data(seed):
    rows, chance = rows_of(seed), random.Random(seed)
    on_two_ranks(lambda rank: Augmented(rows, None, 0.3))
    for rate in (0.3, 0.01, 0.001):
        on_two_ranks(lambda rank, rate=rate: Augmented(rows, random.Random(chance.random()), rate))
    assert list(on_two_ranks(lambda rank: [masked(row, chance) for row in rows]).columns) == ["label"]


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


def other_rows(samples):
    return toy.in_order(toy.samples(24, seed=1))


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


def test_a_resume_refuses_other_rows_and_tells_of_another_rate(ranks, tmp_path):
    ranks.run(2, resume_on_other_data, tmp_path)
    assert ranks.outputs[0].count("goes on with other data") == ranks.outputs[0].count("optimizer settings") == 1
    assert "the learning rate is 0.1 and not the script's 0.2" in ranks.outputs[0]
