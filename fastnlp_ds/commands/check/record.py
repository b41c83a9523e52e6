"""What the run as written leaves for the reference: a folder of entries, in the order in which they happened."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from fastNLP import MoreEvaluateCallback

from fastnlp_ds.commands.check.outside import parameters_of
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
    outside: Tensors = field(default_factory=dict)  # the parameters outside the model that have just been found


@dataclass(kw_only=True)
class Backward:
    """The gradients after a backward pass, or None if they were not finite."""

    gradients: Tensors | None


@dataclass(kw_only=True)
class StepEnd:
    """A batch's loss as it is shown, and the weights and buffers that have changed."""

    loss: float | None
    weights: Tensors
    outside: Tensors  # all parameters outside the model


@dataclass(kw_only=True)
class Evaluation:
    """An Evaluator's results, and how many batches of a dataloader it took, or -1 for all."""

    results: dict[str, Any]
    num_batches: int


@dataclass(kw_only=True)
class End:
    """Only the last evaluation follows. `unstepped` names the optimizers that have had a gradient, and no update."""

    unstepped: list[str]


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
    """By name: the model's parameters, and the buffers that it saves."""
    model = trainer.driver.unwrap_model()
    found: Tensors = dict(model.named_parameters())
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                found[name] = buffer
    return found


def trained_in_model(trainer: Any, optimizers: list[Any] | None = None) -> Tensors:
    """By name: the model's parameters that these optimizers hold, or any of the Trainer's."""
    stepped = {p for optimizer in optimizers or trainer.driver.optimizers for p in parameters_of(optimizer)}
    return {name: p for name, p in trainer.driver.unwrap_model().named_parameters() if p in stepped}


def evaluators_of(trainer: Any) -> list[Any]:
    """The Trainer's Evaluator and its callbacks'. With `overfit_batches` its own has other data on several ranks."""
    own = [] if trainer.evaluator is None or trainer.overfit_batches else [trainer.evaluator]
    return own + [c.evaluator for c in trainer.callback_manager.all_callbacks if isinstance(c, MoreEvaluateCallback)]


def evaluate(trainer: Any, num_batches: int) -> None:
    """Run each Evaluator. The Trainer's comes last, after the event at which callbacks swap other weights in."""
    for evaluator in reversed(evaluators_of(trainer)):
        if evaluator is trainer.evaluator:
            trainer.on_evaluate_begin()
        evaluator.run(num_batches if evaluator is trainer.evaluator else -1)


def name_of_outputs(evaluation_number: int, batch: Any) -> str | None:
    """The name under which the model's outputs for a batch of an evaluation are stored, if it can be told apart."""
    stored = samples.pickled([batch])
    return f"outputs-{evaluation_number}-{xxhash.xxh3_128_hexdigest(stored)}" if stored else None
