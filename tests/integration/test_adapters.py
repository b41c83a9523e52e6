"""fastNLP's callbacks where users bend them: subclasses, changed values, and a log after a resume."""

import re

import pytest
from fastNLP import Callback, TorchGradClipCallback
from torch import nn

from tests.support import toy
from tests.support.resuming import run
from tests.support.toy import STAGE_2, STAGE_3, Job


class LateClipOfTheHead(TorchGradClipCallback):
    def on_after_trainer_initialized(self, trainer, driver):
        super().on_after_trainer_initialized(trainer, driver)
        self.parameters = self.parameters[-2:]

    def on_before_optimizers_step(self, trainer, optimizers):
        if trainer.global_forward_batches >= 2:
            super().on_before_optimizers_step(trainer, optimizers)


class Loosen(Callback):
    def __init__(self, clip):
        self.clip = clip

    def on_train_batch_end(self, trainer):
        self.clip.clip_value += 0.2


def subclassed(optimizer):
    return [LateClipOfTheHead(0.2)]


def loosened(optimizer):
    return [clip := TorchGradClipCallback(0.2), Loosen(clip)]


PLAIN = {
    subclassed: lambda model, _, count: count > 2 and nn.utils.clip_grad_norm_(model.head.parameters(), 0.2),
    loosened: lambda model, _, count: nn.utils.clip_grad_norm_(model.parameters(), 0.2 * count),
}


@pytest.mark.parametrize(("strategy", "callbacks"), [(STAGE_3, subclassed), (STAGE_2, loosened)])
def test_clipping_follows_the_callback_at_every_step(ranks, strategy, callbacks):
    job = Job(strategy=strategy, callbacks=callbacks, n_epochs=1)
    toy.assert_like_plain(ranks.run(2, toy.train, job), job, before_step=PLAIN[callbacks])


class Constant(toy.Toy):
    def train_step(self, words, x, target):
        return {"loss": super().train_step(words, x, target)["loss"] * 0 + 1}


def test_the_log_of_a_resumed_run_has_its_start_and_the_true_loss(ranks, tmp_path):
    job = Job(model=Constant, n_epochs=1, trainer={"progress_bar": "auto"})
    ranks.run(1, run, job, tmp_path, stop=9)
    ranks.run(1, run, job, tmp_path)
    assert "at epoch 0, batch 9." in ranks.outputs[0] and re.findall(r"loss:([\d.]+)", ranks.outputs[0]) == ["1.0"]
