"""Finding the weight of a loss: in `train_step`'s output, or in the graph of a Transformers model."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf.models import base_of, is_causal, is_of_installed_transformers
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.loss.weights import Weight

IGNORED = -100
_MEAN = 1  # torch's number for that reduction
_ARITHMETIC = ("AddBackward", "MulBackward", "DivBackward", "ToCopyBackward", "ViewBackward", "PreBackwardFunction")


def _field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def stated_weight(outputs: Any) -> Weight | None:
    """The `loss_weight` among a pass's outputs, if there is one."""
    value = _field(outputs, "loss_weight")
    return None if value is None else _checked(value)


def _checked(value: Any) -> Weight:
    """A bad value becomes NaN, which reaches every rank with the sum."""
    is_tensor = isinstance(value, torch.Tensor)
    if not (value.numel() == 1 if is_tensor else isinstance(value, numbers.Real)):
        found = f"a tensor of shape {list(value.shape)}" if is_tensor else repr(value)
        raise ValueError(f"loss_weight must be one number, such as (labels != -100).sum(), not {found}.")
    if is_tensor and value.device.type != CPU:
        weight = value.detach().as_subclass(torch.Tensor).float().reshape(())
        return torch.where(weight >= 0, weight, math.nan)
    number = float(value.detach() if is_tensor else value)
    return number if number >= 0 else math.nan


def transformers_weight(model: Any, batch: Any, outputs: Any) -> Weight | None:
    """How many labels the loss of a Transformers model, with or without peft, is a mean over."""
    model = base_of(model)
    if not is_of_installed_transformers(model):
        return None
    sources = _sources(_field(outputs, "loss"))
    if len(means := _cross_entropies(sources)) == 1:  # its own divisor, whatever the model has shifted or masked
        return _checked(means[0]._saved_total_weight)
    is_fused = not means and any(isinstance(node, BackwardCFunction) for node in sources)  # or compiled
    labels = _field(batch, "labels")
    if not (is_fused and model.get_output_embeddings() is not None and isinstance(labels, torch.Tensor)):
        return None
    return _checked((labels[..., int(is_causal(model)) :] != IGNORED).sum())


def _sources(loss: Any) -> list[Any]:
    """The autograd nodes from which plain arithmetic leads to this loss."""
    found = []
    waiting = [getattr(loss, "grad_fn", None)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if type(node).__name__.startswith(_ARITHMETIC):
            waiting += [earlier for earlier, _ in node.next_functions]
        else:
            found.append(node)
    return found


def _cross_entropies(nodes: list[Any]) -> list[Any]:
    return [node for node in nodes if type(node).__name__.startswith("NllLoss") and node._saved_reduction == _MEAN]


def ignores_labels(batch: Any, outputs: Any) -> bool:
    """Whether a batch, or a cross-entropy behind the loss, has labels of -100. It waits for a card."""
    targets = [node._saved_target for node in _cross_entropies(_sources(_field(outputs, "loss")))]
    return any(
        bool((t == IGNORED).any()) for t in tensors_in([targets, batch]) if t.dtype in (torch.int32, torch.int64)
    )
