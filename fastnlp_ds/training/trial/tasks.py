"""Telling when the replicas' batches are of different tasks, and so make no batch together.

A batch sampler may give each batch one task, which the step reads from the first sample. In one process such batches
would follow each other, so they count as under accumulation: each by itself, and by its samples.
"""

from collections.abc import Iterator
from typing import Any

import torch

from fastnlp_ds.data.sharding.samples import Row
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.runs import Reach, Script, Trial

_MOST_TRIALS = 64


class Tasks:
    """Tries whether batches can be joined. Its methods are collective."""

    def __init__(self, trial: Trial, script: Script) -> None:
        self._trial = trial
        self._script = script
        self._known: dict[frozenset[Any], bool] = {}
        self.are_several = False  # whether any batches have been of different tasks

    def differ(self, shares: list[list[Any]], reach: Reach) -> bool:
        """Whether some replicas' samples are of different tasks. Only a field that names a batch's can show that."""
        shares = [share for share in shares if share]
        if len(shares) < 2 or not self._script.deals_batches():
            return False
        names = [set.intersection(*(set(_scalars(sample, ())) for sample in share)) for share in shares]
        fields = set.intersection(*({path for path, _ in own} for own in names))
        by_name = {
            frozenset(each for each in own if each[0] in fields): share
            for own, share in zip(names, shares, strict=True)
        }
        if len(by_name) < 2:
            return False
        key = frozenset(by_name)
        if key not in self._known and len(self._known) < _MOST_TRIALS:
            self._known[key] = collectives.share(self._try([share[:1] * 2 for share in by_name.values()][:8], reach))
            self.are_several |= self._known[key]
        return self._known.get(key, self.are_several)

    def _try(self, shares: list[list[Any]], reach: Reach) -> bool:
        """They differ if together they fail, or leave out a module that one of them uses."""
        batches = [[sample for share in shares for sample in share], shares[0] * len(shares), *shares[1:]]
        joined, *apart = (
            self._trial.run(self._script, TrialBatch(self._script.collate, own), reach) for own in batches
        )
        return not any(run.error for run in apart) and (
            bool(joined.error) or any(run.called - joined.called for run in apart)
        )


def _scalars(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """A sample's integers and strings, each with its place."""
    if isinstance(value, Row):
        value = value.batch
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, int | str):
        yield path, value
    elif isinstance(value, tuple) or hasattr(value, "items"):
        for key, field in enumerate(value) if isinstance(value, tuple) else value.items():
            yield from _scalars(field, (*path, key))
