"""Sequence and tensor parallelism train as one process does."""

import os
import random
import re
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import transformers
from fastNLP import Event, Trainer
from torch import nn
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support import reference, splits, toy
from tests.support.pool import reusable
from tests.support.splits import SEQUENCE, SPLITS, TENSOR, Script
from tests.support.toy import OFFLOADS, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES


@reusable
def train(script, options):
    return splits.train(script, options)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.core(("split", "strategy", "size"), [("sequence", STAGE_2, 2), ("tensor", STAGE_3, 2)])
def test_split_ranks_take_the_steps_of_one_process(ranks, split, strategy, size):
    script = Script(optimizer=splits.adamw)
    script.assert_ends_at(ranks.run(size, train, script, {"strategy": strategy} | SPLITS[split]))
    replicas = size // 2
    assert f"4 = {2 // replicas} x {replicas} replica(s) of 2 ranks x 2 accumulation" in ranks.outputs[0]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_splits_work_with_nvme(ranks, split):
    Script().assert_ends_at(ranks.run(2, train, Script(), {"strategy": toy.NVME} | SPLITS[split]))


BOTH = [tiny.biased, tiny.scaled, tiny.capped, tiny.windowed, tiny.with_head_norms, tiny.fused]
BOTH += [tiny.lora_everywhere, tiny.lora_on_head, tiny.lora_and_head, tiny.experts]
MODELS = [(split, build) for split in SPLITS for build in BOTH]
MODELS += [("sequence", build) for build in (tiny.absolute, tiny.dora, tiny.one_key_head)]


@pytest.mark.parametrize(("strategy", "collate"), [(STAGE_1, tiny.padded), (STAGE_3, lm.pack)])
@pytest.mark.parametrize(("split", "build"), MODELS)
@pytest.mark.core(("split", "build", "strategy"), [("tensor", tiny.with_head_norms, STAGE_1)])
@pytest.mark.keep("build", [tiny.windowed, tiny.absolute, tiny.capped])
def test_masks_windows_norms_and_adapters_hold(ranks, split, build, strategy, collate):
    script = Script(build, collate)
    script.assert_ends_at(ranks.run(2, train, script, {"strategy": strategy} | SPLITS[split]))


def wide():
    return tiny._built("llama", num_attention_heads=4, num_key_value_heads=4, intermediate_size=22)


@pytest.mark.parametrize(("options", "build"), [({"sequence_parallel": 4}, tiny.tied), ({"tensor_parallel": 4}, wide)])
@pytest.mark.slow
def test_four_ranks_share_one_batch(ranks, options, build):
    Script(build).assert_ends_at(ranks.run(4, train, Script(build), options))


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_dpo_with_recomputed_layers(ranks, split, strategy):
    script, options = Script(wrapper=lm.DPO), {"strategy": strategy, "activation_checkpointing": True}
    script.assert_ends_at(ranks.run(2, train, script, options | SPLITS[split]))


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_16_bits_take_the_same_steps_but_for_rounding(ranks, split, strategy, precision):
    scale = {"config": {"fp16": {"initial_scale_power": 6}}} if precision.startswith("fp16") else {}
    options = {"strategy": strategy, "precision": precision} | scale | SPLITS[split]
    first, second = ranks.run(2, train, Script(), options)
    splits.assert_near_in_16_bits(Script(), first)
    toy.assert_close(first, second, 0)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_on_the_simulated_npu(npu_ranks, split, strategy):
    Script().assert_ends_at(npu_ranks.run(2, train, Script(), {"strategy": strategy} | SPLITS[split]))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_a_model_needs_no_wrapper_of_ours(ranks, split):
    script = Script(collate=tiny.padded, wrapper=tiny.Stating)
    script.assert_ends_at(ranks.run(2, train, script, SPLITS[split]))


class Encoder(nn.Module):
    """It reads the states between BERT's layers, by asking for them or through a hook."""

    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
        noise = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
        self.model = transformers.BertModel(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes, **noise))
        self.how, self.seen = how, []
        if how == "hook":
            self.model.encoder.layer[1].register_forward_hook(lambda _, __, states: self.seen.append(states))

    def train_step(self, input_ids, attention_mask):
        outputs = self.model(input_ids, attention_mask, output_hidden_states=self.how == "asks")
        inner = outputs.hidden_states[-2] if self.how == "asks" else self.seen.pop() if self.how == "hook" else None
        loss = outputs.pooler_output.square().mean()
        return {"loss": loss if inner is None else loss + inner[:, 2].sin().mean()}


@reusable
def train_encoder(how):
    model, loader = Encoder(how), DataLoader(tiny.rows(), 4, collate_fn=tiny.padded)
    Trainer(
        model, loader, tiny.sgd(model), driver="torch", n_epochs=1, progress_bar=None, deepspeed_kwargs=SEQUENCE
    ).run()
    return toy.weights_of(model)


@pytest.mark.parametrize("how", ["last", "asks", "hook"])
@pytest.mark.core("how", ["asks"])
def test_an_encoder_shows_whole_states_between_its_layers(ranks, how):
    model = Encoder(how)
    reference.run(model, tiny.sgd(model), DataLoader(tiny.rows(), 4, collate_fn=tiny.padded), [], n_epochs=1)
    toy.assert_close(ranks.run(2, train_encoder, how)[1], toy.weights_of(model), 1e-5)


def noisy():
    return tiny._built("phi", resid_pdrop=0.3, embd_pdrop=0.3, attention_dropout=0.3, **tiny._ATTENTION)


@reusable
def train_on_noise(options):
    """The ranks are seeded apart, and the collate function has a generator of its own."""
    seen, own = [], random.Random()

    def collate(rows):
        return lm.pack([{"input_ids": row["input_ids"][: own.randint(3, 9)]} for row in rows])

    def labelled(batch):
        return batch | {"labels": batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.2, -100)}

    trainer = Script(noisy, collate).trainer_for(options, train_input_mapping=labelled)
    torch.manual_seed(trainer.driver.global_rank)
    trainer.add_callback_fn(Event.on_train_batch_begin(), lambda _, batch, __: seen.append(batch["labels"].tolist()))
    trainer.add_callback_fn(Event.on_before_backward(), lambda _, outputs: seen.append(outputs["loss"].item()))
    trainer.run()
    return seen


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.core("split", ["tensor"])
def test_a_group_has_one_batch_and_one_loss_whatever_is_random(ranks, split):
    first, second = ranks.run(2, train_on_noise, SPLITS[split])
    assert first == second and len(first) == 12


@reusable
def measure(options):
    """The tokens that an MLP gets in training, the elements that this rank holds, and another model's logits."""
    other, batch = tiny.seeded(tiny.windowed, 1), tiny.padded(tiny.rows(3))
    before, trainer, seen = other(**batch).logits, Script(num_rows=2).trainer_for(options, accumulation_steps=1), []
    activation = trainer.model.model.model.layers[0].mlp.act_fn
    activation.register_forward_pre_hook(tiny.unnoticed(lambda _, args: seen.append(args[0].shape[1:])))
    trainer.run()
    return seen[-1], toy.num_held(trainer.model.parameters()), torch.equal(before, other(**batch).logits)


def test_a_rank_has_only_its_part_and_other_models_are_unaffected(ranks):
    tokens = sum(len(row["input_ids"]) for row in tiny.rows(2))
    whole = sum(parameter.numel() for parameter in tiny.tied().parameters())
    assert ranks.run(2, measure, SEQUENCE)[0] == ((-(-tokens // 2), 24), whole, True)
    (shape, first, unaffected), (_, second, _) = ranks.run(2, measure, TENSOR)
    assert shape == (tokens, 12) and unaffected and first + second == whole + 5 * 16  # only the norms are on both


@pytest.mark.slow
def test_a_recomputed_mlp_runs_in_tiles(ranks):
    (tokens, _), *_ = ranks.run(2, measure, SEQUENCE | {"activation_checkpointing": True})[0]
    assert 0 < tokens <= -(-sum(len(row["input_ids"]) for row in tiny.rows(2)) // 8)


@reusable
def train_in_turn(first, second):
    script = Script(optimizer=splits.adamw)
    trainer = script.trainer_for(first)
    trainer.run()
    script.optimizer = lambda _: trainer.optimizers
    later = script.trainer_for(second, trainer.model)
    later.run()
    later.driver.close()
    model = later.model.model
    assert not any("forward" in vars(module) for module in model.modules())
    assert model(torch.tensor([[3, 4]], device=model.device)).logits.shape == (1, 2, tiny.VOCABULARY)
    return toy.weights_of(model)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TENSOR, TENSOR),
        (SEQUENCE, SEQUENCE),
        (TENSOR | {"strategy": STAGE_3}, SEQUENCE),
        (SEQUENCE, TENSOR | {"strategy": STAGE_0}),
    ],
)
@pytest.mark.slow
def test_a_second_trainer_goes_on_with_the_model_and_its_optimizer(ranks, first, second):
    Script(optimizer=splits.adamw).assert_ends_at(ranks.run(2, train_in_turn, first, second), n_epochs=2)


@reusable
def train_sharded(options):
    with fastnlp_ds.sharded_init(deepspeed_kwargs=options):
        model = lm.CausalLM(tiny.seeded(tiny.tied))
    trainer = Script().trainer_for(options, model)
    trainer.run()
    return splits.whole_weights(trainer)


@pytest.mark.parametrize("strategy", [STAGE_3, "auto"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.slow
def test_a_model_that_was_built_sharded_is_split(ranks, split, strategy):
    Script().assert_ends_at(ranks.run(2, train_sharded, {"strategy": strategy} | SPLITS[split]))


@reusable
def train_by_config(config):
    trainer = Script().trainer_for({"config": config})
    return trainer.driver.runtime.split.name, trainer.driver.config["train_batch_size"]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"tensor_parallel": {"autotp_size": 2}, "train_batch_size": 2}, "tensor_parallel=2"),
        pytest.param({"sequence_parallel_size": 2}, "sequence_parallel=2", marks=pytest.mark.slow),
    ],
)
def test_a_config_can_ask_for_the_split(ranks, config, name):
    assert ranks.run(2, train_by_config, config) == [(name, 2)] * 2


class Unusual(nn.Module):
    """A loss that uses the model in one of several less usual ways."""

    def __init__(self, how):
        super().__init__()
        self.how, self.model = how, tiny.seeded(tiny.tied)
        if how == "gradient hook":
            self.model.lm_head.weight.register_hook(
                lambda g: g * (torch.arange(len(g), device=g.device) >= 40)[:, None]
            )
        if how == "inner hook":
            self.model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *given: setattr(self, "inner", given[2]))
        if how == "rank 0's hook" and os.environ.get("RANK") == "0":
            self.model.model.layers[0].register_forward_hook(lambda *_: None)
        if how == "attentions":
            self.model.set_attn_implementation("eager")

    def train_step(self, ids):
        inputs, length = {"output_attentions": self.how == "attentions"}, ids.shape[1]
        if self.how.endswith("cache"):
            past = self.model(ids[:, :5], **{"use_cache": True} if self.how == "cache" else {}).past_key_values
            return {"loss": self.model(ids[:, 5:], past_key_values=past).logits.sin().mean()}
        if self.how == "mask by head":
            band = torch.ones(length, length, dtype=torch.bool, device=ids.device).tril()
            inputs["attention_mask"] = torch.stack([band.triu(-head) for head in range(4)]).expand(len(ids), -1, -1, -1)
        loss = self.model(ids, labels=ids, **inputs).loss
        if self.how == "inner hook":
            loss = loss + self.inner.square().mean()
        if self.how == "second derivative":
            loss = (
                loss
                + torch.autograd.grad(loss, self.model.model.layers[0].input_layernorm.weight, create_graph=True)[
                    0
                ].norm()
            )
        return {"loss": loss}


def same_lengths():
    return DataLoader([{"ids": ids} for ids in tiny.rows(5)[4]["input_ids"][:88].view(8, 11)], 4)


@reusable
def train_unusually(how, options):
    model, arguments = Unusual(how), {"driver": "torch", "n_epochs": 1, "progress_bar": None}
    trainer = Trainer(model, same_lengths(), tiny.sgd(model), deepspeed_kwargs=options, **arguments)
    trainer.run()
    return splits.whole_weights(trainer)


@pytest.mark.parametrize(
    ("split", "how"),
    [*product(SPLITS, ["gradient hook", "cache", "mask by head", "rank 0's hook"]), ("sequence", "inner hook")],
)
@pytest.mark.slow
def test_less_usual_passes_are_exact(ranks, split, how):
    reference.run(model := Unusual(how), tiny.sgd(model), same_lengths(), [], n_epochs=1)
    toy.assert_close(ranks.run(2, train_unusually, how, SPLITS[split])[1], toy.weights_of(model.model), 1e-5)


@pytest.mark.parametrize(
    ("how", "options", "message"),
    [
        ("attentions", TENSOR, "output_attentions would cover only"),
        ("attentions", SEQUENCE, "output_attentions would cover only"),
        ("inner hook", TENSOR, "only one rank's columns"),
        ("second derivative", TENSOR, "no second derivative"),
        ("second derivative", SEQUENCE, "no second derivative"),
        ("unasked cache", SEQUENCE, "This cache is empty.*use_cache=True"),
        ("cache", {"activation_checkpointing": True}, "This cache is empty.*activation_checkpointing"),
    ],
)
@pytest.mark.core("how", ["inner hook", "cache"])
def test_or_they_are_refused(cpu_ranks, how, options, message):
    assert all(re.search(message, outcome.error) for outcome in cpu_ranks.attempt(2, train_unusually, how, options))


def dropping():
    return tiny.lora(
        ["down_proj"], partial(tiny._built, "llama", attention_dropout=0.5, **tiny._ATTENTION), lora_dropout=0.5
    )


@reusable
def draws_inside(options):
    """A number from the generator as it is at each of the dropouts."""
    trainer, seen = Script(dropping).trainer_for(options), []

    def peeking(function):
        def call(*args, **kwargs):
            with torch.random.fork_rng([]):
                seen.append(torch.rand(()).item()) if torch.is_grad_enabled() else None
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(
        nn.functional,
        **{name: peeking(getattr(nn.functional, name)) for name in ("dropout", "scaled_dot_product_attention")},
    ):
        trainer.run()
    return seen


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.core("split", ["tensor"])
def test_each_ranks_part_gets_dropout_of_its_own(cpu_ranks, split):
    first, second = cpu_ranks.run(2, draws_inside, SPLITS[split])
    assert len({*first, *second}) == 2 * len(first) > 0


@pytest.mark.parametrize("strategy", [STAGE_2, OFFLOADS[0]])
@pytest.mark.slow
def test_slices_of_unequal_sizes_fill_several_buckets(ranks, strategy):
    script = splits.Script(tiny.with_head_norms)
    options = splits.TENSOR | {"strategy": strategy, "config": {"zero_optimization": {"reduce_bucket_size": 1100}}}
    script.assert_ends_at(ranks.run(2, train, script, options), 1e-4)


def train_weights_of_two_types(script, options):
    trainer = script.trainer_for(options)
    trainer.run()
    assert {p.dtype for p in trainer.model.parameters()} == {torch.bfloat16, torch.float32}
    return splits.whole_weights(trainer)


@pytest.mark.slow
def test_slices_of_unequal_sizes_fill_buckets_beside_fp32_modules(ranks):
    script = splits.Script(tiny.with_head_norms)
    config = {
        "zero_optimization": {"reduce_bucket_size": 1100},
        "data_types": {"keep_in_fp32_modules": ["input_layernorm"]},
    }
    options = splits.TENSOR | {"strategy": STAGE_2, "precision": "bf16", "config": config}
    splits.assert_near_in_16_bits(script, ranks.run(2, train_weights_of_two_types, script, options)[0])
