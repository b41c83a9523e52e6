"""Code written for plain PyTorch either gives its result or is told why it cannot."""

import copy
import math
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from fastNLP import Accuracy, Callback, Evaluator, TorchGradClipCallback
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from fastnlp_ds.distributed.failure import supervisor
from fastnlp_ds.nn import MoE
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
@pytest.mark.core("strategy", [STAGE_1, STAGE_3])
def test_torchs_zero_grad_works(ranks, strategy):
    job = Job(strategy=strategy, trainer={"batch_step_fn": drops_gradients}, n_epochs=1)
    assert_like_plain(ranks.run(2, toy.train, job), job, before_step=lambda model, *_: model.head.zero_grad())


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


def clip_in_a_loop_of_ones_own(job):
    trainer, batches = job.new_trainer(), []
    for batch in trainer.dataloader:
        batches.append(batch["index"].tolist())
        trainer.backward(trainer.train_step(trainer.move_data_to_device(batch)))
        clip_grad_norm_(trainer.model.parameters(), 0.5)
        clip_grad_norm_(trainer.model.head.parameters(), 0.5, norm_type=1)
        trainer.step()
    return toy.weights_of(trainer.model), batches


def test_torchs_clipping_works_outside_the_events_too(ranks):
    def clip(model, *_):
        clip_grad_norm_(model.parameters(), 0.5)
        clip_grad_norm_(model.head.parameters(), 0.5, norm_type=1)

    job = Job(strategy=STAGE_3, n_epochs=1)
    assert_like_plain(ranks.run(2, clip_in_a_loop_of_ones_own, job), job, before_step=clip)


def misstep(what, trainer, batch):
    model, outputs = trainer.model, trainer.train_step(batch)
    if what == "skips alone" and trainer.global_forward_batches == trainer.driver.global_rank == 1:
        return
    if what == "nan":
        outputs["loss"] = outputs["loss"] * math.nan
    if what == "catches":
        handle = model.embedding.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.backward(outputs)
        handle.remove()
        trainer.driver.zero_grad()
    trainer.backward(outputs)
    trainer.step()


@pytest.mark.parametrize(
    ("what", "strategy", "message"),
    [
        ("skips alone", STAGE_2, "has skipped a step alone"),
        ("skips alone", STAGE_0, "has skipped a step alone"),
        ("catches", STAGE_2, "cannot undo the half"),
        ("nan", STAGE_2, "20 steps in a row"),
    ],
)
def test_what_cannot_work_names_its_fix_on_every_rank(ranks, what, strategy, message):
    job = Job(strategy=strategy, trainer={"batch_step_fn": partial(misstep, what)}, n_epochs=4)
    for outcome in ranks.attempt(2, toy.train, job):
        assert message in outcome.error


def fails_alone(where, trainer, batch):
    supervisor._AGREEMENT_SECONDS, layer = 0.5, trainer.model.hidden
    if trainer.driver.global_rank == 1 and where == "backward":
        layer.weight.register_hook(lambda _: 1 / 0)
    if trainer.driver.global_rank == 1 and where != "backward":
        layer.register_forward_hook(lambda *_: 1 / 0)
    try:
        if where == "call":
            trainer.model(batch["words"], batch["x"])
        trainer.backward(trainer.train_step(batch))
    except ZeroDivisionError:
        trainer.driver.zero_grad()
        trainer.train_step(batch)
    trainer.step()


class WithExperts(Toy):
    def __init__(self):
        super().__init__()
        self.experts = MoE(13, 8, num_experts=2)

    def forward(self, words, x):
        return self.head(self.experts(self.features(words, x)).output)


@pytest.mark.parametrize(
    ("where", "strategy", "model", "message"),
    [
        ("backward", STAGE_2, Toy, "cannot undo the half"),
        ("forward", STAGE_3, Toy, "the others did not fail there"),
        ("call", STAGE_3, Toy, "the others did not fail there"),
        pytest.param("forward", STAGE_1, WithExperts, "the others did not fail there", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_catches_its_own_error_in_an_exchange_is_stopped(cpu_ranks, where, strategy, model, message):
    job = Job(strategy=strategy, model=model, trainer={"batch_step_fn": partial(fails_alone, where)})
    assert message in cpu_ranks.attempt(2, toy.train, job)[1].error


def tries_again(trainer, batch):
    handle = trainer.model.hidden.register_forward_hook(lambda *_: 1 / 0 if trainer.driver.global_rank else {}[0])
    with pytest.raises((ZeroDivisionError, KeyError)):
        trainer.train_step(batch)
    handle.remove()
    trainer.backward(trainer.train_step(batch))
    trainer.step()


def test_ranks_that_all_catch_an_error_in_a_forward_pass_go_on(cpu_ranks):
    job = Job(strategy=STAGE_3, n_epochs=1)
    assert_like_plain(cpu_ranks.run(2, toy.train, replace(job, trainer={"batch_step_fn": tries_again})), job)


def waits_alone(trainer, batch):
    trainer.backward(trainer.train_step(batch))
    trainer.driver.barrier() if trainer.driver.global_rank else trainer.step()


def test_a_barrier_on_one_rank_is_an_error_there(cpu_ranks):
    job = Job(strategy=STAGE_2, trainer={"batch_step_fn": waits_alone})
    assert "while another is at a barrier" in cpu_ranks.attempt(2, toy.train, job)[1].error


class Again(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_before_optimizers_step(self, trainer, optimizers):
        norm = torch.nn.utils.get_total_norm([p.grad for p in trainer.model.parameters()])
        assert norm.item() == pytest.approx(0.1, 1e-3)
        toy.toy_loss(trainer.model, trainer.driver.move_data_to_device(self.batch)).backward()


def clip_and_again(optimizer):
    return [TorchGradClipCallback(0.1), Again()]


def test_a_clip_is_carried_out_before_the_next_callback(ranks):
    job = Job(strategy=STAGE_0, callbacks=clip_and_again, n_epochs=1)
    toy.assert_like_script(ranks.run(1, toy.train, job), job)


class Centred(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def train_step(self, words, x, target):
        self.centre.lerp_(x.mean(0), 0.1)
        return super().train_step(words, x, target) | {"loss_weight": len(x)}  # or it would get the whole batch


def use_the_model_as_if_whole(folder):
    dev = {"evaluate_dataloaders": DataLoader(toy.samples(4), 2), "metrics": {"acc": Accuracy()}}
    trainer = Job(strategy=STAGE_3, model=Centred, n_epochs=2).new_trainer(**dev)
    trainer.run()
    trainer.save_model(folder, trainable_only=True)
    with trainer.driver.weights():
        whole = copy.deepcopy(trainer.model.state_dict())
    return whole


def test_drifting_buffers_get_one_warning(ranks, tmp_path):
    whole = ranks.run(2, use_the_model_as_if_whole, tmp_path)[0]
    toy.assert_close(dict(torch.load(tmp_path / "fastnlp_model.pkl.tar")), dict(whole), 0)
    assert ranks.outputs[0].count("different values of centre") == 1


def evaluate_in_bf16_then_train():
    model, arguments = Toy(), (DataLoader(toy.samples(4), 2), {"acc": Accuracy()})
    before = toy.weights_of(model)
    Evaluator(model, *arguments, deepspeed_kwargs={"precision": "bf16"})
    with pytest.raises(ValueError, match="precision 'bf16', and the Evaluator asks for 'fp32'"):
        Evaluator(model, *arguments, deepspeed_kwargs={"precision": "fp32"})
    toy.assert_close(toy.weights_of(Job().new_trainer(model=model).model), before, 0)


def test_an_evaluator_in_16_bits_costs_a_later_trainer_no_digits(ranks):
    ranks.run(1, evaluate_in_bf16_then_train)


def order_under(seed):
    return toy.train(Job(seed=seed + 10 * int(os.environ["RANK"]), n_epochs=1))[1]


def test_the_shuffle_follows_rank_0s_seed(ranks):
    first, again, other = (ranks.run(2, order_under, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(index for batches in first for batch in batches for index in batch) == list(range(24))
