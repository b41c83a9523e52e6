"""Code written for plain PyTorch either gives its result or is told why it cannot."""

import copy
import math
import os
from functools import partial

import pytest
import torch
from fastNLP import Accuracy, Callback, Evaluator
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, Job, Toy, assert_like_plain


def drops_gradients(trainer, batch):
    for drop in (trainer.model.zero_grad, trainer.optimizers.zero_grad):
        trainer.backward(trainer.train_step(batch | {"x": batch["x"] * 9}))
        drop()
    trainer.backward(trainer.train_step(batch))
    trainer.model.head.zero_grad()
    trainer.step()


@pytest.mark.parametrize("strategy", STAGES)
def test_torchs_zero_grad_works(ranks, strategy):
    job = Job(strategy=strategy, trainer={"batch_step_fn": drops_gradients}, n_epochs=1)
    assert_like_plain(ranks.run(2, toy.train, job), job, before_step=lambda model, *_: model.head.zero_grad(False))


class Shrink(Callback):
    def on_train_batch_end(self, trainer):
        with trainer.driver.weights(write=True):
            trainer.model.head.weight.data.mul_(0.9)


def shrink(optimizer):
    return [Shrink()]


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2_offload", STAGE_3])
def test_edits_in_the_drivers_block_last(ranks, strategy):
    job = Job(strategy=strategy, callbacks=shrink, n_epochs=1)
    model = job.new_model()
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job, model=model, after_step=lambda _: partial(model.head.weight.data.mul_, 0.9))


def misstep(what, trainer, batch):
    model, outputs = trainer.model, trainer.train_step(batch)
    if what == "skips alone" and trainer.global_forward_batches == trainer.driver.global_rank == 1:
        return
    if what == "penalty":
        outputs["loss"] = (
            outputs["loss"] + model.head(model.head.weight.new_ones(13)).sum() + (model.hidden.weight**2).sum()
        )
    if what == "nan":
        outputs["loss"] = outputs["loss"] * math.nan
    if what == "catches":
        handle = model.embedding.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.backward(outputs)
        handle.remove()
        trainer.driver.zero_grad()
    outputs["loss"].backward() if what == "own backward" else trainer.backward(outputs)
    if what == "clips":
        clip_grad_norm_(model.parameters(), 1)
    if what == "clips values":
        torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    trainer.step()
    if what == "freezes":
        model.head.requires_grad_(False)
    if what == "edits":
        with torch.no_grad():
            model.hidden.weight.mul_(0.9)


@pytest.mark.parametrize(
    ("what", "strategy", "message"),
    [
        ("clips", STAGE_0, "Use TorchGradClipCallback"),
        ("clips values", STAGE_2, "Use TorchGradClipCallback"),
        ("freezes", STAGE_1, "head.weight, head.bias became frozen"),
        ("edits", STAGE_3, "at ZeRO stage 3 such an edit is lost"),
        ("skips alone", STAGE_2, "One rank steps in batch 1 and another in batch 2"),
        ("penalty", STAGE_3, "needs strategy 'deepspeed_stage_2'"),
        ("own backward", STAGE_0, "Call trainer.backward(outputs)"),
        ("catches", STAGE_2, "cannot undo the half"),
        ("nan", STAGE_2, "20 steps in a row"),
    ],
)
def test_what_cannot_work_names_its_fix_on_every_rank(ranks, what, strategy, message):
    if what in ("own backward", "catches") and "ASCEND_HOME_PATH" in ranks.environment:
        pytest.skip("An exception in backward aborts a process that has a Python backend.")
    job = Job(strategy=strategy, trainer={"batch_step_fn": partial(misstep, what)}, n_epochs=4)
    for outcome in ranks.attempt(2, toy.train, job):
        assert message in outcome.error


class Centred(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def train_step(self, words, x, target):
        self.centre.lerp_(x.mean(0), 0.1)
        return super().train_step(words, x, target)


def use_the_model_as_if_whole(folder):
    dev = {"evaluate_dataloaders": DataLoader(toy.samples(4), 2), "metrics": {"acc": Accuracy()}}
    trainer = Job(strategy=STAGE_3, model=Centred, n_epochs=2).new_trainer(**dev)
    trainer.run()
    trainer.save_model(folder, trainable_only=True)
    with trainer.driver.weights():
        whole = copy.deepcopy(trainer.model.state_dict())
    print("outside the block", flush=True)
    trainer.model.state_dict(), copy.deepcopy(trainer.model)
    return whole


def test_empty_copies_and_drifting_buffers_get_one_warning_each(ranks, tmp_path):
    whole = ranks.run(2, use_the_model_as_if_whole, tmp_path)[0]
    toy.assert_close(dict(torch.load(tmp_path / "fastnlp_model.pkl.tar")), dict(whole), 0)
    before, after = ranks.outputs[0].split("outside the block")
    assert before.count("different values of centre") == 1 and "empty tensors" not in before
    assert "state_dict() holds empty tensors" in after and "pickle of the model holds empty tensors" in after


def evaluate_in_bf16_then_train():
    model, arguments = Toy(), (DataLoader(toy.samples(4), 2), {"acc": Accuracy()})
    Evaluator(model, *arguments, deepspeed_kwargs={"precision": "bf16"})
    with pytest.raises(ValueError, match="precision 'bf16', and the Evaluator asks for 'fp32'"):
        Evaluator(model, *arguments, deepspeed_kwargs={"precision": "fp32"})
    Job().new_trainer(model=model)


def test_rounding_by_an_evaluator_is_not_hidden(ranks):
    ranks.run(1, evaluate_in_bf16_then_train)
    assert "earlier Evaluator rounded this model" in ranks.outputs[0]


def order_under(seed):
    return toy.train(Job(seed=seed + 10 * int(os.environ["RANK"]), n_epochs=1))[1]


def test_the_shuffle_follows_rank_0s_seed(ranks):
    first, again, other = (ranks.run(2, order_under, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(index for batches in first for batch in batches for index in batch) == list(range(24))
