"""Describing spread experts to DeepSpeed, which reduces their gradients only among the ranks that hold them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups, set_z3_leaf_module
from torch import nn

from ..nn.exchange import Peers


@dataclass(frozen=True, eq=False)
class ExpertSet:
    """The parameters that `peers` have at one place among their experts, one each. `replicas` have this rank's."""

    members: tuple[nn.Parameter, ...]
    peers: Peers
    replicas: Peers

    @property
    def own(self) -> nn.Parameter:
        """The member that this rank holds."""
        return self.members[self.peers.rank]

    @property
    def group_name(self) -> str:
        """DeepSpeed's name for these two process groups."""
        return f"ep_size_{self.peers.size}"

    def share(self, values: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield each member with its holder's `values`. Collective."""
        for rank, member in enumerate(self.members):
            theirs = values.contiguous() if member is self.own else values.new_empty(values.shape)
            dist.broadcast(theirs, group=self.peers.group, group_src=rank)
            yield member, theirs

    def register(self) -> None:
        """Tell DeepSpeed of the groups and the members, while all members still have their shapes."""
        groups._EXPERT_PARALLEL_GROUP[self.group_name] = self.peers.group
        groups._EXPERT_DATA_PARALLEL_GROUP[self.group_name] = self.replicas.group
        for member in self.members:
            vars(member).update(allreduce=False, group_name=self.group_name)
            if member is not self.own:  # the last key keeps the engine from broadcasting it
                vars(member).update(ds_shape=member.shape, ds_numel=member.numel(), ds_optim_param=True)


def gather_as_one(experts: nn.Module) -> None:
    """Have stage 3 gather all of a layer's experts at once, since the data decides which of them run."""
    set_z3_leaf_module(experts, True)


def deepspeeds_own(model: nn.Module) -> list[str]:
    """The paths of the model's layers that are DeepSpeed's MoE."""
    return [path for path, module in model.named_modules() if isinstance(module, MoE)]
