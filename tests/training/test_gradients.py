"""Gradients as callbacks see them, 16-bit training, and edits to the weights."""

import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from fastNLP import Callback, Metric, TorchGradClipCallback
from torch import nn
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.callbacks import Overflow
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job, Toy, assert_like_plain


def edit(gradients):
    """Needs the whole of one gradient, and the shape of another."""
    gradients["head.weight"][1].zero_()
    gradients["hidden.weight"].div_(gradients["hidden.weight"].norm() + 1)


class Editor(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizers_step(self, trainer, optimizers):
        with trainer.driver.gradients() as gradients:
            self.seen.append({name: gradient.clone() for name, gradient in gradients.items() if "emb" not in name})
            edit(gradients)


def clip_norm(optimizer):
    return [TorchGradClipCallback(0.5)]


@reusable
def train_and_edit(job):
    recorder, editor = toy.Recorder(), Editor()
    trainer = job.new_trainer(recorder, editor)
    assert trainer.driver.config["gradient_clipping"] == 0.5
    with pytest.raises(RuntimeError, match="no gradients now"), trainer.driver.gradients():
        pass
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, editor.seen


def check_editing(ranks, job, tolerance):
    results, seen = ranks.run(3, train_and_edit, job), []

    def before_step(model, *_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        seen.append({name: gradient.clone() for name, gradient in gradients.items() if "emb" not in name})
        edit(gradients)

    assert_like_plain(results, job, tolerance, before_step=before_step)
    for result in results:
        toy.assert_close(result[2], seen, tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_0, "deepspeed_stage_2_offload", STAGE_3])
@pytest.mark.repeats("deepspeed_stage_3_offload", "deepspeed_stage_1")
def test_callbacks_read_and_edit_the_reduced_gradients(ranks, strategy):
    check_editing(ranks, Job(strategy=strategy, callbacks=clip_norm, trainer={"accumulation_steps": 2}), 1e-5)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, "deepspeed_stage_2_offload", STAGE_3])
@pytest.mark.core("strategy", [STAGE_0, STAGE_2])
def test_gradients_are_unscaled_under_fp16(ranks, strategy):
    options = {"precision": "fp16", "config": {"fp16": {"initial_scale_power": 8}}}
    check_editing(ranks, Job(strategy=strategy, options=options, callbacks=clip_norm), 3e-3)


@pytest.mark.parametrize("strategy", [STAGE_2, "deepspeed_stage_2_offload", STAGE_3])
@pytest.mark.core("strategy", [STAGE_2])
def test_gradients_accumulated_in_fp32(ranks, strategy):
    options = {"precision": "bf16", "config": {"data_types": {"grad_accum_dtype": "fp32"}}}
    job = Job(strategy=strategy, options=options, callbacks=clip_norm, trainer={"accumulation_steps": 2})
    check_editing(ranks, job, 1e-2)


def clip_value(optimizer):
    return [TorchGradClipCallback(0.03, "value")]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", ["deepspeed_stage_3_offload"])
@pytest.mark.repeats("deepspeed_stage_1")
def test_clipping_by_value(ranks, strategy):
    job = Job(strategy=strategy, callbacks=clip_value, trainer={"accumulation_steps": 3})
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job, before_step=lambda model, *_: nn.utils.clip_grad_value_(model.parameters(), 0.03))


def clip_the_last_two(optimizer):
    return [TorchGradClipCallback(0.1, parameters=optimizer.param_groups[0]["params"][-2:])]


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_3])
@pytest.mark.core("strategy", [STAGE_3])
def test_clipping_some_parameters(ranks, strategy):
    job = Job(strategy=strategy, callbacks=clip_the_last_two)
    results = ranks.run(2, toy.train, job)
    assert_like_plain(
        results, job, before_step=lambda model, *_: nn.utils.clip_grad_norm_(model.head.parameters(), 0.1)
    )


class Watched(Toy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("positions", torch.zeros(5))
        self.register_buffer("inv_freq", torch.tensor([0.123456]), persistent=False)
        self.dtypes = set()

    def forward(self, words, x):
        self.dtypes |= {("words", words.dtype), ("x", x.dtype), ("inv_freq", self.inv_freq.dtype)}
        scores = super().forward(words, x + self.positions)
        self.dtypes.add(("out", scores.dtype))
        return scores


class OutputType(Metric):
    def update(self, pred, x):
        self.dtypes = (pred.dtype, x.dtype)

    def get_metric(self):
        return {"is_fp32": float(self.dtypes == (torch.float32, torch.float32))}


@reusable
def train_in_16_bits(job):
    recorder, metrics = toy.Recorder(), {"type": OutputType(aggregate_when_get_metric=False)}
    trainer = job.new_trainer(recorder, evaluate_dataloaders=DataLoader(toy.samples(8), 2), metrics=metrics)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, trainer.model.dtypes, trainer.evaluator.run()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("bf16", torch.bfloat16, 3e-2), ("fp16", torch.float16, 4e-3)]
)
@pytest.mark.core(("strategy", "precision"), [(STAGE_0, "bf16"), (STAGE_3, "fp16")])
def test_16_bit_training_leaves_inputs_wide_and_casts_outputs_up(ranks, strategy, precision, dtype, tolerance):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}}
    job = Job(strategy=strategy, options=options, model=Watched, trainer={"accumulation_steps": 2})
    results = ranks.run(2, train_in_16_bits, job)
    assert_like_plain(results, job, tolerance)
    assert results[0][2] == {("words", torch.int64), ("x", torch.float32), ("inv_freq", torch.float32), ("out", dtype)}
    assert results[0][3] == {"is_fp32#type": 1.0}


@reusable
def train_with_an_overflow(job):
    toy.simulate_fp16()
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, Overflow(), fp16=True)
    trainer.run()
    engine = trainer.driver.model
    return toy.weights_of(trainer.model), recorder.batches, engine.skipped_steps, engine.optimizer.loss_scale


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_2_offload", NVME])
@pytest.mark.core("strategy", [STAGE_0, STAGE_3])
def test_an_overflow_skips_the_step_and_halves_the_scale_even_under_clipping_by_value(ranks, strategy):
    config = {"fp16": {"initial_scale_power": 10, "hysteresis": 1}}
    job = Job(strategy=strategy, options={"config": config}, callbacks=clip_value, n_epochs=1)
    results = ranks.run(2, train_with_an_overflow, job)
    assert [result[2:] for result in results] == [(1, 512)] * 2
    without = [(weights, batches[:2] + batches[3:]) for weights, batches, *_ in results]
    assert_like_plain(without, job, 3e-3, before_step=lambda m, *_: nn.utils.clip_grad_value_(m.parameters(), 0.03))


@reusable
def train_after_load_state_dict(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, model=Toy())
    weights = job.new_model().state_dict()
    with GatheredParameters(list(trainer.model.parameters()), modifier_rank=0):
        trainer.model.load_state_dict(weights)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize("strategy", STRATEGIES[:-1])
@pytest.mark.core("strategy", [STAGE_0, STAGE_3])
def test_weights_loaded_into_the_users_model_are_not_undone_by_the_next_step(ranks, strategy):
    job = Job(strategy=strategy, seed=5)
    assert_like_plain(ranks.run(2, train_after_load_state_dict, job), job)


class Clamp(Callback):
    def on_after_optimizers_step(self, trainer, optimizers):
        trainer.model.head.weight.data.clamp_(-0.1, 0.1)


def clamp(optimizer):
    return [Clamp()]


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2])
@pytest.mark.core("strategy", [STAGE_0, STAGE_2])
def test_edits_through_data_hold_in_fp32(ranks, strategy):
    job = Job(strategy=strategy, callbacks=clamp)
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job, after_step=lambda o: lambda: o.param_groups[0]["params"][-2].data.clamp_(-0.1, 0.1))


class Spoiler(Callback):
    """Puts a NaN into the second step's gradients, which have been clipped by then."""

    def on_before_optimizers_step(self, trainer, optimizers):
        if trainer.global_forward_batches == 1:
            trainer.model.head.bias.grad[0] = torch.nan


@reusable
def skips_and_norm(job, *callbacks):
    (trainer := job.new_trainer(*callbacks)).run()
    is_finite = all(weight.isfinite().all() for weight in toy.weights_of(trainer.model).values())
    return trainer.driver.model.skipped_steps, is_finite, float(trainer.driver.model.get_global_grad_norm())


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_0])
def test_the_step_goes_by_the_clippings_norm_unless_a_callback_has_come_since(ranks, strategy):
    job = Job(strategy=strategy, callbacks=clip_norm, options={"precision": "bf16"}, num_samples=12, n_epochs=1)
    assert ranks.run(2, skips_and_norm, job) == [(0, True, pytest.approx(0.5, rel=1e-4))] * 2
    assert ranks.run(2, skips_and_norm, job, Spoiler()) == [(1, True, pytest.approx(0.5, rel=1e-2))] * 2
