"""Batch normalisation has the statistics of the big batch, and a step's own state those of one process."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.pool import reusable
from tests.support.sentences import (
    STAGES_AND_RANKS,
    Encoder,
    Model,
    Script,
    assert_like_alone,
    in_batch,
    samples,
    tokens,
)
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES


class NormedEncoder(Encoder):
    def __init__(self, over):
        super().__init__()
        self.over, self.norm = over, nn.BatchNorm1d(10, momentum=None if over == "tokens" else 0.2)

    def forward(self, words):
        hidden = super().forward(words)
        if self.over == "padding":
            return self.norm(hidden.transpose(1, 2)).transpose(1, 2)
        if self.over == "tokens":
            return hidden.masked_scatter((words > 0)[..., None], self.norm(hidden[words > 0]))
        if self.over == "some rows" and (chosen := words[:, 0] % 4 == 0).sum() < 2:
            return hidden
        if self.over == "some rows":
            return hidden.index_put((chosen,), hidden[chosen] + self.norm(hidden[chosen, 0])[:, None])
        return hidden + self.norm(hidden[:, 0])[:, None]


def normed(loss, over):
    model = Model(loss)
    model.encoder = NormedEncoder(over)
    return model


def stated_tokens(model, p):
    return {"loss": tokens(model, p), "loss_weight": p.has_tag.sum()}


def tags_if_any(model, p):
    return tokens(model, p) if p.has_tag.any() else 0 * model.tagger.bias.sum()


NORMED = [(samples, "rows", "WEIGHTS"), (tokens, "tokens", "WEIGHTS"), (stated_tokens, "rows", "STATED")]
NORMED += [
    (tokens, "padding", "ROWS"),
    (in_batch, "rows", "ROWS"),
    (samples, "some rows", "ROWS"),
]


@pytest.mark.parametrize(("strategy", "num_ranks"), STAGES_AND_RANKS)
@pytest.mark.parametrize(("loss", "over", "way"), NORMED)
@pytest.mark.core(
    ("loss", "over", "strategy", "num_ranks"), [(samples, "rows", STAGE_2, 3), (in_batch, "rows", STAGE_1, 2)]
)
def test_batch_norm(ranks, loss, over, way, strategy, num_ranks):
    options = {"config": {"zero_optimization": {"reduce_bucket_size": 50}}}
    script = Script(
        model=partial(normed, loss, over),
        strategy=strategy,
        options=options,
        num_samples=20 + 9 * (num_ranks == 2),
        learning_rate=0.03,
    )
    assert_like_alone(ranks, num_ranks, script, way, tolerance=3e-5 if num_ranks == 3 else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "way"), [(STAGE_2, "WEIGHTS"), (STAGE_3, "ROWS")])
def test_a_rank_whose_loss_does_not_reach_the_batch_norm_still_takes_part_in_its_backward(ranks, strategy, way):
    script = Script(model=partial(normed, tags_if_any, "rows"), strategy=strategy, num_samples=29, learning_rate=0.03)
    assert_like_alone(ranks, 2, script, way)


class Momentum(nn.Module):
    """As in MoCo: a second encoder follows the first, and its outputs queue up as negatives from step `start` on."""

    def __init__(self, start=0):
        super().__init__()
        self.queries, self.keys = Encoder(), Encoder().requires_grad_(False)
        self.register_buffer("queue", torch.randn(36, 10))
        self.register_buffer("place", torch.zeros(1, dtype=torch.long))
        self.start, self.num_steps = start, 0

    def train_step(self, words):
        self.num_steps += 1
        with torch.no_grad():
            for key, query in zip(self.keys.parameters(), self.queries.parameters(), strict=True):
                key.data = 0.8 * key.data + 0.2 * query.data
            keys = functional.normalize(self.keys(words)[:, 1])
        queries = functional.normalize(self.queries(words)[:, 0])
        scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        if self.num_steps > self.start:
            assert len(self.queue) % len(keys) == 0
            self.queue[int(self.place) : int(self.place) + len(keys)] = keys
            self.place[0] = (self.place + len(keys)) % len(self.queue)
        return {"loss": functional.cross_entropy(3 * scores, torch.zeros(len(words), dtype=torch.long))}


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core(("strategy", "start"), [(STAGE_2, 2)])
def test_a_queue_of_negatives(ranks, strategy, start):
    assert_like_alone(ranks, 2, Script(model=partial(Momentum, start), strategy=strategy, num_samples=24), "ROWS")


def over_a_running_mean(model, p):
    model.running = 0.5 * getattr(model, "running", 1) + 0.5 * p.of_rows.mean().item()
    return samples(model, p) / model.running


def counting_classes(model, p):
    """The counts are first read after a warm-up."""
    model.counts = getattr(model, "counts", 1) + torch.bincount(p.label, minlength=3)
    return functional.cross_entropy(p.classes + (model.counts.log() if model.num_steps > 4 else 0), p.label)


def with_a_log(model, p):
    loss = tokens(model, p)
    model.last_scores = p.scores.detach()
    model.log = [*getattr(model, "log", []), loss.item()]
    return loss


@pytest.mark.parametrize(
    ("loss", "way"), [(over_a_running_mean, "ROWS"), (counting_classes, "ROWS"), (with_a_log, "WEIGHTS")]
)
def test_state_needs_the_whole_batch_unless_it_is_a_log(ranks, loss, way):
    assert_like_alone(ranks, 2, Script(model=partial(Model, loss), strategy=STAGE_0), way)


class Remembering(Model):
    """It has a step counter that is an iterator, a long array, and a generator of its own."""

    def __init__(self):
        super().__init__(None)
        self.steps, self.seen, self.generator = itertools.count(1), np.ones(2000), np.random.default_rng(0)

    def train_step(self, words, label, index):
        self.seen[index] += 1
        weights = torch.from_numpy(self.generator.random(len(words)) / self.seen[index]).float()
        losses = functional.cross_entropy(self.classifier(self.encoder(words)[:, 0]), label, reduction="none")
        return {"loss": (losses * weights).mean() * next(self.steps) / 4}


def test_iterators_arrays_and_generators_of_the_models_own(ranks):
    assert_like_alone(ranks, 2, Script(model=Remembering), "ROWS")


CALLS = {"in a global": 0}


class Counting(Model):
    in_the_class = 0

    def __init__(self, loss):
        super().__init__(loss)
        self.register_buffer("in_a_buffer", torch.zeros(()))
        self.in_a_list, self.generator = [], torch.Generator().manual_seed(0)

    def train_step(self, words, tags, label):
        CALLS["in a global"] += 1
        Counting.in_the_class += 1
        self.in_a_buffer += 1
        self.in_a_list.append(torch.rand((), generator=self.generator).item())
        return super().train_step(words, tags, label)


@reusable
def counts(script):
    CALLS["in a global"] = Counting.in_the_class = 0
    trainer, in_a_hook = script.new_trainer(), []
    model = trainer.model
    model.tagger.register_forward_hook(lambda *_: in_a_hook.append(1))
    trainer.run()
    return [CALLS["in a global"], Counting.in_the_class, model.in_a_buffer.item(), len(in_a_hook)], model.in_a_list


@pytest.mark.parametrize(("loss", "strategy"), [(tokens, STAGE_3), (in_batch, STAGE_1)])
def test_a_trial_leaves_no_count_and_no_draw_behind(ranks, loss, strategy):
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand((), generator=generator).item() for _ in range(10)]
    assert ranks.run(2, counts, Script(model=partial(Counting, loss), strategy=strategy)) == [([10] * 4, draws)] * 2
