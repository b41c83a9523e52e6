"""Where each rank keeps its part of the weights, gradients and optimizer state, at each stage."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from torch import nn

from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.tensors import on_raw, raw
from fastnlp_ds.zero import parameters
from fastnlp_ds.zero.attributes import shape_of, slice_of
from fastnlp_ds.zero.forward import user_model
from fastnlp_ds.zero.parallel.experts import ExpertSet
from fastnlp_ds.zero.stage3.gathering import Gathering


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

    replicated, shards_weights = True, False

    def __init__(self, engine: Any, experts: Mapping[nn.Parameter, ExpertSet]) -> None:
        self.engine, self.experts = engine, experts
        self.zero, self.parameters = engine.optimizer, list(engine.module.parameters())
        self.blocks = self._find_blocks() if engine.basic_optimizer is not None else []
        self.pieces = {piece.parameter: piece for block in self.blocks for piece in block.pieces}
        self.block_of = {piece.parameter: block for block in self.blocks for piece in block.pieces}
        self._shapes = {parameter: shape_of(parameter) for parameter in self.pieces}
        self.slices = {parameter: part for parameter in self.parameters if (part := slice_of(parameter))}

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

    def holder(self, parameter: nn.Parameter) -> nn.Parameter:
        """The parameter itself, or for another rank's expert the one that this rank has in its place."""
        return self.experts[parameter].own if parameter in self.experts else parameter

    def trains_any(self, parameters: Iterable[Any]) -> bool:
        """Whether the optimizer steps any of these."""
        return any(self.holder(parameter) in self.pieces for parameter in parameters)

    def members(self, parameter: nn.Parameter) -> tuple[nn.Parameter, ...]:
        """The parameter, and for an expert's those that the other ranks have in its place."""
        return self.experts[parameter].members if parameter in self.experts else (parameter,)

    def holders(self, parameter: nn.Parameter) -> Peers:
        """The ranks that hold a part or a copy of a parameter."""
        spread = self.experts.get(parameter) or self.slices.get(parameter)
        return spread.replicas if spread else Peers.of(None)

    def num_copies(self, parameter: nn.Parameter) -> int:
        """How many ranks hold each element of its gradient."""
        return self.holders(parameter).size if self.replicated else 1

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
    def local_piece(self, parameter: nn.Parameter) -> Piece:
        """The part of a parameter that `live` can return, trained or not."""
        return self.pieces.get(parameter) or Piece(parameter, 0, parameter.numel())

    @on_raw
    def live(self, piece: Piece) -> torch.Tensor:
        """The piece as the model computes with it, in the model's precision."""
        return piece.parameter.detach().reshape(-1)[piece.start : piece.stop]

    def gradient(self, piece: Piece) -> torch.Tensor:
        """A view of the piece's reduced, still loss-scaled gradient."""
        gradient = piece.parameter.grad
        assert gradient is not None
        return gradient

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

    def is_present(self, parameter: nn.Parameter) -> bool:
        """Whether this rank has all of a weight now."""
        return self.holder(parameter) is parameter and parameter not in self.slices

    def is_sharded(self, parameter: nn.Parameter) -> bool:
        """Whether `live` has only a part of it."""
        return False

    def set_live(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        """Set the values that the model computes with, as all ranks must alike."""
        if parameter.numel():  # another rank's expert is empty
            parameter.data.copy_(whole)

    @on_raw
    def edits(self) -> dict[nn.Parameter, torch.Tensor | None]:
        """The weights that have changed since `accept_edits`, each with a checksum if it is no longer whole."""
        return dict.fromkeys(p for p in self.pieces if parameters.is_edited(p) or self._has_moved(p))

    def accept_edits(self) -> None:
        """Note that the masters agree with the model."""
        for parameter in self.pieces:
            parameters.accept(parameter)

    def _has_moved(self, parameter: nn.Parameter) -> bool:
        return False

    @on_raw
    def is_in_flat_buffer(self, parameter: nn.Parameter) -> bool:
        """Whether the weight's memory is the engine's own."""
        return not self.replicated and parameter in self.pieces and not self._has_moved(parameter)

    def is_resized(self, parameter: nn.Parameter) -> bool:
        """Whether the user has given it other values of another shape."""
        return parameter in self.pieces and shape_of(parameter) != self._shapes[parameter]

    def bring_back(self) -> None:
        """Move weights that were pointed at other memory, as cuDNN does with an RNN's, back into the engine's."""

    def track(self) -> None:
        """Have edits through `.data` noticed, if the masters would not have them anyway."""
        for block in self.blocks:
            for piece in block.pieces if not self.is_own_master(block) else ():
                parameters.set_class(piece.parameter, parameters.TrackedParameter)
        for parameter in self.slices:
            parameters.set_class(parameter, parameters.ShardedParameter)

    def untrack(self) -> None:
        """Give the parameters their own classes back."""
        for parameter in self.parameters:
            parameters.set_class(parameter, None)

    def is_own_master(self, block: MasterBlock) -> bool:
        """Whether the model computes with the block's master itself."""
        return block.master is block.pieces[0].parameter

    def assemble(
        self, piece: Piece, values: torch.Tensor, *, sliced: bool = True
    ) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """The whole tensor from each rank's values for its piece, and for an expert's those of its set too."""
        shape, expert = shape_of(piece.parameter), self.experts.get(piece.parameter)
        if not self.replicated and sliced:
            own, values = values, torch.zeros(shape.numel(), dtype=values.dtype, device=self.engine.device)
            values[piece.start : piece.stop] = own
            dist.all_reduce(values, group=self.holders(piece.parameter).group)
        whole = values.reshape(shape) if values.numel() == shape.numel() else values  # as Adafactor's state is not
        whole = part.gathered(whole.to(self.engine.device)) if (part := self.slices.get(piece.parameter)) else whole
        yield from expert.share(whole) if expert else [(piece.parameter, whole)]


class FlatSharding(Sharding):
    """The sharding of stages 1 and 2: each group is one flat buffer, cut equally regardless of its parameters."""

    replicated, _shares_masters = False, False

    def _find_blocks(self) -> list[MasterBlock]:
        zero, blocks = self.zero, []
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

    def bring_back(self) -> None:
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
        self.bring_back()
        yield
        # In place: DeepSpeed's all-gather would take two more copies of the model on gloo.
        for parts, group in zip(
            self.zero.parallel_partitioned_bit16_groups, self.zero.real_dp_process_group, strict=True
        ):
            for rank, part in enumerate(parts):
                dist.broadcast(part.data, src=dist.get_global_rank(group, rank), group=group)

    @on_raw
    def gradient(self, piece: Piece) -> torch.Tensor:
        zero, parameter = self.zero, piece.parameter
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

    def gradient_changed(self, piece: Piece) -> None:
        zero = self.zero
        if zero.cpu_offload and not zero.partition_gradients and piece.start < piece.stop:
            # Stage 1 has already handed this gradient to the optimizer and noted its norm.
            key = zero.get_param_id(piece.parameter)
            zero.norm_for_param_grads[key] = self.gradient(piece).norm(2)
            zero._offload_partition_only_param_ids.add(key)


class ParameterSharding(Sharding):
    """The sharding of stage 3: each parameter is cut equally, and a sub-group of those parts is one flat buffer."""

    replicated, shards_weights = False, True

    def __init__(self, engine: Any, experts: Mapping[nn.Parameter, ExpertSet]) -> None:
        super().__init__(engine, experts)
        self.gathering = Gathering(self.hooks, user_model(engine))

    def _find_blocks(self) -> list[MasterBlock]:
        zero, blocks = self.zero, []
        for index, held in enumerate(zero.fp16_groups):
            pieces = [self._piece(p, zero.grad_position[zero.get_param_id(p)][1]) for p in held]
            group = zero.sub_group_to_group_id[index]
            blocks.append(MasterBlock(index, zero.fp32_partitioned_groups_flat[index], pieces, group))
        return blocks

    @staticmethod
    def _piece(parameter: Any, offset: int) -> Piece:
        size = parameter.partition_numel()
        first = size * dist.get_rank(parameter.ds_process_group)
        return Piece(parameter, min(first, parameter.ds_numel), min(first + size, parameter.ds_numel), offset)

    @property
    def hooks(self) -> Any:
        """The object that gathers and releases parameters. Without an optimizer it stands in for one."""
        return getattr(self.zero, "parameter_offload", self.zero)

    def on_disk(self, block: MasterBlock) -> bool:
        return self.zero is not self.hooks and bool(self.zero._swappable_optimizer_subgroup(block.index))

    @contextmanager
    def opened(self, block: MasterBlock, *, write: bool = False) -> Iterator[None]:
        if self.on_disk(block):
            self.zero._optimizer_states_and_gradient_swap_in(block.index)
        try:
            yield
        finally:
            if self.on_disk(block):
                self.zero._writeback_swap_state(block.index, write_opt_state=write, write_gradients=False)

    def copy_to_model(self, block: MasterBlock) -> None:
        self.zero._reassign_or_swap_out_partitioned_parameters(block.index)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.release_weights()  # a parameter that is still gathered would keep its old values
        yield
        if self.blocks:
            self.zero.invalidate_secondary_tensor()

    def forget_state(self, block: MasterBlock) -> None:
        if self.on_disk(block):
            swapped = self.zero.optimizer_swapper._get_param_swap_info(block.master)
            swapped.tensors, swapped.has_state_tensors = swapped.tensors[:1], False

    @on_raw
    def release_weights(self) -> None:
        with raw():
            self.hooks.partition_all_parameters()

    @property
    def is_whole(self) -> bool:
        return self.gathering.is_whole

    def gathered(self, parameters: Iterable[nn.Parameter] | None) -> AbstractContextManager[None]:
        return self.gathering.holding(parameters)

    def running(self, kind: str, *, again: bool = False) -> AbstractContextManager[None]:
        if again:
            self.gathering.hold_all_until_step()
        return self.gathering.running(kind)

    def evaluating(self) -> AbstractContextManager[None]:
        return self.gathering.evaluating()

    def is_present(self, parameter: nn.Parameter) -> bool:
        is_gathered = not self.is_sharded(parameter) or vars(parameter)["ds_status"].name == "AVAILABLE"
        return is_gathered and parameter not in self.slices

    def is_sharded(self, parameter: nn.Parameter) -> bool:
        return "ds_gathering" in vars(parameter)  # one that was added since is whole

    def set_live(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        (self.gathering.write if self.is_sharded(parameter) else super().set_live)(parameter, whole)

    @on_raw
    def edits(self) -> dict[nn.Parameter, torch.Tensor | None]:
        self.gathering.keep_edits()
        return dict(self.gathering.edits)

    def accept_edits(self) -> None:
        self.gathering.edits.clear()
        super().accept_edits()

    def track(self) -> None:
        self.gathering.take_over_hooks()

    def untrack(self) -> None:
        self.gathering.leave_parameters()
        super().untrack()

    def is_own_master(self, block: MasterBlock) -> bool:
        return False

    @on_raw
    def local_piece(self, parameter: nn.Parameter) -> Piece:
        if not self.is_sharded(parameter):
            return super().local_piece(parameter)
        return self.pieces.get(parameter) or self._piece(parameter, 0)

    @on_raw
    def live(self, piece: Piece) -> torch.Tensor:
        parameter: Any = piece.parameter
        if not self.is_sharded(parameter):
            return super().live(piece)
        self.gathering.keep_edit(parameter)
        shard, swapper = parameter.ds_tensor, parameter.nvme_swapper
        if shard.status == PartitionedParamStatus.INFLIGHT:
            swapper.synchronize_reads()
        if shard.status == PartitionedParamStatus.AVAILABLE:
            return shard.detach()[: piece.stop - piece.start]  # type: ignore[no-any-return]
        swapper.swap_in([parameter], async_op=False)
        values: torch.Tensor = shard.detach()[: piece.stop - piece.start].clone()
        swapper.remove_partition_and_release_buffers([parameter])
        return values

    def gradient(self, piece: Piece) -> torch.Tensor:
        zero, key = self.zero, piece.parameter.ds_id  # type: ignore[attr-defined]
        gradient: torch.Tensor = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[key]
        if piece.start < piece.stop and key not in zero._offload_boundary_param_ids:
            gradient.zero_()  # it got none in this step, and the buffer still holds the last one
            zero._offload_boundary_param_ids.add(key)
        return gradient[: piece.stop - piece.start]
