"""Transformers models, and LoRA through peft."""

import peft
import pytest
import torch
import transformers
from fastNLP import Evaluator, TransformersAccuracy
from torch.utils.data import DataLoader

from fastnlp_ds.cli import main
from tests.support import toy
from tests.support.toy import STAGE_2, STAGE_3, STAGES, Job


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=23, n_positions=8, n_embd=12, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(
        vocab_size=23, hidden_size=12, num_hidden_layers=2, num_attention_heads=2, intermediate_size=20
    )
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    model = transformers.BertForMaskedLM(config)
    model.gradient_checkpointing_enable()
    return model


def lora():
    config = peft.LoraConfig(
        r=3, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(gpt2(), config)


def as_tokens(batch):
    return {"input_ids": batch["words"], "labels": batch["words"], "attention_mask": torch.ones_like(batch["words"])}


class Recording:
    def __init__(self):
        self.batches = []

    def __call__(self, batch):
        self.batches.append(batch["index"].tolist())
        return as_tokens(batch)


def train(job, folder):
    recording = Recording()
    trainer = job.new_trainer(train_input_mapping=recording)
    trainer.run()
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.save_model(folder / "trainable", trainable_only=True)
    dev = DataLoader(toy.samples(5), 2)
    scores = Evaluator(trainer.model, dev, {"a": TransformersAccuracy()}, trainer.driver, input_mapping=as_tokens).run()
    return toy.weights_of(trainer.model), recording.batches, scores["acc#a"]


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_3_offload"])
@pytest.mark.parametrize("model", [gpt2, bert, lora])
def test_transformers_models_train_as_in_pytorch(ranks, tmp_path, strategy, model):
    job = Job(strategy=strategy, model=model, n_epochs=1, trainer={"accumulation_steps": 2})
    results = ranks.run(2, train, job, tmp_path)
    reference = job.new_model().train()
    toy.assert_like_plain(results, job, model=reference, loss=lambda model, batch: model(**as_tokens(batch)).loss)
    batch = as_tokens(toy.collate(toy.samples(5), range(5)))
    accuracy = (reference(**batch).logits.argmax(-1) == batch["labels"]).float().mean().item()
    assert results[0][2] == pytest.approx(accuracy, abs=1e-6)


@pytest.mark.parametrize(("model", "dtype"), [(gpt2, torch.float32), (bert, torch.bfloat16)])
def test_from_pretrained_loads_an_export(ranks, tmp_path, model, dtype):
    weights = ranks.run(3, train, Job(strategy=STAGE_3, model=model, n_epochs=1), tmp_path)[0][0]
    flags = ["--dtype", "bf16"] if dtype == torch.bfloat16 else []
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), *flags]) == 0
    loaded, report = type(model()).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == dtype
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    toy.assert_close(toy.weights_of(loaded), {name: w.to(dtype).float() for name, w in weights.items()}, 0)


def load_adapters(job, folder):
    trainer = job.new_trainer()
    trainer.load_model(folder / "trainable")
    return toy.weights_of(trainer.model)


def test_lora_saves_and_loads_its_trainable_parameters_alone(ranks, tmp_path):
    weights = ranks.run(2, train, Job(strategy=STAGE_3, model=lora, n_epochs=1), tmp_path)[0][0]
    saved = torch.load(tmp_path / "trainable" / "fastnlp_model.pkl.tar")
    assert set(saved) == {name for name in weights if "lora_" in name}
    toy.assert_close(ranks.run(2, load_adapters, Job(strategy=STAGE_2, model=lora), tmp_path)[0], weights, 0)
