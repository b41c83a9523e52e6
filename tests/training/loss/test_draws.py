"""Each replica draws its own numbers for its rows, and all take a decision for the batch alike."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests.support.pool import reusable
from tests.support.sentences import Encoder, Model, Script, in_batch, on_ranks, padded, samples
from tests.support.toy import STAGE_0, STAGE_1, STAGE_3, assert_close

SOURCES = {
    "dropout": lambda x: functional.dropout(torch.ones_like(x), 0.5),
    "on the host": lambda x: torch.rand(x.shape).to(x),
    "NumPy": lambda x: torch.from_numpy(np.random.rand(*x.shape)).to(x),
    "Python": lambda x: x.new_tensor([[random.random()] for _ in x]),
}


class Drawing(Encoder):
    def forward(self, words):
        hidden = super().forward(words)
        for name, draw in SOURCES.items():
            DRAWN.setdefault(name, []).append(repr(draw(hidden[:, 0])))
        return hidden


DRAWN = {}


def noting_draws(samples):
    DRAWN.setdefault("collate", []).append(torch.rand(4).tolist())
    return padded(samples)


def drawing_loader(samples, batch_size):
    return DataLoader(samples, batch_size, collate_fn=noting_draws)


def drawing(loss):
    random.seed(0)
    np.random.seed(0)
    model = Model(loss)
    model.encoder = Drawing()
    return model


@reusable
def draws_of(script):
    DRAWN.clear()
    script.new_trainer().run()
    return dict(DRAWN), torch.rand(()).item()


@pytest.mark.parametrize(("loss", "strategy"), [(samples, STAGE_3), (in_batch, STAGE_1)])
def test_seeded_replicas_draw_apart_and_the_script_stays_in_step(ranks, loss, strategy):
    script = Script(model=partial(drawing, loss), strategy=strategy, loader=drawing_loader, num_samples=24)
    (one, after_one), (another, after_another) = ranks.run(2, draws_of, script)
    for name in [*SOURCES, *["collate"] * (loss is samples)]:
        assert len({repr(drawn) for drawn in one[name][-4:] + another[name][-4:]}) == 8, name
    assert after_one == after_another
    assert ranks.run(2, draws_of, script)[0][0] == one


class Skipping(nn.Module):
    def __init__(self, states_weight):
        super().__init__()
        sizes = {
            "vocab_size": 23,
            "d_model": 8,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 8,
            "encoder_layers": 4,
        }
        config = transformers.BartConfig(**sizes, encoder_layerdrop=0.4, dropout=0.2)
        self.encoder, self.states_weight = transformers.models.bart.modeling_bart.BartEncoder(config), states_weight
        self.head = nn.Linear(8, 3)

    def train_step(self, words, label):
        hidden = self.encoder(words, words > 0).last_hidden_state[:, 0]
        loss = functional.cross_entropy(self.head(hidden * (np.random.rand() < 2)), label)
        return {"loss": loss} | ({"loss_weight": len(words)} if self.states_weight else {})


@pytest.mark.parametrize("states_weight", [False, True])
@pytest.mark.core("states_weight", [False])
def test_layerdrop_skips_the_same_layers_at_every_stage(ranks, states_weight):
    scripts = [Script(model=partial(Skipping, states_weight), strategy=strategy) for strategy in (STAGE_3, STAGE_0)]
    sharded, whole = (ranks.run(2, on_ranks, script)[0] for script in scripts)
    assert_close(sharded.state, whole.state)
    assert sharded.way.startswith("STATED" if states_weight else "WEIGHTS")


class Masking(Model):
    """It keeps what it has drawn, so that one process can repeat it."""

    def train_step(self, words, index):
        if self.given is None:
            chosen = (torch.rand(words.shape) < 0.4) & (words > 0)
            partners = torch.randperm(len(words)) if self.loss == "shuffles" else torch.arange(len(words))
            negatives = torch.randint(3, 23, (len(words), 2))
            USED.append(
                [
                    (int(at), own.tolist(), int(index[to]), each.tolist())
                    for at, own, to, each in zip(index, chosen, partners, negatives, strict=True)
                ]
            )
        else:
            rows = {at: rest for at, *rest in self.given.pop(0)}
            own, to, each = zip(*(rows[at] for at in index.tolist()), strict=True)
            chosen = torch.tensor([(row + [False] * 9)[: words.shape[1]] for row in own])
            partners, negatives = torch.tensor([index.tolist().index(at) for at in to]), torch.tensor(each)
        hidden = self.encoder(words.masked_fill(chosen, 1))
        loss = functional.cross_entropy(self.tagger(hidden)[chosen], words[chosen] % 5, reduction="sum")
        against = (self.encoder.embedding(negatives) * hidden[partners, :1]).sum(2).sigmoid().mean()
        return {"loss": loss / chosen.sum().clamp(min=1) + against}


USED = []


def masking(kind, given=None):
    model = Masking(kind)
    model.given = given
    return model


@reusable
def trained_with_draws(script):
    USED.clear()
    return on_ranks(script), list(USED)


@pytest.mark.parametrize(("kind", "way"), [("masks", "WEIGHTS"), ("shuffles", "ROWS")])
def test_a_random_step_trains_what_one_process_would_with_the_same_draws(ranks, kind, way):
    from tests.support.sentences import alone

    (result, one), (_, another) = ranks.run(2, trained_with_draws, Script(model=partial(masking, kind), num_samples=24))
    assert result.way.startswith(way), result.way
    assert (one == another) == (way == "ROWS")
    given = [first + second for first, second in zip(one, another, strict=True)]
    assert_close(result.state, alone(Script(model=partial(masking, kind, given), num_samples=24), 2).state)


def masked_by_collate(samples):
    batch = padded(samples)
    return batch | {
        "tags": batch["tags"].masked_fill(torch.from_numpy(np.random.rand(*batch["tags"].shape)) < 0.3, -100)
    }


def masking_loader(samples, batch_size):
    return DataLoader(samples, batch_size, collate_fn=masked_by_collate)


def test_a_collate_function_that_masks_at_random_leaves_the_way_by_weights(ranks):
    from tests.support.sentences import tokens

    assert ranks.run(2, on_ranks, Script(model=partial(Model, tokens), loader=masking_loader))[0].way.startswith(
        "WEIGHTS"
    )
