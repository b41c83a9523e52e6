"""One stretch of memory that holds several of a model's tensors in one process, while an engine keeps them apart."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero.layout import Layout, layout_of

WOULD_PART = (
    "{} shares its memory with another tensor, and assigning to its `.data` would end that. Write "
    "`parameter.data.copy_(values)`, or build the two with .clone()."
)


@dataclass(frozen=True, eq=False)
class View:
    """Where a parameter or a buffer lies in the memory."""

    name: str
    module: nn.Module
    parameter: nn.Parameter | None
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @property
    def tensor(self) -> torch.Tensor:
        """The model's own tensor. A buffer becomes another object when it moves."""
        return self.module.get_buffer(self.name.rpartition(".")[2]) if self.parameter is None else self.parameter

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        """Its part of a flat tensor that stands for the memory."""
        return memory.as_strided(self.shape, self.stride, self.offset)


class Overlap(Layout):
    """The layout of the memory itself, whose weight is one flat tensor. Its `parameter` is an empty stand-in."""

    def __init__(self, views: list[View], numel: int, device: torch.device) -> None:
        super().__init__(nn.Parameter(torch.empty(0, device=device), requires_grad=False))
        self.views = views
        self.parameters = {view.parameter: view for view in views if view.parameter is not None}
        self.names = messages.some(view.name for view in views)
        self.numel = numel
        self.attach()

    def has_whole_weight(self, *, rounded: bool) -> bool:
        return all(self.zero.layout(parameter).has_whole_weight(rounded=rounded) for parameter in self.parameters)

    def _read(self, *, alone: bool = False) -> dict[View, torch.Tensor]:
        """Each view's values. The trained ones come last, as they have the most digits."""
        values = {view: view.tensor for view in self.views if view.parameter is None}
        for layout in sorted(map(self.zero.layout, self.parameters), key=lambda layout: layout.is_trained):
            values[self.parameters[layout.parameter]] = layout.whole_weight(alone=alone)
        return values

    def joined(self, values: dict[View, torch.Tensor], device: torch.device) -> torch.Tensor:
        """The memory after these values have been written into it, in their order."""
        memory = torch.zeros(self.numel, dtype=torch.float32, device=device)
        for view, each in values.items():
            view.of(memory).copy_(each.detach())
        return memory

    @on_raw
    def whole_weight(self, *, alone: bool = False, keep: bool = True) -> torch.Tensor:
        return self.joined(self._read(alone=alone), self.zero.device)

    @on_raw
    def checked_weight(self) -> torch.Tensor:
        """The same. Raises unless the views agree where they overlap."""
        values = self._read()
        memory = self.joined(values, self.zero.device)
        dtype = min((view.tensor.dtype for view in self.views), key=lambda dtype: dtype.itemsize)
        for view, each in values.items():
            if not view.of(memory).to(dtype).allclose(each.to(memory.device, dtype), rtol=0, atol=0, equal_nan=True):
                raise RuntimeError(
                    f"{self.names} share their memory in one process. ZeRO keeps them apart, and they were given "
                    f"different values. Edit the parameter in a callback, or give all of them the new values. If "
                    f"they are not meant to share, build them with .clone()."
                )
        return memory

    @on_raw
    def set_weight(self, whole: torch.Tensor) -> None:
        self.set_buffers(whole)
        for parameter, view in self.parameters.items():
            self.zero.layout(parameter).set_weight(view.of(whole))

    @on_raw
    def set_buffers(self, whole: torch.Tensor) -> None:
        """Set the views that are buffers. A callback's pass reads those themselves, before its edits are stored."""
        for view in self.views:
            if view.parameter is None:
                view.tensor.data.copy_(view.of(whole))

    @on_raw
    def follow(self, loaded: Container[str]) -> None:
        """Give all views what has been loaded into those of these names. Collective."""
        values = self._read()
        order = sorted(self.views, key=lambda view: view.name in loaded)
        self.set_weight(self.joined({view: values[view] for view in order}, self.zero.device))

    def parts_of(self, whole: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        self.set_buffers(whole)
        for parameter, view in self.parameters.items():
            yield parameter, view.of(whole).contiguous()


def memory_of(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter whose whole weight holds this one's: itself, or the stand-in of its overlap."""
    overlap = layout_of(parameter).overlap
    return parameter if overlap is None else overlap.parameter


def part_of(parameter: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """A parameter's values in the whole weight of `memory_of(parameter)`."""
    layout = layout_of(parameter)
    if layout.overlap is None:
        return memory
    layout.overlap.set_buffers(memory)
    return layout.overlap.parameters[layout.parameter].of(memory)
