"""Which tokens of a call are real, as the host knows it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.kernels import upload
from fastnlp_ds.training.attention.packing import numbers_in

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
        counts = real.sum(1, keepdims=True)
        tokens = counts.cumsum(0) - counts + numbers_in(real)
        models = numbers[np.flatnonzero(real)][tokens.ravel()[left_out]]
        return Gaps(len(real), *upload([kept, left_out, models], device))

    def packed(self, padded: torch.Tensor) -> torch.Tensor:
        """[1, kept places, ...] from [rows, places, ...], or from a single row that holds for all."""
        width = (len(self.kept) + len(self.left_out)) // self.num_rows
        return padded.expand(self.num_rows, width, *padded.shape[2:]).flatten(0, 1).index_select(0, self.kept)[None]
