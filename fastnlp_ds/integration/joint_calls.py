"""The Trainer's and the Evaluator's methods that take all ranks. Each begins with a meeting, as `calls` describes."""

import functools
import io
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.data import loaders
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Calls, Part
from fastnlp_ds.evaluation.entry import UntilBreak, evaluating, interruptible
from fastnlp_ds.training.runtime import Runtime

Function = Callable[..., Any]


def follow(trainer: Any, calls: Calls) -> None:
    """Have a new Trainer's methods meet the other ranks first."""
    calls.register(trainer)
    for name in ("save_model", "save_checkpoint", "load_model", "load_checkpoint", "run"):
        method = getattr(trainer, name)
        on_others = functools.partial(_call, name) if name.startswith("save_") else None
        wrapper = functools.partial(together, calls, f"trainer.{name}()", trainer, method, on_others)
        setattr(trainer, name, functools.wraps(method)(functools.partial(_call_and_keep, wrapper, trainer, calls)))


def _call_and_keep(method: Function, trainer: Any, calls: Calls, /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    calls.keep(trainer)
    return result


def together(
    calls: Calls, call: str, owner: Any, method: Function, on_others: Function | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method of `owner`'s on all ranks.

    If only rank 0 has, the others get its arguments, and call `on_others` with them on their own `owner`.
    """

    def part() -> Part | None:
        if on_others is None:
            return None
        named = {key: _for_other_ranks(value) for key, value in kwargs.items()}
        return Part(functools.partial(on_others, **named), owner, tuple(map(_for_other_ranks, args)))

    while True:
        with calls.entered(call, owner, part) as others_are_coming:
            if not others_are_coming:
                return method(*args, **kwargs)


def _for_other_ranks(argument: Any) -> Any:
    """Only rank 0 calls a `model_save_fn`, which may not be fit to pickle. Each rank fills a buffer of its own."""
    if isinstance(argument, io.IOBase):
        return io.BytesIO()
    return _do_nothing if callable(argument) else argument


def _do_nothing(*_: Any) -> None:
    pass


def _call(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    getattr(owner, name)(*args, **kwargs)


def construct_evaluator(evaluator: Any, model: Any, construct: Callable[[], None]) -> None:
    """Build an Evaluator. One for a model that is in an engine may be built on rank 0 alone."""
    holders, call = Runtime.holding(model) if isinstance(model, nn.Module) else [], "Evaluator()"
    with ExitStack() as stack:
        if holders and not collectives.alone():
            runtime = holders[0]
            if stack.enter_context(runtime.access.calls.entered(call, runtime, lambda: Part(_do_nothing, runtime))):
                stack.enter_context(collectives.as_if_alone(call))
        construct()
        evaluator.driver.runtime.access.calls.register(evaluator)


def until_break(evaluator: Any, loader: Any) -> Any:
    """The loader for a pass of an Evaluator's, which a preemption may cut short."""
    breaks = evaluator.driver.runtime.job.breaks
    return loader if breaks is None or collectives.alone() else UntilBreak(loader, breaks)


def run_evaluator(evaluator: Any, run: Callable[[], Any]) -> Any:
    """Evaluate. A rank that does so alone reads all the data, and not only its share."""
    runtime = evaluator.driver.runtime
    with evaluating(runtime, "evaluator.run()", evaluator):
        if not (collectives.alone() and evaluator._dist_sampler):
            return interruptible(runtime.job, run)
        whole = {name: loaders.for_one_process(loader) for name, loader in evaluator.dataloaders.items()}
        with overrides.attribute(evaluator, "dataloaders", whole):
            return run()
