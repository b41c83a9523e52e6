import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from fastnlp_ds.training.precision import Precision
from tests.checkpoint.test_resume import assert_same_run, run, whole_run
from tests.support import toy
from tests.support.pool import reusable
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
def test_fp16_mixed_skips_overflows_and_resumes_its_scale(ranks, tmp_path, strategy):
    options = {"precision": "fp16-mixed", "config": {"fp16": {"initial_scale_power": 19, "loss_scale_window": 3}}}
    job = Job(strategy=strategy, options=options, optimizer=toy.adamw)
    ranks.run(2, run, job, tmp_path, stop=8)
    expected = ranks.run(2, whole_run, job)
    assert_same_run(ranks.run(2, run, job, tmp_path), expected)
    first = toy.weights_of(job.new_model())["head.weight"]
    assert 0.01 < (expected[0][0]["head.weight"] - first).abs().max() < 1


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


class Regressor(nn.Module):
    """Float inputs and buffers meet its weights in every way. None of the buffers' names says what it is for."""

    def __init__(self):
        super().__init__()
        self.norm, self.lstm, self.out = nn.BatchNorm1d(5), nn.LSTM(5, 5), nn.Linear(5, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)) for _ in range(2))
        self.mix = nn.Parameter(torch.eye(5))
        self.register_buffer("frequent", torch.eye(5))
        self.register_buffer("angles", torch.full((5,), 1.001))
        self.register_buffer("average", torch.zeros(5))

    def forward(self, x):
        self.phases = (self.angles[None, :, None] @ x.new_full((1, 1, 1), 1000.0)).detach()
        hidden = self.norm(x @ self.mix + 300)
        hidden[:, :1] = x[:, :1]
        for block in self.blocks:
            hidden = block(hidden + self.angles)
        self.average.lerp_(hidden.detach().mean(0), 0.001)
        start = torch.zeros(1, len(x), 5, dtype=x.dtype, device=x.device)
        hidden = torch.eye(len(x), dtype=x.dtype, device=x.device) @ self.blocks[0](hidden)
        hidden = self.lstm(input=(hidden @ self.frequent * x)[None], hx=(start, start))[0][0]
        return self.out(hidden)[:, 0]

    def train_step(self, x, price):
        scores = self(x)
        self.errors = functional.l1_loss(0 * scores, price).item(), torch.dot(price, 0 * scores + 1).item() / len(x)
        assert (price - 0 * scores).mean() == 1234.5
        chance = functional.binary_cross_entropy(scores.sigmoid(), price / 2000)
        return {"loss": functional.mse_loss(scores, price - 1234) + chance}

    def evaluate_step(self, x, price):
        return {"pred": self(x), "price": price}


def priced(samples):
    return toy.in_order([sample | {"price": torch.tensor(1234.5)} for sample in samples], 4)


@reusable
def train_regressor(job):
    trainer = job.new_trainer()
    trainer.run()
    model = trainer.model
    assert model.errors == (1234.5, 1234.5) and model.out.weight.element_size() == 2
    assert model.phases.flatten().tolist() == pytest.approx([1001] * 5)
    assert model.norm.running_mean.dtype == torch.float32 and model.average.abs().min() > 0
    assert (model.norm.running_mean - 300 * (1 - 0.9**6)).abs().max() < 0.5
    assert type(pickle.loads(pickle.dumps(model.angles.cpu()))) is torch.Tensor
    for row in trainer.driver.predict(priced(toy.samples(3))):
        assert row["price"] == 1234.5 and type(row["price"]) is type(row["pred"]) is torch.Tensor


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
