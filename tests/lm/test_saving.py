"""`driver.save_pretrained`, and adapters from `fastnlp-ds export`."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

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
