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
        self._num_prompts = 0

    def reset(self) -> None:
        """Forget all batches."""
        self._sum = 0.0
        self._count = 0
        self._num_prompts = 0

    def update(
        self,
        log_likelihood: torch.Tensor | None = None,
        num_labels: torch.Tensor | None = None,
        generated: list[list[int]] | None = None,
    ) -> None:
        """Add a batch. One of prompts, for which the model has `generated` answers, is passed over."""
        if log_likelihood is not None and num_labels is not None:
            self._sum += math.fsum(log_likelihood.tolist())
            self._count += int(num_labels.sum())
        elif generated is not None:
            self._num_prompts += len(generated)
        else:
            raise ValueError("Perplexity needs the log_likelihood and num_labels that lm.CausalLM and lm.DPO return.")

    def get_metric(self) -> dict[str, float]:
        """`perplexity`, which is NaN if there was no label. For prompts alone there is none."""
        found = self.all_gather_object((self._sum, self._count, self._num_prompts))
        total, count, num_prompts = map(sum, zip(*found, strict=True))
        if num_prompts and not count:
            return {}
        return {"perplexity": torch.tensor(-total, dtype=torch.float64).div(count).exp().item()}
