"""Shards of masked text as a dataset."""

import os
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fastnlp_ds import messages
from fastnlp_ds.corpus import masking
from fastnlp_ds.corpus.settings import in_natural_order
from fastnlp_ds.files.text import Location

_IGNORED = -100
_OPEN_FILES = 64


class MaskedLMDataset(Dataset[dict[str, torch.Tensor]]):
    """Rows of `input_ids`, `attention_mask` and `labels` (-100 where unmasked), read from disk as they are asked for.

    :param path: a folder of .h5 shards, one shard, or a list of either. They are those of `fastnlp-ds prepare`, or of
        any program that writes the same datasets.
    :param remask: mask afresh in each epoch, from `seed`, the epoch and the row alone. It needs our own shards.
        The DeepSpeed driver tells the dataset the epoch; elsewhere, call `set_epoch`.
    """

    def __init__(self, path: Location | Iterable[Location], *, remask: bool = False, seed: int = 0) -> None:
        messages.require("h5py", "MaskedLMDataset", extra="corpus")
        from fastnlp_ds.corpus import shards

        self.remask = remask
        self.seed = seed
        locations = [path] if isinstance(path, str | os.PathLike) else path
        self._paths = [file.absolute() for each in locations for file in _files(Path(each).expanduser())]
        counts = []
        self.dupe_factor = 1  # the most times that a shard holds the same row
        self._vocabularies: set[str] = set()
        self._caps: list[int] = []
        kinds: dict[str, dict[Any, Path]] = {"row length": {}, "tokenizer": {}}
        for file in self._paths:
            with shards.open_shard(file) as opened:
                count, self.seq_len = opened[shards.IDS].shape
                description = shards.description_of(opened)
            if remask and description is None:
                raise ValueError(f"{file} does not say where its words start. Pass remask=False, or prepare it again.")
            counts.append(count)
            kinds["row length"][self.seq_len] = file
            if description is not None:
                kinds["tokenizer"][description["settings"]["tokenizer"]] = file
                self.dupe_factor = max(self.dupe_factor, description["settings"]["dupe_factor"])
                self._vocabularies.add(description["ids"]["vocabulary"])
                self._mask_ids = masking.MaskIds(description["ids"]["mask"], tuple(description["ids"]["ordinary"]))
            self._caps.append(description["settings"]["max_predictions_per_seq"] if description else 0)
        for what, files in kinds.items():
            if len(files) > 1:
                raise ValueError(f"{messages.some(files.values(), 2)} differ in their {what}, so they cannot be mixed.")
        self._firsts = [0, *accumulate(counts)]
        if not len(self):
            raise ValueError(f"The shards in {path} hold no rows.")
        self._epoch = torch.zeros((), dtype=torch.int64)
        if remask:
            self._epoch.share_memory_()  # persistent workers have their own copy of the dataset
        self._open: dict[int, dict[str, Any]] = {}
        self._opened_by = os.getpid()

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise if the shards were made with other ids than those of `tokenizer.get_vocab()`."""
        if self._vocabularies - {masking.ids_digest(tokenizer.get_vocab())}:
            raise ValueError(f"{self._paths[0]} was made with another tokenizer. Use the one that `prepare` was given.")

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the masks of `remask`."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        from fastnlp_ds.corpus import shards

        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        sets = self._datasets(number)
        row = index - self._firsts[number]
        try:
            ids, attention, labels = (sets[name][row] for name in (shards.IDS, shards.ATTENTION, shards.LABELS))
            roles = sets[shards.ROLES][row] if self.remask else None
        except OSError as error:
            raise ValueError(f"{self._paths[number]} is damaged at row {row} ({error}). Prepare it again.") from None
        if roles is not None:
            generator = np.random.default_rng([self.seed % 2**64, int(self._epoch) % 2**64, index])
            plain = np.where(labels == masking.UNMASKED, ids, labels)
            (ids,), (labels,) = masking.mask(plain[None], roles[None], self._mask_ids, self._caps[number], generator)
        labels = np.where(labels == masking.UNMASKED, _IGNORED, labels)
        fields = {"input_ids": ids, "attention_mask": attention, "labels": labels}
        return {name: torch.from_numpy(values.astype(np.int64)) for name, values in fields.items()}

    def _datasets(self, number: int) -> dict[str, Any]:
        from fastnlp_ds.corpus import shards

        if self._opened_by != os.getpid():
            self._open = {}
            self._opened_by = os.getpid()
        if number not in self._open:
            if len(self._open) == _OPEN_FILES:
                del self._open[next(iter(self._open))]
            self._open[number] = dict(shards.open_shard(self._paths[number]))
        return self._open[number]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}


def _files(path: Path) -> list[Path]:
    shards = [file for file in path.glob("*.h5") if not file.name.startswith(".")] if path.is_dir() else [path]
    if not (shards and shards[0].exists()):
        raise FileNotFoundError(f"There is no .h5 shard at {path}. `fastnlp-ds prepare` makes them.")
    return sorted(shards, key=lambda file: in_natural_order(file.name))
