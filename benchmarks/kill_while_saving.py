"""SIGKILL a saving job at seeded moments. Each time the latest checkpoint must verify, and resume to the same weights.

python -m benchmarks.kill_while_saving [--kills 100]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import fastnlp_ds  # isort: skip
import torch
from fastNLP import Callback

from fastnlp_ds.checkpoint import manifest
from tests.support import toy
from tests.support.pool import Pool


def job(strategy):
    model = {"rows": 50_001, "dropout": 0.1}
    return toy.Job(strategy=strategy, model_kwargs=model, optimizer=toy.adamw, trainer={"accumulation_steps": 2})


class SaveAndDie(Callback):
    """Saves after every batch, into new folders or over one. A process outside the rank sends the signal."""

    def __init__(self, folder, overwrite, victims, delay):
        self.folder, self.overwrite, self.victims, self.delay = folder, overwrite, victims, delay

    def on_train_batch_end(self, trainer):
        saving, rank = self.folder / "saving", trainer.driver.global_rank
        if rank == 0:
            saving.touch()
        trainer.save_checkpoint(self.folder / f"trainer-{'last' if self.overwrite else trainer.global_forward_batches}")
        if rank == 0:
            saving.unlink()
        if trainer.global_forward_batches == 1 and rank in self.victims:
            subprocess.Popen(["sh", "-c", f"sleep {self.delay}; kill -9 {os.getpid()}"])

    def on_train_end(self, trainer):
        while sys.exc_info()[1] is None:  # a job that outran its signal keeps saving until that comes
            self.on_train_batch_end(trainer)


def train(strategy, *callbacks, folder=None):
    trainer = job(strategy).new_trainer(*callbacks)
    trainer.run(resume_from=folder and fastnlp_ds.latest_checkpoint(folder))
    return toy.weights_of(trainer.model)


def train_until_killed(strategy, *arguments):
    train(strategy, SaveAndDie(*arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pool, chance, tally = Pool(), random.Random(args.seed), Counter()
    expected = {strategy: pool.run(2, train, strategy)[0] for strategy in toy.STAGES}
    for _ in range(args.kills):
        strategy, overwrite = chance.choice(toy.STAGES), chance.random() < 0.5
        victims, delay = chance.choice([(0,), (1,), (0, 1)]), round(chance.uniform(0, 0.4), 4)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            outcomes = pool.attempt(2, train_until_killed, strategy, folder, overwrite, victims, delay, patient=False)
            tally["killed"] += any(outcome.code == -9 for outcome in outcomes)
            tally["inside a save"] += (folder / "saving").exists()
            manifest.read_verified(Path(fastnlp_ds.latest_checkpoint(folder)))
            tally["verified"] += 1
            weights = pool.run(2, train, strategy, folder=folder)[0]
            tally["resumed to identical weights"] += all(
                map(torch.equal, weights.values(), expected[strategy].values())
            )
    print(f"{args.kills} jobs: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    return 0 if tally["killed"] == tally["resumed to identical weights"] == args.kills else 1


if __name__ == "__main__":
    from benchmarks.kill_while_saving import main as importable_main  # the ranks import their functions by name

    sys.exit(importable_main())
