"""A resumed run unpads the same batches, and so draws the same dropout."""

from functools import partial

import pytest
import torch
from fastNLP import Callback

from tests.support import padding, sentences, toy


class Save(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == 3:
            trainer.save_checkpoint(self.folder)


def reads_once(model, p, states, index):
    p.tags = p.tags.masked_fill((p.index == index)[:, None] & (torch.arange(p.tags.shape[1]) == 20), 1)
    return padding.of_tags(model, p, states)


def whole_and_resumed(script, folder):
    states = []
    for callbacks, resume_from in (([Save(folder)], None), ([], folder)):
        trainer = script.new_trainer(*callbacks)
        trainer.run(resume_from=resume_from)
        states.append(sentences.state_of(trainer.model))
    return states, trainer.driver.runtime.unpadding.counts["left out"]


def even_at_first(samples, batch_size):
    samples = [samples[1]] * 2 * batch_size + samples[:16]
    return padding.loader(samples, batch_size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "loader"),
    [(-1, padding.loader), (6, padding.loader), (-1, even_at_first)],
    ids=["unpadded", "after a read of padding", "before its trial"],
)
def test_a_resumed_run_draws_the_same_dropout(ranks, tmp_path, index, loader):
    script = padding.script_of(partial(reads_once, index=index), config={"hidden_dropout_prob": 0.2}, loader=loader)
    ((states, left_out),) = ranks.run(1, whole_and_resumed, script, str(tmp_path / "saved"))
    toy.assert_close(*states, 0)
    assert (left_out > 0) == (index < 0)
