"""Reading and writing the weights and optimizer state of a live engine by parameter, whatever its stage."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import nn

from ..accelerator import HOST
from .partitions import Block, ParameterPartitions, Partitions, Piece, is_scalar, shape_of


class Sliceable(Protocol):
    """A tensor of which a rank can read just its own elements."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> torch.Tensor: ...


class InMemory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.shape = tensor.detach(), tuple(tensor.shape)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._tensor.reshape(-1)[start:stop]


OptimizerState = Mapping[nn.Parameter, tuple[Mapping[str, Any], Mapping[str, Sliceable]]]
"""For each parameter, its scalars (such as `step`) and its tensors."""


def precise(master: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """`live`, with the extra digits of `master` wherever that still rounds to it."""
    live = live.to(master.device)
    return torch.where(master.to(live.dtype) == live, master, live.to(master.dtype))


class Reentrant:
    """A block with whole weights. Entered again from within, it does nothing."""

    def __init__(self, block: Callable[..., AbstractContextManager[None]]) -> None:
        self._block = block
        self._writing: bool | None = None

    @contextmanager
    def __call__(self, *, write: bool = False) -> Iterator[None]:
        if self._writing is not None:
            if write and not self._writing:
                raise RuntimeError("The weights are gathered for reading, so an edit would be lost. Write outside.")
            yield
            return
        self._writing = write
        try:
            with self._block(write=write):
                yield
        finally:
            self._writing = None


class EngineState:
    """Every method is collective."""

    def __init__(self, partitions: Partitions, model: nn.Module) -> None:
        self.partitions, self.model = partitions, model
        self._sliced = isinstance(partitions, ParameterPartitions)
        self._versions = self._count_edits()
        self.gathered = Reentrant(self._gathered) if self._sliced else self._gathered

    def write(
        self,
        weights: Mapping[nn.Parameter, Sliceable],
        optimizer_state: OptimizerState | None = None,
        *,
        keep_edits: bool = False,
    ) -> None:
        """With `keep_edits`, the model's weights stay, and `weights` only restores the digits that they lack."""
        partitions = self.partitions
        with partitions.writing(), torch.no_grad():
            for block in partitions.blocks:
                with partitions.opened(block, write=True) as state:
                    for piece in block.pieces:
                        values = piece.of(block.master)
                        if piece.parameter in weights:
                            values = weights[piece.parameter].read(piece.start, piece.stop)
                        if keep_edits or piece.parameter not in weights:
                            values = precise(values, partitions.live(piece))
                        target = block.master if partitions.replicated else piece.of(block.master)
                        target.copy_(values.reshape(target.shape))
                    if optimizer_state is not None:
                        spare = partitions.drop_state(block)
                        state.update(self._block_state(block, optimizer_state, spare))
            for parameter, source in weights.items():
                if parameter not in partitions.pieces and partitions.holder(parameter) is parameter and not keep_edits:
                    with GatheredParameters([parameter], modifier_rank=0):
                        parameter.data.copy_(source.read(0, parameter.numel()).view(parameter.shape))
        self._versions = self._count_edits()

    def _block_state(self, block: Block, saved: OptimizerState, spare: dict[str, Any]) -> dict[str, Any]:
        pieces = [piece for piece in block.pieces if piece.parameter in saved]
        if not pieces:
            return {}
        scalars, tensors = saved[pieces[0].parameter]
        on_device = block.group.get("fused") or block.group.get("capturable")
        state = {
            key: value.clone().to(block.master.device if on_device else HOST) if torch.is_tensor(value) else value
            for key, value in scalars.items()
        }
        for key, source in tensors.items():
            if self.partitions.replicated:  # here a state may have any shape, as Adafactor's has
                whole = source.read(0, torch.Size(source.shape).numel()).reshape(source.shape)
                state[key] = whole.to(block.master.device, copy=True)
                continue
            state[key] = spare[key].zero_() if key in spare else torch.zeros_like(block.master, requires_grad=False)
            for piece in pieces:
                piece.of(state[key]).copy_(saved[piece.parameter][1][key].read(piece.start, piece.stop))
        return state

    def edited(self) -> bool:
        """Whether this rank's weights were changed in place, by `load_state_dict` say, since the engine set them."""
        return self._count_edits() != self._versions

    def was_edited(self, parameter: nn.Parameter) -> bool:
        return parameter._version != self._versions[parameter]

    def edit_lost(self) -> bool:
        """At stage 3 an edit only lasts if it was made under GatheredParameters with a `modifier_rank`."""
        pairs = self._versions.items() if self._sliced else []
        return any(p._version not in (seen, getattr(p, "ds_version_kept", None)) for p, seen in pairs)

    def follow_edits(self) -> None:
        """Without this the next step would overwrite an edit with the optimizer's own copy of the weights."""
        self.write({})

    def stepped(self) -> None:
        self._versions = self._count_edits()

    def _count_edits(self) -> dict[nn.Parameter, int]:
        return {parameter: parameter._version for parameter in self.partitions.pieces}

    def whole_weights(self, wanted: Callable[[nn.Parameter], bool]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """One parameter at a time, whole: in fp32 if it is trained, and in the model's precision if not."""
        partitions = self.partitions
        for block in partitions.blocks:
            with partitions.opened(block):
                for piece in filter(lambda piece: wanted(piece.parameter), block.pieces):
                    values = precise(piece.of(block.master), partitions.live(piece))
                    yield from partitions.assemble(piece, values)
        for parameter in filter(wanted, self.model.parameters()):
            if parameter not in partitions.pieces and partitions.holder(parameter) is parameter:
                piece = partitions.local_piece(parameter)
                yield from partitions.assemble(piece, partitions.live(piece), sliced=self._sliced)

    def whole_optimizer_state(self) -> dict[nn.Parameter, dict[str, Any]]:
        """The state as a plain torch optimizer would hold it, on the host."""
        whole: dict[nn.Parameter, dict[str, Any]] = {}
        for block in self.partitions.blocks:
            with self.partitions.opened(block) as state:
                for piece, (key, value) in itertools.product(block.pieces, state.items()):
                    for member, entry in self._whole(piece, key, value):
                        copied = entry.to(HOST, copy=True) if torch.is_tensor(entry) else entry
                        whole.setdefault(member, {})[key] = copied
        return whole

    def _whole(self, piece: Piece, key: str, value: Any) -> Iterable[tuple[nn.Parameter, Any]]:
        if is_scalar(key, value):
            return [(member, value) for member in self.partitions.members(piece.parameter)]
        return self.partitions.assemble(piece, value if self.partitions.replicated else piece.of(value))

    @contextmanager
    def _gathered(self, *, write: bool = False) -> Iterator[None]:
        """The model with its whole weights. With `write`, what rank 0 leaves in them is kept."""
        with ExitStack() as stack:
            if isinstance(self.partitions, ParameterPartitions):
                self.partitions.hooks.partition_all_parameters()
                for parameter in self.model.parameters():  # one by one, since NVMe has few buffers
                    stack.enter_context(GatheredParameters([parameter], modifier_rank=0 if write else None))
                stack.enter_context(_without_hooks(self.partitions.hooks))
            yield
        if write:
            self.follow_edits()

    def num_bytes(self) -> int:
        return sum(shape_of(p).numel() * p.element_size() for p in self.model.parameters())


def plain_optimizer_state(optimizer: torch.optim.Optimizer) -> OptimizerState:
    """What an optimizer holds before an engine takes it over."""
    return {
        parameter: (
            {key: value for key, value in state.items() if is_scalar(key, value)},
            {key: InMemory(value) for key, value in state.items() if not is_scalar(key, value)},
        )
        for parameter, state in optimizer.state.items()
        if state and isinstance(parameter, nn.Parameter)
    }


@contextmanager
def _without_hooks(hooks: Any) -> Iterator[None]:
    """Take ZeRO-3's hooks off every module, and put them back in the same order."""
    tables: dict[int, tuple[Any, dict[int, Any]]] = {}
    handles = [*hooks.forward_hooks, *hooks.backward_hooks, hooks.fwd_pre_hook]
    for handle in handles:
        table = handle.hooks_dict_ref()
        tables.setdefault(id(table), (table, dict(table)))
        table.pop(handle.id, None)
    try:
        yield
    finally:
        for table, before in tables.values():
            added = {key: hook for key, hook in table.items() if key not in before}
            table.clear()
            table.update(before | added)
