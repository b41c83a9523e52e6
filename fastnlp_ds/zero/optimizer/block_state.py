"""Presenting one block to the user's optimizer, and keeping its optimizer state: whole, or as this rank's slices.

DeepSpeed swaps and saves only tensors that lie directly under a master. So for slices each kind of state is one tensor
of the master's size, and what the user's optimizer holds for a parameter is views into those.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.state_view import own_state
from fastnlp_ds.zero.sharding import MasterBlock, Piece

Stepped = dict[nn.Parameter, tuple[torch.Tensor, torch.Tensor | None]]
"""For the parameters that this rank steps, their fp32 values and their gradient."""

_SCALARS = ("step", "mu_product", "eta", "mu")


class Sliceable(Protocol):
    """A tensor of which a rank can read just its own elements."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor."""


class InMemory:
    """A Sliceable of a tensor's values, which stand for the elements from `first` on."""

    def __init__(self, tensor: torch.Tensor, first: int = 0) -> None:
        self._tensor = tensor.detach()
        self._first = first
        self.shape = tuple(tensor.shape)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._tensor.reshape(-1)[start - self._first : stop - self._first]


SavedState = Mapping[nn.Parameter, tuple[Mapping[str, Any], Mapping[str, Sliceable]]]
"""Optimizer state by parameter: its scalars, such as `step`, and its tensors."""


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Part a parameter's optimizer state into what belongs to it as a whole, and what belongs to its elements."""
    tensors = {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and key != "step" and (value.dim() or key not in _SCALARS)
    }
    return {key: value for key, value in state.items() if key not in tensors}, tensors


class WholeState:
    """The state of a block that is one whole parameter. Here it may have any shape, as Adafactor's has."""

    is_flat = False

    def __init__(self, block: MasterBlock, user: Optimizer, by_master: dict[torch.Tensor, Any]) -> None:
        self.block = block
        self.user = user
        self._by_master = by_master
        self.pieces = block.pieces  # those of whose state this rank holds some

    @property
    def _own(self) -> Any:
        return own_state(self.user)

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those of whose state this rank holds some."""
        return [piece.parameter for piece in self.pieces]

    def open(self) -> None:
        """Make the user's state point at the block's tensors, which must be in memory."""

    def close(self) -> None:
        """Let go of the block's tensors, which are about to leave memory."""

    def begin_step(self, gradient: torch.Tensor | None, active: Container[nn.Parameter]) -> Stepped:
        """Cut the master and its gradient up by parameter. Those that are not `active` get no gradient."""
        parameter = self.pieces[0].parameter
        return {parameter: (self.block.master, gradient if parameter in active else None)}

    def end_step(self, stepped: Stepped) -> None:
        """Put the new values and the new state where DeepSpeed looks for them."""
        self._follow_user()

    def take_from_master(self) -> None:
        """Give the user's optimizer the state that DeepSpeed has loaded, or that it had before."""
        if state := self._by_master[self.block.master]:
            self._own[self.pieces[0].parameter] = state

    def write(self, saved: SavedState, *, on_device: bool, forget: Callable[[], None]) -> None:
        """Replace the state. `on_device` says where scalars go. `forget` is called if other tensors will hold it."""
        for parameter in self.parameters:
            scalars, tensors = saved.get(parameter, ({}, {}))
            state = self._own[parameter] = self._placed(scalars, on_device)
            for key, source in tensors.items():
                values = source.read(0, torch.Size(source.shape).numel()).reshape(source.shape)
                state[key] = values.to(self.block.master.device, self._dtype_for(values), copy=True)
        self._follow_user()

    def _follow_user(self) -> None:
        self._by_master[self.block.master] = self._own.get(self.pieces[0].parameter, {})

    def _placed(self, scalars: Mapping[str, Any], on_device: bool) -> dict[str, Any]:
        place = self.block.master.device if on_device else CPU
        return {key: value.to(place, copy=True) if torch.is_tensor(value) else value for key, value in scalars.items()}

    def _dtype_for(self, values: torch.Tensor) -> torch.dtype:
        return self.block.master.dtype if values.is_floating_point() else values.dtype


class DetachedState(WholeState):
    """Whole states of a block's parameters, of which DeepSpeed knows nothing."""

    def take_from_master(self) -> None:
        if any(torch.is_tensor(value) and value.any() for value in self._by_master[self.block.master].values()):
            raise ValueError(
                f"DeepSpeed's engine has run {type(self.user).__name__} on flat slices, and that state cannot be used "
                f"for whole tensors. Pass the model itself, or an engine that has not stepped."
            )

    def _follow_user(self) -> None:
        pass


class ReplicatedState(DetachedState):
    """The state of an optimizer that every rank steps whole, with that of the other ranks' experts."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [member for piece in self.pieces for member in layout_of(piece.parameter).members]


class FlatState(WholeState):
    """The state of a flat shard, of which an elementwise optimizer steps one slice for each parameter in it."""

    is_flat = True

    def __init__(self, block: MasterBlock, user: Optimizer, by_master: dict[torch.Tensor, Any]) -> None:
        super().__init__(block, user, by_master)
        self.pieces = [piece for piece in block.pieces if piece.start < piece.stop]
        self._values: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def _flat(self) -> dict[str, torch.Tensor]:
        return split_state(self._by_master[self.block.master])[1]

    def _point_at(self, part: Callable[[Piece, torch.Tensor], torch.Tensor]) -> None:
        flat = self._flat()
        self._values = [part(piece, self.block.master) for piece in self.pieces]
        for piece in self.pieces:
            state = self._own.get(piece.parameter, {})
            state.update({key: part(piece, flat[key]) for key in flat.keys() & state.keys()})

    def open(self) -> None:
        addresses = [tensor.data_ptr() for tensor in (self.block.master, *self._flat().values())]
        if addresses != self._addresses:
            self._point_at(Piece.of)
            self._addresses = addresses

    def close(self) -> None:
        self._point_at(lambda _, tensor: tensor.new_empty(0))
        self._addresses = []

    def begin_step(self, gradient: torch.Tensor | None, active: Container[nn.Parameter]) -> Stepped:
        assert gradient is not None
        self.open()
        stepped: Stepped = {}
        for piece, values in zip(self.pieces, self._values, strict=True):
            if piece.parameter in active:
                stepped[piece.parameter] = values, gradient[piece.offset : piece.offset + len(values)]
                self._own[piece.parameter] = self._own.get(piece.parameter) or _NewState(self, piece)
        return stepped

    def end_step(self, stepped: Stepped) -> None:
        for piece in self.pieces:
            if isinstance(state := self._own.get(piece.parameter), _NewState):
                self._own[piece.parameter] = dict(state)
        self._follow_user()

    def _follow_user(self) -> None:
        """DeepSpeed's own checkpoints have room for one set of scalars."""
        for piece in self.pieces[:1]:
            self._by_master[self.block.master].update(split_state(self._own.get(piece.parameter, {}))[0])

    def store(self, piece: Piece, key: str, values: torch.Tensor) -> torch.Tensor:
        """Copy a piece's values into the flat tensor of their key, and return their place in it."""
        flat = self._by_master[self.block.master]
        if key not in flat:
            flat[key] = torch.zeros_like(self.block.master, dtype=self._dtype_for(values), requires_grad=False)
        return piece.of(flat[key]).copy_(values)

    def take_from_master(self) -> None:
        scalars, flat = split_state(self._by_master[self.block.master])
        for piece in self.pieces:
            own = {key: value.clone() if torch.is_tensor(value) else value for key, value in scalars.items()}
            self._own[piece.parameter] = own | {key: piece.of(tensor) for key, tensor in flat.items()}
        self._addresses = []

    def write(self, saved: SavedState, *, on_device: bool, forget: Callable[[], None]) -> None:
        states = {piece: saved.get(piece.parameter, ({}, {})) for piece in self.pieces}
        if self._flat().keys() != {key for _, tensors in states.values() for key in tensors}:
            self._by_master[self.block.master].clear()
            forget()
        for piece, (scalars, tensors) in states.items():
            stored = {key: self.store(piece, key, each.read(piece.start, piece.stop)) for key, each in tensors.items()}
            self._own[piece.parameter] = self._placed(scalars, on_device) | stored
        self._follow_user()


class _NewState(dict[str, Any]):
    """Moves each tensor into the flat one as the optimizer makes it, so that the state is never in memory twice."""

    def __init__(self, owner: FlatState, piece: Piece) -> None:
        self._owner = owner
        self._piece = piece

    def __setitem__(self, key: str, value: Any) -> None:
        if split_state({key: value})[1]:
            value.data = self._owner.store(self._piece, key, value)
        super().__setitem__(key, value)
