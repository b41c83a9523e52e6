"""Where stage 3 keeps each rank's part of the weights, gradients and optimizer state."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from torch import nn

from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero.forward import user_model
from fastnlp_ds.zero.patches.speed import draining
from fastnlp_ds.zero.sharding import MasterBlock, Piece, Sharding
from fastnlp_ds.zero.stage3.gathering import Gathering


class ParameterSharding(Sharding):
    """The sharding of stage 3: each parameter is cut equally, and a sub-group of those parts is one flat buffer."""

    replicated = False
    shards_weights = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.gathering = Gathering(self.hooks, user_model(engine))

    def _find_blocks(self) -> list[MasterBlock]:
        zero = self.zero
        blocks = []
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
            swapped.tensors = swapped.tensors[:1]
            swapped.has_state_tensors = False

    @on_raw
    def release_weights(self) -> None:
        self.hooks.partition_all_parameters()

    @property
    def is_whole(self) -> bool:
        return self.gathering.is_whole

    def gathered(self, parameters: Iterable[nn.Parameter] | None) -> AbstractContextManager[None]:
        return self.gathering.holding(parameters)

    def running(self, kind: str, *, again: bool = False) -> AbstractContextManager[None]:
        draining.gather_after_writes(self.hooks)
        if again:
            self.gathering.hold_all_until_step()
        return self.gathering.running(kind)

    def evaluating(self) -> AbstractContextManager[None]:
        return self.gathering.evaluating()

    def is_sharded(self, parameter: nn.Parameter) -> bool:
        return "ds_gathering" in vars(parameter)  # one that was added since is whole

    def set_live(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        if self.is_sharded(parameter):
            self.gathering.write(parameter, whole)
        else:
            super().set_live(parameter, whole)

    @on_raw
    def edits(self) -> dict[nn.Parameter, torch.Tensor | None]:
        self.gathering.keep_edits()
        return dict(self.gathering.edits)

    def clear_edits(self) -> None:
        self.gathering.edits.clear()
        super().clear_edits()

    def track(self) -> None:
        self.gathering.take_over_hooks()

    def untrack(self) -> None:
        self.gathering.leave_parameters()
        super().untrack()

    def leave_engine(self) -> None:
        super().leave_engine()
        self.zero = self.gathering.hooks

    def is_own_master(self, block: MasterBlock) -> bool:
        return False

    def frozen_piece(self, parameter: nn.Parameter) -> Piece:
        return self._piece(parameter, 0) if self.is_sharded(parameter) else super().frozen_piece(parameter)

    @on_raw
    def live(self, piece: Piece) -> torch.Tensor:
        parameter: Any = piece.parameter
        if not self.is_sharded(parameter):
            return super().live(piece)
        self.gathering.keep_edit(parameter)
        shard = parameter.ds_tensor
        swapper = parameter.nvme_swapper
        if shard.status == PartitionedParamStatus.INFLIGHT:
            swapper.synchronize_reads()
        if shard.status == PartitionedParamStatus.AVAILABLE:
            return shard.detach()[: piece.stop - piece.start]  # type: ignore[no-any-return]
        swapper.swap_in([parameter], async_op=False)
        values: torch.Tensor = shard.detach()[: piece.stop - piece.start].clone()
        swapper.remove_partition_and_release_buffers([parameter])
        return values

    def gradient(self, piece: Piece) -> torch.Tensor:
        zero = self.zero
        key = piece.parameter.ds_id  # type: ignore[attr-defined]
        gradient: torch.Tensor = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[key]
        if piece.start < piece.stop and key not in zero._offload_boundary_param_ids:
            gradient.zero_()  # it got none in this step, and the buffer still holds the last one
            zero._offload_boundary_param_ids.add(key)
        return gradient[: piece.stop - piece.start]
