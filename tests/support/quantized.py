"""Small models that are loaded in 4 bits as a user loads them, and their training on ranks and in one process."""

import tempfile
from dataclasses import dataclass, field

import peft
import torch
import transformers
from safetensors.torch import save_file

from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support import toy
from tests.support.pool import reusable

NUM_ROWS = 12


def llama():
    return tiny._built("llama", hidden_size=32, tie_word_embeddings=True, **tiny._ATTENTION)


def in_4_bits(model, dtype=torch.float32, device_map="cpu", **settings):
    settings = {f"bnb_4bit_{key}": value for key, value in ({"quant_type": "nf4"} | settings).items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)  # the model's own method writes on rank 0 alone
        save_file({key: value.clone() for key, value in model.state_dict().items()}, f"{folder}/model.safetensors")
        return type(model).from_pretrained(folder, quantization_config=config, dtype=dtype, device_map=device_map)


@dataclass(frozen=True)
class Recipe:
    """`settings` are those of `in_4_bits`, and `adapter` those of LoRA."""

    base: object = llama
    settings: dict = field(default_factory=dict)
    adapter: dict = field(default_factory=dict)
    prepared: bool = False
    pairs: bool = False
    seed: int = 0

    def quantized(self):
        return in_4_bits(tiny.seeded(self.base, self.seed), **self.settings)

    def model(self):
        model = self.quantized()
        if self.prepared:
            model = peft.prepare_model_for_kbit_training(model)
        torch.manual_seed(1)
        settings = {
            "r": 2,
            "lora_alpha": 1,
            "target_modules": "all-linear",
            "init_lora_weights": self.pairs,
        } | self.adapter
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    def rows(self):
        return tiny.rows(NUM_ROWS, pairs=self.pairs)

    def trainer(self, options, batch_size=2, **arguments):
        wrapper = (lm.DPO if self.pairs else lm.CausalLM)(self.model())
        return tiny.trainer_for(wrapper, self.rows(), options, batch_size, **arguments)

    def trained_plainly(self, batch_size=4):
        wrapper = tiny.PlainDPO(self.model(), self.quantized()) if self.pairs else tiny.Plain(self.model())
        return tiny.trained_plainly(wrapper, self.rows(), batch_size)


def trained_of(model):
    return {name: p.detach().float().cpu().clone() for name, p in model.named_parameters() if p.requires_grad}


def packed_of(model):
    """The bytes and the scales of the 4-bit weights."""
    state = model.state_dict()
    keys = [key for key in state if "absmax" in key or f"{key}.absmax" in state]
    return {key: (str(state[key].dtype), state[key].cpu().view(-1).view(torch.uint8).tolist()) for key in keys}


def closed(trainer):
    trainer.driver.close()
    return trainer.model.model.cpu()


@reusable
def train(recipe, options, batch_size=2):
    trainer = recipe.trainer(options, batch_size)
    trainer.run()
    model = closed(trainer)
    return trained_of(model), packed_of(model)


def assert_like_plain(results, recipe, share=1e-4, batch_size=4):
    """The adapters have moved as in one process, up to a `share` of their way, and the packed weights not at all."""
    first = recipe.model()
    expected = trained_of(recipe.trained_plainly(batch_size))
    way = max((expected[name] - start).abs().max().item() for name, start in trained_of(first).items())
    assert way > 1e-3
    for trained, packed in results:
        toy.assert_close(trained, expected, share * way)
        assert packed == packed_of(first) != {}
