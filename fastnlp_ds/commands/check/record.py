"""What the run as written leaves for the reference: a folder of entries, in the order in which they happened."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from fastNLP import MoreEvaluateCallback

from fastnlp_ds.data.sharding import samples

Tensors = dict[str, torch.Tensor]


@dataclass(kw_only=True)
class Setup:
    """What the driver has made of `deepspeed_kwargs`."""

    description: str
    device: torch.device  # rank 0's
    precision: str
    config: dict[str, Any]
    max_norm: float  # that the config clips to, unless a callback does
    set_grad_to_none: bool
    batches_per_epoch: int


@dataclass(kw_only=True)
class Start:
    """The weights and buffers as the run began."""

    weights: Tensors


@dataclass(kw_only=True)
class Share:
    """One replica's `batch` as its loader gave it, and the `places` of its samples among all."""

    places: list[int]
    batch: bytes | None


@dataclass(kw_only=True)
class Batch:
    """All replicas' samples of one step, in the order of one process."""

    epoch: int
    samples: list[Any]
    shares: list[Share]


@dataclass(kw_only=True)
class Backward:
    """The gradients after a backward pass, or None if they were not finite."""

    gradients: Tensors | None


@dataclass(kw_only=True)
class StepEnd:
    """A batch's loss as it is shown, and the weights and buffers that have changed."""

    loss: float | None
    weights: Tensors


@dataclass(kw_only=True)
class Evaluation:
    """Each Evaluator's results, and how many batches of a dataloader it took, or -1 for all."""

    results: list[dict[str, Any]]
    num_batches: list[int]


class Record:
    """Stores values under a name and a number. Tensors are read from the disk only as they are used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, name: str, value: Any) -> None:
        """Store a value."""
        torch.save(value, self._folder / name)

    def read(self, name: str) -> Any:
        """A value, or None if there is none."""
        path = self._folder / name
        return torch.load(str(path), weights_only=False, mmap=True) if path.exists() else None

    def read_all(self, name: str) -> Iterator[Any]:
        """The values that were stored as "name-0", "name-1" and so on."""
        values = (self.read(f"{name}-{number}") for number in itertools.count())
        return itertools.takewhile(lambda value: value is not None, values)


def weights_of(trainer: Any) -> Tensors:
    """By name: the model's parameters, the buffers that it saves, and the optimizers' other parameters."""
    model = trainer.driver.unwrap_model()
    found: Tensors = dict(model.named_parameters())
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                found[name] = buffer
    known = set(found.values())
    outside = [parameter for parameter in stepped_by(trainer) if parameter not in known]
    return found | {f"parameter {number} outside the model": p for number, p in enumerate(outside, 1)}


def stepped_by(trainer: Any) -> list[torch.Tensor]:
    """The parameters of all the Trainer's optimizers."""
    return [p for optimizer in trainer.driver.optimizers for group in optimizer.param_groups for p in group["params"]]


def trained_in_model(trainer: Any) -> Tensors:
    """Those of the model, by name."""
    stepped = set(stepped_by(trainer))
    return {name: p for name, p in trainer.driver.unwrap_model().named_parameters() if p in stepped}


def evaluators_of(trainer: Any) -> list[Any]:
    """The Trainer's Evaluator and its callbacks'. With `overfit_batches` its own has other data on several ranks."""
    own = [] if trainer.evaluator is None or trainer.overfit_batches else [trainer.evaluator]
    return own + [c.evaluator for c in trainer.callback_manager.all_callbacks if isinstance(c, MoreEvaluateCallback)]


def name_of_outputs(evaluator_number: int, batch: Any) -> str | None:
    """The name under which the model's outputs for a batch of an evaluation are stored, if it can be told apart."""
    stored = samples.pickled([batch])
    return f"outputs-{evaluator_number}-{xxhash.xxh3_128_hexdigest(stored)}" if stored else None
