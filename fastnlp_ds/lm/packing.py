"""Batches of documents, joined end to end or padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.kernels import sent

IGNORED = -100
BY_TOKEN = ("input_ids", "labels", "position_ids", "attention_mask")
BY_ROW = ("task_ids", "adapter_names", "alora_offsets", "input_type_mask")  # peft's


def pack(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate rows into one sequence without padding, in which `position_ids` start at 0 with each row.

    A row has `input_ids`, and unless it is a prompt `labels` of the same length, unshifted and -100 where there is no
    loss. A preference pair also has `rejected_input_ids` and `rejected_labels`. Other fields become lists.
    """
    if not rows or not all(isinstance(row, Mapping) or hasattr(row, "keys") for row in rows):
        raise TypeError("pack takes rows that are dicts with input_ids and labels, such as those of a ChatDataset.")
    names = list(rows[0].keys())
    if "input_ids" not in names or any(set(row.keys()) != set(names) for row in rows):
        found = sorted({tuple(row.keys()) for row in rows})
        raise ValueError(f"For pack, all rows need the same fields, with input_ids among them. They have {found}.")
    batch: dict[str, Any] = {name: [row[name] for row in rows] for name in names}
    prefixes = ("", "rejected_") if "rejected_input_ids" in batch else ("",)
    for prefix in prefixes:
        fields = (batch.pop(prefix + name, None) for name in ("input_ids", "labels", "attention_mask"))
        batch |= {prefix + name: tensor[None] for name, tensor in _joined(*fields).items()}
    return batch | {"use_cache": False}  # with a cache, a bare Transformers model overlooks where documents end


def _joined(input_ids: Any, labels: Any, masks: Any) -> dict[str, torch.Tensor]:
    documents = []
    targets = []
    for number, given in enumerate(input_ids):
        ids = _array(given)
        own = ids if labels is None else _array(labels[number])
        if ids.ndim != 1 or own.shape != ids.shape:
            raise ValueError(
                f"A row has input_ids of shape {list(ids.shape)} and labels of shape {list(own.shape)}. For pack, "
                f"each is one sequence, and there is a label for each token: -100 where there is no loss."
            )
        if masks is not None:
            kept = _array(masks[number]) != 0
            ids = ids[kept]
            own = own[kept]
        if not len(ids):
            raise ValueError("A row has no tokens. Leave it out of the dataset.")
        documents.append(ids)
        targets.append(own)
    positions = positions_in([len(ids) for ids in documents])
    joined = {"input_ids": np.concatenate(documents), "position_ids": positions}
    if labels is not None:  # nothing predicts a document's first token
        joined["labels"] = np.where(positions == 0, IGNORED, np.concatenate(targets))
    return {name: torch.from_numpy(values) for name, values in joined.items()}


def _array(values: Any) -> np.ndarray[Any, Any]:
    return np.asarray(values.cpu() if torch.is_tensor(values) else values).astype(np.int64)


def positions_in(lengths: Sequence[int]) -> np.ndarray[Any, Any]:
    """Each token's place in its document."""
    return np.arange(sum(lengths)) - (np.cumsum(lengths) - lengths).repeat(lengths)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Batch:
    """Documents for a `device`: packed into one row if it has `lengths`, and otherwise one to a row.

    Its tokens, labels and mask are on the host, so that nothing that is worked out from them waits for a card.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    device: torch.device
    lengths: list[int] | None = None
    inputs: dict[str, Any] = field(default_factory=dict)  # the model's other arguments, such as attention_mask

    @staticmethod
    def of(input_ids: Any, labels: Any, inputs: dict[str, Any], device: torch.device) -> "Batch":
        """What a collate function gave. Without an attention mask, `position_ids` tell where documents begin."""
        labels = torch.full_like(input_ids, IGNORED) if labels is None else labels
        if getattr(input_ids, "ndim", None) != 2 or getattr(labels, "shape", None) != input_ids.shape:
            raise ValueError("input_ids and labels must be tensors of one shape, [rows, tokens]. Use collate_fn=pack.")
        if "position_ids" not in inputs or "attention_mask" in inputs:
            return Batch(input_ids, labels.long(), device, None, inputs)
        if others := inputs.keys() - {"position_ids"}:
            raise ValueError(f"A packed batch cannot have {', '.join(others)}. Use a collate function that pads.")
        positions = inputs["position_ids"].expand_as(input_ids)
        begins = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
        lengths = [stop - start for start, stop in pairwise([*begins.nonzero()[:, 0].tolist(), len(begins)])]
        labels = labels.long().reshape(1, -1).masked_fill(begins, IGNORED)
        return Batch(input_ids.reshape(1, -1), labels, device, lengths)

    @property
    def mask(self) -> torch.Tensor | None:
        """The `attention_mask`, if it has one entry for each token."""
        mask = self.inputs.get("attention_mask")
        return mask if getattr(mask, "shape", None) == self.input_ids.shape else None

    def padded_inputs(self) -> dict[str, Any]:
        """The model's arguments for rows that are not packed, on the device."""
        inputs = {"input_ids": self.input_ids, **self.inputs}
        on_host = [name for name in BY_TOKEN if torch.is_tensor(inputs.get(name)) and inputs[name].device.type == CPU]
        return inputs | {name: sent(inputs[name], self.device) for name in on_host}

    def __len__(self) -> int:
        return len(self.input_ids if self.lengths is None else self.lengths)

    def widths(self) -> list[int]:
        """Each document's number of tokens, with its padding."""
        return self.lengths or [self.input_ids.shape[1]] * len(self)

    def part(self, run: range) -> "Batch":
        """Some consecutive documents, without the `unsplittable_inputs`."""
        rows = slice(run.start, run.stop)
        if self.lengths is not None:
            tokens = slice(sum(self.lengths[: run.start]), sum(self.lengths[: run.stop]))
            return Batch(self.input_ids[:, tokens], self.labels[:, tokens], self.device, self.lengths[rows])
        inputs = {name: value for name, value in self.inputs.items() if name not in self.unsplittable_inputs()}
        inputs |= {name: value[rows] for name, value in inputs.items() if self._has_rows(name)}
        return Batch(self.input_ids[rows], self.labels[rows], self.device, None, inputs)

    def unsplittable_inputs(self) -> list[str]:
        """The names of those, such as images, that neither have a row for each document nor hold for all."""
        return [name for name in self.inputs if not (self._has_rows(name) or self._is_common(name))]

    def _has_rows(self, name: str) -> bool:
        if name in BY_ROW:
            return True
        shape = getattr(self.inputs[name], "shape", ())
        return shape[:2] == self.input_ids.shape or (name == "attention_mask" and shape[:1] == (len(self),))

    def _is_common(self, name: str) -> bool:
        value = self.inputs[name]
        return isinstance(value, int | float | str) or getattr(value, "shape", ()) == (1, self.input_ids.shape[1])

    def paired_with(self, other: "Batch") -> "Batch":
        """The documents of both by turns, packed. A run of them then has whole pairs, which share their prompts."""
        columns = zip(self.documents(), other.documents(), strict=True)
        ids, labels = ([each for pair in zip(*column, strict=True) for each in pair] for column in columns)
        return Batch(torch.cat(ids)[None], torch.cat(labels)[None], self.device, [len(each) for each in ids])

    def documents(self) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """The tokens and the labels of each document, without padding."""
        if self.lengths is not None:
            return self.input_ids[0].split(self.lengths), self.labels[0].split(self.lengths)
        kept = self.inputs.get("attention_mask", torch.ones_like(self.input_ids)).bool()
        lengths = kept.sum(1).tolist()
        labels = self.labels.masked_fill(kept.cumsum(1) == 1, IGNORED)
        return self.input_ids[kept].split(lengths), labels[kept].split(lengths)

    def padded(self, token: int, side: str = "right") -> "Batch":
        """The same documents, one to a row."""
        ids, labels = self.documents()
        columns = (ids, token), (labels, IGNORED), ([torch.ones_like(each) for each in ids], 0)
        input_ids, targets, mask = (pad_sequence(list(each), True, value, side) for each, value in columns)
        return Batch(input_ids, targets, self.device, None, {"attention_mask": mask})

    def numbers(self) -> np.ndarray[Any, Any]:
        """For each token, which document it belongs to."""
        return np.arange(len(self)).repeat(self.widths())

    def targets(self) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """The places, in the flattened batch, of the tokens that a label follows, and those labels."""
        following = np.full(self.labels.shape, IGNORED)
        following[:, :-1] = self.labels.numpy()[:, 1:]
        places = np.flatnonzero(following != IGNORED)
        return places, following.ravel()[places]
