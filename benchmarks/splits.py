"""Sequence parallelism, tensor parallelism and compilation, on a Llama with random weights and tokens.

python -m benchmarks.splits length [--cap 1024]   the longest sequence that trains in so many MiB a rank
python -m benchmarks.splits tensor                a rank's memory and step beside stages 2 and 3, at one global batch
python -m benchmarks.splits compile               the step with and without, and the time to the end of the first

All train in fp32 with the fused AdamW. For `length`, malloc returns each large block, as a card's allocator counts.
"""

import math
import os
import tempfile
import time

import fastnlp_ds  # noqa: F401  isort: skip
import fastNLP
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.turns import hardware, parser_for, race, sized
from fastnlp_ds import lm
from fastnlp_ds.devices import accelerator
from tests.support.pool import Pool

WARM_UP = 64  # tokens of a first step, after which the optimizer has its state


def llama(args):
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 11 // 4, "num_hidden_layers": args.layers}
    heads = {"num_attention_heads": args.width // 64, "num_key_value_heads": args.width // 128}
    config = transformers.LlamaConfig(vocab_size=args.vocabulary, tie_word_embeddings=True, **sizes, **heads)
    torch.manual_seed(0)
    config.use_cache = False
    return transformers.LlamaForCausalLM(config)


def rows_of(args, lengths):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(args.vocabulary, (length,), generator=generator) for length in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in drawn]


def ranks_per_batch(options):
    return options.get("sequence_parallel", 1) * options.get("tensor_parallel", 1)


def train(args, options, rows, batch_size, callbacks=()):
    model = lm.CausalLM(llama(args))
    loader, optimizer = DataLoader(rows, batch_size, collate_fn=lm.pack), torch.optim.AdamW(model.parameters(), 1e-4)
    arguments = {"driver": "torch", "n_epochs": 1, "progress_bar": None, "callbacks": list(callbacks)}
    fastNLP.Trainer(model, loader, optimizer, deepspeed_kwargs=options, **arguments).run()


def ours(args, length, options):
    replicas = args.ranks // ranks_per_batch(options)
    train(args, options, rows_of(args, [WARM_UP] * replicas + [length] * replicas), 1)


def transformers_trainer(args, length, settings):
    found, rows = accelerator.detect(), rows_of(args, [WARM_UP] * args.ranks + [length] * args.ranks)
    usual = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    usual |= {"optim": "adamw_torch_fused", "use_cpu": found.on_cpu, "ddp_backend": found.backend}
    usual |= {"ddp_find_unused_parameters": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            llama(args), transformers.TrainingArguments(folder, **usual | settings), None, rows
        )
        if trainer.accelerator.ddp_handler:
            trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
        trainer.train()


def peak_of(function, *arguments):
    found = accelerator.detect()
    found.activate(found.device(int(os.environ["RANK"])), 1800)
    before = found.peak_bytes()
    function(*arguments)
    return (found.peak_bytes() - before) / 2**20


def longest(pool, args, function, settings):
    """The longest length that was run and fitted, with its peak. Each trial is where the last two point to."""
    peaks, length = {}, 256
    while len(peaks) < 9:
        peaks[length] = max(pool.run(args.ranks, peak_of, function, args, length, settings, timeout=3600))
        low = max((each for each in peaks if peaks[each] <= args.cap), default=0)
        high = min((each for each in peaks if peaks[each] > args.cap), default=math.inf)
        first, last = (low, high) if low and high < math.inf else [0, *peaks][-2:]
        slope = (peaks[last] - peaks.get(first, 0)) / (last - first)
        length = min(last + (args.cap - peaks[last]) / max(slope, 1e-9), 4 * last) if first else 4 * last
        length = int(min(length, high * 0.99)) // 16 * 16
        if not low or length <= low * 1.01:
            break
    return low, peaks.get(low, math.nan)


def lengths(args):
    split, recomputed = {"sequence_parallel": args.ranks}, {"activation_checkpointing": True}
    contenders = {
        "stage 2": (ours, {}),
        "with `sequence_parallel`": (ours, split),
        "with `activation_checkpointing`": (ours, recomputed),
        "with both, and so a tiled MLP": (ours, split | recomputed),
        "Transformers' Trainer": (transformers_trainer, {}),
        "the same with `gradient_checkpointing`": (transformers_trainer, {"gradient_checkpointing": True}),
    }
    pool, base = Pool({"MALLOC_MMAP_THRESHOLD_": "65536"}), None
    print("| | Tokens | Ratio | Peak, MiB |\n" + "| --- " * 4 + "|")
    for name, contender in contenders.items():
        length, peak = longest(pool, args, *contender)
        base = base or length
        print(f"| {name} | {length:,} | {length / base:.2f} | {peak:.0f} |", flush=True)


def stepping(turn, args, options):
    """Every step has rows of other lengths, and all contenders have the same."""
    began = time.perf_counter()

    class Tick(fastNLP.Callback):
        def on_train_batch_end(self, trainer):
            turn.value = turn.value or time.perf_counter() - began
            turn.tick()

    rows = rows_of(args, [args.tokens - step % 16 for step in range(200) for _ in range(args.ranks)])
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = args.cache or cache
        train(args, options, rows, ranks_per_batch(options), [Tick()])


def steps(args, contenders):
    calls = {name: (stepping, args, options) for name, options in contenders.items()}
    results = race(Pool(), calls, ranks=args.ranks, rounds=args.rounds)
    print("| | Step, s | Ratio | Peak, MiB | To the first step's end, s |\n" + "| --- " * 5 + "|")
    for name, result in results.items():
        ratio, peak = result.versus(next(iter(results.values()))), result.peak_bytes / 2**20
        print(f"| {name} | {result.median:.2f} | {ratio} | {peak:.0f} | {result.value:.0f} |")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("what", choices=["length", "tensor", "compile"])
    sizes = {"width": sized(512, 2048), "layers": sized(8, 16), "vocabulary": 32_000, "tokens": sized(256, 2048)}
    for name, default in (sizes | {"cap": sized(1024, 32_768), "rounds": 6}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    parser.add_argument("--cache", help="a folder that keeps the compiled code between runs (default: none)")
    args = parser.parse_args()
    print(f"{hardware(args.ranks)}\n")
    stages = {f"stage {number}": {"strategy": f"deepspeed_stage_{number}"} for number in (3, 2)}
    if args.what == "length":
        lengths(args)
    elif args.what == "tensor":
        steps(args, stages | {f"{name}, split": own | {"tensor_parallel": args.ranks} for name, own in stages.items()})
    else:
        for name, options in stages.items():
            steps(args, {name: options, f"{name}, compiled": options | {"compile": True}})


if __name__ == "__main__":
    from benchmarks.splits import main as importable_main  # the ranks import their functions by name

    importable_main()
