"""Stage 3: an evaluation beside a plain forward, and a billion parameters under sharded_init.

python -m benchmarks.stage_3 evaluation
python -m benchmarks.stage_3 billion      (it needs 12 GB of disk)
"""

import argparse
import tempfile
import time

import fastnlp_ds  # isort: skip
import torch
from fastNLP import Accuracy, Evaluator, Trainer
from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.turns import hardware, race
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
    evaluation = Evaluator(Scored(size), batches(size, 2), {"acc": Accuracy()}, **arguments)
    while True:
        turn.tick()
        evaluation.run()


def billion(folder):
    marks = [time.perf_counter()]
    with fastnlp_ds.sharded_init(deepspeed_kwargs=STAGE_3):
        model = contenders.Encoder("1B")
    numel, accelerator = sum(parameter.numel() for parameter in model.parameters()), fastnlp_ds.accelerator.detect()
    built = accelerator.peak_bytes()
    arguments = {"deepspeed_kwargs": STAGE_3, "n_epochs": 1, "progress_bar": None}
    trainer = Trainer(model, contenders.loader("1B", 4), contenders.adamw(model), **arguments)
    for action in (lambda: None, trainer.run, lambda: trainer.save_checkpoint(folder)):
        action()
        marks.append(time.perf_counter())
    return numel, built, accelerator.peak_bytes(), torch.tensor(marks, dtype=torch.float64).diff().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["evaluation", "billion"])
    pool, what = Pool(), parser.parse_args().what
    print(hardware(2))
    for size in ("10M", "100M") if what == "evaluation" else ():
        results = race(pool, {"plain": (plain_forward, size), "ours": (evaluator, size)}, rounds=3, steps_per_turn=1)
        print(
            f"{size}, {BATCHES_PER_RANK} batches a rank: {results['ours'].versus(results['plain'])} of a plain forward"
        )
    if what == "billion":
        with tempfile.TemporaryDirectory() as folder:
            numel, built, peak, seconds = zip(*pool.run(2, billion, folder, timeout=3600), strict=True)
        print(
            f"{numel[0]:,} parameters. Peak of both ranks together: {sum(built) / 2**30:.1f} GiB once built,", end=" "
        )
        print(
            "{:.1f} GiB in all. Set-up {:.0f} s, two steps {:.0f} s, save {:.0f} s.".format(
                sum(peak) / 2**30, *seconds[0]
            )
        )


if __name__ == "__main__":
    from benchmarks.stage_3 import main as importable_main  # the ranks import their functions by name

    importable_main()
