"""Patches to the torch calls that act on all gradients at once, so that they work on the shards and gather nothing.

On a model that is in no engine they do what they always did.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastnlp_ds import messages
from fastnlp_ds.devices.kernels import without_waiting
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.full_tensors.sources import Kind, key_of, runtime_of
from fastnlp_ds.training.full_tensors.user_code import Access
from fastnlp_ds.zero.optimizer.inner_optimizer import DIRECT_STEP, InnerOptimizer

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_TRAINER_GONE = (
    "This optimizer's Trainer has gone, and its state is still sharded over the ranks. Give it to another Trainer, or "
    "call trainer.driver.close() before you drop the Trainer."
)
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


@functools.cache
def install() -> None:
    """Apply the patches."""
    wrapt.wrap_function_wrapper(torch.nn.Module, "zero_grad", _zero_grad)
    wrapt.wrap_function_wrapper(torch.optim.Optimizer, "zero_grad", _zero_grad)
    wrapt.wrap_function_wrapper(torch.optim.Optimizer, "add_param_group", _add_group)
    register_optimizer_step_pre_hook(_refuse_own_step)
    for name, clip in (("clip_grad_norm_", _clip_norm), ("clip_grad_value_", _clip_value)):
        # Inside its no_grad decorator, where a script that has imported it by name finds it too.
        (cell,) = getattr(torch.nn.utils, name).__closure__
        cell.cell_contents = functools.partial(_clip, clip, cell.cell_contents)


def _between_steps() -> list[Any]:
    runtimes = access.runtimes if (access := Access.current()) else []
    return [runtime for runtime in runtimes if runtime.optimizer and not runtime.is_updating]


def _zero_grad(original: Any, owner: Any, args: Arguments, kwargs: Keywords) -> None:
    runtimes = [runtime for runtime in _between_steps() if runtime.step]
    is_module = isinstance(owner, torch.nn.Module)
    to_none = (*args, kwargs.get("set_to_none", True))[0]
    groups = [] if not runtimes else [owner.parameters()] if is_module else [g["params"] for g in owner.param_groups]
    own = [parameter for group in groups for parameter in group]
    holders = set(map(runtime_of, own))
    concerned = [runtime for runtime in runtimes if runtime in holders or owner is runtime.zero.inner]
    if not concerned:
        return original(*args, **kwargs)  # type: ignore[no-any-return]
    if any(runtime.trial for runtime in concerned):
        return None
    for runtime in concerned:
        runtime.step.left_out.difference_update(own)
        runtime.step.zero_grad(None if owner is runtime.zero.inner else own, set_to_none=to_none)
    if any(runtime.has_gradients and runtime.sharding.trains_any(own) for runtime in concerned):
        args = (False,)
        kwargs = {}  # the reduction has been done, and needs a gradient for every parameter
    with torch._C.DisableTorchFunction():
        original(*args, **kwargs)


def _add_group(original: Any, optimizer: Any, args: Arguments, kwargs: Keywords) -> None:
    """The script may begin to train something outside its model at any batch."""
    original(*args, **kwargs)
    for runtime in _between_steps():
        if runtime.step and not isinstance(optimizer, InnerOptimizer):
            runtime.step.gradients.outside.note_group(optimizer.param_groups[-1]["params"])


def _refuse_own_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for runtime in _between_steps():
        if optimizer in runtime.optimizer:
            if runtime.step and runtime.access.in_user_code:
                continue
            raise RuntimeError(DIRECT_STEP if runtime.step else _TRAINER_GONE)
        sharding = runtime.sharding
        held = (p for group in optimizer.param_groups for p in group["params"])
        sees_all = runtime.access.in_user_code or (sharding.replicated and runtime.mesh.size == 1)
        if runtime.has_gradients and not sees_all and sharding.trains_any(held):
            raise RuntimeError(DIRECT_STEP)
        left_out = runtime.step.left_out if runtime.step else ()
        if any(p.grad is None for group in optimizer.param_groups for p in group["params"] if p in left_out):
            raise RuntimeError(
                f"This {type(optimizer).__name__} holds parameters that are in none of the Trainer's optimizers, and "
                f"those get no gradient. Give it to the Trainer too: optimizers=[first, second]."
            )


def _clip(
    on_shards: Callable[..., Any], original: Callable[..., Any], parameters: Any, *args: Any, **named: Any
) -> Any:
    if not _between_steps():
        return original(parameters, *args, **named)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    runtimes = [runtime for runtime in dict.fromkeys(map(runtime_of, parameters)) if runtime and runtime.step]
    if not runtimes or any(runtime.is_updating for runtime in runtimes):
        return original(parameters, *args, **named)
    runtime = runtimes[0]
    access = runtimes[0].access
    if left_out := [name for name, p in runtime.model.named_parameters() if p in runtime.step.left_out & {*parameters}]:
        messages.warn_once(
            f"{messages.some(left_out)} are in no optimizer, so they get no gradient here and do not count in the "
            f"clipping. In PyTorch their gradients would pile up and count. Freeze them, and both are the same."
        )
    is_outermost = not (access.in_user_code or access.meetings.due)
    with access.user_code(runtime):
        with access.meetings.in_session():
            is_simple = runtime.has_gradients and all(runtime_of(p) is runtime for p in parameters)
            is_simple = is_simple and len(set(parameters)) == len(parameters)
        result = on_shards(runtime, parameters, *args, **named) if is_simple else NotImplemented
        result = original(parameters, *args, **named) if result is NotImplemented else result
    if is_outermost and not collectives.alone():
        access.meet("the clipping of gradients")
    return result


def _clip_norm(
    runtime: "Runtime", parameters: list[Any], max_norm: float, norm_type: float = 2.0, *args: Any, **named: Any
) -> Any:
    access = runtime.access
    error_if_nonfinite = (*args, named.get("error_if_nonfinite"))[0]
    with access.meetings.in_session():
        has_edits = any(key.kind is Kind.GRADIENT for key in access.wholes.edited())
    if float(norm_type) != 2 or (has_edits and math.isinf(max_norm)):
        return NotImplemented
    if has_edits:
        with access.paused("the clipping of gradients"):
            pass
    norm = access.gradient_norm(parameters)
    if error_if_nonfinite and not math.isfinite(norm):
        return NotImplemented
    if (factor := float(max_norm) / (norm + 1e-6)) < 1 and math.isfinite(norm):
        with access.paused("the clipping of gradients", [Kind.GRADIENT]):
            _agree(parameters, float(max_norm))
            runtime.require_step().gradients.multiply(factor, parameters)
    return without_waiting(norm, runtime.device)


def _clip_value(runtime: "Runtime", parameters: list[Any], clip_value: float, *_: Any, **__: Any) -> None:
    with runtime.access.paused("the clipping of gradients", [Kind.GRADIENT]):
        _agree(parameters, float(clip_value))
        runtime.require_step().gradients.clip_value(float(clip_value), parameters)


def _agree(parameters: list[Any], limit: float) -> None:
    own = limit, [key_of(Kind.GRADIENT, parameter).number for parameter in parameters]
    is_alone = collectives.alone() and runtime_of(parameters[0]).mesh.size > 1
    if is_alone or consistency.compare("the clipping of gradients", own).differing:
        raise RuntimeError("The ranks clip different gradients, or to different limits. Clip alike on every rank.")
