"""The optimizers' state by parameter, as one process has it: gathering it, and storing the user's edits."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.tensors import map_tensors, moved, on_raw
from fastnlp_ds.zero.layout import Layout, layout_of
from fastnlp_ds.zero.optimizer.block_state import InMemory, split_state
from fastnlp_ds.zero.optimizer.state_view import States, mark_of, own_state, views_of
from fastnlp_ds.zero.optimizer.traits import Needs

if TYPE_CHECKING:
    from fastnlp_ds.zero.engine import Zero

_Report = dict[int, tuple[dict[str, Any], dict[str, tuple[torch.Size, torch.dtype]]]]
"""What a rank holds of a layout's members, by their places: the scalars, and each tensor's shape and type."""

_Found = Iterator[tuple[nn.Parameter, dict[str, Any]]]


@on_raw
def gather(zero: "Zero", wanted: Callable[[nn.Parameter], bool]) -> _Found:
    """Yield a copy of the state of each wanted parameter that has any. Collective."""
    sharding = zero.sharding
    for block in sharding.blocks:
        layouts = [layout_of(piece.parameter) for piece in block.pieces if not sharding.is_resized(piece.parameter)]
        layouts = [layout for layout in layouts if any(map(wanted, layout.members))]
        if not layouts:
            continue
        with zero.state.opened(block) as held:
            own = own_state(held.user)
            by_rank = collectives.gather([_report(layout, own) for layout in layouts])
            for layout, *reports in zip(layouts, *by_rank, strict=True):
                if not layout.is_in_engine:
                    found = _of_table(layout)
                elif held.is_flat or layout.is_split:
                    found = _assembled(layout, own, reports)
                else:
                    found = _from_holders(layout, own, reports)
                yield from ((member, state) for member, state in found if state and wanted(member))


def _report(layout: Layout, own: States) -> _Report:
    parts = {place: split_state(own[member]) for place, member in enumerate(layout.members) if own.get(member)}
    return {
        place: (moved(scalars, CPU), {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
        for place, (scalars, tensors) in parts.items()
    }


def _of_table(table: Any) -> _Found:
    yield table.parameter, table.whole_state()


def _assembled(layout: Layout, own: States, reports: list[_Report]) -> _Found:
    """Of tensors of which each rank has some elements."""
    scalars, described = next((each for report in reports for each in report.values()), ({}, {}))
    states = {member: map_tensors(dict(scalars), torch.clone) for member in layout.members}
    for key, (_, dtype) in described.items():
        part = own.get(layout.holder, {}).get(key, torch.empty(0, dtype=dtype))
        for member, whole in layout.assemble(part):
            states[member][key] = whole.detach()
    yield from states.items()


def _from_holders(layout: Layout, own: States, reports: list[_Report]) -> _Found:
    """Of tensors that some rank has whole."""
    device = layout.zero.device
    rank = dist.get_rank()
    for place, member in enumerate(layout.members):
        source = next((at for at, report in enumerate(reports) if place in report), None)
        if source is None:
            continue
        scalars, described = reports[source][place]
        state = map_tensors(dict(scalars), torch.clone)
        for key, (shape, dtype) in described.items():
            whole = torch.empty(shape, dtype=dtype, device=device)
            if rank == source:
                whole.copy_(own[member][key].detach())
            state[key] = collectives.from_rank_zero(whole, device, source)
        yield member, state


def has_edits(zero: "Zero") -> bool:
    """Whether this rank has edits that wait to be stored."""
    return any(view.edits() for view in views_of(zero.optimizers or ()))


def take_edits(zero: "Zero") -> States:
    """The edits, which all ranks must have alike. Those to a table's state are stored at once. Collective."""
    views = views_of(zero.optimizers or ())
    edits = {parameter: dict(state) for view in views for parameter, state in view.edits().items()}
    try:
        _check(zero, edits)
    except RuntimeError:
        for view in views:
            view.forget()
        raise
    for view in views:
        view.expire()
    tables = [parameter for parameter in edits if not layout_of(parameter).is_in_engine]
    for parameter in tables:
        layout_of(parameter).load({}, {parameter: _to_write(edits.pop(parameter))}, keep_edits=True)
    return edits


def _check(zero: "Zero", edits: States) -> None:
    names = {parameter: name for name, parameter in zero.model.named_parameters()} if edits else {}
    marks = {names[parameter]: mark_of(state) for parameter, state in edits.items()}
    first, *others = consistency.compare("the storing of an optimizer's state", marks).differing or [marks]
    for name in (name for other in others for name in first | other if first.get(name) != other.get(name)):
        raise RuntimeError(
            f"The optimizer's state of {name} was edited or loaded on some ranks only, or differently on each. Make "
            f"the same change on every rank."
        )
    for parameter, state in edits.items():
        _check_shapes(zero, parameter, names[parameter], state)


def _check_shapes(zero: "Zero", parameter: nn.Parameter, name: str, state: dict[str, Any]) -> None:
    assert zero.optimizers is not None
    shape = layout_of(parameter).shape
    for key, tensor in split_state(state)[1].items():
        if tensor.shape != shape and zero.optimizers.needs[zero.optimizers.by_parameter()[parameter]] is Needs.ELEMENTS:
            raise RuntimeError(
                f"The optimizer's state of {name} is cut as the weight is, so {key!r} must have the shape "
                f"{list(shape)}, not {list(tensor.shape)}. Keep it elsewhere, or set `optimizer.mixes_parameters = "
                f"True` before you build the Trainer."
            )


def _to_write(state: dict[str, Any], first: int = 0) -> tuple[dict[str, Any], dict[str, InMemory]]:
    scalars, tensors = split_state(state)
    return scalars, {key: InMemory(tensor, first) for key, tensor in tensors.items()}


@on_raw
def store_edits(zero: "Zero") -> None:
    """Give each rank its part of the edits. Collective."""
    assert zero.inner is not None
    edits = {parameter: _to_write(state) for parameter, state in take_edits(zero).items()}
    for block in zero.sharding.blocks:
        if not any(piece.parameter in edits for piece in block.pieces):
            continue
        with zero.state.opened(block, write=zero.sharding.on_disk(block)) as held:
            own = own_state(held.user)
            unedited = {
                piece.parameter: _to_write(own.get(piece.parameter, {}), piece.start if held.is_flat else 0)
                for piece in held.pieces
            }
            zero.inner.write_state(block, unedited | edits)
