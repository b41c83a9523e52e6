"""Describing spread experts to DeepSpeed, which reduces their gradients only among the ranks that hold them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups, set_z3_leaf_module, z3_leaf_module
from torch import nn

from fastnlp_ds.nn.exchange import Peers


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
        return group_name(self.peers)

    def share(self, values: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield each member with its holder's `values`. Collective."""
        for rank, member in enumerate(self.members):
            theirs = values.contiguous() if member is self.own else values.new_empty(values.shape)
            dist.broadcast(theirs, group=self.peers.group, group_src=rank)
            yield member, theirs

    def register(self) -> None:
        """Tell DeepSpeed of the groups and the members, while all members still have their shapes."""
        register_groups(self.peers, self.replicas)
        for member in self.members:
            vars(member).update(allreduce=False, group_name=self.group_name)
            if member is not self.own:  # the last key keeps the engine from broadcasting it
                vars(member).update(ds_shape=member.shape, ds_numel=member.numel(), ds_optim_param=True)


def group_name(peers: Peers) -> str:
    """DeepSpeed's name for a row of ranks and the column that crosses it."""
    return f"ep_size_{peers.size}"


def register_groups(peers: Peers, replicas: Peers) -> None:
    """Tell DeepSpeed of such a row and column."""
    groups._EXPERT_PARALLEL_GROUP[group_name(peers)] = peers.group
    groups._EXPERT_DATA_PARALLEL_GROUP[group_name(peers)] = replicas.group


def gather_as_one(module: nn.Module) -> Callable[[], None]:
    """Have stage 3 gather all of a module's weights at once, and hook nothing inside. Returns what undoes that."""
    undo = functools.partial(set_z3_leaf_module, module, z3_leaf_module(module))
    set_z3_leaf_module(module, True)
    return undo


def deepspeeds_own(model: nn.Module) -> list[str]:
    """The paths of the model's layers that are DeepSpeed's MoE."""
    return [path for path, module in model.named_modules() if isinstance(module, MoE)]
