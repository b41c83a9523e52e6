"""A folder of ours has the names and layouts that Transformers and peft write, and `load_model` opens theirs."""

import json
import random
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fastnlp_ds import lm
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.checkpoint.models import conversion, model_files
from fastnlp_ds.commands.cli import main
from fastnlp_ds.hf import configs
from tests.support import lm as tiny
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3

RELEASED = Path(__file__).with_name("released")  # by release: what it saved, and the logits of those models
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}
load = transformers.AutoModelForCausalLM.from_pretrained


def causal(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TEXT | settings))


def qwen3_moe(experts=12, **settings):
    """With over ten experts, whose numbers do not sort as text."""
    return causal("qwen3_moe", num_experts=experts, num_experts_per_tok=2, moe_intermediate_size=4, **settings)


def neox():
    return causal("gpt_neox")


def llava():
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TEXT))
    return transformers.LlavaForConditionalGeneration(config)


def marian():
    """Its table of positions is never saved."""
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = {"vocab_size": 9, "pad_token_id": 0, "decoder_start_token_id": 0}
    return transformers.MarianMTModel(transformers.MarianConfig(d_model=4, **sizes, **tokens))


def assert_same_tensors(folder, other, name="model.safetensors"):
    torch.testing.assert_close(load_file(folder / name), load_file(other / name), atol=0, rtol=0)


def driver_of(model, strategy=STAGE_3, wrapper=tiny.Plain):
    return tiny.trainer_for(wrapper(model), tiny.rows(4), {"strategy": strategy})


@reusable
def save_and_load(build, source, folder):
    model = type(build()).from_pretrained(folder / source) if source else tiny.seeded(build)
    weights = toy.weights_of(model)
    trainer = driver_of(model)
    trainer.driver.save_pretrained(folder / "saved")
    trainer.save_model(folder / "saved")  # the same weights, so they may share the folder
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.driver.close()
    for name in ("own", "shards"):
        trainer = driver_of(other := tiny.seeded(build, 1))
        trainer.load_model(folder / name)
        toy.assert_close(toy.weights_of(other), weights, 0)
        trainer.driver.close()


@pytest.mark.parametrize(
    ("build", "source"),
    [
        (qwen3_moe, "own"),
        (qwen3_moe, "unconverted"),
        (tiny.experts, None),
        (neox, None),
        (llava, "own"),
        (marian, None),
    ],
)
@pytest.mark.core(("build", "source"), [(qwen3_moe, "own")])
def test_a_folder_is_as_transformers_writes_it(ranks, tmp_path, build, source):
    model = tiny.seeded(build)
    model.save_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "shards", max_shard_size=9000)
    model.save_pretrained(tmp_path / "unconverted", save_original_format=False)
    assert load_file(tmp_path / "own" / "model.safetensors").keys() != model.state_dict().keys()
    (type(model).from_pretrained(tmp_path / source) if source else model).save_pretrained(tmp_path / "expected")
    ranks.run(2, save_and_load, build, source, tmp_path)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    assert_same_tensors(tmp_path / "saved", tmp_path / "expected")
    assert_same_tensors(tmp_path / "exported", tmp_path / "expected")


@pytest.mark.parametrize("seed", range(3))
def test_a_conversion_is_transformers_own_with_one_group_in_memory_and_can_be_undone(tmp_path, seed):
    draw = random.Random(seed)
    model = qwen3_moe(draw.randint(2, 14), num_hidden_layers=draw.randint(2, 4), decoder_sparse_step=draw.randint(1, 2))
    model.save_pretrained(tmp_path)
    fetched = []

    def lazy_of(tensor):
        def fetch():
            assert sum(storage() is not None for storage in fetched) <= 1
            fetched.append(weakref.ref((copy := tensor.detach().clone()).untyped_storage()))
            return copy

        return Lazy(tensor.dtype, tuple(tensor.shape), fetch)

    tensors = conversion.to_disk(model, model_files.merged_weights(model, lazy_of))
    (tmp_path / "ours").write_bytes(b"".join(map(bytes, model_files.chunks_of("ours", tensors))))
    assert len(fetched) == len(model.state_dict())
    torch.testing.assert_close(written := load_file(tmp_path / "ours"), load_file(tmp_path / "model.safetensors"))
    back = conversion.from_disk(model, {key: Lazy.of(tensor) for key, tensor in written.items()})
    torch.testing.assert_close({key: lazy.fetch() for key, lazy in back.items()}, dict(model.state_dict()))


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 2.0}])
def test_a_config_also_has_the_keys_that_transformers_4_reads(scaling):
    config = qwen3_moe(rope_parameters={"rope_type": "default", "rope_theta": 1e6} | (scaling or {})).config
    content = configs.with_older_keys(config, json.loads(config.to_json_string()))
    assert (content["num_experts"], content["rope_theta"], content.get("rope_scaling")) == (12, 1e6, scaling)
    assert configs.parse(type(config), content).rope_parameters == config.rope_parameters


def test_a_config_has_the_keys_that_gpt_neox_and_phi_3_had():
    factors = {"short_factor": [1.0, 2.0], "long_factor": [3.0, 4.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    found = [neox().config, causal("phi3", rope_parameters=rope, original_max_position_embeddings=8).config]
    first, second = (configs.with_older_keys(each, json.loads(each.to_json_string())) for each in found)
    assert (first["rotary_pct"], first["rotary_emb_base"]) == (0.25, 1e4)
    assert second["rope_scaling"] == {"type": "longrope", **factors}


@reusable
def load_incomplete(folder):
    with pytest.raises(CheckpointError, match="another model.*layers.1.mlp.experts.gate_up_proj"):
        driver_of(qwen3_moe()).load_model(folder)


@pytest.mark.slow
def test_a_folder_that_lacks_an_expert_is_refused(ranks, tmp_path):
    qwen3_moe().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.11.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    ranks.run(2, load_incomplete, tmp_path)


def wrapped_layers(targets, is_wrapped=True):
    """The adapter, if any, comes after the wrappers, so that its config names them."""
    model = tiny.seeded(tiny.experts)
    layers = model.model.layers
    if is_wrapped:
        layers[0] = torch.compile(layers[0], backend="eager")
        layers[1] = checkpoint_wrapper(layers[1])
    if targets is None:
        return model
    if targets == "named":
        targets = [name for name, _ in model.named_modules() if name.endswith("q_proj")]
    ranks = {name: 3 for name, _ in model.named_modules() if name.endswith("q_proj") and ".0." in name}
    config = peft.LoraConfig(r=2, target_modules=targets, rank_pattern=ranks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@reusable
def save_wrapped(targets, folder):
    trainer = driver_of(model := wrapped_layers(targets), STAGE_2)
    trainer.driver.save_pretrained(folder / "saved")
    trainer.driver.save_pretrained(folder / "merged", merge=True)
    trainer.save_checkpoint(folder / "checkpoint")
    weights = toy.weights_of(model)
    with trainer.driver.weights(write=True), torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.zero_()
    trainer.load_model(folder / "own")
    toy.assert_close(toy.weights_of(model), weights, 0)


@pytest.mark.parametrize("targets", [None, "named", ["k_proj", "embed_tokens"]], ids=str)
@pytest.mark.core("targets", ["named"])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_no_name_of_a_wrapper_is_written(ranks, tmp_path, targets):
    plain = wrapped_layers(targets, is_wrapped=False)
    plain.save_pretrained(tmp_path / "own")
    ranks.run(2, save_wrapped, targets, tmp_path)
    for name, flags in (("exported", []), ("joined", ["--merge"])):
        assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / name), *flags]) == 0
    for name in ("saved", "exported") if targets else ():
        assert_same_tensors(tmp_path / name, tmp_path / "own", "adapter_model.safetensors")
        ours, own = (peft.PeftConfig.from_pretrained(tmp_path / each) for each in (name, "own"))
        assert ours == own
    (plain.merge_and_unload() if targets else plain).save_pretrained(tmp_path / "expected")
    assert_same_tensors(tmp_path / "merged", tmp_path / "expected")
    assert_same_tensors(tmp_path / "joined", tmp_path / "expected")


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 9)[None]).logits


@reusable
def load_released(folder, has_adapter):
    model = load(RELEASED / "444f4d4" / "base")
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainer = driver_of(model, wrapper=lm.CausalLM)
    trainer.load_model(folder)
    trainer.driver.close()
    return logits_of(model.cpu())


@pytest.mark.parametrize(
    "name", ["37a83da/experts_exported", "444f4d4/experts_saved", "444f4d4/lora_saved", "444f4d4/lora_exported"]
)
@pytest.mark.slow
def test_a_folder_of_an_earlier_release_loads(ranks, name):
    folder = RELEASED / name
    expected = load_file(folder.with_name("logits.safetensors"))[folder.name.partition("_")[0]]
    torch.testing.assert_close(ranks.run(2, load_released, folder, "lora" in name)[0], expected)


@pytest.mark.parametrize("name", ["37a83da/experts", "444f4d4/experts", "444f4d4/lora"])
def test_a_checkpoint_of_an_earlier_release_is_exported_under_transformers_names(tmp_path, monkeypatch, name):
    folder = RELEASED / name
    monkeypatch.chdir(RELEASED / "444f4d4")  # the adapter names its base by a relative path
    assert main(["export", str(folder), str(tmp_path), "--merge"]) == 0
    assert load_file(tmp_path / "model.safetensors").keys() == load_file("base/model.safetensors").keys()
    expected = load_file(folder.with_name("logits.safetensors"))[folder.name]
    torch.testing.assert_close(logits_of(load(tmp_path)), expected)


def test_an_earlier_checkpoint_is_not_merged_by_the_config_of_another_base(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["export", str(RELEASED / "444f4d4" / "lora"), "out", "--merge"]
    assert main(command) == 1
    assert "there is none at 'base'" in capsys.readouterr().err
    config = shutil.copytree(RELEASED / "444f4d4" / "base", tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 17}))
    assert main(command) == 1
    assert "differs from its config in model.embed_tokens.weight" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
