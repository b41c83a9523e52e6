"""What TRL learns from the files of a `chat` or `dpo` run of `fastnlp-ds train`.

python -m benchmarks.trl_quality --train train.jsonl --test test.jsonl --lr 1e-4 [--lora 16] [--batch-size 8]

It needs `pip install trl`. Records have `prompt`, and `completion` or `chosen` and `rejected`, as lists of messages.
TRL tokenizes them itself. The perplexity is measured as in that run. For pairs, both DPO losses are then computed
on one of TRL's batches.
"""

import tempfile

import fastnlp_ds  # noqa: F401  isort: skip
import datasets
import peft
import torch
import transformers
import trl

from benchmarks.turns import parser_for
from fastnlp_ds import lm
from fastnlp_ds.devices import accelerator
from tests.support.pool import Pool


def on_device(batch, model):
    return transformers.BatchEncoding(batch).to(model.device)


@torch.no_grad()
def perplexity(model, rows):
    metric, wrapper = lm.Perplexity(aggregate_when_get_metric=False), lm.CausalLM(model).eval()
    for row in rows:
        outputs = wrapper.evaluate_step(**on_device(lm.pack([row]), model))
        metric.update(outputs["log_likelihood"], outputs["num_labels"])
    return metric.get_metric()["perplexity"]


@torch.no_grad()
def both_losses(trainer):
    model, batch = trainer.model.eval(), trainer.data_collator(list(trainer.train_dataset.select(range(2))))
    sides = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    sides["labels"] = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
    pairs = {name: each[:2] for name, each in sides.items()} | {f"rejected_{n}": v[2:] for n, v in sides.items()}
    ours = lm.DPO(model, trainer.ref_model).evaluate_step(**on_device(pairs, model))["loss"]
    return ours.item(), trainer.compute_loss(model, dict(on_device(batch, model))).item()


def train(args):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    records, found = datasets.Dataset.from_json(args.train), accelerator.detect()
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if "chosen" in records[0] else (trl.SFTTrainer, trl.SFTConfig)
    settings = {"per_device_train_batch_size": args.batch_size, "num_train_epochs": args.epochs}
    settings |= {"learning_rate": args.lr, "warmup_steps": 0.1, "bf16": False, "gradient_checkpointing": False}
    settings |= {"use_cpu": found.on_cpu, "ddp_backend": found.backend, "save_strategy": "no", "report_to": "none"}
    adapter = args.lora and peft.LoraConfig(
        r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"train_dataset": records, "processing_class": tokenizer, "peft_config": adapter}
        trainer = kind(model, args=config(folder, **settings), **arguments)
        trainer.train()
    line = f"held-out perplexity: {perplexity(trainer.model, lm.ChatDataset(args.test, tokenizer)):.3f} after"
    if kind is trl.DPOTrainer:
        line += "\nDPO's loss on one batch: ours {:.6f}, TRL's {:.6f}".format(*both_losses(trainer))
    return line


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--lora", type=int)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()
    print(Pool().run(args.ranks, train, args, timeout=24 * 3600)[0])


if __name__ == "__main__":
    from benchmarks.trl_quality import main as importable_main  # the ranks import their functions by name

    importable_main()
