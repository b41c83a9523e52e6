"""Describing spread experts to DeepSpeed, which reduces their gradients only among the ranks that hold them."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import nn

from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.zero.layout import Layout
from fastnlp_ds.zero.parallel.slices import SliceLayout, register_groups


class ExpertLayout(Layout):
    """The layout of an expert's parameter. Each of the `peers` holds one of the `members`, and has the others empty."""

    is_common = False
    is_exchanged = True
    has_peers_gradients = True

    def __init__(
        self, parameter: nn.Parameter, members: tuple[nn.Parameter, ...], peers: Peers, replicas: Peers
    ) -> None:
        """It must be made while the parameter still has its shape."""
        super().__init__(parameter, peers, replicas)
        self.members = members
        self.holder = members[peers.rank]
        self.group_name = register_groups(peers, replicas)
        self.attach()
        vars(parameter).update(allreduce=False, group_name=self.group_name)
        if parameter is not self.holder:  # the last key keeps the engine from broadcasting it
            vars(parameter).update(ds_shape=parameter.shape, ds_numel=parameter.numel(), ds_optim_param=True)

    def join(self, own: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        for rank, member in enumerate(self.members):
            values = own.contiguous() if member is self.holder else own.new_empty(own.shape)
            dist.broadcast(values, group=self.peers.group, group_src=rank)
            yield member, values


class StackedLayout(SliceLayout):
    """The layout of a weight that has an entry for each expert. A rank's slice is that of its own experts."""

    is_exchanged = True
    has_peers_gradients = True
    option = "expert_parallel"


class SharedByExpertsLayout(Layout):
    """The layout of an ordinary parameter that spread experts use, such as LoRA's on their weights."""

    has_peers_gradients = True


def gather_as_one(module: nn.Module) -> Callable[[], None]:
    """Have stage 3 gather all of a module's weights at once, and hook nothing inside. Returns what undoes that."""
    undo = functools.partial(set_z3_leaf_module, module, z3_leaf_module(module))
    set_z3_leaf_module(module, True)
    return undo


def deepspeeds_own(model: nn.Module) -> list[str]:
    """The paths of the model's layers that are DeepSpeed's MoE."""
    return [path for path, module in model.named_modules() if isinstance(module, MoE)]
