"""Which tokens of a call are real, as the host knows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.accelerator import CPU

IGNORED = -100


@dataclass(frozen=True)
class Tokens:
    """Which places of some padded rows hold a real token, and the same for the `source` that a decoder attends to."""

    real: np.ndarray[Any, Any]
    source: "Tokens | None" = None

    @staticmethod
    def of_labels(labels: torch.Tensor) -> np.ndarray[Any, Any]:
        """The places in a decoder that the labels depend on: up to each row's last, and always the first."""
        has_label = (labels != IGNORED).numpy()
        has_label[:, 0] = True
        return np.logical_or.accumulate(has_label[:, ::-1], axis=1)[:, ::-1].copy()

    @property
    def count(self) -> int:
        """The number of real tokens."""
        return int(np.count_nonzero(self.real))

    @property
    def starts(self) -> np.ndarray[Any, Any]:
        """The place of each row's first real token."""
        return self.real.argmax(1)  # type: ignore[no-any-return]

    @property
    def stops(self) -> np.ndarray[Any, Any]:
        """The place after each row's last."""
        return self.real.shape[1] - self.real[:, ::-1].argmax(1)  # type: ignore[no-any-return]

    @property
    def has_empty_row(self) -> bool:
        """Attention spreads evenly over the padding of such a row."""
        return not self.real.any(1).all() or (self.source is not None and self.source.has_empty_row)

    @property
    def key(self) -> Any:
        """Equal for equal tokens."""
        return self.real.shape, self.real.tobytes(), self.source and self.source.key


@dataclass(frozen=True)
class Gaps:
    """The flat places of some padded rows that are `kept`, in the order of their states, and those `left_out`."""

    num_rows: int
    kept: torch.Tensor
    left_out: torch.Tensor
    models: torch.Tensor  # for each place that is left out, the number of a kept state of its row

    @staticmethod
    def of(real: np.ndarray[Any, Any], device: torch.device, kept: np.ndarray[Any, Any] | None = None) -> "Gaps":
        """By default just the real places are kept, row by row."""
        kept = np.flatnonzero(real) if kept is None else kept
        numbers = np.full(real.size, -1)
        numbers[kept] = np.arange(len(kept))
        left_out = np.flatnonzero(numbers < 0)
        models = numbers[np.flatnonzero(real)][token_numbers(real).ravel()[left_out]]
        return Gaps(len(real), *upload([kept, left_out, models], device))


def token_numbers(real: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """For each place, its number among all real tokens. A padded place repeats those of its own row."""
    counts = real.sum(1, keepdims=True)
    within = np.where(real, real.cumsum(1) - 1, np.arange(real.shape[1]) % counts)
    return within + counts.cumsum(0) - counts  # type: ignore[no-any-return]


def upload(indices: Sequence[np.ndarray[Any, Any]], device: torch.device) -> list[torch.Tensor]:
    """Several lists of indices on a device, in one copy that the host does not wait for."""
    joined = torch.from_numpy(np.concatenate([each.ravel() for each in indices]).astype(np.int64))
    if device.type != CPU:
        joined = joined.pin_memory().to(device, non_blocking=True)
    stops = list(accumulate(each.size for each in indices))
    return [joined[stop - each.size : stop] for each, stop in zip(indices, stops, strict=True)]
