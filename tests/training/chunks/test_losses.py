"""A batch that is cut into chunks trains as the whole batch does in one process."""

from functools import partial

import pytest

from tests.support import sentences, tiers, toy
from tests.support.chunks import Model, assert_like_alone
from tests.support.sentences import Script


def stated(model, p):
    return {"loss": sentences.samples(model, p), "loss_weight": len(p.words)}


def script_of(loss, **settings):
    return Script(model=partial(Model, loss), **{"batch_size": 12, "num_samples": 50, "n_epochs": 1} | settings)


@pytest.mark.core("loss, strategy, num_ranks, size", [(sentences.in_batch, toy.STAGE_2, 2, 2**13)])
@pytest.mark.parametrize("size", [5, 2**13])
@pytest.mark.parametrize("num_ranks", [1, 2])
@pytest.mark.parametrize("strategy", [*map(tiers.repeat, toy.STAGES[:2]), *toy.STAGES[2:]])
@pytest.mark.parametrize("loss", [sentences.several, sentences.in_batch, stated])
def test_any_loss_is_the_whole_batchs(ranks, loss, strategy, num_ranks, size):
    first, *_ = assert_like_alone(ranks, num_ranks, script_of(loss, strategy=strategy), size)
    assert max(first.rows) <= (5 if size == 5 else 11), first.rows
    assert "at a time in encoder" in first.line
