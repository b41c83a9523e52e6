"""The metric of a language model."""

import math

import torch
from fastNLP import Metric


class Perplexity(Metric):  # type: ignore[misc]
    """The perplexity over all labelled tokens on all ranks, from what `CausalLM` and `DPO` return in evaluation."""

    def __init__(self, aggregate_when_get_metric: bool | None = None) -> None:
        super().__init__(backend="torch", aggregate_when_get_metric=aggregate_when_get_metric)
        self._sum = 0.0
        self._count = 0

    def reset(self) -> None:
        """Forget all batches."""
        self._sum = 0.0
        self._count = 0

    def update(self, log_likelihood: torch.Tensor, num_labels: torch.Tensor) -> None:
        """Add a batch."""
        self._sum += math.fsum(log_likelihood.tolist())
        self._count += int(num_labels.sum())

    def get_metric(self) -> dict[str, float]:
        """`perplexity`, which is NaN if there was no label."""
        total, count = map(sum, zip(*self.all_gather_object((self._sum, self._count)), strict=True))
        return {"perplexity": torch.tensor(-total, dtype=torch.float64).div(count).exp().item()}
