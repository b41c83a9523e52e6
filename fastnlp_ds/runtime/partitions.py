"""Where each rank keeps its part of the weights, gradients and optimizer state, behind one interface for all stages."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from torch import nn

from ..nn.exchange import Peers

_SCALARS = ("step", "mu_product", "eta", "mu")


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements `start` to `stop` of a flattened parameter, which lie at `offset` in their block. It may be empty."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int = 0

    def of(self, block_tensor: torch.Tensor) -> torch.Tensor:
        return block_tensor.detach().reshape(-1)[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True, eq=False)
class Block:
    """One fp32 tensor that the optimizer steps: a flat partition, or at stage 0 a whole parameter."""

    index: int
    master: torch.Tensor
    pieces: list[Piece]
    group: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Family:
    """The parameter that each of `peers` has at one place among its experts. `replicas` have this rank's."""

    members: tuple[nn.Parameter, ...]
    peers: Peers
    replicas: dist.ProcessGroup

    @property
    def own(self) -> nn.Parameter:
        return self.members[self.peers.rank]

    def share(self, values: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Each member with its holder's `values`. Collective."""
        for rank, member in enumerate(self.members):
            theirs = values.contiguous() if member is self.own else values.new_empty(values.shape)
            dist.broadcast(theirs, group=self.peers.group, group_src=rank)
            yield member, theirs


def shape_of(parameter: torch.Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def is_aliased(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses its memory."""
    storage = tensor.untyped_storage()  # held in a name, it counts as a user in every release of torch
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def is_scalar(key: str, value: Any) -> bool:
    """Whether an entry of optimizer state belongs to a parameter as a whole, rather than to its elements."""
    return not isinstance(value, torch.Tensor) or (value.dim() == 0 and key in _SCALARS) or key == "step"


class Partitions:
    """Stage 0, where every rank holds everything. The subclasses hold a slice."""

    replicated = True

    def __init__(self, engine: Any, families: Mapping[nn.Parameter, Family]) -> None:
        self.engine, self.families = engine, families
        self.zero = engine.optimizer
        self.optimizer: Any = engine.basic_optimizer
        self.blocks = self._find_blocks() if self.optimizer is not None else []
        self.pieces = {piece.parameter: piece for block in self.blocks for piece in block.pieces}

    def _find_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for index, group in enumerate(self.optimizer.param_groups):
            parameters = group["params"] if self.zero is self.optimizer else self.zero.fp16_groups[index]
            for parameter, master in zip(parameters, group["params"], strict=True):
                if parameter.requires_grad:
                    blocks.append(Block(len(blocks), master, [Piece(parameter, 0, parameter.numel())], group))
        return blocks

    def holder(self, parameter: nn.Parameter) -> nn.Parameter:
        """The parameter itself, or for another rank's expert the one that this rank has in its place."""
        return self.families[parameter].own if parameter in self.families else parameter

    def trains_any(self, parameters: Iterable[Any]) -> bool:
        return any(self.holder(parameter) in self.pieces for parameter in parameters)

    def members(self, parameter: nn.Parameter) -> tuple[nn.Parameter, ...]:
        return self.families[parameter].members if parameter in self.families else (parameter,)

    def num_copies(self, parameter: nn.Parameter) -> int:
        """How many ranks hold each element of its gradient."""
        return self.engine.world_size // len(self.members(parameter)) if self.replicated else 1

    @contextmanager
    def opened(self, block: Block, *, write: bool = False) -> Iterator[dict[str, Any]]:
        """The block's optimizer state, in memory with its master. With `write`, the model follows the master."""
        yield self.optimizer.state[block.master] if write else self.optimizer.state.get(block.master, {})
        if write:
            self._copy_to_model(block)

    def _copy_to_model(self, block: Block) -> None:
        block.pieces[0].parameter.data.copy_(block.master)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Every rank enters this around the blocks that it opens with `write`."""
        yield

    def drop_state(self, block: Block) -> dict[str, Any]:
        """Empty the block's optimizer state, and return the entries whose memory can be used again."""
        state = self.optimizer.state[block.master]
        return {key: state.pop(key) for key in list(state)}

    def local_piece(self, parameter: nn.Parameter) -> Piece:
        """The part of a parameter that `live` can return, trained or not."""
        return self.pieces.get(parameter) or Piece(parameter, 0, parameter.numel())

    def live(self, piece: Piece) -> torch.Tensor:
        """The piece as the model computes with it, in the model's precision."""
        return piece.parameter.detach().reshape(-1)[piece.start : piece.stop]

    def gradient(self, piece: Piece) -> torch.Tensor:
        """A view of the piece's reduced, still loss-scaled gradient."""
        gradient = piece.parameter.grad
        assert gradient is not None
        return gradient

    def gradient_changed(self, piece: Piece) -> None:
        pass

    def assemble(
        self, piece: Piece, values: torch.Tensor, *, sliced: bool = True
    ) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """The whole tensor from each rank's values for its piece, and for an expert those of its family too."""
        shape, family = shape_of(piece.parameter), self.families.get(piece.parameter)
        if not self.replicated and sliced:
            own, values = values, torch.zeros(shape.numel(), dtype=values.dtype, device=self.engine.device)
            values[piece.start : piece.stop] = own
            dist.all_reduce(values, group=family and family.replicas)
        whole = values.reshape(shape) if values.numel() == shape.numel() else values  # as Adafactor's state is not
        yield from family.share(whole) if family else [(piece.parameter, whole)]


class FlatPartitions(Partitions):
    """Stages 1 and 2: each group is one flat buffer, cut into equal parts regardless of its parameters."""

    replicated = False

    def _find_blocks(self) -> list[Block]:
        zero, blocks = self.zero, []
        self._places: dict[nn.Parameter, tuple[int, int]] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            size = zero.partition_size[index]
            first = size * dist.get_rank(zero.real_dp_process_group[index])
            pieces = []
            for parameter, at in zip(
                zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index], strict=True
            ):
                start, stop = (min(max(edge - at, 0), parameter.numel()) for edge in (first, first + size))
                pieces.append(Piece(parameter, start, stop, max(at + start - first, 0)))
            self._places |= {p: (index, place) for place, p in enumerate(zero.params_in_partition[index])}
            blocks.append(Block(index, zero.single_partition_of_fp32_groups[index], pieces, group))
        return blocks

    def share_masters(self) -> None:
        """In fp32 DeepSpeed's master is a second copy of the weights. As one, edits to the model are not undone."""
        zero = self.zero
        if zero.dtype == torch.float32 and not zero.cpu_offload:
            for block in self.blocks:
                block.master.data = self._own_part(block).data
            zero._link_all_hp_params()

    def _own_part(self, block: Block) -> torch.Tensor:
        rank = dist.get_rank(self.zero.real_dp_process_group[block.index])
        part: torch.Tensor = self.zero.parallel_partitioned_bit16_groups[block.index][rank]
        return part

    def _copy_to_model(self, block: Block) -> None:
        self._own_part(block).data.copy_(block.master)
        self.zero._hp_optimizer_states_linked = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        yield
        # In place: DeepSpeed's all-gather would take two more copies of the model on gloo.
        for parts, group in zip(
            self.zero.parallel_partitioned_bit16_groups, self.zero.real_dp_process_group, strict=True
        ):
            for rank, part in enumerate(parts):
                dist.broadcast(part.data, src=dist.get_global_rank(group, rank), group=group)

    def gradient(self, piece: Piece) -> torch.Tensor:
        zero, parameter = self.zero, piece.parameter
        if piece.start == piece.stop:
            return torch.empty(0, device=self.engine.device)
        index, place = self._places[parameter]
        if zero._use_compact_grad_partition_buffer(index):
            return piece.of(zero._get_compact_grad_partition_buffer(index).flat_partition)
        if not zero.cpu_offload:
            whole: torch.Tensor = zero.all_grad_tensors[index][place]
            return whole.view(-1)[piece.start : piece.stop]
        if zero.partition_gradients:
            return piece.of(zero.accumulated_grads_in_cpu[index])
        return piece.of(self.blocks[index].master.grad)  # type: ignore[arg-type]

    def gradient_changed(self, piece: Piece) -> None:
        zero = self.zero
        if zero.cpu_offload and not zero.partition_gradients and piece.start < piece.stop:
            # Stage 1 has already handed this gradient to the optimizer and noted its norm.
            key = zero.get_param_id(piece.parameter)
            zero.norm_for_param_grads[key] = self.gradient(piece).norm(2)
            zero._offload_partition_only_param_ids.add(key)


class ParameterPartitions(Partitions):
    """Stage 3: every parameter is cut into equal parts, and a sub-group of those parts is one flat buffer."""

    replicated = False

    def _find_blocks(self) -> list[Block]:
        zero, blocks = self.zero, []
        for index, parameters in enumerate(zero.fp16_groups):
            pieces = [self._piece(p, zero.grad_position[zero.get_param_id(p)][1]) for p in parameters]
            group = self.optimizer.param_groups[zero.sub_group_to_group_id[index]]
            blocks.append(Block(index, zero.fp32_partitioned_groups_flat[index], pieces, group))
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

    @contextmanager
    def opened(self, block: Block, *, write: bool = False) -> Iterator[dict[str, Any]]:
        on_disk = self.zero._swappable_optimizer_subgroup(block.index)
        if on_disk:
            self.zero._optimizer_states_and_gradient_swap_in(block.index)
        try:
            with super().opened(block, write=write) as state:
                yield state
        finally:
            if on_disk:
                self.zero._writeback_swap_state(block.index, write_opt_state=write, write_gradients=False)

    def _copy_to_model(self, block: Block) -> None:
        self.zero._reassign_or_swap_out_partitioned_parameters(block.index)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.hooks.partition_all_parameters()  # a parameter that is still gathered would keep its old values
        yield
        if self.optimizer is not None:
            self.zero.invalidate_secondary_tensor()

    def drop_state(self, block: Block) -> dict[str, Any]:
        spare = super().drop_state(block)
        if not self.zero._swappable_optimizer_subgroup(block.index):
            return spare
        swapped = self.zero.optimizer_swapper._get_param_swap_info(block.master)
        swapped.tensors, swapped.has_state_tensors = swapped.tensors[:1], False
        return {}

    def local_piece(self, parameter: nn.Parameter) -> Piece:
        return self.pieces.get(parameter) or self._piece(parameter, 0)

    def live(self, piece: Piece) -> torch.Tensor:
        parameter: Any = piece.parameter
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


def partitions_of(engine: Any, families: Mapping[nn.Parameter, Family]) -> Partitions:
    kinds = (Partitions, FlatPartitions, FlatPartitions, ParameterPartitions)
    return kinds[engine.zero_optimization_stage()](engine, families)
