"""The loss stays exact in 16 bits, with checkpointing, compiling and splits, and over a resume."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support import sentences
from tests.support.sentences import (
    BOTH_WAYS,
    Model,
    Script,
    assert_like_alone,
    clamped,
    dice,
    in_batch,
    on_ranks,
    script_of,
    several,
)
from tests.support.spread import resume
from tests.support.toy import STAGE_1, STAGE_3, assert_close


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize(("loss", "way"), [*BOTH_WAYS, (clamped, "WEIGHTS"), (dice, "ROWS")])
@pytest.mark.core(("precision", "loss"), [("bf16", several), ("fp16-mixed", in_batch)])
def test_16_bits(ranks, loss, way, precision):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}}
    script = script_of(loss, options=options, few_rows=True, learning_rate=0.3 if loss is dice else 0.1)
    assert_like_alone(ranks, 2, script, way, tolerance=1e-2 if "bf16" in precision else 2e-3)


def fitted(model, p):
    """Its gradient is a small difference of large numbers."""
    is_real = p.words > 0
    return ((p.scores[..., 0] - p.scores[..., 0].detach().round(decimals=1))[is_real]).square().mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trial_does_not_mistake_rounding_near_a_minimum(ranks, precision):
    script = script_of(fitted, options={"precision": precision}, few_rows=True)
    assert ranks.run(2, on_ranks, script)[0].way.startswith("WEIGHTS")


@pytest.mark.parametrize("option", ["activation_checkpointing", "compile"])
@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_3])
@pytest.mark.parametrize(("loss", "way"), BOTH_WAYS)
@pytest.mark.core(("option", "strategy", "loss"), [("activation_checkpointing", STAGE_3, in_batch)])
def test_recomputed_and_compiled_blocks(cpu_ranks, loss, way, strategy, option):
    assert_like_alone(cpu_ranks, 2, script_of(loss, strategy=strategy, options={option: True}, n_epochs=1), way)


class Fused(torch.autograd.Function):
    """A cross-entropy whose graph shows no count."""

    @staticmethod
    def forward(ctx, scores, labels):
        with torch.enable_grad():
            scores = scores.detach().requires_grad_()
            loss = functional.cross_entropy(scores.transpose(1, 2), labels)
            ctx.gradient = torch.ops.aten._log_softmax_backward_data(
                -functional.one_hot(labels.clamp(min=0), 5)
                * (labels >= 0)[..., None]
                / (labels >= 0).sum().clamp(min=1),
                scores.log_softmax(2),
                2,
                scores.dtype,
            )
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gradient, None


def cross_entropy(scores, labels):
    return functional.cross_entropy(scores.transpose(1, 2), labels)


class Opaque(Model):
    def train_step(self, words, labels):
        loss = Fused.apply if self.loss == "fused" else torch.compile(cross_entropy, backend="aot_eager", dynamic=True)
        return {"loss": loss(self.tagger(self.encoder(words)), labels)}


@pytest.mark.parametrize("kind", ["fused", "compiled"])
@pytest.mark.core("kind", ["fused"])
def test_a_loss_that_is_one_opaque_node(cpu_ranks, kind):
    script = Script(model=partial(Opaque, kind), trainer={"input_mapping": {"tags": "labels"}}, num_samples=24)
    assert_like_alone(cpu_ranks, 2, script, "WEIGHTS")


class OnLlama(nn.Module):
    def __init__(self, loss):
        super().__init__()
        sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        self.llama = transformers.LlamaModel(
            transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
        )
        self.tagger, self.classifier, self.loss = nn.Linear(8, 5), nn.Linear(8, 3), loss

    def train_step(self, words, tags, label):
        hidden = self.llama(words).last_hidden_state
        return {
            "loss": self.loss(
                self, sentences.Pass(words, tags, label, hidden, self.tagger(hidden), self.classifier(hidden[:, 1]))
            )
        }


@pytest.mark.slow
@pytest.mark.parametrize(("option", "strategy"), [("tensor_parallel", STAGE_1), ("sequence_parallel", STAGE_3)])
@pytest.mark.parametrize(("loss", "way"), BOTH_WAYS)
@pytest.mark.keep("loss", [several, in_batch])
def test_ranks_that_split_a_batch(cpu_ranks, loss, way, option, strategy):
    script = Script(model=partial(OnLlama, loss), strategy=strategy, options={option: 2}, n_epochs=1)
    assert_like_alone(cpu_ranks, 4, script, way, num_replicas=2)


@pytest.mark.parametrize("loss", [several, in_batch])
def test_a_resume_with_dropout_changes_no_digit(ranks, tmp_path, loss):
    script = Script(model=partial(Model, loss, dropout=0.3))
    ranks.run(2, resume, script, tmp_path, 3)
    assert_close(ranks.run(2, resume, script, tmp_path, None), ranks.run(2, resume, script, None, None), 0)
