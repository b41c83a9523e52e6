"""Steps that switch, edit or look into a backbone train in chunks as they do under fastNLP alone."""

import os
from functools import partial

import pytest
import torch
from fastNLP import Callback
from torch import nn
from torch.nn import functional

from tests.support import chunks
from tests.support.chunks import assert_like_alone
from tests.support.sentences import Script
from tests.support.toy import STAGE_3


class Encoder(chunks.Encoder):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.settings, self.is_late = mix, {"factor": 1.0}, False
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, words):
        return self.mix(self, (super().forward(words) * self.settings["factor"]).tanh())


def unmixed(encoder, states):
    return states


class Model(nn.Module):
    def __init__(self, step, mix=unmixed):
        super().__init__()
        self.encoder, self.head = Encoder(mix), nn.Linear(10, 90)
        self.step, self.num_steps = step, 0

    def train_step(self, words):
        self.num_steps += 1
        self.encoder.is_late = self.num_steps > 2
        outputs = self.step(self, words)
        return outputs if isinstance(outputs, dict) else {"loss": outputs}


def of_words(model, words, states=None):
    logits = model.head(model.encoder(words) if states is None else states)
    return {"loss": functional.cross_entropy(logits.flatten(0, 1), words.flatten(), ignore_index=0), "logits": logits}


def with_a_look(model, words):
    states = model.encoder(words)
    logits = model.head(states)[:, :-1] / 2
    with torch.no_grad():
        logits.argmax(-1)
    return functional.cross_entropy(logits.transpose(1, 2), words[:, 1:], ignore_index=0) + states[:, 0].square().mean()


def counting_padding(model, words):
    return functional.cross_entropy(model.head(model.encoder(words)).flatten(0, 1), words.flatten())


def with_two_settings(model, words):
    model.encoder.settings["factor"] = 2.0
    loss = of_words(model, words)["loss"]
    model.encoder.settings["factor"] = 1.0
    return loss + of_words(model, words)["loss"]


def with_other_weights(model, words):
    weights = {name: 1.5 * weight for name, weight in model.encoder.named_parameters()}
    return of_words(model, words, torch.func.functional_call(model.encoder, weights, (words,)))


def with_edited_weights(model, words):
    weight = model.encoder.embedding.weight
    weight.data.mul_(2)
    outputs = of_words(model, words)
    weight.data.div_(2)
    return outputs


def late_mixup(encoder, states):
    return states + states.flip(0).flip(1) if encoder.is_late else states


def gated(encoder, states):
    return states + encoder.gate * states.mean((0, 1))


CASES = {step.__name__: (1, step, unmixed) for step in (with_a_look, with_two_settings, with_other_weights)}
CASES["with_edited_weights"] = 1, with_edited_weights, unmixed
CASES["counting_padding"] = 2, counting_padding, unmixed
CASES |= {mix.__name__: (1, of_words, mix) for mix in (late_mixup, gated)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["with_a_look"])
def test_the_weights_are_those_of_the_whole_batch(ranks, case):
    num_ranks, step, mix = CASES[case]
    script = Script(model=partial(Model, step, mix), batch_size=6, num_samples=36, n_epochs=1)
    assert "rows at a time" in assert_like_alone(ranks, num_ranks, script, 2)[0].line


class ShowsLogits(Callback):
    def on_before_backward(self, trainer, outputs):
        if os.environ.get("RANK") == "0":
            outputs["logits"].argmax(-1)


def showing_logits():
    return [ShowsLogits()]


@pytest.mark.slow
def test_one_rank_may_read_the_logits_at_stage_3(ranks):
    script = Script(model=partial(Model, of_words), strategy=STAGE_3, callbacks=showing_logits, n_epochs=1)
    assert_like_alone(ranks, 2, script, 2)
