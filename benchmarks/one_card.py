"""Fine-tuning on one card in bf16: `fastnlp_ds.lm` beside Transformers' Trainer, on a Llama built from a config.

python -m benchmarks.one_card [--peak-tflops 989]

It needs no network. The model has 1.1B parameters, and both contenders are on the card at once, which takes about 60
GB. Without a card a tiny one is used, which only shows that the benchmark runs.
"""

import argparse
import random

import torch
import transformers

from benchmarks import finetuners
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
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=sized(64, 1024))
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(model=llama(), lora=False, precision="bf16", strategy="deepspeed_stage_1")
    args = parser.parse_args()
    card = accelerator.detect().describe(0)
    peak = args.peak_tflops or next((value for name, value in PEAK_TFLOPS.items() if name in card), None)
    rows = drawn_rows(args.model, 8 * args.batch_size, args.max_length)
    tokens, (flops, numel) = sum(len(row["input_ids"]) for row in rows), needed_flops(args.model, rows)
    print(f"{hardware(1)}; {numel / 1e6:,.1f}M parameters, {tokens} tokens in 8 steps\n", flush=True)
    both = {
        "fastnlp_ds.lm": (finetuners.ours, args, rows),
        "Transformers' Trainer": (finetuners.transformers_trainer, args, rows, "random"),
    }
    results = race(Pool(), both, ranks=1, rounds=args.rounds, steps_per_turn=1)
    print("| | Tokens a second | Over the Trainer's | Peak, MiB | TFLOPS | Of the card's peak |\n" + "| --- " * 6 + "|")
    for name, result in results.items():
        tflops, ratio = flops / result.median / 1e12, results["Transformers' Trainer"].versus(result)
        share = f"{tflops / peak:.1%}" if peak else "give --peak-tflops"
        cells = name, f"{tokens / result.median:.0f}", ratio, f"{result.peak_bytes / 2**20:.0f}", f"{tflops:.3g}", share
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
