"""Converting a Transformers model's tensors between memory and disk, with one group of them in memory at a time."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf import names


def to_disk(model: Any, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """The tensors as the model's own `save_pretrained` writes them."""
    if not names.has_rules(model):
        return tensors
    try:
        return _converted(names.groups_to_save(model, tensors), tensors)
    except Exception as error:
        messages.warn_once(
            f"Transformers cannot give the weights of {type(model).__name__} their names on disk ({error!r}), so they "
            f"keep those in memory. This version of Transformers opens them, and a server may not."
        )
        return tensors


def from_disk(model: Any, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """A file's tensors as the model has them. They may be so already, and then no conversion fits them better."""
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items() if hasattr(value, "shape")}
    candidates = [tensors]
    for groups in names.ways_to_load(model, tensors):
        with contextlib.suppress(RuntimeError, ValueError):  # they do not go together, so they are another model's
            candidates.append(_converted(groups, tensors))

    def fit(candidate: dict[str, Lazy]) -> tuple[int, int]:
        count = sum(shapes.get(key) == lazy.shape for key, lazy in candidate.items())
        return count, count - len(candidate)

    return max(candidates, key=fit)


def _converted(groups: Iterable[names.Group], tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """A conversion on the meta device gives each result's name and shape. The real one runs when it is fetched."""
    latest: dict[str, torch.Tensor] = {}

    def fetch(group: names.Group, name: str) -> torch.Tensor:
        assert group.convert is not None
        if name not in latest:
            latest.clear()
            latest.update(group.convert({key: tensors[key].fetch().detach().to(CPU) for key in group.keys}))
        return latest[name]

    converted = {}
    for group in groups:
        if group.convert is None:
            converted[group.new_name] = tensors[group.keys[0]]
            continue
        for name, empty in group.convert({key: tensors[key].without_values() for key in group.keys}).items():
            converted[name] = Lazy(empty.dtype, tuple(empty.shape), functools.partial(fetch, group, name))
    return converted
