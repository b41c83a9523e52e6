"""The means of the loss, and of `train_step`'s other scalars, over ranks and micro-batches."""

import dataclasses
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.weights import Weight
from fastnlp_ds.training.runtime import Runtime

_MOST_UNREAD = 256  # older values have long reached the host, so reading them waits for no card
Read = Callable[[], float]


class RunningSums:
    """Weighted sums by key, since they were last taken."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}

    def add(self, key: str, total: float, weight: float) -> None:
        """Add a sum of values times their weights, and the sum of those weights."""
        before = self.sums.get(key, (0.0, 0.0))
        self.sums[key] = before[0] + total, before[1] + weight

    def take(self) -> dict[str, float]:
        """The means, with the loss first. The sums then start anew."""
        sums = self.sums
        self.sums = {}
        return {key: sums[key][0] / sums[key][1] for key in sorted(sums, key="loss".__ne__) if sums[key][1]}


class Means:
    """Notes each micro-batch's scalars, with the weight that its gradient has, and adds them to every reader's sums."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._outputs: list[Any] = []  # those that were announced, until their backward pass
        self._is_announced = False
        self._read_later = runtime.accelerator.read_later
        self._readers = WeakSet[RunningSums]()
        self._own = RunningSums()
        self._unread = deque[tuple[int, str, Read, Read, bool]]()
        self._batch: MicroBatch | None = None
        self._weights: dict[str, Read] = {}  # by the keys that this micro-batch has given

    def new_reader(self) -> RunningSums:
        """Sums for one reader, which get all that is noted from now on."""
        sums = RunningSums()
        self._readers.add(sums)
        return sums

    @contextmanager
    def announcing(self, outputs: Any) -> Iterator[None]:
        """Take the next backward pass after a block, and none within it, for that of these outputs."""
        self._is_announced = True
        yield
        self._outputs = [outputs]

    def note(self, batch: MicroBatch, loss: torch.Tensor, share: Weight | None) -> None:
        """Note a backward pass, unless it is an extra one that the Trainer has not announced, as in FGM.

        A micro-batch's losses add up, and of its other scalars the first holds.

        :param share: this rank's part of the round's loss, if the ranks have weighed its terms.
        """
        announced = self._outputs
        self._outputs = []
        if self._is_announced and not announced:
            return
        if batch is not self._batch:
            self._batch = batch
            self._weights = {}
        with torch._C.DisableTorchFunction():
            weight = self._read_later(batch.weight)
            of_loss = weight if share is None or batch.agreed is None else self._read_later(batch.agreed)
            scalars = dict(_scalars(next(iter(announced), {}), batch.size))
            if share is not None:
                scalars["loss"] = share * self._trainer.accumulation_steps
            elif "loss" not in scalars:
                scalars["loss"] = loss.detach().float().sum() * self._trainer.accumulation_steps
            for key, value in scalars.items():
                if (is_new := key not in self._weights) or key == "loss":
                    self._weights.setdefault(key, of_loss if key == "loss" else weight)
                    self._unread.append(
                        (self._trainer.global_forward_batches, key, self._read_later(value), self._weights[key], is_new)
                    )
        while len(self._unread) > _MOST_UNREAD:
            self._read(*self._unread.popleft()[1:])

    def forget(self, batch_number: int) -> None:
        """Drop what has been noted of a micro-batch that is run again."""
        self._unread = deque(each for each in self._unread if each[0] != batch_number)

    def _read(self, key: str, read_value: Read, read_weight: Read, is_new: bool) -> None:
        value = read_value()
        weight = read_weight()
        if weight > 0:  # or the batch is a repeat, or its mean is the NaN of no labels
            self._own.add(key, value * weight, weight * is_new)

    def collect(self) -> None:
        """Bring all readers' sums up to date. Collective."""
        while self._unread:
            self._read(*self._unread.pop()[1:])  # the newest first, so that the host waits for the card once
        sums = self._own.sums
        self._own = RunningSums()
        differing = consistency.compare("a report of the loss", sorted(sums)).differing
        keys = sorted(set(sums).union(*differing))
        totals = collectives.total([number for key in keys for number in sums.get(key, (0.0, 0.0))]) if keys else []
        for reader in self._readers:
            for key, total, weight in zip(keys, totals[::2], totals[1::2], strict=True):
                reader.add(key, total, weight)


def _scalars(outputs: Any, num_samples: int) -> Iterator[tuple[str, float | torch.Tensor]]:
    if not isinstance(outputs, Mapping):
        fields = dataclasses.fields(outputs) if dataclasses.is_dataclass(outputs) else ()
        outputs = {field.name: getattr(outputs, field.name, None) for field in fields}
    shapes = [(), (1,)] if num_samples > 1 else [()]  # or it may be the prediction for a lone sample
    for key, value in outputs.items():
        is_real_tensor = isinstance(value, torch.Tensor) and not (value.is_nested or value.is_complex())
        if key == "loss_weight":
            continue
        if isinstance(value, numbers.Real):
            yield str(key), float(value)
        elif is_real_tensor and value.shape in shapes:
            yield str(key), value.detach().to(torch.float32, copy=True)
