"""Finding the tensors of a model that have elements in common."""

from collections.abc import Iterable, Iterator

import torch


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it has values in ordinary memory, which ZeRO has not taken."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and "ds_id" not in vars(tensor)
    return is_plain and tensor.layout is torch.strided and not tensor.is_meta and tensor.numel() > 0


def span_of(tensors: list[torch.Tensor]) -> tuple[int, int]:
    """The address of their first byte, and the one after their last."""
    ends = []
    for tensor in tensors:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        ends.append(tensor.data_ptr() + (last + 1) * tensor.itemsize)
    return min(tensor.data_ptr() for tensor in tensors), max(ends)


def overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The sets of tensors that overlap, in the given order. Those that only lie side by side are in none."""
    places = {tensor: place for place, tensor in enumerate(dict.fromkeys(filter(is_strided, tensors)))}
    found = [sorted(run, key=places.__getitem__) for run in _runs(places) if len(run) > 1 and _has_common_element(run)]
    return sorted(found, key=lambda run: places[run[0]])


def _runs(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors by their addresses, cut wherever no span crosses."""
    run: list[torch.Tensor] = []
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (str(tensor.device), tensor.data_ptr())):
        if run and (tensor.device != run[0].device or tensor.data_ptr() >= end):
            yield run
            run = []
            end = 0
        run.append(tensor)
        end = max(end, span_of([tensor])[1])
    yield run


def _has_common_element(run: list[torch.Tensor]) -> bool:
    """Spans also cross where tensors take turns, as a matrix's columns do."""
    start, stop = span_of(run)
    unit = min(tensor.itemsize for tensor in run)
    is_taken = torch.zeros((stop - start) // unit, dtype=torch.bool)
    for tensor in run:
        width = tensor.itemsize // unit
        strides = [stride * width for stride in tensor.stride()]
        own = is_taken.as_strided([*tensor.shape, width], [*strides, 1], (tensor.data_ptr() - start) // unit)
        if own.any():
            return True
        own.fill_(True)
    return False
