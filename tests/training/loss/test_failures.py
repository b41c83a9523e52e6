"""A step that fails only on a rank's batch goes by rows, and any other error is shown as it is."""

from functools import partial

import pytest
import torch
from fastNLP import Callback
from torch.nn import functional

from tests.support.sentences import Model, Script, assert_like_alone, in_order, on_ranks, script_of, tokens
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3


def untagged_once(samples, batch_size):
    """Rank 0 has no tag in its third batch, and no trial sees such a batch before."""
    for sample in samples:
        is_untagged = torch.tensor(sample["index"] in (12, 14, 16))
        sample["tags"] = (sample["words"] % 5).masked_fill(is_untagged, -100)
    return in_order(samples, batch_size)


def asserting(model, p):
    loss = tokens(model, p)
    assert not loss.isnan()
    return loss


def joining(model, p):
    rows = [row for row, has_tag in enumerate(p.has_tag) if has_tag.any()]
    return functional.cross_entropy(torch.cat([p.scores[row] for row in rows]), p.tags[rows].flatten())


def plain_zero(model, p):
    return tokens(model, p) if p.has_tag.any() else 0.0


class Reading(Callback):
    def on_before_backward(self, trainer, outputs):
        assert outputs["loss"].item() > 0


def reading():
    return [Reading()]


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("loss", [asserting, joining, plain_zero])
@pytest.mark.core(("loss", "strategy"), [(asserting, STAGE_3), (plain_zero, STAGE_2)])
def test_a_step_that_needs_a_label(ranks, loss, strategy):
    script = script_of(loss, strategy=strategy, loader=untagged_once, callbacks=reading, n_epochs=1)
    assert_like_alone(ranks, 2, script, "ROWS")


class Checking(Model):
    def train_step(self, words, tags, label):
        assert (tags >= 0).any()
        return super().train_step(words, tags, label)


@pytest.mark.slow
def test_a_step_that_fails_before_its_first_layer(ranks):
    assert_like_alone(ranks, 2, Script(model=partial(Checking, tokens), loader=untagged_once, n_epochs=1), "ROWS")


def with_a_bad_tag(samples, batch_size):
    samples[15]["tags"][0] = 77
    return in_order(samples, batch_size)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_2")
def test_an_error_that_the_big_batch_has_too_is_raised_by_its_rank(ranks, strategy):
    outcomes = ranks.attempt(2, on_ranks, script_of(tokens, strategy=strategy, loader=with_a_bad_tag))
    assert "IndexError: Target 77 is out of bounds" in outcomes[1].output + outcomes[1].error
    assert outcomes[0].error and "by rows" not in outcomes[0].output
