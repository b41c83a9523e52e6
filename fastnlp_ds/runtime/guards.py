"""torch calls that act on `.grad` or on whole weights. ZeRO keeps those elsewhere, so each call is either made to work
or made to say so. On a model that is in no engine they do what they always did."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from deepspeed.runtime.zero import GatheredParameters

from .. import messages
from ..nn.spread import SpreadLayer
from .stepper import Stepper

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


@functools.cache
def install(steppers: Callable[[], list[Stepper]]) -> None:
    def waiting() -> list[Stepper]:
        return [stepper for stepper in steppers() if stepper.pending and not stepper.stepping]

    def zero_module(original: Any, module: torch.nn.Module, args: Arguments, kwargs: Keywords) -> None:
        owners = [s for s in waiting() if s.partitions.trains_any(module.parameters())]
        for stepper in owners:
            stepper.discard(module.parameters())
        if any(stepper.pending for stepper in owners):  # the step is to see zeros here, as at stages 2 and 3
            args, kwargs = (False,), {}
        original(*args, **kwargs)

    def zero_optimizer(original: Any, optimizer: torch.optim.Optimizer, args: Arguments, kwargs: Keywords) -> None:
        for stepper in waiting():
            if stepper.optimizer is optimizer:
                stepper.discard()
        original(*args, **kwargs)

    def clip(original: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        given = args[0] if args else kwargs.pop("parameters")
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        if any(stepper.partitions.trains_any(parameters) for stepper in waiting()):
            raise RuntimeError(
                "torch's clipping functions see `.grad`, which under DeepSpeed is one rank's gradient or nothing. "
                "Use TorchGradClipCallback, or edit the gradients in `with trainer.driver.gradients() as gradients`."
            )
        return original(parameters, *args[1:], **kwargs)

    def note_kept_edits(original: Any, context: Any, args: Arguments, kwargs: Keywords) -> Any:
        result = original(*args, **kwargs)
        for parameter in context.params if context.enabled and context.src_rank is not None else []:
            parameter.ds_version_kept = parameter._version
        return result

    wrapt.wrap_function_wrapper(torch.nn.Module, "zero_grad", zero_module)
    wrapt.wrap_function_wrapper(torch.optim.Optimizer, "zero_grad", zero_optimizer)
    # clip_grad_norm_ calls the first, so it is seen also by a script that imported it by name before now.
    wrapt.wrap_function_wrapper(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", clip)
    wrapt.wrap_function_wrapper(torch.nn.utils, "clip_grad_value_", clip)
    wrapt.wrap_function_wrapper(GatheredParameters, "__exit__", note_kept_edits)


def warn_if_partitioned(model: torch.nn.Module, action: str) -> None:
    fix = "Use trainer.save_model, or do it on every rank under `with trainer.driver.weights():`."
    if any(isinstance(module, SpreadLayer) and module._link for module in model.modules()):
        messages.warn_once(f"With experts or tables spread over ranks, {action} holds only this rank's part. {fix}")
    elif any(getattr(parameter, "ds_numel", 0) > parameter.numel() for parameter in model.parameters()):
        messages.warn_once(f"At ZeRO stage 3 {action} holds empty tensors. {fix}")


def before_state_dict(module: torch.nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        warn_if_partitioned(module, "the model's state_dict()")
