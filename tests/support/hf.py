"""Tiny Transformers models that train on the toy samples."""

import peft
import torch
import transformers
from torch import nn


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


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 23, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        self.gpt = transformers.GPT2LMHeadModel(config)
        self.head = nn.Linear(8, 3)

    def train_step(self, words, x, target):
        outputs = self.gpt(words, labels=words, output_hidden_states=True)
        return {"loss": outputs.loss + nn.functional.cross_entropy(self.head(outputs.hidden_states[-1][:, 0]), target)}


def saved_bert(folder):
    """Writes a BERT of eleven words with its tokenizer, and returns the folder."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "Paris", "in", "##s"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {word.lower() if word.isalpha() else word: i for i, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder
