"""Tiny models and files for each task of a run file."""

import json
import os
import random

import torch
import transformers
import yaml

from fastnlp_ds.commands import cli
from fastnlp_ds.commands.train import data, run_file
from tests.support import hf, lm

WORDS = ["good", "bad", "film", "Paris", "in", "films"]


def save_bert(folder):
    hf.saved_bert(folder)
    config = transformers.AutoConfig.from_pretrained(folder, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    config.save_pretrained(folder)


def save_llama(folder, dtype=torch.float32, **tokenizer_settings):
    torch.manual_seed(0)
    lm.talking(tokenizer := lm.tokenizer(**tokenizer_settings)).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_t5(folder):
    hf.saved_bert(folder)  # for its tokenizer
    sizes = {"vocab_size": 11, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, eos_token_id=3)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def records(task, count=11):
    """They differ in length."""
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))

    def record(first):
        words = first.split()
        return {
            "classification": {"text": first, "label": "yes" if "good" in words else "no"},
            "tagging": {"tokens": words, "tags": ["B-LOC" if word == "Paris" else "O" for word in words]},
            "seq2seq": {"source": first, "target": " ".join(words[:2])},
            "embedding": {"query": first, "positive": text(), "negative": [text()][: len(words) % 2]},
            "chat": {"instruction": first, "output": words[0]},
            "dpo": {"instruction": first, "chosen": "yes", "rejected": text()},
        }[task]

    return [record(text()) for _ in range(count)]


def write_records(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_run(folder, task, **options):
    """A run file beside its model and data. The output is `out`."""
    base = folder / "base"
    if not base.exists():
        {"seq2seq": save_t5, "chat": save_llama, "dpo": save_llama}.get(task, save_bert)(base)
    train = write_records(folder / f"{task}.jsonl", records(task))
    usual = {"task": task, "model": str(base), "train": train, "output": str(folder / "out")}
    (folder / "run.yaml").write_text(yaml.safe_dump(usual | options))
    return folder / "run.yaml"


def loaded(path, *changes):
    """The task and the data of a run file."""
    task, sources = data.open_task(run_file.read(path, changes))
    return task, data.load(task, sources)


def train(path, *changes):
    """On each rank."""
    assert cli.main(["train", str(path), *changes]) == 0


def train_until(step, number, path, *changes):
    """The last rank gets a signal in this step."""
    from fastnlp_ds.commands.train.callbacks import KeepBest

    def signal_at_step(_, trainer, *batch):
        if trainer.global_forward_batches + 1 == step and int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
            os.kill(os.getpid(), number)

    KeepBest.on_train_batch_begin = signal_at_step
    train(path, *changes)
