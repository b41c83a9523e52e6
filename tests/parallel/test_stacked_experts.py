"""With `expert_parallel`, Transformers' models of experts train as they do in one process."""

import sys
from collections import Counter

import pytest
import torch
from fastNLP import Callback
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnlp_ds import lm
from fastnlp_ds.devices.fused.grouped import Groups, product
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.splits import Script, spread
from tests.support.toy import OFFLOADS, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES

PACKED, PLAIN, DPO = (lm.pack, lm.CausalLM), (tiny.padded, tiny.Plain), (lm.pack, lm.DPO)


@reusable
def train(script, options):
    return splits.train(script, options)


@pytest.mark.parametrize(
    ("strategy", "num_ranks", "size"), [(strategy, *each) for strategy in STAGES for each in [(2, 2), (4, 2), (4, 4)]]
)
@pytest.mark.parametrize(
    "build", [tiny.qwen_moe, tiny.mixtral, tiny.deepseek, tiny.lora_beside_experts, tiny.lora_on_experts]
)
@pytest.mark.core(("strategy", "build", "num_ranks"), [(STAGE_2, tiny.deepseek, 2), (STAGE_3, tiny.lora_on_experts, 2)])
def test_ranks_take_the_steps_of_one_process(ranks, build, strategy, num_ranks, size):
    """With clipping and accumulation, a rank that runs out of rows, and one without labels."""
    script = Script(build)
    script.assert_ends_at(ranks.run(num_ranks, train, script, spread(strategy, size)))
    assert f"expert_parallel={size}" in ranks.outputs[0]


@pytest.mark.slow
def test_a_config_for_autoep_spreads_them_too(ranks):
    script, config = Script(tiny.mixtral), {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    script.assert_ends_at(ranks.run(2, train, script, {"config": config}))
    assert "expert_parallel=2" in ranks.outputs[0]


@pytest.mark.parametrize("strategy", [*OFFLOADS, toy.NVME])
@pytest.mark.repeats("deepspeed_stage_3_offload")
@pytest.mark.slow
def test_offload(ranks, strategy):
    script = Script(tiny.qwen_moe, optimizer=splits.adamw)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy)))


@pytest.mark.parametrize(
    ("strategy", "num_ranks", "size"), [(STAGE_0, 4, 2), (STAGE_1, 2, 1), (STAGE_2, 2, 2), (STAGE_3, 2, 2)]
)
@pytest.mark.parametrize(("collate", "wrapper"), [PACKED, PLAIN, (tiny.padded, tiny.Stating)])
@pytest.mark.core(("wrapper", "strategy", "num_ranks", "size"), [(tiny.Plain, STAGE_2, 2, 2)])
def test_a_routers_loss_is_that_of_the_big_batch_and_gathers_nothing(
    ranks, collate, wrapper, strategy, num_ranks, size
):
    script = Script(tiny.balanced, collate, wrapper, accumulation=1)
    script.assert_ends_at(ranks.run(num_ranks, train, script, spread(strategy, size)))
    assert "by rows" not in ranks.outputs[0] and "padded batches" not in ranks.outputs[0]


class Squaring(tiny.Plain):
    def train_step(self, input_ids, attention_mask, labels):
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
        return {"loss": outputs.loss + 0.1 * outputs.aux_loss**2}


class RowByRow(tiny.Plain):
    def train_step(self, input_ids, attention_mask, labels):
        rows = [ids[mask.bool()][None] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        return {"loss": sum(self.model(ids, labels=ids).loss for ids in rows) / len(rows), "loss_weight": len(rows)}


class SwitchingOn(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        trainer.model.model.config.output_router_logits = trainer.global_forward_batches == 1


def switching_on():
    return [SwitchingOn()]


@pytest.mark.parametrize(
    "script",
    [
        Script(tiny.balanced, tiny.padded, Squaring, accumulation=1, plain=Squaring),
        Script(tiny.balanced, tiny.padded, RowByRow, accumulation=1, plain=RowByRow),
        Script(tiny.balanced, callbacks=switching_on, accumulation=1),
    ],
    ids=["squared too", "of each row", "in one step"],
)
@pytest.mark.slow
def test_other_uses_of_a_routers_loss(ranks, script):
    script.assert_ends_at(ranks.run(2, train, script, {"strategy": STAGE_2}))


class Freezing(Callback):
    def on_train_batch_end(self, trainer):
        trainer.model.model.model.layers[0].mlp.experts.requires_grad_(False)


def freezing():
    return [Freezing()]


@pytest.mark.slow
def test_experts_can_be_frozen_during_a_run(ranks):
    script = Script(tiny.qwen_moe, callbacks=freezing, accumulation=1)
    script.assert_ends_at(ranks.run(2, train, script, spread(STAGE_3)))


def reentrant():
    model = tiny.qwen_moe()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize("option", [{"activation_checkpointing": True}, {"micro_batch_size": 1}], ids=str)
@pytest.mark.parametrize(
    ("build", "how"),
    [(tiny.balanced, PACKED), (tiny.balanced, PLAIN), (tiny.lora_on_experts, DPO), (tiny.deepseek, DPO)],
)
@pytest.mark.slow
def test_passes_that_are_run_again(ranks, build, how, strategy, option):
    script = Script(build, *how, accumulation=1)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy, **option)))


def with_biases():
    model = tiny._built("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=4, **tiny._ATTENTION)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.mlp.experts.down_proj_bias)
    return model


def lora_on_transposed():
    return tiny.lora([], with_biases, target_parameters=["experts.down_proj"])


def only_experts():
    model = tiny.qwen_moe()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("1.mlp.experts.down_proj"))
    return model


def masked():
    """A gradient hook keeps some experts still."""
    model = tiny.qwen_moe()
    model.model.layers[0].mlp.experts.down_proj.register_hook(
        lambda gradient: gradient * (torch.arange(8, device=gradient.device) % 3 == 0)[:, None, None]
    )
    return model


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("build", [with_biases, lora_on_transposed, only_experts, masked, reentrant])
@pytest.mark.slow
def test_other_kinds_of_experts(ranks, build, strategy):
    script = Script(build)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy)))


class Contrastive(tiny.Plain):
    def train_step(self, input_ids, attention_mask, labels):
        states = self.model.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        scores = states[:, 1] @ states[:, 2].T
        return {"loss": torch.nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))}


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
def test_a_loss_that_goes_by_rows(ranks, strategy):
    script = Script(tiny.qwen_moe, tiny.padded, Contrastive, accumulation=1, plain=Contrastive)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy)))
    assert "by rows, around model.model" in ranks.outputs[0]


def choosing_all():
    """Rounding cannot change which experts it chooses."""
    return tiny.qwen_moe(num_experts=4, num_experts_per_tok=4, output_router_logits=True)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.slow
def test_16_bits_take_the_same_steps_but_for_rounding(ranks, strategy, precision):
    scale = {"config": {"fp16": {"initial_scale_power": 6}}} if precision.startswith("fp16") else {}
    script = Script(choosing_all, accumulation=1)
    first, second = ranks.run(2, train, script, spread(strategy, precision=precision, **scale))
    splits.assert_near_in_16_bits(script, first)
    toy.assert_close(first, second, 0)


class Counting(Callback):
    """Notes the simulator's waits and operators in the last step."""

    def on_train_batch_begin(self, trainer, batch, indices):
        simulator = sys.modules["torch_npu"]
        self.before = len(simulator.streams.WAITS), Counter(simulator.operators.CALLS)

    def on_before_optimizers_step(self, trainer, optimizers):
        simulator = sys.modules["torch_npu"]
        self.waits = simulator.streams.WAITS[self.before[0] :]
        self.calls = Counter(simulator.operators.CALLS) - self.before[1]


@reusable
def train_counting(script, options):
    counting = Counting()
    trainer = script.trainer_for(options, callbacks=[counting, *script.callbacks()])
    trainer.run()
    return splits.whole_weights(trainer), counting.waits, counting.calls["npu_grouped_matmul"]


@pytest.mark.slow
def test_on_the_simulated_npu_a_layer_waits_once_and_multiplies_by_groups(npu_ranks):
    script = Script(tiny.balanced, num_rows=12, accumulation=1)
    weights, waits, products = zip(*npu_ranks.run(2, train_counting, script, spread(STAGE_1)), strict=True)
    script.assert_ends_at(weights)
    assert [len(each) for each in waits] == [2, 2], waits
    assert products == (12, 12)  # for two matrices in two layers, the product and its two gradients


@given(
    counts=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    widths=st.sampled_from([(8, 16), (3, 8)]),
    transposes=st.booleans(),
    offset=st.integers(0, 1),
)
@settings(derandomize=True, max_examples=40, deadline=None)
def test_a_grouped_product_is_each_rows_own_to_the_second_derivative(counts, widths, transposes, offset):
    torch.manual_seed(0)
    shape = torch.Size([len(counts), *(widths[::-1] if transposes else widths)])
    weights = torch.randn(offset + shape.numel())[offset:].view(shape).requires_grad_()
    rows = torch.randn(sum(counts), widths[0], requires_grad=True)
    groups = Groups(counts, rows.device)
    plain = torch.einsum("ti,tio->to", rows, groups.repeated(weights.mT if transposes else weights))

    def derivatives(outputs):
        first = torch.autograd.grad(outputs.sin().sum(), (rows, weights), retain_graph=True)
        again = torch.autograd.grad(outputs.sin().sum(), rows, create_graph=True)[0]
        return outputs, *first, *torch.autograd.grad(again.square().sum(), (rows, weights))

    found = derivatives(product(rows, weights, groups, transposes=transposes))
    torch.testing.assert_close(found, derivatives(plain), rtol=1e-3, atol=1e-3)
