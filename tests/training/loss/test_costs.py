"""What each way may cost: the rows that a backbone runs, the bytes that are gathered, and the waits for a card."""

import sys
from collections import Counter
from functools import partial

import pytest
import torch
from fastNLP import Callback
from torch import nn

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.training.rows import exchange, memory
from fastnlp_ds.training.rows.search import Found
from fastnlp_ds.training.trial.runs import Trial
from tests.support import sentences
from tests.support.sentences import Encoder, Model, Script, clamped, in_batch, several, tokens
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3, assert_close


class TwoOutputs(Encoder):
    def forward(self, words):
        hidden = super().forward(words)
        return {"hidden": hidden, "pooled": hidden[:, :2]}


class Pooling(nn.Module):
    """It reads the encoder's large output only after `late` steps."""

    def __init__(self, late):
        super().__init__()
        self.encoder, self.late, self.num_steps = TwoOutputs(), late, 0

    def train_step(self, words):
        self.num_steps += 1
        hidden = self.encoder(words)["hidden" if self.num_steps > self.late else "pooled"]
        return {"loss": in_batch(self, sentences.Pass(words, None, None, hidden, None, None))}


def counted(script):
    """The rows that the encoder has run and the shapes that were gathered, outside trials, and the estimates."""
    trainer, rows, shapes, estimates = script.new_trainer(), [], [], []
    runtime, all_rows, check = trainer.driver.runtime, exchange.all_rows, memory.check

    def gather(own, cut):
        whole = all_rows(own, cut)
        shapes.extend([] if runtime.trial else [tuple(whole.shape)])
        return whole

    exchange.all_rows = gather
    memory.check = lambda found, *rest: (estimates.append(found), check(found, *rest))
    next(trainer.model.encoder.children()).register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    trainer.run()
    return rows, shapes, estimates


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_3])
@pytest.mark.core("strategy", [STAGE_1])
def test_by_rows_a_sample_is_run_once_and_only_what_is_read_is_gathered(ranks, strategy):
    script = Script(model=partial(Pooling, late=99), strategy=strategy, num_samples=24, n_epochs=1)
    for rows, shapes, estimates in ranks.run(2, counted, script):
        assert (rows, shapes) == ([3] * 4, [(6, 2, 10)] * 4)
        assert estimates[0].gathered_bytes == 2 * 10 * 4


def test_an_output_that_is_first_read_later_is_gathered_then(ranks):
    sentences.assert_like_alone(ranks, 2, Script(model=partial(Pooling, late=4)), "ROWS")


class Wrapped(nn.Module):
    """As around a Transformers model, whose loss shows that it is no layer."""

    class Inner(Model):
        forward = Model.train_step

    def __init__(self):
        super().__init__()
        self.inner = self.Inner(tokens)

    def train_step(self, words, tags, label):
        return self.inner(words, tags, label)


def rows_of_trials(script):
    trainer, rows, run = script.new_trainer(), [], Trial.run
    Trial.run = lambda trial, own, batch, *args, **kwargs: (
        rows.append(batch.num_samples) or run(trial, own, batch, *args, **kwargs)
    )
    trainer.run()
    return rows


def test_the_first_trial_runs_all_its_rows_together_once(ranks):
    script = Script(model=Wrapped, batch_size=12, num_samples=24, n_epochs=1, few_rows=True)
    rows = ranks.run(2, rows_of_trials, script)[0]
    assert sum(count >= 24 for count in rows) == 1, rows


def test_by_weights_nothing_is_gathered(ranks):
    assert ranks.run(2, counted, Script(model=partial(Model, several), num_samples=24, n_epochs=1))[0] == (
        [3] * 4,
        [],
        [],
    )


class Wide(nn.Module):
    """Its backbone gives what a BERT's would for 512 tokens."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(23, 2), nn.Linear(2, 768))

    def train_step(self, words):
        hidden = self.encoder(nn.functional.pad(words, (0, 512 - words.shape[1])))
        return {"loss": in_batch(self, sentences.Pass(words, None, None, hidden, None, None))}


def test_the_bytes_for_64_ranks_are_counted_before_they_are_gathered(ranks):
    found = ranks.run(2, counted, Script(model=Wide, num_samples=6, n_epochs=1))[0][2][0]
    assert found.gathered_bytes * 64 * 32 == 3 * 2**30
    memory.check(found, 64 * 32, 8 * 2**30, "why")
    with pytest.raises(
        ValueError, match=r"all 2048 samples.* 3\.00? GiB are gathered outputs, and 5\.00? GiB are free.*loss_weight"
    ):
        memory.check(found, 64 * 32, 5 * 2**30, "why")
    with pytest.raises(ValueError, match="no module treats each row by itself"):
        memory.check(Found({}, 0, 2**20), 64 * 32, 2**30, "why")


def with_little_memory(script):
    trainer = script.new_trainer()
    Accelerator.free_bytes = lambda *_: 2**26 if torch.distributed.get_rank() else 2**40
    with pytest.raises(ValueError, match="The loss does not split over ranks"):
        trainer.run()
    return sentences.state_of(trainer.model)


def test_a_whole_batch_that_one_rank_cannot_hold_is_refused_on_all_before_a_step(ranks):
    script = Script(model=Wide, batch_size=12, few_rows=True)
    assert_close(ranks.run(2, with_little_memory, script)[0], sentences.state_of(script.new_model()), 0)


class Waits(Callback):
    def __init__(self):
        self.marks = []

    def on_fetch_data_begin(self, trainer):
        self.marks.append(len(sys.modules["torch_npu"].streams.WAITS))


def waits_of_a_step(script):
    waits = Waits()
    trainer = script.new_trainer(waits)
    trainer.run()
    return sentences.state_of(trainer.model), Counter(
        sys.modules["torch_npu"].streams.WAITS[slice(*waits.marks[-3:-1])]
    )


def with_stated_weight(loss, model, p):
    return {"loss": loss(model, p), "loss_weight": len(p.words)}


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_2])
@pytest.mark.parametrize("loss", [tokens, several, clamped, in_batch])
@pytest.mark.core(("loss", "strategy"), [(several, STAGE_2)])
def test_on_a_simulated_card_the_result_is_the_same_and_no_wait_is_added(npu_ranks, loss, strategy):
    script, stated = (
        Script(model=partial(Model, each), strategy=strategy, num_samples=42, n_epochs=1)
        for each in (loss, partial(with_stated_weight, loss))
    )
    (state, waits), (_, usual) = (npu_ranks.run(2, waits_of_a_step, each)[0] for each in (script, stated))
    assert_close(state, sentences.alone(script, 2).state)
    assert waits.total() <= usual.total(), (waits, usual)
