"""Training a model's views as one process does, although ZeRO needs each weight contiguous and by itself.

Tensors that overlap get their own memory, gradients and optimizer state. For the optimizer's step, rank 0 lays them
into one memory again, so that each update lands on the one before. Then all take their values from there.
"""

import functools
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds import messages, overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import raw
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.engine import Zero
from fastnlp_ds.zero.optimizer.traits import ELEMENTWISE
from fastnlp_ds.zero.views.overlap import Overlap, View
from fastnlp_ds.zero.views.search import is_strided, overlapping, span_of


class ModelViews:
    """The overlaps and the strides of a model, noted before an engine takes it."""

    def __init__(self) -> None:
        self.overlaps: list[Overlap] = []
        self.strided: dict[nn.Parameter, torch.Tensor] = {}  # each that was not contiguous, with its like on "meta"

    @classmethod
    def take_from(cls, model: nn.Module, device: torch.device, spread: Container[torch.Tensor]) -> "ModelViews":
        """Note a model's views, and give each contiguous memory of its own. Raises if a `spread` one overlaps."""
        views = cls()
        parameters = dict(model.named_parameters())
        named = parameters | dict(model.named_buffers(remove_duplicate=False))
        found = [each for each in overlapping(named.values()) if isinstance(each[0], nn.Parameter)]
        for tensors in found:
            if tensors[0].device.type == device.type:  # or one process parts them too, as it moves the model
                members = set(tensors)
                own = {name: tensor for name, tensor in named.items() if tensor in members}
                views.overlaps.append(_overlap_of(model, own, device, spread))
        for parameter in parameters.values():
            if is_strided(parameter) and not parameter.is_contiguous():
                views.strided[parameter] = torch.empty_like(parameter.data, device="meta")
        for tensor in {*views.strided, *(tensor for tensors in found for tensor in tensors)}:
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        return views

    @property
    def overlapping(self) -> set[nn.Parameter]:
        """The parameters that share memory."""
        return {parameter for overlap in self.overlaps for parameter in overlap.parameters}

    def bind(self, zero: Zero) -> None:
        """Read and write in this engine."""
        for overlap in self.overlaps:
            overlap.bind(zero)
            for parameter in overlap.parameters:
                zero.layout(parameter).overlap = overlap

    def check(self) -> None:
        """Raise unless the tensors of each overlap agree. Collective."""
        for overlap in self.overlaps:
            overlap.checked_weight()

    def follow(self, loaded: Container[str]) -> None:
        """Pass what was loaded into the tensors of these names on to those that they overlap. Collective."""
        for overlap in self.overlaps:
            overlap.follow(loaded)

    @contextmanager
    def updating(self, zero: Zero) -> Iterator[None]:
        """Surround an engine's update. Collective."""
        trained = [overlap for overlap in self.overlaps if zero.sharding.trains_any(overlap.parameters)]
        memories = {overlap: overlap.checked_weight() for overlap in trained}
        around_step = functools.partial(_on_one_memory, memories)
        with overrides.attribute(zero.inner, "around_step", around_step) if memories else nullcontext():
            yield
        for overlap, memory in memories.items():
            overlap.set_weight(memory if zero.sharding.replicated else collectives.from_rank_zero(memory, zero.device))

    def restore(self, optimizers: Iterable[Optimizer], device: torch.device) -> None:
        """Give a released model and its optimizers' state their strides back, and the overlaps on `device`."""
        for parameter, like in self.strided.items():
            if parameter.shape == like.shape:
                parameter.data = _laid_out_as(like, parameter.data)
                for state in (each.state[parameter] for each in optimizers if parameter in each.state):
                    for key, value in state.items():
                        if isinstance(value, torch.Tensor) and value.shape == like.shape:
                            state[key] = _laid_out_as(like, value)
        with raw():
            for overlap in self.overlaps:
                attributes.strip_parameter(overlap.parameter)
                memory = overlap.joined({view: view.tensor for view in overlap.views}, device)
                for view in overlap.views:
                    view.tensor.data = view.of(memory)


def _laid_out_as(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, dtype=values.dtype, device=values.device).copy_(values)


def _overlap_of(
    model: nn.Module, tensors: dict[str, torch.Tensor], device: torch.device, spread: Container[torch.Tensor]
) -> Overlap:
    first = next(iter(tensors.values()))
    obstacle = None
    if any(tensor in spread for tensor in tensors.values()):
        obstacle = "one is spread over the ranks, as an expert, a table or by tensor_parallel"
    elif any(tensor.dtype != first.dtype for tensor in tensors.values()) or not first.is_floating_point():
        obstacle = "they do not have one floating-point type"
    elif any(_repeats_elements(tensor) for tensor in tensors.values()):
        obstacle = "one is expanded, and so repeats its elements"
    if obstacle:
        raise ValueError(
            f"{messages.some(tensors)} share their memory, which ZeRO cannot follow, since {obstacle}. To tie them, "
            f"use one parameter in both places. To part them, build them with .clone()."
        )
    start, stop = span_of(list(tensors.values()))
    views = []
    for name, tensor in tensors.items():
        module = model.get_submodule(name.rpartition(".")[0])
        parameter = tensor if isinstance(tensor, nn.Parameter) else None
        offset = (tensor.data_ptr() - start) // first.itemsize
        views.append(View(name, module, parameter, tensor.shape, tensor.stride(), offset))
    return Overlap(views, (stop - start) // first.itemsize, device)


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@contextmanager
def _on_one_memory(
    memories: dict[Overlap, torch.Tensor], optimizer: Optimizer, stepped: Container[nn.Parameter]
) -> Iterator[None]:
    """Point the `stepped` parameters at their overlaps' memories for an optimizer's step."""
    before = {}
    shown = {}
    for overlap in memories:
        for parameter, view in overlap.parameters.items():
            if parameter in stepped:
                memories[overlap] = memories[overlap].to(parameter.device)  # the host, under offload
                before[parameter] = parameter.data
                shown[parameter] = view.of(memories[overlap])
                parameter.data = shown[parameter]
    try:
        with _one_by_one(optimizer, shown) if type(optimizer) in ELEMENTWISE else nullcontext():
            yield
        if any(parameter.data_ptr() != values.data_ptr() for parameter, values in shown.items()):
            raise RuntimeError(
                f"{type(optimizer).__name__} gives parameters new memory, which in one process ends their sharing of "
                f"it. Have it update them in place, or build them with .clone()."
            )
    finally:
        for parameter, values in before.items():
            parameter.data = values


@contextmanager
def _one_by_one(optimizer: Optimizer, parameters: Container[nn.Parameter]) -> Iterator[None]:
    """Keep these out of torch's kernels for many tensors, whose writes to one memory would race on a card."""
    groups = []
    for group in optimizer.param_groups:
        groups.append(group | {"params": [p for p in group["params"] if p not in parameters]})
        if own := [p for p in group["params"] if p in parameters]:
            groups.append(group | {"params": own, "foreach": False, "fused": False})
    with overrides.attribute(optimizer, "param_groups", groups):
        yield
