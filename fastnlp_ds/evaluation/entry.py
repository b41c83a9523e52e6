"""What surrounds an evaluation or a prediction: running it on one rank alone, and breaking it off for a preemption."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Part
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.evaluation.loop import weights_fit
from fastnlp_ds.training.full_tensors.weight_blocks import gathered
from fastnlp_ds.training.runtime import Runtime

T = TypeVar("T")


@contextmanager
def evaluating(runtime: Runtime, call: str, owner: object) -> Iterator[None]:
    """Begin a call that evaluates. If other ranks have passed it by, the block runs `collectives.alone()`."""

    def part() -> Part | None:
        has_room = runtime.sharding.is_whole or weights_fit(runtime)
        return Part(_lend_weights, runtime) if has_room and not runtime.split.plan else None

    with ExitStack() as stack:
        needs_nobody = collectives.alone() and runtime.sharding.is_whole and not runtime.layers
        if not needs_nobody and stack.enter_context(runtime.calls.entered(call, owner, part)):
            stack.enter_context(gathered(runtime))
            stack.enter_context(collectives.as_if_alone(call))
        yield


def _lend_weights(runtime: Runtime) -> None:
    with gathered(runtime):
        pass


class Interrupted(BaseException):
    """Raised on every rank, to leave an evaluation so that a checkpoint can be saved."""


class Breaks:
    """Lets a job's evaluations be broken off, while a PreemptionCallback is listening."""

    def __init__(self) -> None:
        self._watch: Callable[[], Callable[[], bool]] | None = None
        self._on_break: Callable[[], None] | None = None
        self._is_due: Callable[[], bool] | None = None  # within an evaluation
        self.was_cut = False  # whether this rank has ended its pass early

    @classmethod
    @functools.cache
    def of(cls, job: Job) -> "Breaks":
        """The job's own."""
        return cls()

    def listen(self, watch: Callable[[], Callable[[], bool]] | None, on_break: Callable[[], None] | None) -> None:
        """Allow breaks, or with None no more.

        :param watch: is called as an evaluation begins, and returns the test of whether to break it off.
        :param on_break: is called on all ranks once they have left it. If that returns, the evaluation starts again.
        """
        self._watch = watch
        self._on_break = on_break
        self.was_cut = False

    def run(self, evaluate: Callable[[], T]) -> T:
        """Run an evaluation, which may be broken off once."""
        if self._watch is None or self._on_break is None or self._is_due is not None or collectives.alone():
            return evaluate()
        try:
            with overrides.attribute(self, "_is_due", self._watch()):
                return evaluate()
        except Interrupted:
            self.was_cut = False
        self._on_break()
        with overrides.attribute(self, "_is_due", lambda: False):
            return evaluate()

    def until_break(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches of one pass, which ends early on this rank when a break is due."""
        return batches if self._watch is None or collectives.alone() else itertools.takewhile(self._may_go_on, batches)

    def _may_go_on(self, batch: Any) -> bool:
        self.was_cut = bool(self._is_due and self._is_due())
        return not self.was_cut

    def leave_if_cut(self) -> None:
        """Raise on all ranks if any has cut its pass short. Collective."""
        if self._is_due and not collectives.alone() and collectives.maximum([self.was_cut])[0]:
            raise Interrupted
