"""One call of a backbone, and running it a chunk at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack

from fastnlp_ds.devices import randomness
from fastnlp_ds.hf.caches import is_cache
from fastnlp_ds.nn.spread import called_by_trainer
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.chunks.left_out import LeftOut, Source
from fastnlp_ds.training.chunks.settings import Settings
from fastnlp_ds.training.draws import RepeatedDecisions
from fastnlp_ds.training.rows import recompute
from fastnlp_ds.training.rows.plans import Dims, Plan
from fastnlp_ds.training.unrounded import MarkingNew


class ShapesDiffer(ValueError):
    """A backbone's chunks do not give outputs that can be joined."""


@dataclass(frozen=True)
class Call:
    """A module with its `forward`, and the arguments for that as `(args, kwargs)`."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]
    given: Any
    device: torch.device

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        """Those among the arguments."""
        return tensors_in(self.given)

    def num_rows(self, dims: Dims) -> int | None:
        """How many the arguments have in these dimensions, unless they disagree."""
        sizes = {tensor.shape[dim] for tensor, dim in zip(self.tensors, dims, strict=True) if dim is not None}
        return sizes.pop() if len(sizes) == 1 else None

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The arguments, with these in place of their own."""
        remaining = iter(tensors)
        return map_tensors(self.given, lambda _: next(remaining))

    def run(self, tensors: Sequence[torch.Tensor] | None = None) -> Any:
        """Make the call, perhaps with other tensors."""
        args, kwargs = self.given if tensors is None else self.with_tensors(tensors)
        return self.forward(*args, **kwargs)


class Chunked:
    """Makes a call in `count` chunks. Each finds the module as the call did, and so does its replay in backward.

    :param decides: whether the module draws single numbers, as for LayerDrop. All its chunks then draw the same.
    """

    def __init__(self, call: Call, plan: Plan, count: int, *, decides: bool) -> None:
        self._call = call
        self._plan = plan
        num_rows = call.num_rows(plan.inputs) or 0
        self._sizes = [len(range(number, num_rows, count)) for number in range(count)]
        # The script may go on to edit its activations in place. Ids stay views, whose values the host may know.
        floats = {id(t): t for t in call.tensors if t.is_floating_point() and not isinstance(t, nn.Parameter)}
        copies = {identity: tensor.clone() for identity, tensor in floats.items() if torch.is_grad_enabled()}
        self._tensors = [copies.get(id(tensor), tensor) for tensor in call.tensors]
        self._settings = Settings(call.module)
        self._marks_new = any(isinstance(mode, MarkingNew) for mode in _get_current_function_mode_stack())
        self._decisions = RepeatedDecisions() if decides else None
        self._random = randomness.capture(call.device) if plan.unread else {}
        self._autocast = torch.is_autocast_enabled(call.device.type), torch.get_autocast_dtype(call.device.type)
        self._has_gradients = torch.is_grad_enabled()
        self._first: Any = None  # chunk's outputs, while they are joined
        self._is_last = False

    def outputs(self) -> Any:
        """What the whole call would return, but without a cache of keys and values."""
        wanted = [number for number in range(len(self._plan.outputs)) if number not in self._plan.unread]
        wholes = self._joined(wanted, leaves_state=True)
        first = self._first
        self._first = None
        for number, own in enumerate(tensors_in(first)):
            if number not in wholes and (rows := self._plan.outputs[number]):
                shape = list(own.shape)
                shape[rows[0]] = shape[rows[0]] // max(self._sizes[0], 1) * sum(self._sizes)
                wholes[number] = LeftOut.of(
                    Source(functools.partial(self._after_all, number)), shape, own.dtype, own.device
                )
        numbers = iter(range(len(wholes)))
        return map_tensors(first, lambda _: wholes[next(numbers)])

    def _after_all(self, number: int) -> torch.Tensor:
        """An output that was left out, by running the chunks once more."""
        device = self._call.device
        is_cast, dtype = self._autocast
        with (
            randomness.preserved(device),
            torch.autocast(device.type, dtype, is_cast),
            torch.set_grad_enabled(self._has_gradients),
        ):
            randomness.restore(self._random, device)
            whole = self._joined([number], leaves_state=False)[number]
        self._first = None
        return whole

    def _joined(self, wanted: list[int], *, leaves_state: bool) -> dict[int, torch.Tensor]:
        call = self._call
        run = functools.partial(self._run_chunk, wanted)
        chunks = []
        for at, tensors in enumerate(self._chunks()):
            self._is_last = leaves_state and at == len(self._sizes) - 1
            chunks.append(recompute.run(call.module, run, tensors, {}, call.device))
        self._is_last = False
        return {number: self._join(number, parts) for number, *parts in zip(wanted, *chunks, strict=True)}

    def _chunks(self) -> Iterator[tuple[torch.Tensor, ...]]:
        """Each one's tensors. A chunk without rows only keeps this rank in step, and runs the first row."""
        keys = [(id(tensor), dim) for tensor, dim in zip(self._tensors, self._plan.inputs, strict=True)]
        pieces: dict[Any, list[torch.Tensor]] = {}  # a tensor that is given twice stays one
        for tensor, (identity, dim) in zip(self._tensors, keys, strict=True):
            if dim is None:
                pieces[identity, dim] = [tensor] * len(self._sizes)
            else:
                parts = tensor.split(self._sizes, dim)
                pieces[identity, dim] = [part if part.shape[dim] else parts[0].narrow(dim, 0, 1) for part in parts]
        return zip(*(pieces[key] for key in keys), strict=True)

    def _run_chunk(self, wanted: list[int], *tensors: torch.Tensor) -> list[torch.Tensor]:
        is_replay = torch._C._current_graph_task_id() >= 0
        with ExitStack() as stack:
            stack.enter_context(self._settings.as_they_were(keeps_changes=self._is_last))
            if self._marks_new and is_replay:
                stack.enter_context(MarkingNew())
            if self._decisions:
                stack.enter_context(self._decisions)
            stack.enter_context(called_by_trainer())
            outputs = self._call.run(tensors)
        found = tensors_in(outputs)
        if len(found) != len(self._plan.outputs):
            raise ShapesDiffer
        if self._first is None and not is_replay:
            self._first = _without_caches(outputs)
        return [found[number] for number in wanted]

    def _join(self, number: int, parts: list[torch.Tensor]) -> torch.Tensor:
        if (rows := self._plan.outputs[number]) is None:
            if len({part.shape for part in parts}) > 1:
                raise ShapesDiffer
            return parts[0]
        dim = rows[0]
        pairs = list(zip(parts, self._sizes, strict=True))
        if len({(part.shape[:dim], part.shape[dim] / max(size, 1), part.shape[dim + 1 :]) for part, size in pairs}) > 1:
            raise ShapesDiffer
        return torch.cat([part if size else part.narrow(dim, 0, 0) for part, size in pairs], dim)


def _without_caches(outputs: Any) -> Any:
    """A chunk's cache has only its own rows."""
    if type(outputs) in (tuple, list):
        return type(outputs)(None if is_cache(value) else value for value in outputs)
    for key, value in list(outputs.items()) if isinstance(outputs, Mapping) else ():
        if is_cache(value):
            outputs[key] = None
    return outputs
