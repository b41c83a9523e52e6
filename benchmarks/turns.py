"""Contenders that each have their own warm ranks and take turns, so that a slow minute is slow for all of them."""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from fastnlp_ds.devices import accelerator
from tests.support.pool import is_simulated

_LONG = timedelta(hours=2)


def sized(on_cpu, on_card):
    """The size that suits this host. A simulated card is as slow as the CPU."""
    return on_cpu if accelerator.detect().on_cpu or is_simulated() else on_card


def parser_for(description, ranks=2):
    """A parser that has `--ranks`. By default there are no more ranks than cards."""
    num_cards = accelerator.detect().num_cards()

    def count(text):
        if int(text) < 1 or 0 < num_cards < int(text):
            most = f"to {num_cards}, one for each card of this host" if num_cards else "up"
            raise argparse.ArgumentTypeError(f"give a number from 1 {most}")
        return int(text)

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=count, default=min(ranks, num_cards or ranks), help="(default: %(default)s)")
    return parser


class Finished(Exception):
    pass


class Turn:
    """On a rank. Call `tick` after each step: it times the step, and blocks while it is another contender's turn."""

    def __init__(self, port, name, rank, steps_per_turn):
        self._store, self._name, self.rank = dist.TCPStore("127.0.0.1", port, timeout=_LONG), name, rank
        self._steps_per_turn, self._number, self._left = steps_per_turn, 0, 0
        self.accelerator, self.seconds, self.value = accelerator.detect(), [], None
        self.device = self.accelerator.device(rank)
        self.accelerator.activate(self.device, _LONG.total_seconds())
        self.base_bytes = self.accelerator.peak_bytes()

    def tick(self):
        self.accelerator.seconds_in([])  # waits for a card
        if self._left:
            self.seconds[-1].append(time.perf_counter() - self._began)
            self._left -= 1
        if not self._left:
            if not self._pass_on():
                raise Finished
            self._left = self._steps_per_turn
            self.seconds.append([])
        self._began = time.perf_counter()

    def rest(self):
        """For a contender that has no steps left: waits until all are so."""
        self._store.add("resting", 1)
        while self._pass_on():
            pass

    def _pass_on(self):
        self._store.set(f"done/{self._name}/{self._number}/{self.rank}", "")
        self._number += 1
        return self._store.get(f"go/{self._name}/{self._number}") == b"go"


@dataclass
class Result:
    seconds: list[float]  # the median step of each turn
    total: float
    peak_bytes: int
    value: object

    @property
    def median(self):
        return statistics.median(self.seconds)

    def ratio(self, other):
        """The median over the rounds, and the quartiles."""
        ratios = [own / theirs for own, theirs in zip(self.seconds, other.seconds, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
        return middle, low, high

    def versus(self, other, digits=2):
        return "{} ({}-{})".format(*(f"{value:.{digits}f}" for value in self.ratio(other)))


def _on_rank(port, name, steps_per_turn, function, *args):
    turn = Turn(port, name, int(os.environ["RANK"]), steps_per_turn)
    with contextlib.suppress(Finished):
        function(turn, *args)
    return turn.seconds, turn.accelerator.peak_bytes() - turn.base_bytes, turn.value


def race(pool, contenders, *, ranks, rounds=10, steps_per_turn=3, warm_rounds=1):
    """`contenders` maps a name to a function of a Turn, and its further arguments. Without `rounds`, all must rest."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=_LONG)
    with ThreadPoolExecutor(len(contenders)) as threads:

        def wait(name, number):
            while not store.check([f"done/{name}/{number}/{rank}" for rank in range(ranks)]):
                if jobs[name].done():
                    jobs[name].result()
                time.sleep(0.05)

        jobs, number = {}, 0
        try:
            for name, call in contenders.items():
                arguments = ranks, _on_rank, store.port, name, steps_per_turn, *call
                jobs[name] = threads.submit(pool.run, *arguments, timeout=_LONG.total_seconds())
                if not pool.num_cards:  # CPU ranks start at once, and their set-ups may not fit in memory together
                    wait(name, 0)
            names = list(contenders)
            for name in names:
                wait(name, 0)
            for number in range(1, warm_rounds + rounds + 1) if rounds else itertools.count(1):
                for name in names[number % len(names) :] + names[: number % len(names)]:
                    store.set(f"go/{name}/{number}", "go")
                    wait(name, number)
                if sys.stderr.isatty():
                    print(f"round {number}", end="\r", file=sys.stderr)
                if store.add("resting", 0) == ranks * len(names):
                    break
        finally:
            for name in jobs:
                for later in (number, number + 1):
                    store.compare_set(f"go/{name}/{later}", "", "stop")
    results = {}
    for name, job in jobs.items():
        seconds, peaks, values = zip(*job.result(), strict=True)
        # A turn's first step holds the wait for the other ranks to wake.
        medians = [statistics.median(turn[1:] or turn) for turn in seconds[0][warm_rounds:] if turn]
        results[name] = Result(medians, sum(map(sum, seconds[0])), max(peaks), values[0])
    return results


def hardware(ranks):
    found = accelerator.detect()
    kind = f"simulated {found.kind}" if is_simulated() else found.kind
    return f"{ranks} rank(s) on {kind} ({found.describe(0)}), torch {torch.__version__}"
