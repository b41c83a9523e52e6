"""What a hook or an adapter sees, also when a layer is recomputed, is as in the model's own padded forward."""

import copy
import math
import os
import random

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from fastNLP import Callback
from torch.nn.modules.module import register_module_forward_hook
from transformers.integrations.neftune import activate_neftune

from fastnlp_ds import lm
from fastnlp_ds.training.rows import budget
from fastnlp_ds.training.setup import activation_checkpointing
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.lm import branching, gradients
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3


def shapes_in(wrapper, batch):
    """Those of the states that the last layer's MLP gets, and of what the head gives."""
    model, shapes = wrapper.model, []
    note = tiny.unnoticed(lambda _, __, output: shapes.append(tuple(output.shape[:-1])))
    mlp = [module for name, module in model.named_modules() if name.endswith("mlp")][-1]
    with mlp.register_forward_hook(note), model.get_output_embeddings().register_forward_hook(note):
        wrapper.train_step(**batch)
    return shapes[-2:]


def assert_like_plain(wrapper, batch, padded):
    torch.manual_seed(1)
    own = wrapper.model(**padded).loss
    expected = gradients(wrapper.model, own)
    torch.manual_seed(1)
    loss = wrapper.train_step(**batch)["loss"]
    assert loss.item() == pytest.approx(own.item(), abs=1e-5)
    toy.assert_close(gradients(wrapper.model, loss), expected, 2e-5)


def on_embedding():
    return tiny.lora(["embed_tokens", "q_proj"])


@pytest.mark.parametrize("build", [tiny.tied, tiny.absolute, tiny.windowed, on_embedding])
def test_neftune_draws_the_noise_of_a_padded_batch_and_the_rest_stays_packed(build):
    wrapper, rows = lm.CausalLM(tiny.seeded(build).train()), branching()
    shared = shapes_in(wrapper, lm.pack(rows))
    with activate_neftune(wrapper.model, 5):
        assert_like_plain(wrapper, lm.pack(rows), tiny.padded(rows))
        assert shapes_in(wrapper, lm.pack(rows)) == [tuple(lm.pack(rows)["input_ids"].shape), ()]
        assert shapes_in(wrapper.eval(), lm.pack(rows)) == shared
    assert shapes_in(wrapper.train(), lm.pack(rows)) == shared


@pytest.mark.parametrize("wrapper", [lm.CausalLM, lm.DPO])
def test_neftunes_noise_has_the_same_size_in_each_run_of_a_cut_batch(wrapper, monkeypatch):
    model, rows, sizes = tiny.seeded(tiny.tied).train(), tiny.rows(6, pairs=wrapper is lm.DPO), []
    model.model.embed_tokens.weight.data.zero_()
    activate_neftune(model, 5)
    wrapper = wrapper(model)
    wrapper.train_step(**lm.pack(rows))
    model.model.layers[0].register_forward_pre_hook(tiny.unnoticed(lambda _, args: sizes.append(args[0].abs().max())))
    monkeypatch.setattr(budget, "runs", lambda _, lengths, *__: [range(3), range(3, len(lengths))])
    wrapper.train_step(**lm.pack(rows))["loss"].backward()
    assert torch.stack(sizes).tolist() == pytest.approx([5 / math.sqrt(150 * 16)] * 4, rel=0.05)


def by_shape(states):
    """It mixes the tokens of a row with their padding, and goes by the number of rows."""
    return states + states.mean(1, keepdim=True) / len(states)


def hook_on(module, kind, seen):
    def noted(states):
        seen.append(states.shape)
        return by_shape(states)

    if kind == "before":
        return module.register_forward_pre_hook(lambda _, args: (noted(args[0]), *args[1:]))
    if kind == "after":
        return module.register_forward_hook(lambda _, __, output: noted(output))
    return module.register_full_backward_pre_hook(lambda _, given: (noted(given[0]),))


PLACES = ["model.embed_tokens", "model.layers.0", "model.layers.1.mlp.act_fn", "model.norm", "lm_head"]


@pytest.mark.parametrize("seed", range(15))
def test_any_hook_sees_the_padded_batch_once(seed, monkeypatch):
    draw = random.Random(seed)
    place, kind = PLACES[seed % 5], ["after", "before", "backward"][seed % 3]
    kind = "after" if (place, kind) == (PLACES[0], "before") else kind  # which gets ids
    model, rows, seen = tiny.seeded(tiny.tied, seed).train(), branching(), []
    wrapper, batch = lm.CausalLM(model), draw.choice([lm.pack, lm.pack, tiny.padded])(rows)
    if draw.random() < 0.5:
        wrapper.train_step(**batch)
    if draw.random() < 0.5:
        monkeypatch.setattr(budget, "runs", lambda *_: [range(2), range(2, len(rows))])
    hook_on(model.get_submodule(place), kind, seen)
    assert_like_plain(wrapper, batch, tiny.padded(rows))
    assert len(seen) == 2 and seen[0] == seen[1]
    assert (shapes_in(wrapper, batch)[1] == ()) == (place != "lm_head")


def add_a_penalty(_, __, output):
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss + output.logits.square().mean()


def test_a_hook_on_the_whole_model_or_on_all_modules_gets_its_loss():
    wrapper, rows = lm.CausalLM(tiny.seeded(tiny.tied)), branching()
    for register in (wrapper.model.register_forward_hook, register_module_forward_hook):
        with register(add_a_penalty):
            assert_like_plain(wrapper, lm.pack(rows), tiny.padded(rows))


@pytest.mark.parametrize("path", ["model.embed_tokens", "model.layers.0.mlp"])
def test_a_patched_forward_gets_padded_rows(path):
    model, rows = tiny.seeded(tiny.tied), branching()
    forward = (module := model.get_submodule(path)).forward
    module.forward = lambda x: forward(x) + torch.randn(*x.shape[:2], 16) * model.training
    assert_like_plain(lm.CausalLM(model.train()), lm.pack(rows), tiny.padded(rows))


def test_a_model_that_cannot_run_without_its_hooks_is_tried_with_them():
    model, rows = tiny.seeded(tiny.tied), branching()
    model.lm_head.double().register_forward_pre_hook(lambda _, args: args[0].double())
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.float())
    assert_like_plain(lm.CausalLM(model), lm.pack(rows), tiny.padded(rows))


def test_the_libraries_own_hooks_cost_nothing():
    model, batch = tiny.seeded(tiny.lora), lm.pack(branching())
    expected = shapes_in(lm.CausalLM(model), batch)
    model.enable_input_require_grads()
    model(input_ids=batch["input_ids"], output_hidden_states=True)
    for module in (model.get_input_embeddings(), model.base_model.model.model.layers[0]):
        add_hook_to_module(module, ModelHook())
    assert shapes_in(lm.CausalLM(model), batch) == expected
    assert expected[0][1] < batch["input_ids"].numel() and expected[1] == ()


def recomputed(model, how):
    if how == "Transformers'":
        model.gradient_checkpointing_enable()
    for layer in activation_checkpointing.find_blocks(model, how == "ours"):
        activation_checkpointing.apply(layer, torch.device("cpu"))
    return model


def test_a_hook_that_has_gone_by_backward_is_recomputed_and_records_once():
    found, batch = [], lm.pack(branching())
    for how in (None, "ours"):
        model, seen = recomputed(tiny.seeded(tiny.tied), how), []
        with hook_on(model.model.layers[0].mlp.up_proj, "after", seen):
            loss = lm.CausalLM(model).train_step(**batch)["loss"]
        found.append(gradients(model, loss))
        assert len(seen) == 1
    toy.assert_close(*found, 1e-6)


def poly():
    config = peft.PolyConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], n_tasks=2, init_weights=False)
    model = peft.get_peft_model(tiny.tied(), config).train()
    for name, module in model.named_modules():
        module.training = "router" not in name  # which would draw
    return model


def lily():
    """Its router averages over all tokens of the batch."""
    return peft.get_peft_model(tiny.tied(), peft.LilyConfig(r=2, target_modules=["q_proj"], init_weights=False))


@pytest.mark.parametrize("how", ["Transformers'", "ours"])
@pytest.mark.parametrize("build", [tiny.activated_lora, poly, lily])
def test_an_adapter_that_goes_by_rows_trains_as_it_does_padded(build, how, monkeypatch):
    if build is lily and not hasattr(peft, "LilyConfig"):
        pytest.skip("an older peft")
    model, rows = tiny.seeded(build), tiny.rows(4)
    model = model if build is poly else model.train()
    tasks = {"task_ids": [0, 1, 1, 0]} if build is poly else {}
    expected = gradients(model, model(**tiny.padded(rows), **{k: torch.tensor(v) for k, v in tasks.items()}).loss)
    monkeypatch.setattr(budget, "runs", lambda _, lengths, *__: [range(1), range(1, len(lengths))])
    loss = lm.CausalLM(recomputed(model, how)).train_step(**lm.pack(rows), **tasks)["loss"]
    toy.assert_close(gradients(model, loss), expected, 1e-5)
    assert any(gradient.any() for gradient in expected.values())
    loss = lm.DPO(model).train_step(**lm.pack(tiny.rows(4, pairs=True)), **tasks)["loss"]
    assert loss.item() == pytest.approx(math.log(2), abs=1e-5) and gradients(model, loss).keys() == expected.keys()


def test_each_row_is_evaluated_with_the_adapter_that_it_names():
    model, rows, names = tiny.seeded(tiny.lora).eval(), tiny.rows(3), ["default", "__base__", "default"]
    batch = lm.pack([row | {"adapter_names": name} for row, name in zip(rows, names, strict=True)])
    with torch.no_grad():
        tuned, bare = (tiny.log_likelihoods(each, tiny.padded(rows)) for each in (model, tiny.without_adapter(model)))
        found = lm.CausalLM(model).evaluate_step(**batch)["log_likelihood"]
    torch.testing.assert_close(found, torch.stack([tuned[0], bare[1], tuned[2]]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_adapter_in_place_of_a_trained_one_is_refused(tmp_path):
    tiny.tied().save_pretrained(tmp_path / "base")
    tuned = tiny.lora(base=lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    tuned.save_pretrained(tmp_path / "tuned")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    for model, name in ((loaded, "default"), (loaded, "new"), (tuned, "default")):
        with pytest.raises(ValueError, match="would start from the bare base"):
            lm.CausalLM(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]), name))
    others = [peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights="pissa"), peft.IA3Config()]
    for config in others:
        with pytest.raises(ValueError, match="would start from the bare base"):
            lm.CausalLM(peft.get_peft_model(copy.deepcopy(loaded), config))
    lm.CausalLM(peft.PeftModel.from_pretrained(loaded, tmp_path / "tuned"))
    merged = peft.PeftModel.from_pretrained(tiny.tied(), tmp_path / "tuned").merge_and_unload()
    lm.CausalLM(peft.get_peft_model(merged, peft.LoraConfig(target_modules=["q_proj"])))


@reusable
def train_with_hooks(script, options):
    """All ranks have NEFTune, with next to no noise. From the third step on, rank 0 alone watches the head."""
    seen = []

    class Watch(Callback):
        def on_train_batch_begin(self, trainer, batch, indices):
            if os.environ["RANK"] == "0" and trainer.global_forward_batches == 2:
                head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape))

    trainer = script.trainer_for(options, callbacks=[*script.callbacks(), Watch()])
    head = trainer.model.model.get_output_embeddings()
    activate_neftune(trainer.model.model, 1e-9)
    trainer.run()
    assert all(shape[-1] == tiny.VOCABULARY and len(shape) == 3 for shape in seen)
    assert bool(seen) == (os.environ["RANK"] == "0")
    return splits.whole_weights(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny.lora_on_head, {"strategy": STAGE_3, "micro_batch_size": 1}),
        (tiny.activated_lora, {"strategy": STAGE_3, "activation_checkpointing": True}),
        (tiny.tied, {"strategy": STAGE_2} | splits.TENSOR),
        (tiny.tied, {"strategy": STAGE_2} | splits.SEQUENCE),
    ],
)
def test_ranks_keep_step_although_one_alone_has_a_hook(ranks, build, options):
    script = splits.Script(build, accumulation=1)
    script.assert_ends_at(ranks.run(2, train_with_hooks, script, options))
