"""Letting the script call an optimizer's `step`, with or without a closure, and any further method of its class."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.loss.values import mean_over_ranks
from fastnlp_ds.training.loss.weights import times
from fastnlp_ds.training.optimizers.state import as_user_code
from fastnlp_ds.zero.optimizer.traits import has_known_step, wrapped_by
from fastnlp_ds.zero.optimizer.user_optimizer import move_state

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime


class _NotFinite(BaseException):
    """Leaves an optimizer's step whose gradients hold NaN or infinity, before it has changed anything."""


def take_over(runtime: "Runtime") -> list[Callable[[], Any]]:
    """Wrap the methods of the runtime's optimizers, and of those within them. Returns the functions that undo that."""
    undo = []
    for outer in runtime.optimizer or ():
        for optimizer in (outer, *wrapped_by(outer)):
            undo.append(_wrap(runtime, optimizer, "step", functools.partial(_step, outer, optimizer)))
            for name, _ in inspect.getmembers(type(optimizer), inspect.isfunction):
                if not (name.startswith("_") or hasattr(Optimizer, name)):
                    undo.append(_wrap(runtime, optimizer, name, functools.partial(_call, outer, name)))
    return undo


def _wrap(runtime: "Runtime", optimizer: Optimizer, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Call `around(runtime, method, ...)` between steps. The wrapper is a bound method, as torch's schedulers need."""
    original = getattr(optimizer, name)
    before = {key: value for key, value in vars(optimizer).items() if key == name}
    holder = [runtime]

    @functools.wraps(original)
    def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not holder or holder[0].is_updating:
            return original(*args, **kwargs)
        return around(holder[0], original, *args, **kwargs)

    bound = vars(optimizer)[name] = types.MethodType(method, optimizer)

    def undo() -> None:
        holder.clear()
        if vars(optimizer).get(name) is bound:  # or a scheduler has wrapped it in turn
            del vars(optimizer)[name]
            vars(optimizer).update(before)

    return undo


def _call(outer: Optimizer, name: str, runtime: "Runtime", method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method on whole weights, gradients and state."""
    inner = runtime.zero.inner
    if inner and outer in inner.replicated and runtime.engine.zero_offload_optimizer():
        for optimizer in (outer, *wrapped_by(outer)):
            move_state(optimizer)
    with as_user_code(runtime, f"optimizer.{name}()"):
        return method(*args, **kwargs)


def _step(outer: Optimizer, optimizer: Optimizer, runtime: "Runtime", method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Take the engine's step, in which `method` updates the parameters of `outer`, and no others move."""
    closure = args[0] if args else kwargs.get("closure")
    results = []
    if callable(closure):
        args = args[1:]
        kwargs.pop("closure", None)
        if not (runtime.trial or has_known_step(optimizer)):
            return _step_around_closure(outer, runtime, lambda own: method(own, *args, **kwargs), closure)
        with torch.enable_grad():
            results.append(closure())
    runtime.require_step().run_own({outer: lambda: results.append(method(*args, **kwargs))})
    return next(iter(results), None)


def _step_around_closure(outer: Optimizer, runtime: "Runtime", method: Any, closure: Callable[[], Any]) -> Any:
    """Run a step that may call its closure anywhere, as SAM and LBFGS do, as code of the user's."""
    step = runtime.require_step()
    access = runtime.access
    steps_before = runtime.engine.global_steps
    changes_before = access.sources.num_weight_changes
    losses: list[Any] = []

    def evaluate() -> Any:
        with access.meetings.in_session():
            has_begun = bool(losses or access.wholes.edited()) or access.sources.num_weight_changes > changes_before
        losses.append(_of_big_batch(runtime, closure()))
        if not step.settle() and not has_begun:
            raise _NotFinite
        return losses[-1]

    try:
        result = _call(outer, "step", runtime, method, evaluate)
    except _NotFinite:
        result = losses[0]
    if runtime.engine.global_steps == steps_before:  # or it has stepped an optimizer within it
        step.run_own({})
    return result


def _of_big_batch(runtime: "Runtime", given: Any) -> Any:
    """The loss of all ranks' batches, if a closure has `given` that of its backward pass. Collective."""
    step = runtime.require_step()
    if not isinstance(given, torch.Tensor | float) or step.latest is None or runtime.group.replicas.size == 1:
        return given
    own, part = step.latest
    with runtime.access.paused("the end of a closure"), step.unwatched():
        value = torch.as_tensor(given).detach()
        is_latest = torch.allclose(value.to(own), own, rtol=1e-6, atol=0, equal_nan=True)
        if not all(collectives.gather(is_latest)):
            return given
        if part is not None:
            whole = mean_over_ranks(torch.as_tensor(part), runtime.job)
        else:
            weight = step.batch.weight
            whole = mean_over_ranks(times(own, weight), runtime.job)
            whole /= mean_over_ranks(torch.as_tensor(weight), runtime.job)
    return whole.to(value.device).reshape(value.shape) if torch.is_tensor(given) else whole.item()
