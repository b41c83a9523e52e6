"""Doing a step again with its padding, after a gradient has shown that the loss has read some that was left out.

The step's micro-batches are kept for that. It happens before the weights change, and unpadding then stays off.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastnlp_ds import overrides
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import consistency
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.writes import KeepingWeights

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime
    from fastnlp_ds.training.step import Step

_BACKWARD = "the end of a backward pass"


@dataclass(frozen=True)
class Kept:
    """A micro-batch as it began, with the script's state then, and the function that runs it once more."""

    batch: MicroBatch
    snapshot: Snapshot
    random: randomness.RandomState
    run: Callable[[], None]
    forget: Callable[[], None]  # drops what was noted of its first run


class _Reached(BaseException):
    """Ends the second run of a micro-batch at the place where the first is waiting."""


class Redoing:
    """Follows a step. Its checks are collective, and cost nothing while no micro-batch is kept."""

    def __init__(self, runtime: "Runtime", step: "Step") -> None:
        self._runtime = runtime
        self._step = step
        self._unpadding = runtime.unpadding
        self._kept: list[Kept] = []
        self._current: Kept | None = None
        self._checks_next_backward = False
        self._stops_at: str | None = None
        self.is_redoing = False

    @contextmanager
    def in_batch(self, kept: Kept | None, *, checks_at_once: bool) -> Iterator[None]:
        """Surround a micro-batch. It stays padded if gradients are waiting that could not be computed again.

        :param checks_at_once: whether code of the user's will see the gradients of its first backward pass.
        """
        step = self._step
        if self._kept and not step.pending:  # the script has dropped them
            self._kept = []
            self._unpadding.filling.take_flag()
        if kept and (self._kept or not (step.pending or step.gradients.have_piled_up)):
            self._kept.append(kept)
            self._current = kept
            self._checks_next_backward = checks_at_once
        try:
            yield
        finally:
            self._current = None
            self._checks_next_backward = False

    def in_train_step(self) -> AbstractContextManager[object]:
        """Surround `train_step`. Its own edits of weights are not made twice."""
        if self.is_redoing:
            return KeepingWeights()
        may_unpad = self._current is not None or not self._unpadding.ways  # without any, its padding is only counted
        return self._unpadding.in_train_step() if may_unpad and self._unpadding.stacks else nullcontext()

    def before_backward(self) -> None:
        """A pass outside any micro-batch cannot be done again, so the gradients before it must be right."""
        if self._current is None and not self.is_redoing:
            self.settle("a further backward pass")

    def after_backward(self) -> None:
        """A later pass of the micro-batch is checked at the step, when FGM and the like have put the weights back."""
        if self._checks_next_backward or self._stops_at == _BACKWARD:
            self._checks_next_backward = False
            self.check(_BACKWARD)

    def settle(self, place: str) -> None:
        """Check, and keep the passes from here to the step padded."""
        self.check(place)
        self._kept = []
        self._current = None

    def check(self, place: str) -> None:
        """Do the step again up to this place, if any rank's loss has read its padding."""
        if place == self._stops_at:
            raise _Reached
        if not self._kept or self.is_redoing:
            return
        with self._runtime.access.paused(place), self._step.unwatched():
            (has_read,) = consistency.compare(place, None, self._unpadding.filling.take_flag()).maxima
        if has_read:
            self._redo(place)

    def _redo(self, place: str) -> None:
        step = self._step
        device = self._runtime.device
        kept = self._kept
        current = self._current
        self._kept = []
        self._current = None
        self._unpadding.stop(f"the step up to batch {step.batch_number() + 1} needed it")
        step.gradients.outside.scale(0.0)
        step.zero_grad(set_to_none=False)
        with ExitStack() as stack:
            stack.enter_context(step.unwatched())
            stack.enter_context(overrides.attribute(self, "is_redoing", True))
            if current is None:
                stack.callback(step.begin_batch, step.batch if step.is_fed else None)
            for each in kept:
                each.forget()
                step.begin_batch(copy.copy(each.batch))
                if each is not current:
                    with each.snapshot.going_back(is_watched=False), randomness.preserved(device):
                        randomness.restore(each.random, device)
                        each.run()
                    continue
                each.snapshot.restore()
                randomness.restore(each.random, device)
                with overrides.attribute(self, "_stops_at", place), suppress(_Reached):
                    each.run()
