"""Time and peak memory of a save and a load, beside DeepSpeed's own checkpoint of the same engine, taking turns.

python -m benchmarks.checkpoint_speed [--millions 10 100] [--rounds 5]
"""

import argparse
import ctypes
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import fastnlp_ds  # noqa: F401  isort: skip
import torch.distributed as dist
from torch import nn

from tests.support import toy
from tests.support.pool import Pool


class Wide(toy.Toy):
    """Square layers of a million parameters each."""

    def __init__(self, millions):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(13, 1000), *(nn.Linear(1000, 1000) for _ in range(millions)), nn.Linear(1000, 13)
        )

    def forward(self, words, x):
        features = self.features(words, x)
        return self.head(features + self.body(features))


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(action):
    """Seconds until all ranks are done, and how far this rank's resident memory rose."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.sync()  # so that nobody pays for another's unwritten pages
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start, resident_mib("VmHWM") - before


def on_rank(strategy, millions, rounds, folder):
    job = toy.Job(
        strategy=strategy,
        model=Wide,
        model_kwargs={"millions": millions},
        optimizer=toy.adamw,
        num_samples=8,
        n_epochs=1,
    )
    trainer = job.new_trainer()
    trainer.run()
    engine, results = trainer.driver.model, defaultdict(list)

    def synced():
        engine.save_checkpoint(folder / "synced")
        os.sync()

    actions = {
        ("save", "ours"): lambda: trainer.save_checkpoint(folder / "ours"),
        ("save", "DeepSpeed"): lambda: engine.save_checkpoint(folder / "theirs"),
        ("save and sync", "DeepSpeed"): synced,
        ("load", "DeepSpeed"): lambda: engine.load_checkpoint(folder / "theirs"),
        ("load", "ours"): lambda: trainer.load_checkpoint(folder / "ours"),
    }
    for _ in range(rounds):
        for key, action in actions.items():
            results[key].append(measure(action))
        for path in folder.iterdir() if dist.get_rank() == 0 else []:
            shutil.rmtree(path)
    return dict(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    pool = Pool()
    print(
        "| Parameters | Stage | Action | Ours, s | DeepSpeed, s | Ratio | Ours, MiB | DeepSpeed, MiB |\n"
        + "| --- " * 8
        + "|"
    )
    for millions in args.millions:
        for strategy in (toy.STAGE_2, toy.STAGE_3):
            with tempfile.TemporaryDirectory() as folder:
                ranks = pool.run(2, on_rank, strategy, millions, args.rounds, Path(folder), timeout=1800)
            for action in ("save", "save and sync", "load"):
                keys = (action.split()[0], "ours"), (action, "DeepSpeed")
                ours, theirs = (statistics.median(seconds for seconds, _ in ranks[0][key]) for key in keys)
                memory = (max(statistics.median(mib for _, mib in rank[key]) for rank in ranks) for key in keys)
                cells = f"{millions}M", strategy[-1], action, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"
                print(f"| {' | '.join([*cells, *(f'{mib:.0f}' for mib in memory)])} |", flush=True)


if __name__ == "__main__":
    from benchmarks.checkpoint_speed import main as importable_main  # the ranks import their functions by name

    importable_main()
