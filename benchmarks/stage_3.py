"""Stage 3: an evaluation beside a plain forward, a billion parameters under sharded_init, and many small tensors.

python -m benchmarks.stage_3 evaluation [--ranks 2]
python -m benchmarks.stage_3 billion [--ranks 2]     (it needs 12 GB of disk)
python -m benchmarks.stage_3 tensors [--ranks 2]
"""

import os
import tempfile
import time

from fastnlp_ds.devices import accelerator

import fastnlp_ds  # isort: skip
import torch
from fastNLP import Accuracy, Callback, Evaluator, Trainer
from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.turns import hardware, parser_for, race, sized
from fastnlp_ds.zero.patches.stage3 import reuse_scan
from tests.support.pool import Pool

STAGE_3 = {"strategy": "deepspeed_stage_3"}
BATCHES_PER_RANK = 50


class Scored(contenders.Encoder):
    def evaluate_step(self, ids, target):
        return {"pred": (self(ids, target)["loss"] > 0).long().expand(len(ids))}


def batches(size, num_ranks):
    loader = contenders.loader(size, BATCHES_PER_RANK * num_ranks * contenders.SIZES[size][2])
    return DataLoader(loader.dataset, loader.batch_size)


def plain_forward(turn, size):
    model, loader = Scored(size).to(turn.device).eval(), batches(size, 1)
    while True:
        turn.tick()
        with torch.no_grad():
            for batch in loader:
                model.evaluate_step(**{key: value.to(turn.device) for key, value in batch.items()})


def evaluator(turn, size):
    arguments = {"deepspeed_kwargs": STAGE_3, "verbose": 0, "progress_bar": None}
    evaluation = Evaluator(Scored(size), batches(size, int(os.environ["WORLD_SIZE"])), {"acc": Accuracy()}, **arguments)
    while True:
        turn.tick()
        evaluation.run()


def billion(folder):
    marks = [time.perf_counter()]
    with fastnlp_ds.sharded_init(deepspeed_kwargs=STAGE_3):
        model = contenders.Encoder("1B")
    numel, device_kind = sum(parameter.numel() for parameter in model.parameters()), accelerator.detect()
    built = device_kind.peak_bytes()
    arguments = {"deepspeed_kwargs": STAGE_3, "n_epochs": 1, "progress_bar": None}
    two_steps = 2 * int(os.environ["WORLD_SIZE"]) * contenders.SIZES["1B"][2]
    trainer = Trainer(model, contenders.loader("1B", two_steps), contenders.adamw(model), **arguments)
    for action in (lambda: None, trainer.run, lambda: trainer.save_checkpoint(folder)):
        action()
        device_kind.seconds_in([])  # waits for a card
        marks.append(time.perf_counter())
    return numel, built, device_kind.peak_bytes(), torch.tensor(marks, dtype=torch.float64).diff().tolist()


class Chain(torch.nn.Sequential):
    def train_step(self, x):
        return {"loss": self(x).square().mean()}


def many_tensors(turn, count, indexed):
    """Each turn is one step. The second is the one in which stage 3 works out when to release each weight."""

    class Tick(Callback):
        def on_train_batch_begin(self, trainer, batch, indices):
            turn.tick()

    if not indexed:
        reuse_scan.index_reuses = lambda coordinator: None
    model, loader = Chain(*(torch.nn.Linear(8, 8) for _ in range(count // 2))), DataLoader([{"x": torch.ones(8)}] * 99)
    options = STAGE_3 | {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}
    Trainer(model, loader, contenders.adamw(model), deepspeed_kwargs=options, callbacks=Tick(), progress_bar=None).run()


def compare_tensor_counts(pool, ranks):
    print("| Tensors | Second step, s | With DeepSpeed's scan, s | Ratio | Third step, s |\n" + "| --- " * 5 + "|")
    for count in (500, 1000, 2000):
        both = {name: (many_tensors, count, name == "indexed") for name in ("indexed", "scanned")}
        ours, theirs = (r.seconds for r in race(pool, both, ranks=ranks, rounds=2, steps_per_turn=1).values())
        print(f"| {count} | {ours[0]:.2f} | {theirs[0]:.2f} | {ours[0] / theirs[0]:.2f} | {ours[1]:.2f} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("what", choices=["evaluation", "billion", "tensors"])
    args = parser.parse_args()
    pool, what = Pool(), args.what
    print(hardware(args.ranks))
    for size in sized(("10M", "100M"), ("100M", "1B")) if what == "evaluation" else ():
        both = {"plain": (plain_forward, size), "ours": (evaluator, size)}
        results = race(pool, both, ranks=args.ranks, rounds=3, steps_per_turn=1)
        print(
            f"{size}, {BATCHES_PER_RANK} batches a rank: {results['ours'].versus(results['plain'])} of a plain forward"
        )
    if what == "tensors":
        compare_tensor_counts(pool, args.ranks)
    if what == "billion":
        with tempfile.TemporaryDirectory() as folder:
            numel, built, peak, seconds = zip(*pool.run(args.ranks, billion, folder, timeout=3600), strict=True)
        print(f"{numel[0]:,} parameters. Peak of all ranks together: {sum(built) / 2**30:.1f} GiB once built,", end=" ")
        print(
            "{:.1f} GiB in all. Set-up {:.0f} s, two steps {:.0f} s, save {:.0f} s.".format(
                sum(peak) / 2**30, *seconds[0]
            )
        )


if __name__ == "__main__":
    from benchmarks.stage_3 import main as importable_main  # the ranks import their functions by name

    importable_main()
