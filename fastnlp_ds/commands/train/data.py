"""A run's task with its sources, their rows, and the steps in which those are trained on."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fastnlp_ds import messages
from fastnlp_ds.commands.train import sources
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tasks import chat, classification, dpo, embedding, seq2seq, tagging
from fastnlp_ds.commands.train.tasks.task import Rows, Task

_TASKS: dict[str, type[Task]] = {
    "classification": classification.Classification,
    "tagging": tagging.Tagging,
    "seq2seq": seq2seq.Seq2Seq,
    "embedding": embedding.Embedding,
    "chat": chat.Chat,
    "dpo": dpo.DPO,
}
_REMARKS = {
    "cut": "cut to max_length={max_length}",
    "split": "split into several rows at max_length={max_length}",
    "dropped": "dropped, as nothing in them can be learnt{where}",
    "unknown": "token(s) unknown to the tokenizer",
}


def open_task(run: Run) -> tuple[Task, list[sources.Source]]:
    """The task and all its sources, of which no row is read yet. The task's `run` has whole paths."""
    found = {"train": [sources.find(entry, "train", run.columns) for entry in run.train]}
    if isinstance(run.evaluate, list):
        found["evaluate"] = [sources.find(entry, "evaluate", run.columns) for entry in run.evaluate]
    entries: dict[str, Any] = {key: [source.entry for source in own] for key, own in found.items()}
    return _TASKS[run.task](dataclasses.replace(run, **entries)), [*itertools.chain(*found.values())]


def remarks_on(rows: Rows, run: Run) -> list[str]:
    """What did not come through as it was written."""
    words = {"max_length": run.max_length, "where": f" (first at {rows.first_dropped})" if rows.first_dropped else ""}
    return [f"{rows.counts[what]:,} {text.format(**words)}" for what, text in _REMARKS.items() if rows.counts[what]]


@dataclass(frozen=True)
class Data:
    """The rows of each source, those to `train` on and to `evaluate`, and the `steps`."""

    read: list[tuple[sources.Source, Rows]]
    train: Any
    evaluate: Any
    num_held_out: int
    steps: "Steps"


def load(task: Task, found: list[sources.Source]) -> Data:
    """Read and tokenise the sources."""
    run = task.run
    read = [(source, task.read(source)) for source in found]
    for source, rows in read:
        remarks = "".join(f" {remark}." for remark in remarks_on(rows, run))
        if not len(rows.items):
            raise ValueError(f"{source.name} has no rows to use.{remarks}")
        if not task.logs_its_rows:
            log = messages.warn if remarks else messages.info
            log(f"{source.name}: {len(rows.items):,} rows of {sum(rows.lengths):,} tokens in all.{remarks}")
    taught = [(source, rows) for source, rows in read if source.is_for_training]
    everything: Any = ConcatDataset([rows.items for _, rows in taught])
    lengths = np.concatenate([rows.lengths for _, rows in taught])
    origins = np.repeat(np.arange(len(taught)), [len(rows.items) for _, rows in taught])
    is_held_out = np.zeros(len(everything), dtype=bool)
    evaluate: Any = []
    train = everything
    if isinstance(run.evaluate, float):
        is_held_out = _held_out(task, everything, run.evaluate)
        evaluate = Subset(everything, np.flatnonzero(is_held_out).tolist())
        train = Subset(everything, np.flatnonzero(~is_held_out).tolist())
    elif run.evaluate:
        evaluate = ConcatDataset([rows.items for source, rows in read if not source.is_for_training])
    parts = [(np.flatnonzero(origins[~is_held_out] == at), each.entry.weight) for at, (each, _) in enumerate(taught)]
    steps = Steps(parts, lengths[~is_held_out], run)
    if run.warmup >= steps.total and run.warmup > 1:
        raise ValueError(f"warmup is {run.warmup} steps, and the whole run has {steps.total}. Lower it.")
    return Data(read, train, task.prepare(train, evaluate), int(is_held_out.sum()), steps)


def _held_out(task: Task, rows: Any, share: float) -> np.ndarray[Any, Any]:
    """Whether each row is. They are the same for any seed, so that runs can be compared."""
    wanted = max(round(share * len(rows)), 1)
    keys = [task.groups_of(rows[at]) for at in range(len(rows))]
    sizes = Counter(key for own in keys for key in set(own))
    groups = [next((key for key in own if sizes[key] <= wanted), own[-1]) for own in keys]
    counts = list(Counter(groups).items())
    chosen = set()
    left = min(wanted, len(rows) - 1)
    for at in np.random.RandomState(0).permutation(len(counts)):
        if counts[at][1] <= left:
            chosen.add(counts[at][0])
            left -= counts[at][1]
    if not chosen or 2 * left > wanted:
        raise ValueError(
            f"{wanted:,} of train's {len(rows):,} rows cannot be held out, since rows with the same input stay "
            f"together. Choose another share, or give evaluate a file."
        )
    return np.array([group in chosen for group in groups])


class Steps:
    """A batch sampler whose batches are whole steps. The driver splits each among the ranks, however many they are.

    :param parts: the indices of each source's rows, with how often an epoch has them. A fraction is drawn anew for
        each epoch. A run of so many `steps` is one epoch, made of as many passes as it needs.
    """

    def __init__(self, parts: list[tuple[Any, float]], lengths: np.ndarray[Any, Any], run: Run) -> None:
        self._parts = [(indices, max(round(weight * len(indices)), 1)) for indices, weight in parts if len(indices)]
        self._lengths = lengths
        self._run = run
        self._epoch = 0
        self._size_for_all_ranks: int = run.batch_size
        self.rows_per_pass = sum(count for _, count in self._parts)
        self.per_pass = math.ceil(self.rows_per_pass / run.batch_size)
        self.total: int = run.steps or self.per_pass * run.epochs

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._run.steps or self.per_pass

    def __iter__(self) -> Iterator[list[int]]:
        passes = map(self._one_pass, itertools.count(self._epoch))
        return itertools.islice(itertools.chain.from_iterable(passes), len(self))

    def _one_pass(self, number: int) -> Iterator[list[int]]:
        random = np.random.RandomState([*divmod(self._run.seed, 2**32), number])  # the same in any release of NumPy
        drawn = [np.resize(random.permutation(indices), count) for indices, count in self._parts]
        order = random.permutation(np.concatenate(drawn))
        for start in range(0, len(order), self._size_for_all_ranks):
            step = order[start : start + self._size_for_all_ranks]
            yield step[np.argsort(-self._lengths[step], kind="stable")].tolist()  # so that the ranks get equal work
