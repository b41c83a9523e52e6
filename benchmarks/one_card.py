"""Fine-tuning on one card in bf16: `fastnlp_ds.lm` beside Transformers' Trainer, on a Llama built from a config.

python -m benchmarks.one_card [--peak-tflops 989] [--encoder]

It needs no network. The model has 1.1B parameters, and both contenders are on the card at once, which takes about 60
GB. Without a card a tiny one is used, which only shows that the benchmark runs.

With --encoder it is a BERT of the base size that classifies padded rows of unequal lengths. Both contenders then keep
fp32 weights and compute under autocast, and ours has its default strategy.
"""

import argparse
import random

import fastnlp_ds  # noqa: F401  isort: skip
import fastNLP
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks import encoders, finetuners
from benchmarks.encoder_tasks import padded
from benchmarks.turns import hardware, race, sized
from fastnlp_ds.devices import accelerator
from tests.support.pool import Pool

PEAK_TFLOPS = {  # dense bf16, from NVIDIA's data sheets. The first name that a card's holds counts
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    **dict.fromkeys(["H100", "H200", "H800"], 989),
    **dict.fromkeys(["A100", "A800"], 312),
}


def llama():
    width, layers, vocabulary = sized((128, 2, 1000), (2048, 22, 32_000))
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 512, 1),
        use_cache=False,
    )


def bert():
    width, layers, vocabulary = sized((64, 2, 1000), (768, 12, 30_522))
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    return transformers.BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)


def _classifier(turn, config):
    with turn.device:
        return transformers.BertForSequenceClassification(config)


def our_encoder(turn, args, rows):
    class Tick(fastNLP.Callback):
        def on_train_epoch_begin(self, trainer):
            turn.tick()

    model = encoders.Model(_classifier(turn, args.model))
    fastNLP.Trainer(
        model,
        DataLoader(rows, args.batch_size, shuffle=True, collate_fn=padded),
        finetuners.adamw(model),
        driver="torch",
        deepspeed_kwargs={"precision": "bf16-mixed"},
        n_epochs=finetuners.EPOCHS,
        callbacks=[Tick(), fastNLP.TorchGradClipCallback(1.0)],
        progress_bar=None,
    ).run()


def trainers_encoder(turn, args, rows):
    class Tick(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            turn.tick()

    given = {"train_dataset": rows, "data_collator": padded, "callbacks": [Tick()]}
    settings = {"per_device_train_batch_size": args.batch_size, "bf16": True}
    model = _classifier(turn, args.model)
    finetuners.train(turn, transformers.Trainer, transformers.TrainingArguments, model, given, **settings)


def encoder_flops(config, rows):
    """Of forward and backward through the layers, with no padding."""
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(config)
    body = sum(p.numel() for p in model.bert.encoder.parameters())
    attention = 2 * config.num_hidden_layers * config.hidden_size
    lengths = [len(row["input_ids"]) for row in rows]
    return sum(6 * (body * n + attention * n * n) for n in lengths), model.num_parameters()


def drawn_rows(config, count, longest):
    """Random tokens, from an eighth of `longest` up, with the loss on each row's second half. They share no prefix."""
    chance, rows = random.Random(0), []
    for _ in range(count):
        ids = chance.choices(range(1, config.vocab_size), k=chance.randint(longest // 8, longest))
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]})
    return rows


def needed_flops(config, rows):
    """Of forward and backward: no padding, no recomputation, causal attention, and the head on the labels alone."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    body, head = sum(p.numel() for p in model.model.layers.parameters()), model.lm_head.weight.numel()
    attention = config.num_hidden_layers * config.hidden_size
    counts = [(len(row["input_ids"]), sum(label != -100 for label in row["labels"])) for row in rows]
    return sum(6 * (body * n + head * labels + attention * n * n) for n, labels in counts), model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peak-tflops", type=float, help="the card's, in dense bf16. Some are known by name")
    parser.add_argument("--encoder", action="store_true", help="a BERT in place of the Llama")
    parser.add_argument("--batch-size", type=int, help="(default: 8, or 64 for the encoder on a card)")
    parser.add_argument("--max-length", type=int, help="(default: on a card 1024, or 512 for the encoder)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(lora=False, precision="bf16", strategy="deepspeed_stage_1")
    args = parser.parse_args()
    args.model = bert() if args.encoder else llama()
    args.batch_size = args.batch_size or sized(8, 64 if args.encoder else 8)
    args.max_length = args.max_length or sized(64, 512 if args.encoder else 1024)
    card = accelerator.detect().describe(0)
    peak = args.peak_tflops or next((value for name, value in PEAK_TFLOPS.items() if name in card), None)
    rows = drawn_rows(args.model, 8 * args.batch_size, args.max_length)
    if args.encoder:
        rows = [row | {"labels": row["input_ids"][0] % 2} for row in rows]
        flops, numel = encoder_flops(args.model, rows)
        both = {"fastnlp_ds": (our_encoder, args, rows), "Transformers' Trainer": (trainers_encoder, args, rows)}
    else:
        flops, numel = needed_flops(args.model, rows)
        both = {
            "fastnlp_ds.lm": (finetuners.ours, args, rows),
            "Transformers' Trainer": (finetuners.transformers_trainer, args, rows, "random"),
        }
    tokens = sum(len(row["input_ids"]) for row in rows)
    print(f"{hardware(1)}; {numel / 1e6:,.1f}M parameters, {tokens} tokens in 8 steps\n", flush=True)
    warm_rounds = 3 if args.encoder else 1  # a loss has trials at steps 1, 2, 4 and so on
    results = race(Pool(), both, ranks=1, rounds=args.rounds, steps_per_turn=1, warm_rounds=warm_rounds)
    print("| | Tokens a second | Over the Trainer's | Peak, MiB | TFLOPS | Of the card's peak |\n" + "| --- " * 6 + "|")
    for name, result in results.items():
        tflops, ratio = flops / result.median / 1e12, results["Transformers' Trainer"].versus(result)
        share = f"{tflops / peak:.1%}" if peak else "give --peak-tflops"
        cells = name, f"{tokens / result.median:.0f}", ratio, f"{result.peak_bytes / 2**20:.0f}", f"{tflops:.3g}", share
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    from benchmarks.one_card import main as importable_main  # the ranks import their functions by name

    importable_main()
