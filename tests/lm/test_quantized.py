"""QLoRA: models in bitsandbytes' 4 bits train as plain peft trains them in one process, and come out as plain ones."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from fastNLP import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fastnlp_ds
from fastnlp_ds import lm
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.commands.cli import main
from fastnlp_ds.config import adapted, memory
from fastnlp_ds.hf.quantized import layers_of
from fastnlp_ds.zero import packed
from tests.support import lm as tiny
from tests.support import padding, quantized, toy
from tests.support.pool import reusable
from tests.support.quantized import Recipe, assert_like_plain, closed, packed_of, trained_of
from tests.support.toy import NVME, OFFLOAD_3, STAGE_0, STAGE_1, STAGE_2, STAGE_3

bnb = pytest.importorskip("bitsandbytes")

BF16 = torch.bfloat16
DOUBLE = Recipe(settings={"use_double_quant": True, "quant_storage": BF16})
LEAVES = {"classes": ["LlamaMLP"]}  # whose first parameter is a packed one
CASES = {  # the recipe, the options, and the share of its way by which an adapter may differ
    "usual": (replace(DOUBLE, prepared=True), {"strategy": STAGE_3}, 1e-4),
    "default": (Recipe(), {"strategy": STAGE_0}, 1e-4),
    "fp4 pairs": (Recipe(settings={"quant_type": "fp4"}, pairs=True), {"strategy": STAGE_3}, 1e-4),
    "trained biases": (Recipe(tiny.biased, adapter={"bias": "all"}), {"strategy": STAGE_3}, 1e-4),
    "dora": (Recipe(adapter={"use_dora": True}), {"strategy": STAGE_3}, 1e-4),
    "bf16 products": (Recipe(tiny.biased, {"compute_dtype": BF16}), {"strategy": STAGE_3}, 0.02),
    "bf16": (Recipe(settings={"quant_storage": torch.float32}), {"strategy": STAGE_1, "precision": "bf16"}, 0.1),
    "bf16 offload": (DOUBLE, {"strategy": OFFLOAD_3, "precision": "bf16"}, 0.1),
    "chunks": (DOUBLE, {"strategy": STAGE_3, "micro_batch_size": 1}, 1e-4),
    "leaves": (DOUBLE, {"config": {"zero_optimization": {"stage": 3, "leaf_module": LEAVES}}}, 1e-4),
    "nvme": (DOUBLE, {"strategy": NVME}, 1e-4),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["usual"])
@pytest.mark.repeats("bf16 products", "bf16 offload")
def test_an_adapter_is_trained_as_by_plain_peft(ranks, case):
    recipe, options, share = CASES[case]
    assert_like_plain(ranks.run(2, quantized.train, recipe, options), recipe, share)
    assert "its batches are padded" not in ranks.outputs[0]


@pytest.mark.parametrize("pairs", [False, True])
def test_fastnlps_own_driver_trains_the_same_adapter_on_a_cpu_that_would_repack_the_weights(pairs):
    recipe = Recipe(pairs=pairs)
    model = recipe.model()
    for layer in layers_of(model).values():
        layer.support_avx512bf16_for_cpu = True  # simulated, where the CPU lacks it
    tiny.trained_plainly((lm.DPO if pairs else lm.CausalLM)(model), recipe.rows())
    assert_like_plain([(trained_of(model), packed_of(model))], recipe)


def with_quantized_encoder(model):
    encoder = quantized.in_4_bits(model.encoder, use_double_quant=True)
    adapter = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["query", "dense"], init_lora_weights=False)
    model.encoder = peft.get_peft_model(encoder, adapter)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_2")
def test_an_encoder_is_trained_without_its_padding(ranks, strategy):
    script = padding.script_of(padding.of_tags, prepare=with_quantized_encoder, strategy=strategy, num_samples=16)
    padding.assert_unpadded(padding.assert_like_alone(ranks, 2, script))


def train_eagerly(recipe, options):
    """bitsandbytes' plain back end tries to compile itself at each call, which fails slowly on the simulated card."""
    with torch.compiler.set_stance("force_eager"):
        return quantized.train(recipe, options)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_2")
def test_ranks_that_all_loaded_onto_the_first_card_train_on_their_own(npu_ranks, strategy):
    recipe = Recipe(settings={"device_map": "npu:0"})
    assert_like_plain(npu_ranks.run(2, train_eagerly, recipe, {"strategy": strategy}), Recipe())


@reusable
def watch_gathered_weights():
    nothing_ahead = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    options = {"strategy": STAGE_3, "config": {"zero_optimization": nothing_ahead}}
    with fastnlp_ds.sharded_init(deepspeed_kwargs=options):
        model = DOUBLE.model()
    layers = layers_of(model).values()
    gathered = []
    kept = []

    def note(layer, _):
        if torch.is_grad_enabled():
            gathered.append(StorageWeakRef(layer.weight.untyped_storage()))

    class Watcher(Callback):
        def on_before_backward(self, trainer, outputs):
            kept.append(sum(not storage.expired() for storage in gathered))

    trainer = tiny.trainer_for(lm.CausalLM(model), DOUBLE.rows(), options, callbacks=[Watcher()])
    for layer in layers:
        layer.register_forward_pre_hook(note)
    trainer.run()
    assert len(gathered) >= 3 * len(layers)
    assert max(kept) == 0, kept
    shards = [layer.weight.ds_tensor.nbytes for layer in layers]
    assert shards == [layer.in_features * layer.out_features // 4 for layer in layers]
    model = closed(trainer)
    return trained_of(model), packed_of(model)


@pytest.mark.slow
def test_stage_3_keeps_only_a_share_of_the_packed_weights_until_backward(ranks):
    assert_like_plain(ranks.run(2, watch_gathered_weights), DOUBLE)


@reusable
def train_from_own_seeds(strategy):
    return quantized.train(replace(DOUBLE, seed=torch.distributed.get_rank()), {"strategy": strategy})


@pytest.mark.slow
def test_ranks_that_quantised_other_weights_all_get_rank_zeros_with_their_scales(ranks):
    ranks.run(2, quantized.train, DOUBLE, {"strategy": STAGE_2})  # after which the kept ranks have a group
    assert_like_plain(ranks.run(2, train_from_own_seeds, STAGE_2), DOUBLE)


@reusable
def stop_after_a_step(folder):
    class Saver(Callback):
        def on_train_batch_end(self, trainer):
            if trainer.global_forward_batches == 1:
                trainer.save_checkpoint(folder)

    DOUBLE.trainer({"strategy": STAGE_3}, callbacks=[Saver()]).run()


@reusable
def resume(recipe, folder):
    trainer = recipe.trainer({"strategy": STAGE_1}, 4)
    trainer.run(resume_from=folder)
    model = closed(trainer)
    return trained_of(model), packed_of(model)


@pytest.mark.slow
def test_a_run_resumes_on_other_ranks_at_another_stage_with_the_checkpoints_own_scales(ranks, tmp_path):
    ranks.run(2, stop_after_a_step, tmp_path)
    assert_like_plain(ranks.run(1, resume, replace(DOUBLE, seed=5), tmp_path), DOUBLE)


def logits_of(model):
    with torch.no_grad():
        return model.train()(input_ids=tiny.rows(1)[0]["input_ids"][None]).logits


@reusable
def train_and_save(recipe, strategy, folder):
    trainer = recipe.trainer({"strategy": strategy})
    trainer.run()
    trainer.driver.save_pretrained(folder / "adapter")
    trainer.driver.save_pretrained(folder / "merged", merge=True)
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.load_model(folder / "adapter")
    with trainer.driver.weights():
        twin = copy.deepcopy(trainer.model.model)
    expected = logits_of(closed(trainer))
    toy.assert_close(logits_of(twin.cpu()), expected)
    return expected


SAVED = {
    "llama": (DOUBLE, STAGE_3),
    "gpt2": (Recipe(tiny.absolute, adapter={"target_modules": ["c_attn"]}), STAGE_2),
    "dora": (Recipe(tiny.biased, adapter={"use_dora": True}), STAGE_3),
}


@pytest.mark.parametrize("case", SAVED)
@pytest.mark.core("case", ["llama"])
def test_an_adapter_is_saved_exported_and_merged_into_plain_weights(ranks, tmp_path, case):
    recipe, strategy = SAVED[case]
    expected = ranks.run(2, train_and_save, recipe, strategy, tmp_path)[0]
    for name, flags in (("alone", ["--adapter-only"]), ("exported", ["--merge"])):
        assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / name), *flags]) == 0
    for name in ("adapter", "alone"):
        toy.assert_close(logits_of(peft.PeftModel.from_pretrained(recipe.quantized(), tmp_path / name)), expected)
    for name in ("merged", "exported"):
        assert "quantization_config" not in json.loads((tmp_path / name / "config.json").read_text())
        model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        toy.assert_close(logits_of(model), expected, 1e-4)


@reusable
def save_without_lora(folder):
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    other = tiny.trainer_for(lm.CausalLM(peft.get_peft_model(DOUBLE.quantized(), config)), DOUBLE.rows(), {})
    with pytest.raises(CheckpointError, match="only LoRA can be merged"):
        other.driver.save_pretrained(folder / "refused", merge=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "packed", device_map="cpu")
    trainer = tiny.trainer_for(lm.CausalLM(model), DOUBLE.rows(), {"strategy": STAGE_3})
    trainer.run()
    trainer.driver.save_pretrained(folder / "saved")
    trainer.save_checkpoint(folder / "checkpoint")
    return logits_of(closed(trainer))


@pytest.mark.slow
def test_a_model_that_was_stored_in_4_bits_and_has_no_adapter_comes_out_plain(ranks, tmp_path):
    plain = tiny._built("gpt_neox", hidden_size=32, **tiny._ATTENTION)  # whose head has another name on disk
    plain.save_pretrained(tmp_path / "plain")
    names = set(load_file(tmp_path / "plain" / "model.safetensors"))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    stored = type(plain).from_pretrained(tmp_path / "plain", quantization_config=config, device_map="cpu")
    stored.save_pretrained(tmp_path / "packed")
    expected = ranks.run(2, save_without_lora, tmp_path)[0]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    for name in ("saved", "exported"):
        assert set(load_file(tmp_path / name / "model.safetensors")) == names
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert not layers_of(model)
        toy.assert_close(logits_of(model), expected, 1e-4)


@reusable
def meet_refusals():
    spread = DOUBLE.model()
    spread.base_model.model.hf_device_map = {"model.layers.0": 0, "model.layers.1": 1}
    in_8_bits = nn.Sequential(bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False).to("cpu"), nn.Linear(8, 8))
    for model, options, message in (
        (DOUBLE.model(), {"tensor_parallel": 2}, "cannot cut the packed 4-bit weight"),
        (spread, {}, "Leave device_map out"),
        (in_8_bits, {}, "load_in_4bit=True"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny.trainer_for(tiny.Plain(model), DOUBLE.rows(), options)


def test_what_cannot_work_is_refused_with_the_fix(ranks):
    ranks.run(2, meet_refusals)


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([torch.uint8, BF16, torch.float32]),
    st.sampled_from([None, BF16, torch.float32]),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=25)
def test_a_sharded_layer_has_the_values_and_gradients_of_bitsandbytes(rows, columns, storage, dtype, bias, double):
    torch.manual_seed(0)
    layer = bnb.nn.LinearNF4(8 * columns, 8 * rows, bias, dtype, double, storage).to("cpu")
    own = copy.deepcopy(layer)
    packed.replace_forwards(own, shards_weights=True)
    inputs = torch.randn(2, 3, 8 * columns, requires_grad=True)
    found = []
    for each in (own, layer):
        outputs = each(inputs)
        gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *([each.bias] if bias else [])])
        found.append([outputs, *(gradient.float() for gradient in gradients)])
    toy.assert_close(found[0][:2], found[1][:2], 0)
    toy.assert_close(found[0][2:], found[1][2:], (2**-6 if dtype is BF16 else 1e-6) * 12 * outputs.abs().max().item())
    assert not bias or own.bias.dtype == torch.float32


def test_the_estimate_and_the_plan_count_the_packed_size(tmp_path, capsys):
    model = Recipe(settings={"quant_storage": BF16}).model()
    size = memory.measure(model)
    assert size.weight_bytes(4) == sum(parameter.nbytes for parameter in model.parameters())
    model.config.save_pretrained(tmp_path)
    planned = adapted.planned_size(tmp_path, 1, 2, quantize=False)
    assert (planned.numel, planned.trained_numel, planned.packed_numel) == (size.numel, 1568, size.packed_numel)
    assert planned.scale_bytes == sum(layer.weight.quant_state.absmax.nbytes for layer in layers_of(model).values())
    assert main(["plan", str(tmp_path)]) == 1
    assert "--lora 16" in capsys.readouterr().err
    for flags, strategy in ((["--quantize"], STAGE_0), ([], OFFLOAD_3)):
        assert main(["plan", "7B", "--precision", "bf16", "--memory", "12", "--lora", "16", *flags]) == 0
        assert f"would choose {strategy!r}" in capsys.readouterr().out
