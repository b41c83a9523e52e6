"""What `evaluate_step` leaves on the model's modules, such as attention maps, for a metric that reads it there."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.evaluation.metrics.state import DATA
from fastnlp_ds.zero.attributes import is_module_mark

Left = dict[tuple[int, str], Any]
"""Values by the number of their module and their name."""

_OF_EVERY_MODULE = set(vars(nn.Module()))


class ModelAttributes:
    """Finds the attributes that have changed since it was made. It finds none unless a metric refers to the model."""

    def __init__(self, model: nn.Module, metrics: Iterable[Any]) -> None:
        modules = list(model.modules())
        referred = {id(value) for metric in metrics for value in _referred_to_by(metric)}
        self._modules = [] if referred.isdisjoint(map(id, modules)) else modules
        self._at_first = {key: (value, _version_of(value)) for key, value in self._values().items()}

    def _values(self) -> Left:
        return {
            (number, name): value
            for number, module in enumerate(self._modules)
            for name, value in vars(module).items()
            if isinstance(value, DATA) and name not in _OF_EVERY_MODULE and not is_module_mark(name)
        }

    def changed(self) -> Left:
        """Those attributes, as they are now."""
        left = {}
        for key, value in self._values().items():
            first, version = self._at_first.get(key, (self, None))
            if first is not value or version != _version_of(value):
                left[key] = value
        return left

    @contextmanager
    def showing(self, left: Left) -> Iterator[None]:
        """Give this rank's modules, for a block, what `changed` has returned on any rank."""
        with ExitStack() as stack:
            for (number, name), value in left.items():
                stack.enter_context(overrides.own_attribute(self._modules[number], name, value))
            yield


def _referred_to_by(metric: Any) -> list[Any]:
    """A metric's attributes, and what its `update` names outside itself."""
    named = inspect.getclosurevars(inspect.unwrap(type(metric).update))
    children = vars(metric).get("_modules", {})
    return [*vars(metric).values(), *children.values(), *named.globals.values(), *named.nonlocals.values()]


def _version_of(value: Any) -> Any:
    """Something that changes when a value is edited in place."""
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else value._version
    if isinstance(value, dict | list):
        return [id(item) for item in (value.values() if isinstance(value, dict) else value)]
    return None
