"""Moving a metric's inputs, sums and attributes between ranks."""

import copy
import io
import numbers
import pickle
from collections import Counter, defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from fastNLP import Metric
from fastNLP.core.metrics.element import Element

from fastnlp_ds.data.sharding.samples import TensorPickler
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.evaluation.metrics.additive import SUM, SUM_IN_PLACE
from fastnlp_ds.tensors import tensors_in

DATA = (numbers.Number, str, bytes, type(None), torch.Tensor, np.ndarray, list, tuple, dict, set, deque)


class _Pickler(TensorPickler):
    """A tensor that is on a card arrives on the card of the rank that loads it."""

    refused: tuple[type, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self.refused):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        if isinstance(value, Element):
            return copy.copy, (value.value,)
        if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
            return copy.copy, (value.detach().as_subclass(torch.Tensor),)
        if isinstance(value, torch.Tensor) and value.device.type != CPU:
            return _on_own_device, (value.detach().to(CPU),)
        if type(value) is defaultdict and "<" in getattr(value.default_factory, "__qualname__", ""):  # a lambda
            return dict, (dict(value),)
        return super().reducer_override(value)


def _on_own_device(tensor: torch.Tensor) -> torch.Tensor:
    assert Job.latest is not None
    return tensor.to(Job.latest.device)


def packed(value: Any, what: str, refused: tuple[type, ...] = (torch.nn.Module,)) -> bytes:
    """A value as bytes for `pickle.loads` on another rank. `what` names it in an error."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.refused = refused
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{what} cannot be sent to another rank: {error}. Use tensors, arrays or other values that can be pickled."
        ) from error
    return buffer.getvalue()


def _scalar_of(element: Any) -> Any:
    return element.init_value if element._value is None else element.get_scalar()


class Sums:
    """The state of a metric that adds up, as `additive_state` describes it."""

    def __init__(self, metric: Any, state: dict[str, str]) -> None:
        self._metric = metric
        self._state = state
        self._reported = self._values()

    def _values(self) -> dict[str, Any]:
        values = {}
        for name in self._state:
            value = getattr(self._metric, name)
            if isinstance(value, Element):
                value = _scalar_of(value)
            values[name] = value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
        return values

    def may_change(self, name: str) -> bool:
        """Whether an attribute is of this state, or may be a view of it."""
        has_views = SUM_IN_PLACE in self._state.values() and tensors_in(getattr(self._metric, name, None))
        return name in self._state or bool(has_views)

    def take_gains(self) -> dict[str, Any] | None:
        """What this rank has added since it last said so, or None if it has had no batch."""
        metric = self._metric
        if not (metric._updated if isinstance(metric, Metric) else metric._update_count):
            return None
        before = self._reported
        self._reported = self._values()
        gains = dict(self._reported)
        for name, value in self._reported.items():
            if isinstance(value, Counter):
                gains[name] = {key: count - before[name][key] for key, count in value.items()}
            elif isinstance(value, list):
                gains[name] = value[len(before[name]) :]
            elif self._state[name] in (SUM, SUM_IN_PLACE):
                gains[name] = value - before[name]
        return gains

    def add(self, gains: dict[str, Any]) -> None:
        """Take in another rank's gains."""
        metric = self._metric
        if isinstance(metric, Metric):
            metric.check_backend(torch.empty(0))
            metric._updated = True
        else:
            metric._update_count += 1
            metric._computed = None
        for name, gain in gains.items():
            value = getattr(metric, name)
            if isinstance(value, Element):
                if not value.backend.is_specified():
                    value.backend._convert_backend("torch")
                value.fill_value(value.get_scalar() + gain)
            elif isinstance(value, Counter):
                value.update(gain)
            elif self._state[name] in ("max", "min"):
                setattr(metric, name, getattr(torch, self._state[name])(value, gain))
            elif self._state[name] == SUM_IN_PLACE:
                value.add_(gain.to(value.device))
            else:
                setattr(metric, name, value + gain)


class Attributes:
    """Finds what an evaluation has changed of a metric's plain data, such as a list of its last predictions."""

    def __init__(self, metric: Any, *, with_elements: bool = False) -> None:
        self._metric = metric
        self._with_elements = with_elements
        self._digests: dict[str, int] = {}
        self.take_changes()

    def _contents(self) -> dict[str, bytes]:
        contents = {}
        for name, value in vars(self._metric).items():
            if isinstance(value, Element) and self._with_elements:
                contents[name] = repr(float(_scalar_of(value))).encode()
            elif isinstance(value, DATA):
                with suppress(TypeError):
                    contents[name] = packed(value, name, (torch.nn.Module, torch.nn.Parameter, Element))
        return contents

    def take_changes(self) -> dict[str, bytes]:
        """The attributes that have changed since the last call."""
        contents = self._contents()
        before = self._digests
        self._digests = {name: xxhash.xxh3_64_intdigest(content) for name, content in contents.items()}
        return {name: content for name, content in contents.items() if self._digests[name] != before.get(name)}


def apply_changes(metric: Any, changes: dict[str, bytes]) -> None:
    """Give a metric another rank's attributes. A container is filled in place, since the script may hold it too."""
    for name, content in changes.items():
        own = vars(metric).get(name)
        value = pickle.loads(content)
        if isinstance(own, list | deque) and isinstance(value, type(own)):
            own.clear()
            own.extend(value)
        elif isinstance(own, dict | set) and isinstance(own, type(value)):
            own.clear()
            own.update(value)
        else:
            vars(metric)[name] = value
