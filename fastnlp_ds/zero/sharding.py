"""Where each rank keeps its part of the weights, gradients and optimizer state, at stages 0 to 2."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero import parameters
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.layout import layout_of

_PART_NUMEL = 2**20  # a norm of many more loses digits on the CPU


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements `start` to `stop` of a flattened parameter, which lie at `offset` in their block. It may be empty."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int = 0

    def of(self, block_tensor: torch.Tensor) -> torch.Tensor:
        """A flat view of these elements in a tensor that is laid out as the block's master is."""
        return block_tensor.detach().reshape(-1)[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True, eq=False)
class MasterBlock:
    """One fp32 tensor that the optimizer steps: a flat partition, or at stage 0 a whole parameter."""

    index: int
    master: torch.Tensor
    pieces: list[Piece]
    group: int  # of the engine's parameter groups


class Sharding:
    """The sharding of stage 0, where every rank holds everything. Its subclasses hold a shard."""

    replicated = True
    shards_weights = False

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.zero = engine.optimizer
        self.parameters = list(engine.module.parameters())
        self.blocks = self._find_blocks() if engine.basic_optimizer is not None else []
        self.pieces = {piece.parameter: piece for block in self.blocks for piece in block.pieces}
        self.block_of = {piece.parameter: block for block in self.blocks for piece in block.pieces}
        self._shapes = {parameter: shape_of(parameter) for parameter in self.pieces}

    def _find_blocks(self) -> list[MasterBlock]:
        blocks: list[MasterBlock] = []
        for index, group in enumerate(self.zero.param_groups):
            parameters = self.zero.fp16_groups[index] if hasattr(self.zero, "fp16_groups") else group["params"]
            for parameter, master in zip(parameters, group["params"], strict=True):
                if parameter.requires_grad:
                    blocks.append(MasterBlock(len(blocks), master, [Piece(parameter, 0, parameter.numel())], index))
        return blocks

    @property
    def reuses_gradients(self) -> bool:
        """Whether the engine clears the masters' gradients in place after a step."""
        return bool(self.engine.zero_offload_optimizer())

    def trains_any(self, parameters: Iterable[Any]) -> bool:
        """Whether the optimizer steps any of these."""
        return any(layout_of(parameter).holder in self.pieces for parameter in parameters)

    def on_disk(self, block: MasterBlock) -> bool:
        """Whether the block's master and optimizer state are empty except while it is opened or stepped."""
        return False

    @contextmanager
    def opened(self, block: MasterBlock, *, write: bool = False) -> Iterator[None]:
        """Have the block's master and optimizer state in memory. With `write`, changes to them are kept."""
        yield

    def copy_to_model(self, block: MasterBlock) -> None:
        """Round a block's master into this rank's part of the model."""
        block.pieces[0].parameter.data.copy_(block.master)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Surround the writing of blocks, on every rank. Afterwards all ranks see the new weights."""
        yield

    def forget_state(self, block: MasterBlock) -> None:
        """Tell the engine that other tensors will hold the block's optimizer state."""

    @on_raw
    def frozen_piece(self, parameter: nn.Parameter) -> Piece:
        """This rank's part of a parameter that is not trained."""
        return Piece(parameter, 0, parameter.numel())

    @on_raw
    def live(self, piece: Piece) -> torch.Tensor:
        """The piece as the model computes with it, in the model's precision."""
        return piece.parameter.detach().reshape(-1)[piece.start : piece.stop]

    def gradient(self, piece: Piece) -> torch.Tensor:
        """A view of the piece's reduced, still loss-scaled gradient."""
        gradient = piece.parameter.grad
        assert gradient is not None
        return gradient

    def gradients(self) -> list[torch.Tensor]:
        """The same of all pieces, in as few tensors as they lie in."""
        return [self.gradient(piece) for piece in self.pieces.values()]

    def gradients_changed(self) -> None:
        """Tell the engine that those were edited."""

    def gradient_changed(self, piece: Piece) -> None:
        """Tell the engine that the piece's gradient was edited."""

    def share_masters(self) -> None:
        """Let the fp32 weights be their own masters, where DeepSpeed has made a needless copy."""

    def release_weights(self) -> None:
        """Free the whole weights that a pass has left gathered."""

    @property
    def is_whole(self) -> bool:
        """Whether the model has all its weights now, and runs without other ranks."""
        return True

    def gathered(self, parameters: Iterable[nn.Parameter] | None) -> AbstractContextManager[None]:
        """Give the model these weights whole for a block, or with None all."""
        return nullcontext()

    def running(self, kind: str, *, again: bool = False) -> AbstractContextManager[None]:
        """Surround a "forward" or "backward" pass. `again` says that its graph will be run backward once more."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Surround an evaluation for which the weights are not gathered at once."""
        return nullcontext()

    def is_gathered(self, parameter: nn.Parameter) -> bool:
        """Whether the parameter's own tensor has its values now."""
        return not self.is_sharded(parameter) or vars(parameter)["ds_status"].name == "AVAILABLE"

    def is_sharded(self, parameter: nn.Parameter) -> bool:
        """Whether `live` has only a part of it."""
        return False

    def set_live(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        """Set the values that the model computes with, as all ranks must alike."""
        parameter.data.copy_(whole)

    def set_master(self, block: MasterBlock, piece: Piece, values: torch.Tensor) -> None:
        """Set a piece of a master that is opened for writing."""
        target = block.master.detach() if self.replicated else piece.of(block.master)
        target.copy_(values.reshape(target.shape))

    @on_raw
    def edits(self) -> dict[nn.Parameter, torch.Tensor | None]:
        """The weights that have changed since `clear_edits`, each with a checksum if it is no longer whole."""
        return dict.fromkeys(p for p in self.pieces if parameters.is_edited(p) or self._has_moved(p))

    def clear_edits(self) -> None:
        """Note that the masters agree with the model."""
        for parameter in self.pieces:
            parameters.mark_unedited(parameter)

    def _has_moved(self, parameter: nn.Parameter) -> bool:
        return False

    @on_raw
    def is_in_flat_buffer(self, parameter: nn.Parameter) -> bool:
        """Whether the weight's memory is the engine's own."""
        return not self.replicated and parameter in self.pieces and not self._has_moved(parameter)

    def leave_engine(self) -> None:
        """Free the masters that have no more digits than the model, and keep only what reading the weights needs."""
        for block in self.blocks:
            if not self.is_own_master(block):
                block.master.grad = None
                if all(piece.parameter.dtype == torch.float32 for piece in block.pieces):
                    block.master.data = block.master.new_empty(0)
        self.engine = self.zero = None

    def forget_blocks(self) -> None:
        """Let go of the masters, once the model has its weights back."""
        self.blocks = []
        self.block_of = {}

    def is_resized(self, parameter: nn.Parameter) -> bool:
        """Whether the user has given it other values of another shape."""
        return parameter in self.pieces and shape_of(parameter) != self._shapes[parameter]

    def move_weights_back(self) -> None:
        """Move weights that were pointed at other memory, as cuDNN does with an RNN's, back into the engine's."""

    def track(self) -> None:
        """Have edits through `.data` noticed, if the masters would not have them anyway."""
        for block in self.blocks:
            if not self.is_own_master(block):
                for piece in block.pieces:
                    parameters.set_class(piece.parameter, parameters.TrackedParameter)
        for parameter in filter(parameters.is_slice, self.parameters):
            parameters.set_class(parameter, parameters.ShardedParameter)

    def untrack(self) -> None:
        """Give the parameters their own classes back."""
        for parameter in self.parameters:
            parameters.set_class(parameter, None)

    def is_own_master(self, block: MasterBlock) -> bool:
        """Whether the model computes with the block's master itself."""
        return block.master is block.pieces[0].parameter


class FlatSharding(Sharding):
    """The sharding of stages 1 and 2: each group is one flat buffer, cut equally regardless of its parameters."""

    replicated = False
    _shares_masters = False

    def _find_blocks(self) -> list[MasterBlock]:
        zero = self.zero
        blocks = []
        self._places: dict[nn.Parameter, tuple[int, int]] = {}
        self._homes = {parameter: parameter.data for group in zero.bit16_groups for parameter in group}
        for index in range(len(zero.bit16_groups)):
            size = zero.partition_size[index]
            first = size * dist.get_rank(zero.real_dp_process_group[index])
            pieces = []
            for parameter, at in zip(
                zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index], strict=True
            ):
                start, stop = (min(max(edge - at, 0), parameter.numel()) for edge in (first, first + size))
                pieces.append(Piece(parameter, start, stop, max(at + start - first, 0)))
            self._places |= {p: (index, place) for place, p in enumerate(zero.params_in_partition[index])}
            blocks.append(MasterBlock(index, zero.single_partition_of_fp32_groups[index], pieces, index))
        return blocks

    def share_masters(self) -> None:
        zero = self.zero
        if zero.dtype == torch.float32 and not zero.cpu_offload:
            for block in self.blocks:
                block.master.data = self._own_part(block).data
            zero._link_all_hp_params()
            self._shares_masters = True

    def is_own_master(self, block: MasterBlock) -> bool:
        return self._shares_masters

    def _has_moved(self, parameter: nn.Parameter) -> bool:
        return bool(parameter.data_ptr() != self._homes[parameter].data_ptr())

    def move_weights_back(self) -> None:
        for parameter in filter(self._has_moved, self.pieces):
            parameter.data = self._homes[parameter].copy_(parameter.data)

    def _own_part(self, block: MasterBlock) -> torch.Tensor:
        rank = dist.get_rank(self.zero.real_dp_process_group[block.index])
        part: torch.Tensor = self.zero.parallel_partitioned_bit16_groups[block.index][rank]
        return part

    def copy_to_model(self, block: MasterBlock) -> None:
        self._own_part(block).data.copy_(block.master)

    def forget_state(self, block: MasterBlock) -> None:
        self.zero._hp_optimizer_states_linked = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.move_weights_back()
        yield
        # In place: DeepSpeed's all-gather would take two more copies of the model on gloo.
        for parts, group in zip(
            self.zero.parallel_partitioned_bit16_groups, self.zero.real_dp_process_group, strict=True
        ):
            for rank, part in enumerate(parts):
                dist.broadcast(part.data, src=dist.get_global_rank(group, rank), group=group)

    def gradient(self, piece: Piece) -> torch.Tensor:
        zero = self.zero
        parameter = piece.parameter
        if piece.start == piece.stop:
            return torch.empty(0, device=self.engine.device)
        index, place = self._places[parameter]
        zero._wait_for_offload_copies()  # a card fills the host's buffers in its own time
        if zero._use_compact_grad_partition_buffer(index):
            return piece.of(zero._get_compact_grad_partition_buffer(index).flat_partition)
        if not zero.cpu_offload:
            whole: torch.Tensor = zero.all_grad_tensors[index][place]
            return whole.view(-1)[piece.start : piece.stop]
        if zero.partition_gradients:
            zero.widen_sum(parameter)
        return piece.of(self.blocks[index].master.grad)  # type: ignore[arg-type]

    def gradients(self) -> list[torch.Tensor]:
        zero = self.zero
        found: list[torch.Tensor] = []
        for block in self.blocks:
            pieces = [piece for piece in block.pieces if piece.start < piece.stop]
            if not pieces or zero.cpu_offload:
                found += map(self.gradient, pieces)
            elif zero._use_compact_grad_partition_buffer(block.index):
                found += zero._get_compact_grad_partition_buffer(block.index).flat_partition.split(_PART_NUMEL)
            else:
                wholes = zero.all_grad_tensors[block.index]
                for piece in pieces:
                    whole = wholes[self._places[piece.parameter][1]]
                    found.append(whole if whole.numel() == piece.stop - piece.start else self.gradient(piece))
        return found

    def gradients_changed(self) -> None:
        if self.zero.cpu_offload:
            for piece in self.pieces.values():
                self.gradient_changed(piece)

    def gradient_changed(self, piece: Piece) -> None:
        zero = self.zero
        if zero.cpu_offload and not zero.partition_gradients and piece.start < piece.stop:
            # Stage 1 has already handed this gradient to the optimizer.
            zero._offload_partition_only_param_ids.add(zero.get_param_id(piece.parameter))
