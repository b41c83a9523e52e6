"""Activation checkpointing keeps less, and changes no result."""

import copy
import random

import pytest
import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.training.setup import activation_checkpointing as recompute
from tests.support import hf, toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_3, STAGES, Job, Toy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(13, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.3), nn.Linear(64, 13))
        self.gain = nn.Parameter(torch.ones(13))

    def forward(self, hidden, *, scale):
        return hidden + self.inner(hidden) * self.gain * scale * random.uniform(0.5, 1)


class Deep(Toy):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, words, x):
        hidden = self.features(words, x)
        for block in self.blocks:
            hidden = block(hidden, scale=0.5)
        return self.head(hidden)


@reusable
def train(strategy, wanted):
    trainer = Job(
        strategy=strategy, model=Deep, batch_size=4, options={"activation_checkpointing": wanted}
    ).new_trainer()
    runs = []
    trainer.model.blocks[0].inner[0].register_forward_pre_hook(lambda *_: runs.append(1))
    random.seed(0)
    trainer.run()
    return toy.weights_of(trainer.model) | dict(trainer.model.named_buffers()), len(runs)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGES[2]])
@pytest.mark.repeats("deepspeed_stage_1")
def test_no_digit_changes_with_dropout_and_batch_norm(ranks, strategy):
    (weights, runs), (expected, plain_runs) = (ranks.run(2, train, strategy, wanted)[1] for wanted in (True, False))
    toy.assert_close(weights, expected, 0)
    assert runs == 2 * plain_runs


@pytest.mark.slow
def test_no_digit_changes_on_a_card(npu_ranks):
    toy.assert_close(*(npu_ranks.run(2, train, STAGE_3, wanted)[1][0] for wanted in (Block, False)), 0)


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))

    def forward(self, states):
        return self.linear(sum(states).tanh())


def test_a_growing_list_and_a_changing_buffer_are_seen_as_they_were_and_an_edited_input_is_refused():
    plain = nn.ModuleList(Joining() for _ in range(3))
    model = copy.deepcopy(plain)
    for block in model:
        recompute.apply(block, torch.device("cpu"))
    for blocks in (plain, model):
        states = [torch.ones(2, 3)]
        for block in blocks:
            states.append(block(states))
        states[-1].square().sum().backward()
    toy.assert_close(*([*(p.grad for p in each.parameters()), *each.buffers()] for each in (model, plain)), 0)
    hidden = torch.ones(2, 3)
    hidden += model[0]([hidden])
    with pytest.raises(RuntimeError, match="input of Joining was changed in place"):
        hidden.sum().backward()


def kept_bytes(model):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        toy.toy_loss(model, toy.collate(toy.samples(64), range(64)))
    return sum(kept)


def test_it_keeps_less_can_be_copied_and_can_be_undone():
    model = Deep()
    before = kept_bytes(model)
    for block in recompute.find_blocks(model, True):
        recompute.apply(block, torch.device("cpu"))
    assert kept_bytes(model) < before / 4
    twin = copy.deepcopy(model)
    toy.toy_loss(twin, toy.collate(toy.samples(4), range(4))).backward()
    assert twin.blocks[0].gain.grad is not None and model.blocks[0].gain.grad is None
    for module in model.modules():
        overrides.remove_forwards(vars(module))
    assert kept_bytes(model) == before


@pytest.mark.parametrize(("build", "name"), [(hf.gpt2, "GPT2Block"), (hf.lora, "GPT2Block"), (hf.bert, "BertLayer")])
def test_transformers_blocks_are_found_and_give_the_same_gradients(build, name):
    plain = build()
    model = copy.deepcopy(plain)
    blocks = recompute.find_blocks(model, True)
    assert [type(block).__name__ for block in blocks] == [name] * 2 and blocks == recompute.find_blocks(model, [name])
    for block in blocks:
        recompute.apply(block, torch.device("cpu"))
    for each in (plain, model):
        each(**hf.as_tokens(toy.collate(toy.samples(3), range(3)))).loss.backward()
    toy.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)), 1e-6)


@pytest.mark.parametrize(
    ("wanted", "message"), [(True, "Name the classes"), (["LayerNrom"], "'LayerNorm'"), ([Block], "names Block")]
)
def test_asking_for_blocks_that_are_not_there_is_refused(wanted, message):
    with pytest.raises(ValueError, match=message):
        recompute.find_blocks(Toy(), wanted)
