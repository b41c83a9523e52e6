"""`driver.save_pretrained`, and adapters and merges from `fastnlp-ds export`."""

import contextlib
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fastnlp_ds
from fastnlp_ds import lm
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.models import pretrained
from fastnlp_ds.commands.cli import main
from tests.support import lm as tiny
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3, STAGES


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=tiny.rows(1)[0]["input_ids"][None]).logits


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_folders(folder, other):
    assert {path.name for path in folder.iterdir()} == {path.name for path in other.iterdir()}
    for path in folder.iterdir():
        if path.suffix == ".json":
            assert json.loads(path.read_text()) == json.loads((other / path.name).read_text())
        else:
            torch.testing.assert_close(load_file(path), load_file(other / path.name), atol=1e-7, rtol=0)


def unfrozen_norm():
    model = tiny.lora()
    model.base_model.model.model.norm.requires_grad_()
    return model


def on_embedding():
    return tiny.lora(["embed_tokens", "k_proj"], bias="none")


def on_tokens():
    return tiny.lora(trainable_token_indices=[5, 7, 9])


def injected():
    model = tiny.tied()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return model


@reusable
def train_and_save(build, strategy, folder, wrapper=lm.CausalLM):
    model = tiny.seeded(build)
    model.generation_config.eos_token_id = [2, 5]
    trainer = tiny.trainer_for(wrapper(model), tiny.rows(8, pairs=wrapper is lm.DPO), {"strategy": strategy})
    trainer.run()
    weights, held = toy.weights_of(model), []
    chunks_of = pretrained.chunks_of

    def watched(name, content):
        for chunk in chunks_of(name, content):
            held.append(toy.num_held(model.parameters()))
            yield chunk

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "chunks_of", watched)
        before = toy.num_held(model.parameters())
        trainer.driver.save_pretrained(folder / "saved")
        trainer.driver.save_pretrained(folder / "merged", merge=True)
    assert max(held) <= before
    toy.assert_close(toy.weights_of(model), weights, 0)
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.driver.close()
    return logits_of(model.cpu())


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_3_offload"])
@pytest.mark.parametrize(
    ("build", "wrapper"), [(tiny.tied, lm.DPO), (tiny.biased, lm.CausalLM), (tiny.experts, lm.CausalLM)]
)
@pytest.mark.core(("strategy", "build"), [(STAGE_3, tiny.tied)])
@pytest.mark.keep("strategy", [STAGE_3])
def test_from_pretrained_opens_a_saved_or_exported_model(ranks, tmp_path, strategy, build, wrapper):
    expected = ranks.run(2, train_and_save, build, strategy, tmp_path, wrapper)[0]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    for name in ("saved", "merged", "exported"):
        model = opened(tmp_path / name)
        torch.testing.assert_close(logits_of(model), expected, atol=1e-6, rtol=0)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (build is tiny.tied)
        assert model.generation_config.eos_token_id == [2, 5]


ADAPTED = [
    tiny.lora,
    tiny.lora_on_head,
    tiny.dora,
    tiny.lora_and_head,
    unfrozen_norm,
    on_embedding,
    on_tokens,
    injected,
]


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize("build", ADAPTED)
@pytest.mark.core(("strategy", "build"), [(STAGE_2, unfrozen_norm)])
@pytest.mark.keep("strategy", [STAGE_3])
def test_an_adapter_is_saved_exported_and_merged(ranks, tmp_path, strategy, build):
    expected = ranks.run(2, train_and_save, build, strategy, tmp_path)[0]
    for name, flags in (("exported", []), ("alone", ["--adapter-only"]), ("joined", ["--merge"])):
        assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / name), *flags]) == 0
    for name in ("saved", "exported", "alone"):
        base = tiny.seeded(tiny.scaled if build is tiny.dora else tiny.tied)
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / name)
        torch.testing.assert_close(logits_of(adapted), expected, atol=1e-6, rtol=0)
        assert (tmp_path / name / "model.safetensors").exists() == (name == "exported")
    assert not any("mlp" in key for key in load_file(tmp_path / "saved" / "adapter_model.safetensors"))
    torch.testing.assert_close(logits_of(opened(tmp_path / "merged")), expected, atol=1e-5, rtol=0)
    assert_same_folders(tmp_path / "joined", tmp_path / "merged")
    assert_same_folders(tmp_path / "alone", tmp_path / "saved")


@reusable
def save_unusual_adapters(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    torch.manual_seed(1)
    base.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    logits = []
    for name, model in (("resized", tiny.lora(base=lambda: base)), ("prompt", tiny.seeded(tiny.prompt_tuned))):
        trainer = tiny.trainer_for(lm.CausalLM(model), tiny.rows(4), {"strategy": STAGE_3})
        trainer.run()
        trainer.driver.save_pretrained(folder / name)
        if name == "prompt":
            with pytest.raises(CheckpointError, match="cannot be merged"):
                trainer.driver.save_pretrained(folder / "merged", merge=True)
        trainer.driver.close()
        logits.append(logits_of(model.cpu()))
    return logits


@pytest.mark.slow
def test_a_resized_vocabulary_and_a_tuned_prompt_are_saved(ranks, tmp_path):
    tiny.seeded(tiny.tied).save_pretrained(tmp_path / "base")
    expected = ranks.run(2, save_unusual_adapters, tmp_path)[0]
    resized, plain = opened(tmp_path / "base"), opened(tmp_path / "base")
    resized.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    for base, name, logits in zip((resized, plain), ("resized", "prompt"), expected, strict=True):
        torch.testing.assert_close(logits_of(peft.PeftModel.from_pretrained(base, tmp_path / name)), logits)


class WithHead(tiny.Plain):
    def __init__(self):
        super().__init__(tiny.lora())
        self.teacher, self.value = tiny.tied().requires_grad_(False), nn.Linear(2, 1)


@reusable
def save_badly(folder):
    driver = tiny.trainer_for(WithHead(), tiny.rows(4), {"strategy": STAGE_3}).driver
    with pytest.raises(CheckpointError, match="Cannot write"):
        driver.save_pretrained(folder / "file" / "below", merge=True)
    driver.save_pretrained(folder / "adapter")
    with pytest.raises(CheckpointError, match="would mix with this model"):
        driver.save_pretrained(folder / "adapter", merge=True)
    with pytest.raises(CheckpointError, match="Toy holds none"):
        toy.Job().new_trainer().driver.save_pretrained(folder / "toy")


def test_what_cannot_be_saved_is_refused_on_every_rank_and_what_is_left_out_is_named(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks.run(2, save_badly, tmp_path)
    assert "value.weight, value.bias are trained outside" in " ".join(ranks.outputs[0].split())
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 2
    assert len(list((tmp_path / "adapter").iterdir())) == 2


@reusable
def merge_after_bf16(strategy, is_sharded_early, folder):
    options = {"strategy": strategy, "precision": "bf16"}
    with fastnlp_ds.sharded_init(None, options) if is_sharded_early else contextlib.nullcontext():
        model = tiny.seeded(lambda: tiny.lora(base=lambda: opened(folder / "base")))
    trainer = tiny.trainer_for(lm.CausalLM(model), tiny.rows(8), options)
    trainer.run()
    with trainer.driver.weights(write=True), torch.no_grad():
        model.get_base_model().model.norm.weight.fill_(2)
    trainer.driver.save_pretrained(folder / "adapter")
    trainer.driver.save_pretrained(folder / "merged", merge=True)
    trainer.save_checkpoint(folder / "checkpoint")


@pytest.mark.parametrize(("strategy", "is_sharded_early"), [(STAGE_2, False), (STAGE_3, False), (STAGE_3, True)])
@pytest.mark.slow
def test_a_merge_after_bf16_starts_from_the_unrounded_base_as_it_was_edited(
    ranks, tmp_path, strategy, is_sharded_early
):
    (base := tiny.seeded(tiny.tied)).save_pretrained(tmp_path / "base")
    ranks.run(2, merge_after_bf16, strategy, is_sharded_early, tmp_path)
    tiny.scaled().save_pretrained(tmp_path / "base")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported"), "--merge"]) == 0
    base.model.norm.weight.data.fill_(2)
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    for name in ("merged", "exported"):
        torch.testing.assert_close(opened(tmp_path / name).state_dict(), expected, atol=1e-7, rtol=0)


@reusable
def save_as_the_script_left_it(folder):
    model = tiny.seeded(tiny.lora)
    for name in ("merged", "scaled"):
        model.add_adapter(name, peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("scaled")
    model.get_base_model().model.layers[0].self_attn.q_proj.set_scale("scaled", 0.5)
    model.get_base_model().model.layers[1].self_attn.q_proj.merge(adapter_names=["merged"])
    trainer = tiny.trainer_for(lm.DPO(model), tiny.rows(4, pairs=True), {"strategy": STAGE_2})
    trainer.save_checkpoint(folder)
    trainer.driver.close()
    return logits_of(model.cpu())


@pytest.mark.slow
def test_an_export_merges_what_the_model_applied(ranks, tmp_path):
    expected = ranks.run(2, save_as_the_script_left_it, tmp_path / "checkpoint")[0]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), "--merge"]) == 0
    torch.testing.assert_close(logits_of(opened(tmp_path / "out")), expected)


@reusable
def save_for_a_server(folder):
    model = tiny.seeded(tiny.experts)
    model._keep_in_fp32_modules_strict = ["input_layernorm"]
    model.model.layers[0].mlp.experts.down_proj.data[0] = 1e5
    driver = tiny.trainer_for(lm.CausalLM(model), tiny.rows(4), {"strategy": STAGE_3}).driver
    with pytest.raises(CheckpointError, match="experts.0.w2.weight has values too large for fp16"):
        driver.save_pretrained(folder / "failed", dtype="fp16", tokenizer=tiny.tokenizer())
    with pytest.raises(TypeError, match="tokenizer must be"):
        driver.save_pretrained(folder / "failed", tokenizer="gpt2")
    with pytest.raises(ValueError, match="dtype must be"):
        driver.save_pretrained(folder / "failed", dtype=torch.int8)
    driver.save_pretrained(folder / "plain", tokenizer=tiny.tokenizer())
    driver.save_pretrained(folder / "plain", tokenizer=tiny.tokenizer(None))
    if driver.is_global_zero():
        (tokenizer := tiny.tokenizer()).add_special_tokens({"additional_special_tokens": ["<think>"]})
        driver.save_pretrained(folder / "chat", dtype=torch.bfloat16, tokenizer=tokenizer)
    driver.barrier()


def test_one_call_writes_the_type_and_the_tokenizer_that_are_asked_for(ranks, tmp_path):
    ranks.run(2, save_for_a_server, tmp_path)
    assert not list((tmp_path / "failed").iterdir())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat")
    assert tokenizer.chat_template == tiny.CHATML and "<think>" in tokenizer.all_special_tokens
    settings = json.loads((tmp_path / "chat" / "tokenizer_config.json").read_text())  # as Transformers 4 needs them
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "plain").chat_template is None
    assert opened(tmp_path / "chat").dtype == torch.bfloat16
    wide = load_file(tmp_path / "plain" / "model.safetensors")
    expected = {key: tensor if "input_layernorm" in key else tensor.bfloat16() for key, tensor in wide.items()}
    torch.testing.assert_close(load_file(tmp_path / "chat" / "model.safetensors"), expected, atol=0, rtol=0)


def load_what_is_another_function(folder):
    def trainer_of(build, wrapper=lm.CausalLM, seed=0):
        return tiny.trainer_for(wrapper(tiny.seeded(build, seed)), tiny.rows(4, pairs=wrapper is lm.DPO), {})

    for saved, merge, loader, problem in [
        (lambda: tiny.lora(init_lora_weights="pissa"), False, tiny.lora, "another init_lora_weights"),
        (on_tokens, False, lambda: tiny.lora(trainable_token_indices=[1, 2, 3]), "another trainable_token_indices"),
        (tiny.lora_on_head, True, tiny.tied, "different values for .*lm_head"),
    ]:
        trainer_of(saved).driver.save_pretrained(folder / problem[-5:], merge)
        with pytest.raises(CheckpointError, match=problem):
            trainer_of(loader).load_model(folder / problem[-5:])
    first, second = (trainer_of(tiny.lora, lm.DPO, seed) for seed in range(2))
    with pytest.raises(TypeError, match="Name dtype= and tokenizer="):
        first.driver.save_pretrained(folder, tiny.tokenizer())
    first.save_model(folder / "small", trainable_only=True)
    second.load_model(folder / "small")
    toy.assert_close(toy.weights_of(second.model.reference), toy.weights_of(first.model.reference), 0)


@pytest.mark.slow
def test_a_load_gives_the_saved_function_or_is_refused(ranks, tmp_path):
    ranks.run(2, load_what_is_another_function, tmp_path)


def save_t5(folder):
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, tie_word_embeddings=False)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.ones(9, 8))
    model.all_tied_weights_keys.pop("lm_head.weight")  # as loading a file with both leaves it
    tiny.trainer_for(tiny.Plain(model), tiny.rows(4), {}).driver.save_pretrained(folder)


@pytest.mark.slow
def test_a_t5_with_a_head_of_its_own_says_so_for_transformers_4(ranks, tmp_path):
    ranks.run(2, save_t5, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False


def save_on_a_changed_base(folder, is_changed):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    base = tiny.lora(base=lambda: model).merge_and_unload() if is_changed else model
    options = {"strategy": STAGE_3, "precision": "bf16"}
    tiny.trainer_for(lm.CausalLM(tiny.lora(base=lambda: base)), tiny.rows(4), options).driver.save_pretrained(
        folder / "new"
    )


@pytest.mark.slow
def test_an_adapter_whose_base_is_not_in_the_files_that_it_names_is_told_to_merge(ranks, tmp_path):
    tiny.tied().save_pretrained(tmp_path / "base")
    for is_changed in (False, True):
        ranks.run(2, save_on_a_changed_base, tmp_path, is_changed)
        assert ("Save with merge=True" in " ".join(ranks.outputs[0].split())) == is_changed
