"""The models of `fastNLP.transformers`, which is a copy of an old Transformers."""

from functools import partial

import pytest
import torch
from fastNLP import Callback
from fastNLP.transformers import torch as library
from torch import nn

from fastnlp_ds.commands.cli import main
from fastnlp_ds.training.loss.stated_weights import transformers_weight
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job

BERT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 8}
BART = {"d_model": 8, "dropout": 0.0, "max_position_embeddings": 8}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
GPT2 = {"n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
KINDS = {
    "BertForMaskedLM": BERT,
    "RobertaForMaskedLM": BERT,
    "GPT2LMHeadModel": GPT2,
    "BartForConditionalGeneration": BART,
    "CPTForConditionalGeneration": BART,
}


def built(name):
    kind = getattr(library, name)
    return kind(kind.config_class(vocab_size=23, **KINDS[name]))


def as_tokens(batch):
    words = batch["words"]
    has_label = torch.arange(4, device=words.device) > batch["index"][:, None] % 3
    return {"input_ids": words, "labels": words.where(has_label, -100)}


class Wrapped(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.inner = built(name)

    def train_step(self, index, words):
        return self.inner(**as_tokens({"index": index, "words": words}))


class SavesItself(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer):
        if trainer.driver.global_rank == 0:
            trainer.model.inner.save_pretrained(self.folder)


@reusable
def train_and_save(job, folder):
    trainer = job.new_trainer(recorder := toy.Recorder(), SavesItself(folder / "in a callback"))
    trainer.run()
    trainer.driver.save_pretrained(folder / "by the driver")
    trainer.save_checkpoint(folder / "checkpoint")
    if trainer.driver.global_rank == 0:
        with trainer.driver.weights():
            trainer.model.inner.save_pretrained(folder / "afterwards")
    trainer.driver.barrier()
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize(
    ("name", "strategy"), list(zip(KINDS, [STAGE_3, STAGE_0, STAGE_2, STAGE_2, STAGE_1], strict=True))
)
@pytest.mark.core("name", ["GPT2LMHeadModel"])
def test_they_train_as_in_one_process_and_open_all_that_is_saved(ranks, tmp_path, name, strategy):
    options = {"activation_checkpointing": True}
    job = Job(strategy=strategy, model=partial(Wrapped, name), options=options, n_epochs=1, num_samples=8)
    results = ranks.run(2, train_and_save, job, tmp_path)
    toy.assert_like_script(results, job)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    expected = {key.removeprefix("inner."): weight for key, weight in results[0][0].items()}
    for folder in ("in a callback", "by the driver", "afterwards", "exported"):
        loaded, report = getattr(library, name).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        toy.assert_close(toy.weights_of(loaded), expected, 0)


@reusable
def save_a_bare_model(folder):
    job = Job(model=partial(built, "GPT2LMHeadModel"), options={"precision": "bf16"}, n_epochs=1, num_samples=4)
    with pytest.raises(ValueError, match="sequence_parallel needs a Transformers model"):
        Job(model=job.model, options={"sequence_parallel": 2}).new_trainer()
    trainer = job.new_trainer(train_input_mapping=as_tokens)
    trainer.driver.save_pretrained(folder / "saved")
    trainer.run()
    trainer.load_model(folder / "saved")
    trainer.save_checkpoint(folder / "checkpoint")
    return toy.weights_of(job.new_model())


@pytest.mark.slow
def test_a_bare_model_is_saved_loaded_and_exported_in_16_bits(ranks, tmp_path):
    first = ranks.run(2, save_a_bare_model, tmp_path)[0]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), "--dtype", "bf16"]) == 0
    loaded = library.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert loaded.config.torch_dtype == torch.bfloat16
    toy.assert_close(toy.weights_of(loaded), {name: weight.bfloat16().float() for name, weight in first.items()}, 0)
    state = torch.load(tmp_path / "saved/pytorch_model.bin", mmap=True)
    assert state["lm_head.weight"].is_set_to(state["transformer.wte.weight"])


def test_outside_the_loop_their_loss_weighs_its_labels():
    model, batch = built("GPT2LMHeadModel"), as_tokens(toy.collate(toy.samples(3), range(3)))
    assert transformers_weight(model, batch, model(**batch)) == 3 + 2 + 1
