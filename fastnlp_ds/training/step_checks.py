"""What is checked around each optimizer step: that the ranks take the same one, and that the run is training."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers

_MOST_SKIPS_IN_A_ROW = 20


def settings_of(optimizers: Optimizers) -> dict[str, Any]:
    """The settings that all ranks must step with, by their names in an error."""
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    return {
        f"{key} of group {number} ({type(optimizer).__name__})": value.item() if torch.is_tensor(value) else value
        for number, (optimizer, group) in enumerate(groups)
        for key, value in group.items()
        if isinstance(value, int | float | str | tuple) or (key == "lr" and torch.is_tensor(value))
    }


def refuse_differences(batches: tuple[int, ...], settings: tuple[dict[str, Any], ...]) -> None:
    """Raise for ranks that step in different batches, or with different settings."""
    if min(batches) != max(batches):
        raise RuntimeError(
            f"One rank steps in batch {min(batches)} and another in batch {max(batches)}, so one has skipped a step "
            f"alone. Decide to skip on all ranks together, for instance with "
            f"any(trainer.driver.all_gather(skip, None))."
        )
    for rank, own in enumerate(settings):
        for key in (key for key in settings[0] | own if repr(own.get(key)) != repr(settings[0].get(key))):
            raise RuntimeError(
                f"The ranks step with different settings: {key} is {settings[0].get(key)} on rank 0 and {own.get(key)} "
                f"on rank {rank}. Change a setting alike on all ranks. Give ReduceLROnPlateau an evaluation's result, "
                f"or a loss that is averaged with trainer.driver.all_gather(loss, None), and not one rank's own."
            )


class StepChecks:
    """The errors and warnings about one model's steps."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._warned_of: set[nn.Parameter] = set()
        self._skips_in_a_row = 0
        self._warned_of_skip = False

    def _names(self, parameters: Container[nn.Parameter]) -> str:
        return messages.some(name for name, parameter in self._model.named_parameters() if parameter in parameters)

    def refuse_untrained(self, held: Iterable[nn.Parameter], trained: Container[nn.Parameter]) -> None:
        """Raise if one of the optimizers' parameters has got a gradient, although the engine does not train it."""
        if late := {p for p in held if p not in trained and p.grad is not None and p.grad.numel()}:
            raise RuntimeError(
                f"{self._names(late)} became trainable inside a forward pass, when ZeRO cannot take on a parameter. "
                f"Unfreeze it before the batch, in a callback such as on_train_batch_begin."
            )

    def warn_of_frozen(self, frozen: set[nn.Parameter]) -> None:
        """Warn, once for each, of frozen parameters that are still stepped."""
        if frozen := frozen - self._warned_of:
            self._warned_of |= frozen
            messages.warn(
                f"{self._names(frozen)} became frozen, and weight decay and momentum go on moving them, as they do "
                f"without DeepSpeed: fastNLP leaves them a gradient of zero. To stop that, pass "
                f"torch_kwargs={{'set_grad_to_none': True}}."
            )

    def count_skips(self, step: int, *, applied: bool) -> None:
        """Warn of the first step that is skipped for NaN or infinity, and raise after many in a row."""
        self._skips_in_a_row = 0 if applied else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The gradients of {_MOST_SKIPS_IN_A_ROW} steps in a row held NaN or infinity, so the run is not "
                f"training. Check the data and the loss, or resume from a checkpoint with a lower learning rate."
            )
        if self._skips_in_a_row and not self._warned_of_skip:
            self._warned_of_skip = True
            messages.warn(
                f"Step {step} was skipped, as its gradients hold NaN or infinity. Later "
                f"skips are counted in driver.model.skipped_steps. Check the data and the loss, or lower the learning "
                f"rate."
            )
