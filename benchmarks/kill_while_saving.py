"""SIGKILL a saving job at seeded moments, and restart it. No kill may lose the last checkpoint that was finished.

The job has frozen weights, whose files are linked. It saves after every batch: over one folder, or into a top k.

python -m benchmarks.kill_while_saving [--ranks 2] [--kills 100] [--jobs 3]
"""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from fastnlp_ds.checkpoint.format import verification

import fastnlp_ds  # isort: skip
import xxhash
from fastNLP import Callback, CheckpointCallback

from benchmarks.turns import parser_for, sized
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Store
from fastnlp_ds.distributed.failure import supervisor
from tests.support import toy
from tests.support.models import PartlyFrozen
from tests.support.pool import Pool

NUM_BATCHES, KILLS_PER_RUN, TOP_K = 240, 10, 2


def job(strategy, in_background=False):
    settings = {"model": PartlyFrozen, "model_kwargs": {"rows": 20_001, "dropout": 0.1}, "optimizer": toy.adamw}
    options = {"async_save": in_background}
    return toy.Job(strategy=strategy, options=options, n_epochs=NUM_BATCHES // 6, **settings)


def digest(folder):
    """Verify a checkpoint, and return its step and a hash of its weights and optimizer state."""
    content, found = verification.read_verified(folder), xxhash.xxh3_128()
    store = Store(folder, content)
    for key in sorted(key for key in store.entries if key.startswith(("model/", "optimizer/"))):
        found.update(store[key].whole().numpy().tobytes())
    return content["run"]["steps"], found.hexdigest()


class Saves(Callback):
    """Each score is the best so far, so that each top-k save deletes another."""

    def __init__(self, saver, after_save):
        self.saver, self.after_save = saver, after_save

    def on_train_batch_end(self, trainer):
        if self.saver.topk:
            self.saver.on_evaluate_end(trainer, {"score": float(trainer.global_forward_batches)})
        else:
            self.saver.topk_saver.save(trainer, "trainer-last")
        self.after_save()


def train(job, folder, top_k, after_save):
    saver = CheckpointCallback(folder, topk=top_k, monitor="score" if top_k else None, save_object="trainer")
    job.new_trainer(saver, Saves(saver, after_save)).run(resume_from=fastnlp_ds.latest_checkpoint(folder))


def uninterrupted(strategy, folder):
    digests = {}

    def note():
        if os.environ["RANK"] == "0":
            digests.update([digest(Path(fastnlp_ds.latest_checkpoint(folder)))])

    train(job(strategy), folder, 0, note)
    return digests


def train_until_killed(strategy, folder, top_k, in_background, victims, delay):
    """Rank 0 notes each manifest once it is in place. A process outside the rank sends the signal."""
    commit, senders, supervisor._GRACE_SECONDS = manifest.commit, [], 0.1

    def commit_and_note(place, content):
        commit(place, content)
        with open(folder / "finished", "a") as file:
            print(content["run"]["steps"], file=file)

    def arm():
        if int(os.environ["RANK"]) in victims and not senders:
            senders.append(subprocess.Popen(["sh", "-c", f"sleep {delay}; kill -9 {os.getpid()}"]))

    manifest.commit = commit_and_note
    train(job(strategy, in_background), folder, top_k, arm)


def kill_one_run(pool, ranks, expected, seed, count):
    chance, tally = random.Random(seed), Counter()
    strategy, top_k = chance.choice(toy.STAGES), chance.choice([0, TOP_K])
    with tempfile.TemporaryDirectory() as name:
        folder, seen = Path(name), set()
        (folder / "finished").write_text("0\n")
        for _ in range(count):
            victims, delay = chance.choice([(0,), (ranks - 1,), range(ranks)]), round(chance.uniform(0, 0.4), 4)
            in_background = chance.random() < 0.6
            arguments = strategy, folder, top_k, in_background, victims, delay
            outcomes = pool.attempt(ranks, train_until_killed, *arguments, patient=False)
            tally["killed"] += any(outcome.code == -9 for outcome in outcomes)
            tally["with background saves"] += in_background
            tally["with a top k"] += bool(top_k)
            whole = [path.parent for path in folder.glob(f"*/*/{manifest.NAME}")]
            unfinished = set(folder.glob("*/*/data-*")) - {path / manifest.read(path)["data"] for path in whole}
            tally["left a save or a deletion unfinished"] += bool(unfinished - seen)
            seen |= unfinished
            found, latest = dict(map(digest, whole)), fastnlp_ds.latest_checkpoint(folder)
            step = manifest.read(Path(latest))["run"]["steps"] if latest else 0
            tally["lost nothing"] += step >= max(map(int, (folder / "finished").read_text().split()))
            tally["held the uninterrupted run's values"] += found.items() <= expected[strategy].items()
    return tally


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=sized(100, 20))
    parser.add_argument("--jobs", type=int, default=sized(3, 1), help="how many run at once")
    parser.add_argument("--seed", type=int, default=0)
    args, pool, expected = parser.parse_args(), Pool(), {}
    for strategy in toy.STAGES:
        with tempfile.TemporaryDirectory() as name:
            expected[strategy] = pool.run(args.ranks, uninterrupted, strategy, Path(name), timeout=900)[0]

    def run(first):
        return kill_one_run(pool, args.ranks, expected, f"{args.seed} {first}", min(KILLS_PER_RUN, args.kills - first))

    with ThreadPoolExecutor(args.jobs) as threads, mock.patch("fastnlp_ds.messages.warn"):
        tally = sum(threads.map(run, range(0, args.kills, KILLS_PER_RUN)), Counter())
    print(f"{args.kills} jobs: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    checks = "killed", "lost nothing", "held the uninterrupted run's values"
    return int(any(tally[check] != args.kills for check in checks))


if __name__ == "__main__":
    from benchmarks.kill_while_saving import main as importable_main  # the ranks import their functions by name

    sys.exit(importable_main())
