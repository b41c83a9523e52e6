"""CausalLM and DPO against a model's own padded forward: in one process, and on ranks."""

import copy
import math
import pickle

import pytest
import torch
import transformers
from fastNLP import Callback, Evaluator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import fastnlp_ds
from fastnlp_ds import lm, messages
from fastnlp_ds.data import RebalancingSampler
from fastnlp_ds.training.attention import packing
from tests.support import lm as tiny
from tests.support import reference, toy
from tests.support.lm import FAST, gradients, perplexity_of
from tests.support.pool import reusable
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3, STAGES

SLOW = {
    tiny.recurrent: ["padded"],
    tiny.convolving: ["padded"],
    tiny.activated_lora: ["padded"],
    tiny.prompt_tuned: ["padded", "whole logits"],
}
STREAMING = {"config": {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 10}}}
STREAMING["config"]["zero_optimization"]["stage3_param_persistence_threshold"] = 0


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(messages, "warn_once", (lines := []).append)
    return lines


@pytest.mark.parametrize("collate", [lm.pack, tiny.padded])
@pytest.mark.parametrize("build", [*FAST, *SLOW])
def test_the_loss_and_gradients_are_the_models_own(build, collate, said):
    model, rows = tiny.seeded(build).train(), tiny.rows(6)
    own = model(**tiny.padded(rows)).loss
    expected = gradients(model, 3 * own)
    outputs = lm.CausalLM(model).train_step(**collate(rows))
    assert outputs["loss"].item() == pytest.approx(own.item(), abs=1e-5)
    assert outputs["loss_weight"] == sum((row["labels"][1:] != -100).sum() for row in rows)
    toy.assert_close(gradients(model, 3 * outputs["loss"]), expected, 1e-5)
    assert [part in line for part, line in zip(SLOW.get(build, []), said, strict=True)] == [True] * len(said)


@pytest.mark.parametrize("build", [tiny.tied, tiny.capped, tiny.lora_on_head])
def test_a_second_backward_pass_gives_the_same_gradients(build):
    model = tiny.seeded(build)
    loss = lm.CausalLM(model).train_step(**lm.pack(tiny.rows(6)))["loss"]
    loss.backward(retain_graph=True)
    first = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    toy.assert_close(gradients(model, loss), first, 1e-6)


def test_a_head_that_is_run_again_drops_out_the_same_values():
    model = tiny.seeded(lambda: tiny.lora(["lm_head"], lora_dropout=0.5)).train()
    torch.manual_seed(0)
    loss = lm.CausalLM(model).train_step(**lm.pack(tiny.rows(6)))["loss"]
    loss.backward(retain_graph=True)
    first = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    toy.assert_close(gradients(model, loss), first, 1e-6)


def test_a_hook_that_changes_the_logits_is_followed(said):
    model, rows = tiny.seeded(tiny.tied), tiny.rows(3)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + torch.arange(tiny.VOCABULARY) / 9)
    loss = lm.CausalLM(model).train_step(**lm.pack(rows))["loss"]
    assert loss.item() == pytest.approx(model(**tiny.padded(rows)).loss.item(), abs=1e-5)
    assert "whole logits" in said[0]


@pytest.mark.parametrize(("build", "packs"), [(tiny.tied, True), (tiny.capped, True), (tiny.convolving, False)])
def test_the_trial_tells_a_leak_from_rounding_in_16_bits(build, packs, said):
    lm.CausalLM(tiny.seeded(build).bfloat16()).train_step(**lm.pack(tiny.rows(3)))
    assert len(said) == (not packs)


def test_a_bare_model_keeps_packed_documents_apart():
    model, rows = tiny.seeded(tiny.tied), tiny.rows(4)
    assert model(**lm.pack(rows)).loss.item() == pytest.approx(model(**tiny.padded(rows)).loss.item(), abs=1e-5)


class Made(TorchDispatchMode):
    """Notes the shape of each new tensor."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize("wrapper", [lm.CausalLM, lm.DPO])
@pytest.mark.parametrize("build", [tiny.tied, tiny.capped, tiny.lora_on_head])
def test_neither_the_whole_logits_nor_a_whole_mask_exist(build, wrapper):
    rows = [row for row in tiny.rows(100, pairs=wrapper is lm.DPO) if len(row["input_ids"]) < 20]
    model, batch = wrapper(tiny.seeded(build)), lm.pack(rows)
    with Made() as made:
        model.train_step(**batch)["loss"].backward()
    tokens = sum(ids.numel() for name, ids in batch.items() if name.endswith("input_ids"))
    assert max(math.prod(shape) for shape in made.shapes if tiny.VOCABULARY in shape) == 128 * tiny.VOCABULARY
    assert tokens > 5 * 128
    assert max(map(math.prod, made.shapes)) <= 2 * tokens * 4 * 13  # a weight for each head and key of a padded row


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
@pytest.mark.parametrize("build", [tiny.biased, tiny.lora_on_head, tiny.lora_and_head])
def test_more_chunks_make_no_more_tensors_of_the_heads_size(build, dtype):
    model, counts = tiny.seeded(build).to(torch.float32 if dtype == "autocast" else dtype), []
    wrapper, rows = lm.CausalLM(model), tiny.rows(6)
    for copies in (1, 1, 4):  # the first has the trial
        with Made() as made, torch.autocast("cpu", enabled=dtype == "autocast"):
            loss = wrapper.train_step(**lm.pack(rows * copies))["loss"]
        counts.append(sum(sorted(shape) == [16, tiny.VOCABULARY] for shape in made.shapes))
    assert counts[2] == counts[1]
    found = gradients(model, loss)
    for name, expected in gradients(model, model.float()(**tiny.padded(rows)).loss).items():
        assert (found[name] - expected).norm() <= 0.08 * expected.norm() + 1e-3, name


def test_twice_the_documents_cost_twice_the_attention(monkeypatch):
    monkeypatch.setattr(packing, "rounded_shape", lambda num_rows, length, _: (num_rows, length))
    model, counts = lm.CausalLM(tiny.seeded(tiny.capped)), []
    for copies in (1, 1, 2):  # the first has the trial
        with FlopCounterMode(display=False) as counter:
            model.train_step(**lm.pack(tiny.rows(6) * copies))
        by_module = counter.get_flop_counts()  # in Transformers 5.16, the rotary embedding has a product too
        counts.append(sum(flops[torch.ops.aten.bmm] for name, flops in by_module.items() if name.endswith("self_attn")))
    assert counts[2] == 2 * counts[1] > 0


@pytest.mark.parametrize("build", [tiny.biased, tiny.with_router_loss])
def test_a_batch_without_labels_has_a_loss_and_gradients_of_zero(build):
    model = tiny.seeded(build)
    outputs = lm.CausalLM(model).train_step(**lm.pack(tiny.rows(4)[3:]))
    found = gradients(model, outputs["loss"])
    assert (outputs["loss"].item(), outputs["loss_weight"], len(found)) == (0, 0, len(list(model.parameters())))
    assert not any(gradient.any() for gradient in found.values())


def test_a_wrapper_that_has_run_can_be_copied_and_pickled():
    model, batch = lm.CausalLM(tiny.seeded(tiny.capped)), lm.pack(tiny.rows(3))
    loss = model.train_step(**batch)["loss"]
    assert pickle.loads(pickle.dumps(copy.deepcopy(model))).train_step(**batch)["loss"] == loss


def test_bad_arguments_are_refused():
    model, row = tiny.tied(), tiny.rows(1)[0]
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=9, d_model=4, d_ff=4, num_layers=1))
    for other in (model.model, t5, "gpt2"):
        with pytest.raises(TypeError, match="must be a causal language model"):
            lm.CausalLM(other)
    for attempt, message in [
        (lambda: lm.DPO(model, model), "shares weights"),
        (lambda: lm.DPO(model, beta=0), "beta must be"),
        (lambda: lm.DPO(model).train_step(**lm.pack([row])), "DPO needs pairs"),
        (lambda: lm.CausalLM(model).train_step(**row), "Use collate_fn=pack"),
        (lambda: lm.pack([row | {"labels": row["labels"][1:]}]), "a label for each token"),
        (lambda: lm.pack([row, {"input_ids": [1]}]), "the same fields"),
        (lambda: lm.pack([{"input_ids": []}]), "no tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@reusable
def fine_tune(build, options, batch_size=1):
    model = tiny.seeded(build)
    dev = DataLoader(tiny.rows(3, seed=1), 3, collate_fn=lm.pack)  # one batch, so that a rank has none
    evaluation = {"evaluate_dataloaders": dev, "metrics": {"m": lm.Perplexity()}}
    trainer = tiny.trainer_for(
        lm.CausalLM(model), tiny.rows(), options, batch_size, accumulation_steps=2 // batch_size, **evaluation
    )
    trainer.run()
    return toy.weights_of(model), trainer.evaluator.run()["perplexity#m"]


CHECKED = [build for build in FAST if build is not tiny.with_router_loss]  # whose rounds each have their own
CHECKED += [tiny.recurrent, tiny.convolving, tiny.prompt_tuned]


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_3_offload", "streaming"])
@pytest.mark.parametrize("build", CHECKED)
@pytest.mark.core(("strategy", "build"), [(STAGE_2, tiny.windowed), ("streaming", tiny.lora_on_head)])
@pytest.mark.keep("strategy", [STAGE_3])
def test_ranks_train_as_the_padded_model_does(ranks, strategy, build):
    results = ranks.run(2, fine_tune, build, STREAMING if strategy == "streaming" else {"strategy": strategy})
    plain = tiny.trained_plainly(tiny.Plain(tiny.seeded(build)), tiny.rows())
    for weights, perplexity in results:
        toy.assert_close(weights, toy.weights_of(plain), 1e-5)
        assert perplexity == pytest.approx(perplexity_of(plain, tiny.rows(3, seed=1)), rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize(("strategy", "build"), [(STAGE_2, tiny.capped), (STAGE_3, tiny.lora_on_head)])
@pytest.mark.slow
def test_16_bits_take_the_same_steps_but_for_rounding(ranks, precision, strategy, build):
    scale = {"config": {"fp16": {"initial_scale_power": 8}}} if precision.startswith("fp16") else {}
    weights, _ = ranks.run(2, fine_tune, build, {"strategy": strategy, "precision": precision} | scale, 2)[0]
    before, after = (
        torch.cat([w.flatten() for w in toy.weights_of(model).values()])
        for model in (tiny.seeded(build), tiny.trained_plainly(tiny.Plain(tiny.seeded(build)), tiny.rows()))
    )
    rounding = (after.bfloat16().float() - after).norm() if precision == "bf16" else 0
    assert (torch.cat([w.flatten() for w in weights.values()]) - after).norm() < 0.1 * (
        after - before
    ).norm() + 2 * rounding
    assert "padded" not in ranks.outputs[0] and "whole logits" not in ranks.outputs[0]


@reusable
def fine_tune_sharded():
    options = {"strategy": STAGE_3, "activation_checkpointing": True}
    with fastnlp_ds.sharded_init(deepspeed_kwargs=options):
        model = lm.DPO(tiny.seeded(tiny.tied), tiny.seeded(tiny.tied, 1))
    trainer = tiny.trainer_for(model, tiny.rows(8, pairs=True), options)
    before = [toy.weights_of(each) for each in (model.model, model.reference)]
    trainer.run()
    return before, toy.weights_of(model.model)


@pytest.mark.slow
def test_a_model_that_was_built_sharded_is_tried_once_it_can_run(ranks):
    (before, weights), _ = ranks.run(2, fine_tune_sharded)
    model, frozen = tiny.tied(), tiny.tied()
    for each, state in zip((model, frozen), before, strict=True):
        each.load_state_dict(state, strict=False)
    plain = tiny.trained_plainly(tiny.PlainDPO(model, frozen), tiny.rows(8, pairs=True))
    toy.assert_close(weights, toy.weights_of(plain), 1e-5)


class Adversarial(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        weight = trainer.model.model.get_input_embeddings().weight
        kept = weight.data.clone()
        weight.data.add_(0.1 * weight.grad / weight.grad.norm())
        trainer.driver.backward(trainer.train_step(self.batch)["loss"])
        weight.data = kept


@reusable
def fine_tune_adversarially(strategy):
    model = lm.CausalLM(tiny.seeded(tiny.tied))
    tiny.trainer_for(model, tiny.rows(), {"strategy": strategy}, callbacks=[Adversarial()]).run()
    return toy.weights_of(model)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
def test_a_callback_can_make_a_pass_of_its_own(ranks, strategy):
    plain = tiny.Plain(tiny.seeded(tiny.tied))
    reference.run(
        plain, tiny.sgd(plain), DataLoader(tiny.rows(), 4, collate_fn=tiny.padded), [Adversarial()], n_epochs=1
    )
    toy.assert_close(ranks.run(2, fine_tune_adversarially, strategy)[0], toy.weights_of(plain), 1e-5)


def with_dropout():
    return tiny._built("gpt2", n_head=2, n_positions=160)


@reusable
def prefer(build, separate, options):
    model, rows = tiny.seeded(build), tiny.rows(10, pairs=True)
    wrapper = lm.DPO(model, tiny.seeded(with_dropout, 1) if separate else None)
    sampler = RebalancingSampler(rows, "input_ids", packed=True, shuffle=False)
    trainer = tiny.trainer_for(wrapper, rows, options, 1, sampler, accumulation_steps=2)
    trainer.run()
    held = toy.num_held(wrapper.reference.parameters())
    return toy.weights_of(model), held, trainer.driver.predict(DataLoader(rows[:3], 2, collate_fn=lm.pack))


@pytest.mark.parametrize("strategy", [*STAGES, "streaming"])
@pytest.mark.parametrize(
    ("build", "separate"),
    [(tiny.tied, True), (tiny.capped, False), (tiny.lora_on_head, False), (tiny.recurrent, False)],
)
@pytest.mark.core(("strategy", "build"), [(STAGE_1, tiny.lora_on_head)])
@pytest.mark.keep(
    ("strategy", "build"), [("streaming", tiny.tied), ("streaming", tiny.lora_on_head), (STAGE_3, tiny.lora_on_head)]
)
def test_dpo_on_ranks_equals_the_papers_loss_on_whole_logits(ranks, strategy, build, separate):
    options = STREAMING if strategy == "streaming" else {"strategy": strategy}
    weights, held, predictions = ranks.run(2, prefer, build, separate, options)[0]
    model, rows = tiny.seeded(build), tiny.rows(10, pairs=True)
    frozen = tiny.seeded(with_dropout, 1) if separate else copy.deepcopy(model)
    tiny.trained_plainly(tiny.PlainDPO(model, frozen), rows[:8])  # fastNLP drops an accumulation that is not whole
    toy.assert_close(weights, toy.weights_of(model), 1e-5)
    assert strategy != "streaming" or not held
    batch = tiny.padded(rows[:3])
    rewards = 0.1 * (tiny.log_likelihoods(model, batch, "rejected_") - tiny.log_likelihoods(frozen, batch, "rejected_"))
    assert [each["rejected_reward"].item() for each in predictions] == pytest.approx(rewards.tolist(), abs=1e-4)


def with_dropout_by_function():
    return tiny._built("opt", num_attention_heads=2, ffn_dim=24, dropout=0.3, attention_dropout=0.3, layerdrop=0.5)


@pytest.mark.parametrize("build", [with_dropout, with_dropout_by_function])
def test_dpo_begins_at_log_2_although_the_model_has_dropout(build):
    model = lm.DPO(tiny.seeded(build)).train()
    assert model.train_step(**lm.pack(tiny.rows(3, pairs=True)))["loss"].item() == pytest.approx(math.log(2), abs=1e-6)


def test_dpo_adds_a_routers_loss():
    model, rows = tiny.seeded(tiny.with_router_loss), tiny.rows(3, pairs=True)
    both = [{key: row[prefix + key] for key in ("input_ids", "labels")} for prefix in ("", "rejected_") for row in rows]
    expected = math.log(2) + 0.05 * model(**tiny.padded(both)).aux_loss.item()
    assert lm.DPO(model).train_step(**lm.pack(rows))["loss"].item() == pytest.approx(expected, abs=1e-5)


def test_dpo_leaves_a_frozen_part_of_an_adapter_frozen():
    model = tiny.lora()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    lm.DPO(model).train_step(**lm.pack(tiny.rows(2, pairs=True)))
    assert all(parameter.requires_grad == ("lora_B" in name) for name, parameter in model.named_parameters())


def talker():
    model = tiny.seeded(tiny.tied).eval()
    model.generation_config.update(max_new_tokens=9, eos_token_id=list(range(0, tiny.VOCABULARY, 5)))
    return model


def prompts():
    return [{"input_ids": row["input_ids"][:9]} for row in tiny.rows(5)]


def test_max_length_counts_a_prompts_own_tokens():
    model = tiny.seeded(tiny.tied).eval()
    model.generation_config.update(max_length=12, eos_token_id=None)
    alone = [model.generate(p["input_ids"][None])[0, len(p["input_ids"]) :].tolist() for p in prompts()]
    assert len(set(map(len, alone))) > 1
    assert lm.CausalLM(model).evaluate_step(**lm.pack(prompts()))["generated"] == alone


@reusable
def generate(options):
    loader = DataLoader(prompts(), 2, collate_fn=lm.pack)
    evaluator = Evaluator(lm.CausalLM(talker()), loader, {"m": lm.Perplexity()}, "torch", deepspeed_kwargs=options)
    return [each["generated"] for each in evaluator.driver.predict(loader)]


@pytest.mark.parametrize("options", [{"strategy": STAGE_3}, STREAMING], ids=["whole", "streaming"])
@pytest.mark.core("options", [{"strategy": STAGE_3}])
def test_predict_generates_what_each_prompt_gives_alone(ranks, options):
    alone = [talker().generate(p["input_ids"][None])[0, len(p["input_ids"]) :].tolist() for p in prompts()]
    assert len(set(map(len, alone))) > 1
    assert ranks.run(2, generate, options) == [alone, alone]
