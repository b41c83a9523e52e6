"""What surrounds an evaluation or a prediction: running it on one rank alone, and breaking it off for a preemption."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Part
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.evaluation.loop import weights_fit
from fastnlp_ds.training.full_tensors.weight_blocks import lend_weights, whole_model
from fastnlp_ds.training.runtime import Runtime

T = TypeVar("T")


@contextmanager
def evaluating(runtime: Runtime, call: str, owner: object) -> Iterator[None]:
    """Begin a call that evaluates. If other ranks have passed it by, the block runs `collectives.alone()`."""

    def part() -> Part | None:
        has_room = runtime.sharding.is_whole or weights_fit(runtime)
        return Part(lend_weights, runtime) if has_room and not runtime.split.plan else None

    with ExitStack() as stack:
        needs_nobody = collectives.alone() and runtime.sharding.is_whole and not runtime.layers
        if not needs_nobody and stack.enter_context(runtime.calls.entered(call, owner, part)):
            stack.enter_context(whole_model(runtime))
            stack.enter_context(collectives.as_if_alone(call))
        yield


class Interrupted(BaseException):
    """Raised on every rank, to leave an evaluation so that a checkpoint can be saved."""


class Breaks:
    """Lets evaluations be broken off. A job has one while a PreemptionCallback is listening.

    :param watch: is called as an evaluation begins, and returns the test of whether to break it off.
    :param on_break: is called on all ranks once they have left it. If that returns, the evaluation starts again.
    """

    def __init__(self, watch: Callable[[], Callable[[], bool]], on_break: Callable[[], None]) -> None:
        self.watch, self.on_break = watch, on_break
        self.is_due: Callable[[], bool] | None = None  # within an evaluation
        self.was_cut = False


def _never() -> bool:
    return False


def interruptible(job: Job, evaluate: Callable[[], T]) -> T:
    """Run an evaluation, which a preemption may break off once."""
    breaks: Breaks | None = job.breaks
    if breaks is None or breaks.is_due is not None or collectives.alone():
        return evaluate()
    try:
        with overrides.attribute(breaks, "is_due", breaks.watch()):
            return evaluate()
    except Interrupted:
        breaks.was_cut = False
    breaks.on_break()
    with overrides.attribute(breaks, "is_due", _never):
        return evaluate()


class UntilBreak:
    """A dataloader whose pass ends early on this rank when a break is due."""

    def __init__(self, loader: Any, breaks: Breaks) -> None:
        self._loader, self._breaks = loader, breaks

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __iter__(self) -> Iterator[Any]:
        return itertools.takewhile(self._may_go_on, iter(self._loader))

    def _may_go_on(self, batch: Any) -> bool:
        self._breaks.was_cut = bool(self._breaks.is_due and self._breaks.is_due())
        return not self._breaks.was_cut


def break_off_if_cut(job: Job) -> None:
    """Raise on all ranks if any has cut its pass short. Collective."""
    breaks: Breaks | None = job.breaks
    if breaks and breaks.is_due and not collectives.alone() and collectives.maximum([breaks.was_cut])[0]:
        raise Interrupted
