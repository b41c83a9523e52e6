import copy
from functools import partial

import pytest
import torch
from torch import nn

from fastnlp_ds.training.precision import Precision
from tests.support import toy
from tests.support.pool import reusable
from tests.support.regression import Regressor, priced, train_regressor
from tests.support.resuming import assert_same_run, run, whole_run
from tests.support.toy import NVME, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job, Toy

LOW = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


class Watched(Toy):
    def forward(self, words, x):
        scores = super().forward(words, x)
        self.types = scores.dtype, self.head.weight.dtype
        return scores


@reusable
def train_and_predict(job):
    trainer = job.new_trainer(recorder := toy.Recorder())
    trainer.run()
    types = trainer.model.types
    rows = trainer.driver.predict(toy.in_order(toy.samples(3)))
    assert types == trainer.model.types and rows[0]["pred"].dtype == torch.float32
    return toy.weights_of(trainer.model), recorder.batches, types


def loss_under(dtype, model, batch):
    with torch.autocast("cpu", dtype):
        loss = toy.toy_loss(model, batch)
    loss.register_hook(lambda gradient: gradient * 256)  # as a GradScaler does, and `unscale` below
    return loss


def unscale(model, *_):
    for parameter in model.parameters():
        parameter.grad /= 256
    nn.utils.clip_grad_norm_(model.parameters(), 0.9)


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "precision"), [(STAGE_0, "fp16-mixed"), (STAGE_3, "bf16-mixed")])
def test_mixed_precision_matches_plain_autocast(cpu_ranks, strategy, precision):
    options = {"precision": precision, "config": {"fp16": {"loss_scale": 256}, "gradient_clipping": 0.9}}
    job = Job(strategy=strategy, model=Watched, options=options, n_epochs=1, trainer={"accumulation_steps": 2})
    results = cpu_ranks.run(2, train_and_predict, job)
    assert results[0][2] == (LOW[precision], torch.float32)
    toy.assert_like_plain(results, job, 1e-4, loss=partial(loss_under, LOW[precision]), before_step=unscale)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, "deepspeed_stage_3_offload", NVME])
@pytest.mark.core("strategy", [STAGE_2])
@pytest.mark.repeats("deepspeed_stage_3_offload", "deepspeed_stage_1")
def test_fp16_mixed_skips_overflows_and_resumes_its_scale(ranks, tmp_path, strategy):
    options = {"precision": "fp16-mixed", "config": {"fp16": {"initial_scale_power": 19, "loss_scale_window": 3}}}
    job = Job(strategy=strategy, options=options, optimizer=toy.adamw)
    ranks.run(2, run, job, tmp_path, stop=8)
    expected = ranks.run(2, whole_run, job)
    assert_same_run(ranks.run(2, run, job, tmp_path), expected)
    first = toy.weights_of(job.new_model())["head.weight"]
    assert 0.01 < (expected[0][0]["head.weight"] - first).abs().max() < 1


@reusable
def train_and_read_scale(job):
    (trainer := job.new_trainer(recorder := toy.Recorder())).run()
    return toy.weights_of(trainer.model), recorder.batches, trainer.driver.runtime.zero.loss_scale


@pytest.mark.parametrize("strategy", [*toy.STAGES, toy.OFFLOAD_2])
@pytest.mark.core("strategy", [STAGE_0, STAGE_2])
def test_a_step_at_which_the_loss_scale_grows_takes_the_whole_gradient(ranks, strategy):
    options = {"precision": "fp16", "config": {"fp16": {"initial_scale_power": 2, "loss_scale_window": 1}}}
    job = Job(strategy=strategy, options=options, num_samples=16, n_epochs=1)
    results = ranks.run(2, train_and_read_scale, job)
    assert results[0][2] >= 32
    toy.assert_like_script(results, job, 5e-3)


def step_under_autocast(trainer, batch):
    with torch.autocast(trainer.driver.model_device.type, torch.bfloat16):
        outputs = trainer.train_step(batch)
    trainer.backward(outputs)
    trainer.step()


@reusable
def types_in(job):
    trainer = job.new_trainer()
    trainer.run()
    return trainer.model.types


def test_a_users_own_autocast_block_is_honoured(ranks):
    job = Job(model=Watched, n_epochs=1, trainer={"batch_step_fn": step_under_autocast})
    assert ranks.run(2, types_in, job)[0] == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("strategy", "precision"), [(STAGE_0, "fp16"), (STAGE_2, "bf16"), (STAGE_3, "bf16")])
@pytest.mark.core("strategy", [STAGE_3])
def test_a_16_bit_run_rounds_only_what_meets_a_weight(ranks, strategy, precision):
    options = {"precision": precision, "activation_checkpointing": [nn.Sequential]}
    ranks.run(2, train_regressor, Job(strategy=strategy, model=Regressor, loader=priced, options=options))


def test_marked_buffers_can_be_copied_and_become_plain_again():
    model, precision = nn.BatchNorm1d(3), Precision(torch.bfloat16)
    undo = precision.mark_buffers(model)
    model.weight.data, model.bias.data = model.weight.data.bfloat16(), model.bias.data.bfloat16()
    assert copy.deepcopy(model)(torch.randn(4, 3).bfloat16()).dtype == torch.bfloat16
    assert f"{model.running_var.sum():.1f}" == "3.0"
    undo()
    assert type(model.running_mean) is torch.Tensor
