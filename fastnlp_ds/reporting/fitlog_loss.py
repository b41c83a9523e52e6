"""The loss that a FitlogCallback logs."""

from typing import Any

import torch

from fastnlp_ds import overrides
from fastnlp_ds.reporting.means import Means
from fastnlp_ds.training.loss.stated_weights import field_of


class FitlogLoss:
    """Gives a FitlogCallback the mean over all ranks of a loss that states a `loss_weight`, once the batch has ended.

    Before its backward pass such a loss is one rank's. Any other is that of all ranks already.
    """

    def __init__(self, trainer: Any, callback: Any, means: Means) -> None:
        self._trainer = trainer
        self._callback = callback
        self._sums = means.new_reader()
        self._is_due = False
        overrides.replace_hook(trainer, callback, "on_before_backward", self._on_before_backward)

    def _on_before_backward(self, trainer: Any, outputs: Any) -> None:
        self._is_due = field_of(outputs, "loss_weight") is not None
        if not self._is_due:
            self._callback.on_before_backward(trainer, outputs)

    def end_batch(self) -> None:
        """Call it now, if it is due. The means must have been collected."""
        trainer = self._trainer
        means = self._sums.take()
        if self._is_due and "loss" in means:
            outputs = {key: torch.tensor(mean) for key, mean in means.items()}
            number = trainer.global_forward_batches - 1
            with overrides.attribute(trainer.trainer_state, "global_forward_batches", number):
                self._callback.on_before_backward(trainer, outputs)
        self._is_due = False
