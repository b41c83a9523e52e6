"""Finding the weight that a script states for its loss, or that a Transformers model implies."""

import math
import numbers
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf.models import base_of, is_transformers
from fastnlp_ds.training.loss import kinds
from fastnlp_ds.training.loss.terms import terms_of
from fastnlp_ds.training.loss.weights import Weight


def field_of(outputs: Any, name: str) -> Any:
    """One of a pass's outputs, or None."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def set_field(outputs: Any, name: str, value: Any) -> None:
    """Replace one of a pass's outputs, in a dict or a dataclass."""
    if isinstance(outputs, MutableMapping):
        outputs[name] = value
    else:
        object.__setattr__(outputs, name, value)


def stated_weight(outputs: Any) -> Weight | None:
    """The `loss_weight` among a pass's outputs, if there is one. A bad value becomes NaN, which reaches every rank."""
    if (value := field_of(outputs, "loss_weight")) is None:
        return None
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
    """How many labels a Transformers model's loss is a mean over. It is for passes outside the Trainer's loop."""
    loss = field_of(outputs, "loss")
    if not (is_transformers(base_of(model)) and isinstance(loss, torch.Tensor)):
        return None
    has_head = base_of(model).get_output_embeddings() is not None
    own = kinds.Batch(1, kinds.labels_in(batch) if has_head else None, kinds.has_causal(model))
    terms = terms_of(loss)[:1]
    kind = kinds.guess(terms, own, 1) if terms else kinds.Kind.SAMPLES
    is_counted = kind in (kinds.Kind.LABELS, kinds.Kind.NEXT_LABELS) or any(
        t.key.node.startswith("NllLoss") for t in terms
    )
    return (
        None
        if kind in (kinds.Kind.SAMPLES, kinds.Kind.SUM) or not is_counted
        else kinds.amount(kind, terms, own, pooled=False).count
    )
