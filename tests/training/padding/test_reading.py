"""A script that reads the states of padded places gets them, from the first step in which it does."""

from functools import partial

import pytest
import torch
from fastNLP import Callback, TorchGradClipCallback
from torch import nn

from tests.support import padding
from tests.support.padding import assert_like_alone, assert_unpadded, masked_mean, of_rows, of_tags, script_of
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3

READS = "the loss reads the states of padded places"


def mean(model, p, states):
    return of_rows(model, p, states.mean(1))


def maximum(model, p, states):
    return of_rows(model, p, states.amax(1))


def pairs(model, p, states):
    return of_tags(model, p, states + states.roll(-1, 1))


def no_mask(model, p, states):
    p.tags = p.tags.clamp(min=0)
    return of_tags(model, p, states)


def detached(model, p, states):
    return of_rows(model, p, states[:, 0] + states.detach().mean(1))


def best_cosine(model, p, states):
    """As in ColBERT. Padded states resemble each other, so that only a stand-in like a real state competes."""
    states = nn.functional.normalize(states, dim=2)
    return 5 * (states[:, :2] @ states.roll(1, 0).mT).amax(2).square().mean()


def accuracy(model, p, states):
    outputs = of_tags(model, p, states)
    return outputs | {"accuracy": (outputs["scores"].argmax(2) == p.tags.clamp(min=0)).float().mean()}


def from_zero(model):
    nn.init.zeros_(model.tagger.weight)


HEADS = {head.__name__: script_of(head) for head in (mean, maximum, pairs, no_mask, detached, best_cosine, accuracy)}
HEADS["a head that begins at zero"] = script_of(mean, prepare=from_zero)
HEADS["in groups"] = script_of(maximum, "fastNLPBert")


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.core("head", ["maximum"])
def test_the_trial_finds_a_head_that_reads_padding(ranks, head):
    result = assert_like_alone(ranks, 1, HEADS[head])
    assert result.refusals.startswith("the output 'accuracy'" if head == "accuracy" else READS)
    assert result.counts["left out"] == 0


def masked_maximum(model, p, states):
    return of_rows(model, p, (states.relu() + 1e4 * (p.mask[..., None] - 1)).max(1)[0])


def masked_distance(model, p, states):
    """Its gradient is NaN wherever two stand-ins are equal."""
    scores = model.tagger(states)
    distances = (scores[:, 1:] - scores[:, :-1]).square().sum(2).sqrt()
    return (distances * p.mask[:, 1:]).sum() / p.mask[:, 1:].sum()


@pytest.mark.slow
@pytest.mark.parametrize("head", [masked_maximum, masked_distance])
def test_a_head_that_masks_its_padding_is_unpadded(ranks, head):
    assert_unpadded(assert_like_alone(ranks, 1, script_of(head)))


def in_pairs(model, p, states):
    return of_rows(model, p, states[:, 0].view(-1, 2, padding.WIDTH).flip(1).flatten(0, 1))


@pytest.mark.slow
def test_a_step_that_fails_on_three_rows_is_tried_on_all(ranks):
    assert_unpadded(assert_like_alone(ranks, 1, script_of(in_pairs)))


def in_batch(model, p, states):
    return nn.functional.cross_entropy(states[:, 0] @ states[:, 1].T / 50, torch.arange(len(states)))


@pytest.mark.slow
def test_a_loss_that_goes_by_rows_is_unpadded(ranks):
    assert_unpadded(assert_like_alone(ranks, 2, script_of(in_batch)))


def one_late_label(model, p, states, index=17):
    """One sample has a label after its end. It changes no shape and takes no other path."""
    is_late = (p.index == index)[:, None] & (torch.arange(p.tags.shape[1]) == 20)
    p.tags = p.tags.masked_fill(is_late, 1)
    return of_tags(model, p, states)


def late_cosine(model, p, states):
    return best_cosine(model, p, states) if model.num_steps > 2 else masked_mean(model, p, states)


def with_a_centre(model):
    model.register_buffer("centre", torch.zeros(padding.WIDTH))


def late_and_with_traces(model, p, states):
    """It edits its batch and a buffer in place, and draws a number."""
    p.label.add_(1)
    if model.num_steps < 3:
        return masked_mean(model, p, states)
    model.centre.add_(states.detach().mean((0, 1)))
    return torch.rand(()) * mean(model, p, states)


def with_the_same_dropout(model, p, states):
    """Two calls that draw the same have the same states, so the loss is that of the tags alone."""
    before = torch.get_rng_state()
    with torch.no_grad():
        one = padding.plainly(model, p)
    torch.set_rng_state(before)
    torch.testing.assert_close(padding.plainly(model, p)[:, 0], one[:, 0])
    return of_tags(model, p, states)


@pytest.mark.slow
def test_a_call_that_repeats_a_padded_calls_dropout_is_padded(ranks):
    script = script_of(with_the_same_dropout, config={"hidden_dropout_prob": 0.3})
    assert ranks.run(1, padding.on_ranks, script)[0].ways == {"PACKED"}


class Mixup(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.is_on = inner, False

    def forward(self, states):
        return self.inner(0.7 * states + 0.3 * states.flip(0) if self.is_on else states)


def with_mixup(model):
    layer = model.encoder.encoder.layer[0]
    layer.intermediate = Mixup(layer.intermediate)


def mixing_later(model, p):
    model.encoder.encoder.layer[0].intermediate.is_on = model.num_steps > 2
    return padding.plainly(model, p)


class Fgm(Callback):
    """It also counts its calls, into a weight."""

    def __init__(self):
        self.count = 0

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        self.count += 1
        weight = trainer.model.encoder.get_input_embeddings().weight
        change = 0.1 * self.count * weight.grad / weight.grad.norm()
        weight.data += change
        trainer.driver.backward(self.loss(trainer))
        weight.data -= change

    def loss(self, trainer):
        return trainer.train_step(self.batch)["loss"]


class FgmOnAllPlaces(Fgm):
    def loss(self, trainer):
        trainer.model.loss = no_mask
        loss = super().loss(trainer)
        trainer.model.loss = of_tags
        return loss


class Schedule(Callback):
    def on_before_optimizers_step(self, trainer, optimizers):
        optimizers.param_groups[0]["lr"] *= 0.8


def own_step(trainer, batch):
    batch.pop("label")
    outputs = trainer.train_step(batch | {"label": None})
    trainer.backward(outputs)
    trainer.step()
    trainer.zero_grad()
    trainer.optimizers.param_groups[0]["lr"] *= 0.8


def these(*callbacks):
    return [callback() for callback in callbacks]


def late(index=17, **settings):
    return script_of(partial(one_late_label, index=index), num_samples=32, **settings)


CLIP = partial(TorchGradClipCallback, 0.5)
LATE = {
    "stage 2": (2, late(strategy=STAGE_2, callbacks=partial(these, CLIP))),
    "stage 3": (2, late(strategy=STAGE_3, callbacks=partial(these, Schedule))),
    "a maximum": (1, script_of(late_cosine)),
    "with traces": (1, script_of(late_and_with_traces, prepare=with_a_centre)),
    "within a layer": (1, script_of(of_tags, encode=mixing_later, prepare=with_mixup)),
    "FGM": (2, late(callbacks=partial(these, Fgm))),
    "only in FGM's pass": (1, script_of(of_tags, callbacks=partial(these, FgmOnAllPlaces))),
    "a step of its own": (1, late(strategy=STAGE_0, trainer={"batch_step_fn": own_step})),
}


@pytest.mark.parametrize("case", LATE)
@pytest.mark.core("case", ["stage 2"])
def test_a_step_that_is_the_first_to_read_padding_is_done_again(ranks, case):
    result = assert_like_alone(ranks, *LATE[case])
    assert result.refusals.startswith("the step up to batch")
    assert result.counts["left out"] > 0
    assert not result.ways


@pytest.mark.slow
@pytest.mark.parametrize(("index", "strategy"), [(17, STAGE_2), (25, STAGE_3)])
def test_under_accumulation_all_the_steps_batches_are(ranks, index, strategy):
    result = padding.assert_like_padded(ranks, 2, late(index, strategy=strategy, trainer={"accumulation_steps": 2}))
    assert result.refusals == "the step up to batch 4 needed it"


@pytest.mark.slow
def test_fgm_is_unpadded_in_both_passes(ranks):
    result = assert_like_alone(ranks, 2, script_of(masked_mean, callbacks=partial(these, Fgm)))
    assert_unpadded(result)
    assert result.counts["places"] > 2 * 3 * 4 * 80


class ReadsLoss(Callback):
    def on_before_backward(self, trainer, outputs):
        self.last = outputs["loss"].item(), outputs.get("loss")


class ReadsScores(Callback):
    def on_before_backward(self, trainer, outputs):
        trainer.optimizers.param_groups[0]["lr"] = 0.05 * outputs["scores"].abs().mean().item()


class KeepsOutputs(Callback):
    def on_before_backward(self, trainer, outputs):
        self.last = outputs


@pytest.mark.slow
@pytest.mark.parametrize("callback", [ReadsLoss, ReadsScores, KeepsOutputs])
def test_a_callback_that_may_read_an_output_gets_its_padded_places(ranks, callback):
    result = assert_like_alone(ranks, 1, script_of(of_tags, callbacks=partial(these, callback)))
    assert ("the output 'scores'" in result.refusals) == (callback is not ReadsLoss)
