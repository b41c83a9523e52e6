"""Time and peak memory of a save and a load, beside DeepSpeed's own checkpoint of the same engine, taking turns.

python -m benchmarks.checkpoint_speed [--ranks 2] [--millions 10 100] [--rounds 5] [--stalls]
"""

import ctypes
import dataclasses
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks.turns import hardware, parser_for, sized
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.devices import accelerator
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


def meet():
    accelerator.detect().seconds_in([])  # waits for a card
    dist.barrier()


def measure(action):
    """Seconds until all ranks are done, and how far this rank's resident memory rose."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.sync()  # so that nobody pays for another's unwritten pages
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib("VmRSS")
    meet()
    start = time.perf_counter()
    action()
    meet()
    return time.perf_counter() - start, resident_mib("VmHWM") - before


def stalls(trainer, rounds, folder):
    """Seconds for which training waits, by the way of saving. Each one's writing ends before the next starts."""
    driver, results = trainer.driver, defaultdict(list)
    pieces = driver.runtime.state.trained_pieces()
    state = [tensor.detach() for _, weights, states, _ in pieces for tensor in (weights, *states.values())]
    named = {f"{dist.get_rank()}.{number}": tensor for number, tensor in enumerate(state)}
    group = dist.new_group(backend="gloo")

    def save(in_background):
        driver._options = dataclasses.replace(driver._options, async_save=in_background)
        trainer.save_checkpoint(folder / "ours")

    ways = {
        "a plain copy": lambda: [tensor.to("cpu", copy=True) for tensor in state],
        "ours in the background, first": lambda: save(True),
        "ours in the background, later": lambda: save(True),
        "ours": lambda: save(False),
        "DeepSpeed": lambda: driver.model.save_checkpoint(folder / "theirs"),
        "torch's async_save": lambda: dcp.async_save(named, checkpoint_id=folder / "torch", process_group=group),
    }
    for _ in range(rounds):
        for name, way in ways.items():
            left = []
            results[name].append(measure(lambda way=way, left=left: left.append(way()))[0])
            if hasattr(left[0], "result"):
                left[0].result()
            Background.of(driver.runtime.job).wait(free_memory="first" not in name)
        meet()
        for path in folder.iterdir() if dist.get_rank() == 0 else []:
            shutil.rmtree(path)
    return dict(results)


def on_rank(strategy, millions, rounds, folder, only_stalls=False):
    job = toy.Job(
        strategy=strategy,
        model=Wide,
        model_kwargs={"millions": millions},
        optimizer=toy.adamw,
        num_samples=4 * int(os.environ["WORLD_SIZE"]),
        n_epochs=1,
    )
    trainer = job.new_trainer()
    trainer.run()
    if only_stalls:
        return stalls(trainer, rounds, folder)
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


def print_stalls(pool, args):
    for millions in args.millions:
        for strategy in (toy.STAGE_2, toy.STAGE_3):
            with tempfile.TemporaryDirectory() as folder:
                arguments = strategy, millions, args.rounds, Path(folder), True
                results = pool.run(args.ranks, on_rank, *arguments, timeout=1800)[0]
            for name, seconds in results.items():
                ratio = statistics.median(a / b for a, b in zip(seconds, results["a plain copy"], strict=True))
                print(f"{millions}M, stage {strategy[-1]}, {name}: {statistics.median(seconds):.2f} s, {ratio:.2f}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=sized([10, 100], [100, 400]))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stalls", action="store_true", help="how long training waits for each way of saving")
    args = parser.parse_args()
    pool = Pool()
    print(hardware(args.ranks), end="\n\n")
    if args.stalls:
        return print_stalls(pool, args)
    print(
        "| Parameters | Stage | Action | Ours, s | DeepSpeed, s | Ratio | Ours, MiB | DeepSpeed, MiB |\n"
        + "| --- " * 8
        + "|"
    )
    for millions in args.millions:
        for strategy in (toy.STAGE_2, toy.STAGE_3):
            with tempfile.TemporaryDirectory() as folder:
                ranks = pool.run(args.ranks, on_rank, strategy, millions, args.rounds, Path(folder), timeout=1800)
            for action in ("save", "save and sync", "load"):
                keys = (action.split()[0], "ours"), (action, "DeepSpeed")
                ours, theirs = (statistics.median(seconds for seconds, _ in ranks[0][key]) for key in keys)
                memory = (max(statistics.median(mib for _, mib in rank[key]) for rank in ranks) for key in keys)
                cells = f"{millions}M", strategy[-1], action, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"
                print(f"| {' | '.join([*cells, *(f'{mib:.0f}' for mib in memory)])} |", flush=True)


if __name__ == "__main__":
    from benchmarks.checkpoint_speed import main as importable_main  # the ranks import their functions by name

    importable_main()
