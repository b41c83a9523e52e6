"""Reading and writing the weights and optimizer state of a live engine by parameter, whatever its stage."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import checksum, moved, on_raw
from fastnlp_ds.zero.attributes import RESIZED
from fastnlp_ds.zero.layout import is_16_bit, layout_of, merge_master_weights
from fastnlp_ds.zero.optimizer.block_state import InMemory, SavedState, Sliceable, split_state
from fastnlp_ds.zero.optimizer.state_view import own_state, views_of
from fastnlp_ds.zero.sharding import MasterBlock, Piece

if TYPE_CHECKING:
    from fastnlp_ds.zero.engine import Zero


def saved_state(states: Mapping[nn.Parameter, Mapping[str, Any]]) -> SavedState:
    """Whole optimizer state, in the form in which an engine takes it."""
    parts = {parameter: split_state(state) for parameter, state in states.items() if state}
    return {p: (scalars, {key: InMemory(t) for key, t in tensors.items()}) for p, (scalars, tensors) in parts.items()}


class EngineState:
    """Moves tensors between an engine's shards and whole parameters. Whatever reads or writes tensors is collective."""

    def __init__(self, zero: "Zero") -> None:
        self._zero = zero
        self._sharding = zero.sharding
        self._inner: Any = zero.inner  # without one there are no blocks
        self.clear_edits()

    def opened(self, block: MasterBlock, *, write: bool = False) -> AbstractContextManager[Any]:
        """A block in which a master and its optimizer state are in memory. With `write`, changes to them are kept."""
        return self._inner.opened(block, write=write)  # type: ignore[no-any-return]

    @on_raw
    def clear_edits(self) -> None:
        """Note that the engine has set the weights, so that any later change is an edit."""
        self._sharding.clear_edits()

    def edited(self) -> list[nn.Parameter]:
        """The parameters whose own tensors were changed on this rank, by `load_state_dict` say."""
        return list(self._sharding.edits())

    @on_raw
    def check_edits(self) -> None:
        """Raise unless all ranks have made the same edits to the weights that they have in common."""
        sharding = self._sharding
        edits = sharding.edits()
        own = [number for number, p in enumerate(sharding.parameters) if p in edits and layout_of(p).is_common]
        edited = [sharding.parameters[number] for number in sorted(set().union(*collectives.gather(own)))]
        sums = [edits.get(p) if sharding.shards_weights else checksum(p) for p in edited]
        found = collectives.gather([None if each is None else each.tolist() for each in sums]) if edited else []
        names = {parameter: name for name, parameter in self._zero.model.named_parameters()}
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
        sharding = self._sharding
        edited = self._sharding.edits()
        sharding.move_weights_back()
        for block in dict.fromkeys(
            sharding.block_of[parameter] for parameter in edited if parameter in sharding.pieces
        ):
            with self.opened(block, write=True):
                for piece in block.pieces:
                    if piece.parameter in edited and not sharding.is_own_master(block):
                        sharding.set_master(
                            block, piece, merge_master_weights(piece.of(block.master), sharding.live(piece))
                        )
        self.clear_edits()

    @on_raw
    def point_weight_at(self, parameter: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        """Point a whole weight at other values, which counts as no edit, and return those that it had."""
        before = parameter.data
        parameter.data = values.to(parameter.device, parameter.dtype)
        return before

    @on_raw
    def write(
        self, weights: Mapping[nn.Parameter, Sliceable], state: SavedState | None = None, *, keep_edits: bool = False
    ) -> None:
        """Set weights and optimizer state. With `keep_edits`, `weights` only restores digits that the model's lack."""
        sharding = self._sharding
        weights = {p: layout_of(p).own_source(source) for p, source in weights.items()}
        with sharding.writing(), torch.no_grad():
            for block in sharding.blocks:
                with self.opened(block, write=True):
                    for piece in block.pieces:
                        values = piece.of(block.master)
                        if piece.parameter in weights:
                            values = weights[piece.parameter].read(piece.start, piece.stop)
                        if keep_edits or piece.parameter not in weights:
                            values = merge_master_weights(values, sharding.live(piece))
                        sharding.set_master(block, piece, values)
                    if state is not None:
                        self._inner.write_state(block, state)
                    sharding.copy_to_model(block)
            for parameter, source in weights.items():
                layout = self._zero.layout(parameter)
                if not layout.is_trained and layout.holder is parameter:
                    layout.load_frozen(source, keep_edits=keep_edits)
        if state is not None:
            for view in views_of(self._zero.optimizers or ()):
                view.expire()
        self.clear_edits()

    @on_raw
    def trained_pieces(
        self, after_block: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Piece, torch.Tensor, Any, bool]]:
        """Yield each trained piece, its master's values, its state tensors, and whether those are slices as it is.

        All are valid until `after_block` has been called.
        """
        sharding = self._sharding
        edited = self._sharding.edits()
        for block in sharding.blocks:
            with self.opened(block) as state:
                for piece in block.pieces:
                    values = block.master.detach() if sharding.replicated else piece.of(block.master)
                    if piece.parameter in edited and values.numel() and not sharding.is_resized(piece.parameter):
                        values = merge_master_weights(values.detach(), sharding.live(piece).view(values.shape))
                    yield piece, values, split_state(own_state(state.user).get(piece.parameter, {}))[1], state.is_flat
                after_block()

    def scalars(self) -> dict[nn.Parameter, tuple[dict[str, Any], dict[str, torch.dtype]]]:
        """Each trained parameter's scalar state, and the types of its tensors, from a rank that holds some of it."""
        if self._inner is None:
            return {}
        own = {}
        numbers = {parameter: number for number, parameter in enumerate(self._sharding.pieces)}
        for state in self._inner.states.values():
            for piece in state.pieces:
                scalars, tensors = split_state(own_state(state.user).get(piece.parameter, {}))
                own[numbers[piece.parameter]] = moved(scalars, CPU), {key: t.dtype for key, t in tensors.items()}
        if not self._sharding.replicated:
            for theirs in collectives.gather(own):
                own = theirs | own
        return {parameter: own.get(number, ({}, {})) for parameter, number in numbers.items()}

    @on_raw
    def whole_weights(
        self, wanted: Callable[[nn.Parameter], bool], *, keep: bool = True
    ) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield one whole parameter at a time: in fp32, unless it is frozen and the model's precision holds it all.

        A rank that will not `keep` them may get less.
        """
        sharding = self._sharding
        for piece, master, *_ in self.trained_pieces():
            layout = layout_of(piece.parameter)
            if not (wanted(piece.parameter) and layout.is_in_engine):
                continue
            if sharding.is_resized(piece.parameter):
                yield piece.parameter, piece.parameter.detach().float()
                continue
            values = layout.own_weight()
            if is_16_bit(values):
                values = merge_master_weights(master.detach().reshape(-1), values)
            yield from layout.assemble(values)
        for parameter in filter(wanted, dict.fromkeys([*sharding.parameters, *self._zero.model.parameters()])):
            layout = self._zero.layout(parameter)
            if not layout.is_in_engine:
                yield parameter, layout.whole_weight(keep=keep)
            elif not layout.is_trained and layout.holder is parameter:
                yield from layout.assemble(layout.frozen_weight(), is_shard=sharding.is_sharded(parameter))

    @on_raw
    def take_rank_zeros(self, wanted: Iterable[nn.Parameter]) -> None:
        """Give all ranks the values that rank 0 has in weights that are whole."""
        sharding = self._sharding
        for parameter in wanted:
            if layout_of(parameter).is_common and sharding.is_gathered(parameter):
                parameter.detach().copy_(collectives.from_rank_zero(parameter.detach(), self._zero.device))

    def read_optimizer_through(self, inner: Any) -> None:
        """Read the optimizer's state through another object from now on."""
        self._inner = inner
