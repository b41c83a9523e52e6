"""Transformers models, and LoRA through peft."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import tokenizers
import torch
import transformers
from fastNLP import Evaluator, TransformersAccuracy
from torch.utils.data import DataLoader

from fastnlp_ds import estimate_memory
from fastnlp_ds.commands.cli import main
from fastnlp_ds.training.loss.stated_weights import transformers_weight
from tests.support import reference, toy
from tests.support.hf import as_tokens, bert, gpt2, lora
from tests.support.pool import reusable
from tests.support.toy import OFFLOAD_3, STAGE_0, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job


class Recording:
    def __init__(self):
        self.batches = []

    def __call__(self, batch):
        self.batches.append(batch["index"].tolist())
        return as_tokens(batch)


@reusable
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
@pytest.mark.core(("strategy", "model"), [(STAGE_2, gpt2), (STAGE_3, bert)])
@pytest.mark.repeats("bert-deepspeed_stage_3_offload")
def test_transformers_models_train_as_in_pytorch(ranks, tmp_path, strategy, model):
    job = Job(strategy=strategy, model=model, n_epochs=1, trainer={"accumulation_steps": 2})
    results = ranks.run(2, train, job, tmp_path)
    plain = job.new_model().train()
    toy.assert_like_plain(results, job, model=plain, loss=lambda model, batch: model(**as_tokens(batch)).loss)
    batch = as_tokens(toy.collate(toy.samples(5), range(5)))
    accuracy = (plain(**batch).logits.argmax(-1) == batch["labels"]).float().mean().item()
    assert results[0][2] == pytest.approx(accuracy, abs=1e-6)


@pytest.mark.parametrize(("model", "dtype"), [(gpt2, torch.float32), (bert, torch.bfloat16)])
@pytest.mark.slow
@pytest.mark.repeats("gpt2-dtype0")
def test_from_pretrained_loads_an_export(ranks, tmp_path, model, dtype):
    weights = ranks.run(3, train, Job(strategy=STAGE_3, model=model, n_epochs=1), tmp_path)[0][0]
    flags = ["--dtype", "bf16"] if dtype == torch.bfloat16 else []
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), *flags]) == 0
    loaded, report = type(model()).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == dtype
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    toy.assert_close(toy.weights_of(loaded), {name: w.to(dtype).float() for name, w in weights.items()}, 0)


@reusable
def load_adapters(job, folder):
    trainer = job.new_trainer()
    trainer.load_model(folder / "trainable")
    return toy.weights_of(trainer.model)


@pytest.mark.slow
def test_lora_saves_and_loads_its_trainable_parameters_alone(ranks, tmp_path):
    weights = ranks.run(2, train, Job(strategy=STAGE_3, model=lora, n_epochs=1), tmp_path)[0][0]
    saved = torch.load(tmp_path / "trainable" / "fastnlp_model.pkl.tar")
    assert set(saved) == {name for name in weights if "lora_" in name}
    toy.assert_close(ranks.run(2, load_adapters, Job(strategy=STAGE_2, model=lora), tmp_path)[0], weights, 0)


def t5():
    sizes = {"vocab_size": 23, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def collated(samples, batch_size):
    """Texts of unequal length, with their first tokens masked, as BatchEncodings."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(23)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    texts = [(sample["words"].tolist() * 2)[: 3 + sample["index"] * 3 % 5] for sample in samples]
    rows = [{"input_ids": ids, "labels": [-100] * (at % 3) + ids[at % 3 :]} for at, ids in enumerate(texts)]
    return DataLoader(rows, batch_size, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))


@reusable
def fine_tune(job):
    trainer = job.new_trainer(evaluate_dataloaders=job.loader(toy.samples(5)), metrics={"a": TransformersAccuracy()})
    trainer.run()
    rows = trainer.driver.predict(job.loader(toy.samples(3)))
    assert [row["logits"].shape for row in rows] == [(6, 23), (6, 23), (4, 23)]
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize(("strategy", "model"), [(STAGES[0], bert), (STAGES[1], t5), (STAGE_2, gpt2), (STAGE_3, lora)])
@pytest.mark.core("model", [t5])
def test_a_language_model_is_weighed_by_its_labels_unasked(ranks, strategy, model):
    loader = partial(collated, batch_size=2)
    job = Job(strategy=strategy, model=model, loader=loader, n_epochs=1, trainer={"accumulation_steps": 2})
    plain = job.new_model()
    batches = DataLoader([dict(batch) for batch in collated(toy.samples(24), 8)], None)
    reference.run(plain, job.optimizer(plain), batches, [], n_epochs=1)
    toy.assert_close(ranks.run(2, fine_tune, job)[0], toy.weights_of(plain))
    assert "loss_weight" not in ranks.outputs[0]


class Loud(torch.nn.Module):
    """A T5 whose `wo` gives values that fp16 cannot hold, as those of the real ones nearly do."""

    def __init__(self, kind, rows=None):
        super().__init__()
        self.t5 = t5()
        self.t5.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
        if kind == "loaded in fp16":
            for name, parameter in self.t5.named_parameters():
                parameter.data = parameter.data if ".wo." in name else parameter.data.half()
        elif kind != "whole":
            config = peft.LoraConfig(target_modules=[kind], lora_alpha=32, init_lora_weights=False)
            self.t5 = peft.get_peft_model(self.t5, config)

    def train_step(self, words):
        return {"loss": self.t5(words, labels=words).loss}

    def evaluate_step(self, words):
        return {"logits": self.t5(words, labels=words).logits}


def without_decay(model):
    return torch.optim.SGD(model.parameters(), 0.03)


@reusable
def train_loudly(job):
    trainer = job.new_trainer(recorder := toy.Recorder())
    trainer.run()
    logits = torch.stack([row["logits"].cpu() for row in trainer.driver.predict(toy.in_order(toy.samples(3)))])
    assert trainer.driver.runtime.zero.loss_scale == 256
    trainer.driver.close()
    return toy.weights_of(trainer.model), recorder.batches, logits


@pytest.mark.parametrize("kind", ["whole", "loaded in fp16", "q", "wo"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "kind"), [(STAGE_2, "whole"), (OFFLOAD_3, "q")])
@pytest.mark.keep(("strategy", "kind"), [(STAGE_0, "whole"), (STAGE_2, "wo"), (OFFLOAD_3, "whole")])
def test_the_modules_that_transformers_keeps_in_fp32_stay_so(ranks, strategy, kind):
    """`q` and `wo` name the layers that get LoRA. With the latter, all that is trained is in fp32."""
    options = {"precision": "fp16", "config": {"fp16": {"initial_scale_power": 8}}}
    settings = {"optimizer": without_decay, "n_epochs": 1, "num_samples": 8}
    job = Job(strategy=strategy, model=Loud, model_kwargs={"kind": kind}, options=options, **settings)
    results = ranks.run(2, train_loudly, job)
    toy.assert_like_script(results, replace(job, model=lambda **kwargs: Loud(**kwargs).float()), 1e-3)
    model = job.new_model().float()
    model.load_state_dict(results[0][0], strict=False)
    toy.assert_close(results[0][2], model.evaluate_step(toy.collate(toy.samples(3), range(3))["words"])["logits"], 2e-2)


def test_the_estimate_counts_those_modules():
    in_fp16, in_bf16 = (estimate_memory(t5(), precision=name, accelerator="cuda")[STAGE_2] for name in ("fp16", "bf16"))
    assert in_fp16.device_bytes - in_bf16.device_bytes == 2 * (2 * 8 * 8)


class Fused(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, value: value.clone())


def test_a_loss_without_a_cross_entropy_is_weighed_by_labels_only_if_it_is_a_language_models_fused_one():
    batch, language_model = {"labels": torch.tensor([[1, 2, -100], [-100, 3, 4]])}, gpt2()
    tagger, by_sentences = language_model.transformer, torch.ones(2, requires_grad=True).mean()
    assert transformers_weight(language_model, batch, {"loss": 2 * Fused.apply(by_sentences)}) == 3
    assert transformers_weight(language_model, batch, {"loss": by_sentences}) is None
    assert transformers_weight(tagger, batch, {"loss": Fused.apply(by_sentences)}) is None
