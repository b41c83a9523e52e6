"""What matters most on a card, against plain PyTorch on the same card. `make cards` runs these, one rank first.

Without a card they run on CPU ranks, with the settings and the DeepSpeed code that cards use.
"""

import dataclasses
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import rnn

import fastnlp_ds
from fastnlp_ds import messages
from fastnlp_ds.commands.cli import main
from fastnlp_ds.config.optimizers import Lamb
from fastnlp_ds.nn import SwiGLU
from tests.support import access, callbacks, checkpoints, closing, lm, splits, spread, toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.models import frozen_backbone, thaw_all
from tests.support.prediction import Ragged, predict_and_count
from tests.support.regression import Regressor, priced, train_regressor
from tests.support.resuming import run
from tests.support.same_card import TOLERANCES, check, job_for, train_and_compare
from tests.support.streams import streamed
from tests.support.swiglu import assert_rounded_once
from tests.support.toy import NVME, OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Toy

pytestmark = pytest.mark.cards
IN_MEMORY = [strategy for strategy in STRATEGIES if strategy != NVME]


@pytest.fixture(params=[pytest.param(1, marks=pytest.mark.slow), 2], ids=["one rank", "two ranks"], scope="module")
def size(request):
    return request.param


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("strategy", IN_MEMORY)
@pytest.mark.core(("strategy", "precision"), [(OFFLOAD_2, "fp32"), (STAGE_3, "fp16")])
def test_training_with_accumulation_and_evaluation(ranks, size, strategy, precision):
    ranks.run(size, check, job_for(strategy, precision))


@pytest.mark.parametrize(("strategy", "precision"), list(zip(IN_MEMORY, ["fp32", "fp16"] * 3, strict=True)))
@pytest.mark.core("strategy", [STAGE_1, STAGE_3])
def test_clipping_by_norm(ranks, size, strategy, precision):
    ranks.run(size, check, job_for(strategy, precision, callbacks=spread.clip), spread.plain_clip)


@pytest.mark.parametrize("strategy", IN_MEMORY)
@pytest.mark.core("strategy", [STAGE_2])
def test_adamw_with_clipping_by_norm_and_by_value(ranks, size, strategy):
    ranks.run(size, check, job_for(strategy, optimizer=toy.grouped, callbacks=clip_twice), plain_clip_twice)


def test_clipping_waits_for_offloaded_gradients(ranks, size):
    job = job_for("deepspeed_stage_2_offload", callbacks=spread.clip)
    job.options["config"]["zero_optimization"]["overlap_comm"] = False
    ranks.run(size, check, job, spread.plain_clip)


@pytest.mark.parametrize("strategy", [STAGE_2, "deepspeed_stage_3_offload"])
@pytest.mark.core("strategy", [STAGE_2])
def test_callbacks_read_and_edit_weights_and_gradients(ranks, size, strategy):
    job = job_for(strategy, num_samples=8)
    access.check(ranks, size, job, callbacks.Fgm, callbacks.Clip, callbacks.Average, callbacks.Norms)


def test_a_save_in_the_background(ranks, size, tmp_path):
    job = job_for("deepspeed_stage_3_offload", "bf16", optimizer=toy.adamw)
    job.options["async_save"] = True
    checkpoints.check_both_ways(ranks, size, job, tmp_path)


def test_a_closed_model_trains_on(ranks, size):
    closing.check_closing(ranks, size, STAGE_3, Toy)


def lamb_and_adamw(model):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    rest = [parameter for parameter in model.parameters() if parameter.dim() != 2]
    return [Lamb(matrices, lr=0.02, eps=1e-4), torch.optim.AdamW(rest, lr=0.02, eps=1e-4)]


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2_offload", STAGE_3])
def test_whole_tensors_two_optimizers_and_thawing(ranks, size, strategy):
    job = job_for(strategy, model=frozen_backbone, optimizer=lamb_and_adamw, callbacks=thaw_all)
    toy.assert_like_script(ranks.run(size, toy.train, job), job)


def count_waits(job):
    """Train, and count how often the host asks a card for a value after the first step."""
    trainer, counts, methods = job.new_trainer(progress_bar=None, n_epochs=4), [], ("item", "tolist", "cpu", "__bool__")

    class Counter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in (*methods, "__float__", "__int__") and args[0].device.type != "cpu":
                counts.append(trainer.global_forward_batches)
            return func(*args, **kwargs or {})

    with Counter():
        trainer.run()
    return sum(count >= 12 for count in counts)


@pytest.mark.parametrize(
    ("strategy", "precision"), [(STAGE_1, "fp32"), (STAGE_2, "fp16"), (STAGE_3, "bf16-mixed"), (STAGE_0, "fp16-mixed")]
)
@pytest.mark.core("strategy", [STAGE_1])
def test_token_means_on_a_short_epoch_wait_for_the_card_no_more_often(ranks, size, strategy, precision):
    job = job_for(strategy, precision, model=toy.Tagger, loader=toy.in_order, num_samples=size * 12 - 1, n_epochs=2)
    steps = [step for step in toy.chunks(range(job.num_samples), 4 * size) if max(step) > 3]  # which have labels
    tolerance = TOLERANCES[precision.removesuffix("-mixed")]
    toy.assert_like_big_batches(ranks.run(size, toy.train, job), job, steps * 2, tolerance)
    assert ranks.run(size, count_waits, job) <= ranks.run(size, count_waits, dataclasses.replace(job, model=Toy))


def test_streams_and_predictions(ranks, size):
    ranks.run(size, predict_and_count, job_for(STAGE_3, model=Ragged, loader=streamed), False, [streamed, toy.in_order])


def test_wide_inputs_and_buffers_in_bf16(ranks, size):
    ranks.run(size, train_regressor, job_for(STAGE_2, "bf16", model=Regressor, loader=priced, n_epochs=size))


def resume(job, folder):
    assert run(job, folder, stop=3) is None and fastnlp_ds.latest_checkpoint(folder)
    toy.assert_close(run(job, folder)[0], run(job, None)[0], 0)


@pytest.mark.parametrize(
    ("strategy", "precision"), [(STAGE_1, "fp32"), ("deepspeed_stage_2_offload", "fp16"), (STAGE_3, "bf16")]
)
@pytest.mark.core("strategy", [STAGE_1])
def test_a_resume_is_identical_with_dropout(ranks, size, tmp_path, strategy, precision):
    ranks.run(size, resume, job_for(strategy, precision, optimizer=toy.adamw, model_kwargs={"dropout": 0.3}), tmp_path)


def resume_under(job, other, folder):
    run(job, folder, stop=2)
    toy.assert_close(run(dataclasses.replace(other, seed=9), folder)[0], run(job, None)[0])


@pytest.mark.parametrize(("first", "second"), [(STAGE_0, "deepspeed_stage_3_offload"), (STAGE_3, STAGE_2)])
@pytest.mark.core("first", [STAGE_0])
def test_a_resume_under_another_strategy(ranks, size, tmp_path, first, second):
    ranks.run(size, resume_under, *(job_for(name, optimizer=toy.adamw) for name in (first, second)), tmp_path)


def save(job, folder):
    trainer = train_and_compare(job)
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.save_model(folder)
    return spread.whole_weights(trainer)


@pytest.mark.parametrize("strategy", [STAGE_2, "deepspeed_stage_3_offload"])
def test_an_export_and_a_saved_model_hold_the_weights(ranks, size, tmp_path, strategy):
    weights = ranks.run(size, save, job_for(strategy), tmp_path)[0]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path)]) == 0
    toy.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), weights, 0)
    toy.assert_close(dict(torch.load(tmp_path / "fastnlp_model.pkl.tar")), weights, 0)


class Recurrent(Toy):
    """cuDNN wants an LSTM's weights in one buffer of its own, and ZeRO has them in another."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(11, 5, num_layers=2, batch_first=True, bidirectional=True)

    def features(self, words, x):
        lengths = 1 + words[:, 0].cpu() % 4
        packed = rnn.pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        return super().features(words, x + 3 * self.lstm(packed)[1][0].sum(0))


def train_and_load(job, folder):
    job.new_trainer().save_model(folder)
    trainer = train_and_compare(job)
    trainer.load_model(folder)
    dtype = next(trainer.model.parameters()).dtype
    toy.assert_close(spread.whole_weights(trainer), toy.weights_of(job.new_model().to(dtype)), 0)


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [(STAGE_0, "fp32"), (STAGE_1, "bf16"), (STAGE_2, "fp32"), (STAGE_2, "fp16"), (STAGE_3, "fp32")],
)
@pytest.mark.core(("strategy", "precision"), [(STAGE_1, "bf16")])
def test_an_lstm_trains_and_loads(ranks, size, tmp_path, strategy, precision):
    ranks.run(size, train_and_load, job_for(strategy, precision, model=Recurrent), tmp_path)


class Gated(Toy):
    def __init__(self):
        super().__init__()
        self.block = SwiGLU(13, 6)

    def features(self, words, x):
        hidden = super().features(words, x)
        return hidden + self.block(hidden)


def check_swiglu(job):
    trainer = train_and_compare(job)
    dtype = next(trainer.model.parameters()).dtype
    assert_rounded_once(4 * torch.randn(64, 256).to(trainer.driver.model_device, dtype), -1)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.core("precision", ["bf16"])
def test_swiglu(ranks, size, precision):
    ranks.run(size, check_swiglu, job_for(STAGE_2, precision, model=Gated))


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("model", [spread.WithExperts, spread.WithTable], ids=["experts", "table"])
@pytest.mark.core(("model", "strategy"), [(spread.WithExperts, STAGE_2)])
def test_spread_layers(ranks, size, model, strategy):
    ranks.run(size, check, job_for(strategy, model=model, optimizer=spread.plain_sgd))


def fine_tune(build, strategy, folder, batch_size):
    model = lm.seeded(build)
    wrapper, options = fastnlp_ds.lm.CausalLM(model), {"strategy": strategy}
    trainer = lm.trainer_for(wrapper, lm.rows(), options, batch_size, accumulation_steps=2)
    trainer.run()
    trainer.driver.save_pretrained(folder, merge=True)
    return toy.weights_of(model)


@pytest.mark.parametrize(("strategy", "build"), [(STAGE_2, lm.capped), (STAGE_3, lm.lora)])
@pytest.mark.core("strategy", [STAGE_2])
def test_a_language_model_trains_on_packed_rows_and_is_saved(ranks, size, tmp_path, strategy, build):
    weights = ranks.run(size, fine_tune, build, strategy, tmp_path, 2 // size)[0]
    plain = lm.trained_plainly(lm.Plain(lm.seeded(build)), lm.rows())
    toy.assert_close(weights, toy.weights_of(plain), 1e-5)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    found, expected = (lm.perplexity_of(model, lm.rows(3)) for model in (saved, plain))
    assert found == pytest.approx(expected, rel=1e-4)


def fine_tune_in_16_bits(batch_size):
    model = lm.seeded(lm.half_windowed)
    options = {"strategy": STAGE_2, "precision": "bf16-mixed"}
    with mock.patch.object(messages, "alert") as alert:  # of a kernel that is left aside
        lm.trainer_for(fastnlp_ds.lm.CausalLM(model), lm.rows(), options, batch_size).run()
    assert not alert.call_args_list
    return toy.weights_of(model)


def test_a_language_model_trains_on_the_cards_kernels(ranks, size):
    weights = ranks.run(size, fine_tune_in_16_bits, 4 // size)[0]
    before = toy.weights_of(lm.seeded(lm.half_windowed))
    after = toy.weights_of(lm.trained_plainly(lm.Plain(lm.seeded(lm.half_windowed)), lm.rows()))
    error, change = (
        torch.stack([(each[name] - after[name]).norm() for name in after]).norm() for each in (weights, before)
    )
    assert error < 0.1 * change


@pytest.mark.parametrize("split", splits.SPLITS)
@pytest.mark.slow
def test_two_ranks_share_a_batch(ranks, split):
    splits.Script().assert_ends_at(ranks.run(2, splits.train, splits.Script(), splits.SPLITS[split]), 1e-4)
