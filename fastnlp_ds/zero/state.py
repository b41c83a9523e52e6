"""Reading and writing the weights and optimizer state of a live engine by parameter, whatever its stage."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fastnlp_ds.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import checksum, map_tensors, moved, on_raw
from fastnlp_ds.zero.attributes import RESIZED, own_part, shape_of
from fastnlp_ds.zero.optimizer.block_state import InMemory, SavedState, Sliceable, for_this_rank, split_state
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer
from fastnlp_ds.zero.sharding import MasterBlock, Piece, Sharding


def merge_master_weights(master: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """`live`, with the extra digits of `master` wherever that still rounds to it."""
    live = live.to(master.device)
    return torch.where(master.to(live.dtype) == live, master, live.to(master.dtype))


def _is_low(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _wide(tensor: torch.Tensor, *, copy: bool) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=copy)


def saved_state(states: Mapping[nn.Parameter, Mapping[str, Any]]) -> SavedState:
    """Whole optimizer state, in the form in which an engine takes it."""
    parts = {parameter: split_state(state) for parameter, state in states.items() if state}
    return {p: (scalars, {key: InMemory(t) for key, t in tensors.items()}) for p, (scalars, tensors) in parts.items()}


class EngineState:
    """Moves tensors between an engine's shards and whole parameters. Whatever reads or writes tensors is collective."""

    def __init__(self, sharding: Sharding, inner: InnerOptimizer | None, model: nn.Module) -> None:
        self._sharding, self._model = sharding, model
        self._inner: Any = inner  # without one there are no blocks
        self._digits: dict[nn.Parameter, torch.Tensor] = {}  # this rank's part in fp32, of frozen weights once edited
        self.accept_weights()

    @on_raw
    def accept_weights(self) -> None:
        """Note that the engine has set the weights, so that any later change is an edit."""
        self._sharding.accept_edits()

    def edited(self) -> list[nn.Parameter]:
        """The parameters whose own tensors were changed on this rank, by `load_state_dict` say."""
        return list(self._sharding.edits())

    @on_raw
    def check_edits(self, exempt: Container[nn.Parameter] = ()) -> None:
        """Raise unless all ranks have made the same edits."""
        sharding, edits = self._sharding, self._sharding.edits()
        own = [number for number, p in enumerate(sharding.parameters) if p in edits and p not in exempt]
        edited = [sharding.parameters[number] for number in sorted(set().union(*collectives.gather(own)))]
        edited = [
            parameter for parameter in edited if parameter not in sharding.experts and parameter not in sharding.slices
        ]
        sums = [edits.get(p) if sharding.shards_weights else checksum(p) for p in edited]
        found = collectives.gather([None if each is None else each.tolist() for each in sums]) if edited else []
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        for parameter, *each in zip(edited, *found, strict=True):
            if sharding.is_resized(parameter):
                raise RuntimeError(RESIZED.format(names.get(parameter)))
            if each.count(each[0]) < len(each):
                raise RuntimeError(
                    f"{names.get(parameter)} was edited on some ranks only, or differently on each. Make the same edit "
                    f"on every rank, or under `with trainer.driver.weights(write=True):`, which keeps rank 0's."
                )

    def follow_edits(self) -> None:
        """Copy edited weights to their masters, which a step would write over them. No other rank takes part.

        Until then the masters stay as they are, so a 16-bit weight that is put back has lost no digits.
        """
        sharding, edited = self._sharding, self._sharding.edits()
        sharding.bring_back()
        for block in dict.fromkeys(
            sharding.block_of[parameter] for parameter in edited if parameter in sharding.pieces
        ):
            with self._inner.opened(block, write=True):
                for piece in () if sharding.is_own_master(block) else block.pieces:
                    if piece.parameter in edited:
                        self._set_master(
                            block, piece, merge_master_weights(piece.of(block.master), sharding.live(piece))
                        )
        self.accept_weights()

    def _set_master(self, block: MasterBlock, piece: Piece, values: torch.Tensor) -> None:
        target = block.master.detach() if self._sharding.replicated else piece.of(block.master)
        target.copy_(values.reshape(target.shape))

    def is_at_hand(self, parameter: nn.Parameter, *, rounded: bool) -> bool:
        """Whether `whole_weight` needs no other rank. `rounded` says that the model's own digits will do."""
        sharding = self._sharding
        is_split = (parameter in sharding.pieces and not sharding.replicated) or sharding.shards_weights
        has_more_digits = (
            is_split and _is_low(parameter) and (parameter in sharding.pieces or parameter in self._digits)
        )
        return sharding.is_present(parameter) and (rounded or not has_more_digits)

    @on_raw
    def whole_weight(self, parameter: nn.Parameter, *, alone: bool) -> torch.Tensor:
        """A copy of one weight, in fp32 with all the digits that the engine has."""
        sharding, holder = self._sharding, self._sharding.holder(parameter)
        piece = sharding.local_piece(holder)
        is_split = sharding.is_sharded(holder) or (holder in sharding.pieces and not sharding.replicated)
        if alone and is_split:
            return _wide(parameter.detach(), copy=True)
        values = sharding.live(piece)
        if holder in sharding.pieces and _is_low(holder):
            with self._inner.opened(block := sharding.block_of[holder]):
                values = merge_master_weights(piece.of(block.master), values)
        elif holder in self._digits:
            values = merge_master_weights(self._digits[holder], values)
        else:
            values = _wide(values, copy=not is_split)
        if alone:
            return values.view(parameter.shape)
        return dict(sharding.assemble(piece, values, sliced=is_split))[parameter]

    @on_raw
    def set_weight(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        """Set one weight and its master, which all ranks must do alike. It takes no exchange."""
        sharding, whole = self._sharding, own_part(parameter, whole)
        sharding.set_live(parameter, whole)
        piece, block = sharding.local_piece(parameter), sharding.block_of.get(parameter)
        own = whole.reshape(-1)[piece.start : piece.stop]
        if block and block.master.numel() + sharding.on_disk(block) and not sharding.is_own_master(block):
            with self._inner.opened(block, write=True):
                self._set_master(
                    block, piece, merge_master_weights(piece.of(block.master), own) if _is_low(own) else own
                )
        elif block is None and _is_low(parameter) and sharding.holder(parameter) is parameter:
            self._digits[parameter] = own.to(torch.float32, copy=True)

    @on_raw
    def show(self, parameter: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        """Point a whole weight at other values, which counts as no edit, and return those that it had."""
        before, parameter.data = parameter.data, values.to(parameter.device, parameter.dtype)
        return before

    @on_raw
    def write_optimizer_state(self, optimizer: torch.optim.Optimizer, state: SavedState) -> None:
        """Replace one optimizer's state. No other rank takes part."""
        for block in (each.block for each in self._inner.states.values() if each.user is optimizer):
            with self._inner.opened(block, write=self._sharding.on_disk(block)):
                self._inner.write_state(block, state)

    @on_raw
    def write(
        self, weights: Mapping[nn.Parameter, Sliceable], state: SavedState | None = None, *, keep_edits: bool = False
    ) -> None:
        """Set weights and optimizer state. With `keep_edits`, `weights` only restores digits that the model's lack."""
        sharding, weights = self._sharding, {p: for_this_rank(p, source) for p, source in weights.items()}
        with sharding.writing(), torch.no_grad():
            for block in sharding.blocks:
                with self._inner.opened(block, write=True):
                    for piece in block.pieces:
                        values = piece.of(block.master)
                        if piece.parameter in weights:
                            values = weights[piece.parameter].read(piece.start, piece.stop)
                        if keep_edits or piece.parameter not in weights:
                            values = merge_master_weights(values, sharding.live(piece))
                        self._set_master(block, piece, values)
                    if state is not None:
                        self._inner.write_state(block, state)
                    sharding.copy_to_model(block)
            for parameter, source in weights.items():
                if parameter not in sharding.pieces and sharding.holder(parameter) is parameter and not keep_edits:
                    self._digits.pop(parameter, None)
                    sharding.set_live(parameter, source.read(0, shape_of(parameter).numel()).view(shape_of(parameter)))
        self.accept_weights()

    @on_raw
    def trained(
        self, after_block: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Piece, torch.Tensor, Any, bool]]:
        """Yield each trained piece, its master's values, its state tensors, and whether those are slices as it is.

        All are valid until `after_block` has been called.
        """
        sharding, edited = self._sharding, self._sharding.edits()
        for block in sharding.blocks:
            with self._inner.opened(block) as state:
                for piece in block.pieces:
                    values = block.master.detach() if sharding.replicated else piece.of(block.master)
                    if piece.parameter in edited and values.numel() and not sharding.is_resized(piece.parameter):
                        values = merge_master_weights(values.detach(), sharding.live(piece).view(values.shape))
                    yield piece, values, split_state(state.user.state.get(piece.parameter, {}))[1], state.sliced
                after_block()

    def scalars(self) -> dict[nn.Parameter, tuple[dict[str, Any], dict[str, torch.dtype]]]:
        """Each trained parameter's scalar state, and the types of its tensors, from a rank that holds some of it."""
        own, numbers = {}, {parameter: number for number, parameter in enumerate(self._sharding.pieces)}
        for state in self._inner.states.values() if self._inner else ():
            for piece in state.pieces:
                scalars, tensors = split_state(state.user.state.get(piece.parameter, {}))
                own[numbers[piece.parameter]] = moved(scalars, CPU), {key: t.dtype for key, t in tensors.items()}
        for theirs in [] if self._sharding.replicated else collectives.gather(own):
            own = theirs | own
        return {parameter: own.get(number, ({}, {})) for parameter, number in numbers.items()}

    @on_raw
    def whole_weights(self, wanted: Callable[[nn.Parameter], bool]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield one whole parameter at a time: in fp32 if it is trained, and in the model's precision if not."""
        sharding = self._sharding
        for piece, values, *_ in self.trained():
            if wanted(piece.parameter) and sharding.is_resized(piece.parameter):
                yield piece.parameter, piece.parameter.detach().float()
            elif wanted(piece.parameter):
                live = sharding.live(piece)
                yield from sharding.assemble(
                    piece, merge_master_weights(values.detach().reshape(-1), live) if _is_low(live) else live
                )
        for parameter in filter(wanted, dict.fromkeys([*sharding.parameters, *self._model.parameters()])):
            if parameter not in sharding.pieces and sharding.holder(parameter) is parameter:
                live = sharding.live(piece := sharding.local_piece(parameter))
                live = merge_master_weights(self._digits[parameter], live) if parameter in self._digits else live
                yield from sharding.assemble(piece, live, sliced=sharding.is_sharded(parameter))

    @on_raw
    def whole_optimizer_state(self) -> dict[nn.Parameter, dict[str, Any]]:
        """The state as a plain torch optimizer would hold it, on the CPU."""
        whole, described = dict[nn.Parameter, Any](), self.scalars()
        for piece, values, tensors, sliced in self.trained():
            if self._sharding.is_resized(piece.parameter):
                continue
            (scalars, dtypes), members = described[piece.parameter], self._sharding.members(piece.parameter)
            whole |= {member: map_tensors(dict(scalars), torch.clone) for member in members}
            if sliced or self._sharding.replicated:
                for key, dtype in dtypes.items():
                    own = tensors.get(key, values.new_empty(0, dtype=dtype))
                    for member, entry in self._sharding.assemble(piece, own):
                        whole[member][key] = entry.to(CPU, copy=True)
            else:
                for place, theirs in collectives.gather(
                    (list(map(id, members)).index(id(piece.parameter)), moved(tensors, CPU))
                ):
                    whole[members[place]] |= theirs
        return whole

    @on_raw
    def take_rank_zeros(self, wanted: Iterable[nn.Parameter]) -> None:
        """Give all ranks the values that rank 0 has in weights that are whole."""
        sharding = self._sharding
        for parameter in wanted:
            if sharding.is_present(parameter) and parameter not in sharding.experts:
                parameter.detach().copy_(collectives.from_rank_zero(parameter.detach(), sharding.engine.device))

    def go_without_engine(self, inner: Any) -> None:
        """Read the optimizer's state through another object from now on."""
        self._inner = inner
