"""The loss stays exact with any loader, and under accumulation."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from fastNLP import DataSet, TorchDataLoader
from torch.utils import data

from fastnlp_ds.data import RebalancingSampler
from tests.support import sentences
from tests.support.sentences import (
    BOTH_WAYS,
    Model,
    Script,
    assert_like_alone,
    clamped,
    in_batch,
    on_ranks,
    padded,
    padded_apart,
    refusal,
    script_of,
    several,
    summed,
    switched_on,
    tokens,
)
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, assert_close, chunks


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)

    def __len__(self):
        return len(self.samples)


def streamed(samples, batch_size):
    return data.DataLoader(Stream(samples), batch_size, collate_fn=padded)


def with_workers(samples, batch_size):
    return data.DataLoader(samples, batch_size, collate_fn=padded, num_workers=1, multiprocessing_context="fork")


def of_fastnlp(samples, batch_size):
    loader = TorchDataLoader(
        DataSet({key: [torch.as_tensor(each[key]).tolist() for each in samples] for key in samples[0]}), batch_size
    )
    loader.set_pad("tags", -100)
    return loader


def rebalanced(samples, batch_size):
    sampler = RebalancingSampler(samples, [len(sample["words"]) for sample in samples], shuffle=False)
    return data.DataLoader(samples, batch_size, sampler=sampler, collate_fn=padded)


def ready(samples, batch_size):
    whole = padded(samples)
    return data.DataLoader(
        [{key: field[rows] for key, field in whole.items()} for rows in chunks(range(len(samples)), batch_size)], None
    )


@pytest.mark.parametrize("loader", [streamed, with_workers, of_fastnlp, rebalanced, ready])
@pytest.mark.parametrize(("loss", "way"), [*BOTH_WAYS, (switched_on, "ROWS")])
@pytest.mark.core(("loader", "loss"), [(streamed, switched_on), (of_fastnlp, in_batch)])
@pytest.mark.keep("loss", [several, in_batch])
def test_any_loader(ranks, loss, way, loader):
    assert_like_alone(ranks, 2, script_of(loss, loader=loader), way)


def test_ready_batches_that_cannot_be_joined_are_weighed_or_refused(ranks):
    assert_like_alone(ranks, 2, script_of(tokens, loader=padded_apart), "WEIGHTS")
    for message in ranks.run(2, refusal, script_of(in_batch, loader=padded_apart)):
        assert "does not split" in message and "padded apart" in message and "loss_weight" in message


class TwoTasks(Model):
    def train_step(self, words, tags, label, index):
        hidden = self.encoder(words)
        if index[0] // 3 % 2:
            return {"loss": self.loss(self.tagger(hidden[:, 0]))}
        return {"loss": self.loss(self.classifier(hidden[:, 0]))}


def spread_out(scores):
    return (scores - scores.mean(0)).square().mean()


def small(scores):
    return scores.square().mean()


def a_task_for_each_batch(samples, batch_size):
    samples = [sample | {"task": sample["index"] // 3 % 2} for sample in samples]
    return data.DataLoader(samples, batch_sampler=chunks(range(len(samples)), 3), collate_fn=padded)


@pytest.mark.parametrize("loss", [small, spread_out])
def test_batches_of_different_tasks_count_as_under_accumulation(ranks, loss):
    script = Script(model=partial(TwoTasks, loss), loader=a_task_for_each_batch, num_samples=24)
    expected = sentences.alone(replace(script, loader=sentences.in_order, trainer={"accumulation_steps": 2}), 1)
    assert_close(ranks.run(2, on_ranks, script)[1].state, expected.state)


@pytest.mark.parametrize(("num_ranks", "strategy"), [(1, STAGE_0), (2, STAGE_1), (2, STAGE_2), (2, STAGE_3)])
@pytest.mark.parametrize("loss", [tokens, clamped])
@pytest.mark.core(("loss", "strategy"), [(tokens, STAGE_0), (clamped, STAGE_1)])
def test_one_mean_is_the_mean_over_the_whole_step(ranks, loss, num_ranks, strategy):
    script = script_of(loss, strategy=strategy, batch_size=2, num_samples=24)
    expected = sentences.alone(script, 3 * num_ranks)
    assert_close(
        ranks.run(num_ranks, on_ranks, replace(script, trainer={"accumulation_steps": 3}))[0].state, expected.state
    )


@pytest.mark.parametrize("loader", [sentences.in_order, rebalanced])
@pytest.mark.parametrize("loss", [summed, several, in_batch, switched_on])
@pytest.mark.core(("loss", "loader"), [(summed, sentences.in_order), (in_batch, rebalanced)])
def test_other_losses_accumulate_as_in_fastnlp(ranks, loss, loader):
    num_samples = 22 if loss is summed else 24
    script = script_of(
        loss, strategy=STAGE_1, loader=loader, num_samples=num_samples, trainer={"accumulation_steps": 4}
    )
    assert_like_alone(ranks, 2, script, losses=loader is not rebalanced)
