"""Refusing edits that code around an optimizer's step would make to one rank's part alone."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer


def _marks(tensors: Iterable[torch.Tensor | None]) -> str:
    """Something that an edit changes. One through `.data` leaves the version as it is."""
    return repr([t if t is None else (t._version, t.detach().norm().item()) for t in tensors])


def _is_hooked(optimizer: Optimizer) -> bool:
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return False
    step: Any = vars(optimizer).get("step")
    by_scheduler = hasattr(step, "_wrapped_by_lr_sched") and inspect.ismethod(step.__wrapped__)
    return bool(
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or (step and not by_scheduler)
    )


@contextmanager
def hooks_only_read(optimizer: Optimizer) -> Iterator[None]:
    """Surround a step on part of the parameters. Raise if a hook, or a function put in place of `step`, edits them."""
    if not _is_hooked(optimizer):
        yield
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    seen: list[str] = []

    def look(*_: Any) -> None:
        seen.append(_marks([*parameters, *(parameter.grad for parameter in parameters)]))

    look()
    with optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look) as after:
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)  # type: ignore[attr-defined]
        yield
    look()
    if seen[0] != seen[1] or seen[-2] != seen[-1]:
        raise RuntimeError(
            f"A hook or wrapper around {type(optimizer).__name__}.step edits gradients or weights, and sees only this "
            f"rank's part of them. Edit in a callback, under trainer.driver.gradients() or weights(write=True), or "
            f"set `optimizer.mixes_parameters = True` before you build the Trainer."
        )


def guard_methods(optimizer: Optimizer, is_stepping: Callable[[], bool]) -> list[Callable[[], Any]]:
    """Raise if a class's further methods set weights from its state, as schedule-free's `eval` does.

    Returns the functions that remove the guards.
    """

    def guarded(method: Any) -> Any:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            if is_stepping() or not optimizer.state:
                return method(*args, **kwargs)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            with torch._C.DisableTorchFunction():  # whole weights would not fit the state
                before = _marks(parameters)
                result = method(*args, **kwargs)
                after = _marks(parameters)
            if after != before:
                raise RuntimeError(
                    f"{type(optimizer).__name__}.{method.__name__}() edits weights outside a step, and this rank has "
                    f"only part of the optimizer's state. Use 'deepspeed_stage_0'."
                )
            return result

        return run

    functions = inspect.getmembers(type(optimizer), inspect.isfunction)
    names = [
        name for name, _ in functions if not (name[0] == "_" or hasattr(Optimizer, name) or name in vars(optimizer))
    ]
    vars(optimizer).update({name: guarded(getattr(optimizer, name)) for name in names})
    return [functools.partial(vars(optimizer).pop, name, None) for name in names]
