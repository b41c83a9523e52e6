"""Leaving each rank its own experts, in DeepSpeed's expert groups."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.runtime import engine as deepspeed_engine
from deepspeed.utils import groups, set_z3_leaf_module
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import messages
from ..config.presets import Config, expert_parallel_size
from ..nn.exchange import Peers
from ..nn.moe import MoE
from . import collectives, optimizers
from .launch import World
from .partitions import Family, shape_of

_MARKS = ("allreduce", "group_name", "ds_shape", "ds_numel", "ds_optim_param")  # a pickle of the model would keep them


def _layers(model: nn.Module, world_size: int, stage: int) -> Iterator[tuple[str, MoE, int]]:
    for path, layer in model.named_modules():
        if isinstance(layer, MoE):
            size = expert_parallel_size(layer.expert_parallel_size, layer.num_experts, world_size, stage)
            yield path or "the model", layer, size


def check(model: nn.Module, optimizer: Optimizer | None, stage: int, world_size: int) -> None:
    if foreign := [path for path, module in model.named_modules() if isinstance(module, deepspeed_engine.MoE)]:
        raise ValueError(
            f"{messages.some(foreign)} is DeepSpeed's own MoE layer, whose clipping and checkpoints would be wrong "
            f"here. Use fastnlp_ds.nn.MoE."
        )
    group_of = {p: index for index, g in enumerate(optimizer.param_groups if optimizer else []) for p in g["params"]}
    for path, layer, size in _layers(model, world_size, stage):
        if world_size % size:
            raise ValueError(
                f"{path} has expert_parallel_size={size}, which does not divide the {world_size} rank(s). Leave it "
                f"out, and the largest that fits is taken."
            )
        if size > 1 and stage == 3:
            raise ValueError(
                f"ZeRO stage 3 cannot hold experts that are spread over ranks, as those of {path} are. Use strategy "
                f"'deepspeed_stage_2', or leave expert_parallel_size out, and stage 3 partitions them itself."
            )
        if size > 1 and (problem := _why_not_spread(model, layer, group_of)):
            raise ValueError(
                f"The experts of {path} cannot be spread over ranks: {problem}. Change that, or pass "
                f"expert_parallel_size=1 to keep all of them on every rank."
            )


def _why_not_spread(model: nn.Module, layer: MoE, group_of: dict[nn.Parameter, int]) -> str | None:
    kinds = {tuple((shape_of(p), p.requires_grad, group_of.get(p)) for p in e.parameters()) for e in layer.experts}
    if len(kinds) > 1:
        return "they differ in their parameters, in which of those are frozen, or in their optimizer groups"
    inside, listed = set(layer.experts.modules()), [p for expert in layer.experts for p in expert.parameters()]
    outside = {p for module in model.modules() if module not in inside for p in module.parameters(recurse=False)}
    if len(set(listed)) < len(listed) or not outside.isdisjoint(listed):
        return "they share a parameter, with each other or with another layer"
    saved = [
        name for m in inside for name, _ in m.named_buffers(recurse=False) if name not in m._non_persistent_buffers_set
    ]
    if saved or any(hasattr(module, "_spreads") for module in inside):
        return "they hold persistent buffers, such as running statistics, or layers that are spread themselves"
    return None


class Experts:
    """The parameters of other ranks' experts stay in the model, empty, so that all ranks know the same names."""

    def __init__(self, model: nn.Module, config: Config, world: World) -> None:
        zero = config["zero_optimization"]
        self.families: dict[nn.Parameter, Family] = {}
        self.peers: dict[MoE, Peers] = {}
        self._copies: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._device = world.device
        self.found = False
        for _, layer, size in _layers(model, world.size, zero["stage"]):
            self.found = True
            set_z3_leaf_module(layer.experts, True)  # which of them run depends on the data
            if size > 1:
                self._spread(layer, size, world)
        for key in ("contiguous_gradients", "reduce_scatter") if self.families and zero["stage"] else ():
            if not zero.get(key, True):
                zero[key] = True
                messages.info(f"zero_optimization.{key} is switched on, since experts are reduced wrongly without it.")

    def _spread(self, layer: MoE, size: int, world: World) -> None:
        name = f"ep_size_{size}"
        new_group = functools.partial(dist.new_group, timeout=timedelta(seconds=max(world.supervisor.timeout, 20)))
        with_timeout = mock.patch.object(groups.dist, "new_group", new_group)  # DeepSpeed's would pass none
        with with_timeout, collectives.connecting_quietly():
            groups._create_expert_and_data_parallel(size)
        peers = self.peers[layer] = Peers.of(groups._get_expert_parallel_group(name))
        count = layer.num_experts // size
        for place in range(count):
            for members in zip(*(expert.parameters() for expert in layer.experts[place::count]), strict=True):
                family = Family(members, peers, groups._get_expert_data_parallel_group(name))
                for member in members:
                    self.families[member] = family
                    values = collectives.from_rank_zero(member.data, world.device)
                    vars(member).update(allreduce=False, group_name=name)
                    if member is not family.own:
                        # The last key keeps the engine from broadcasting it.
                        vars(member).update(ds_shape=values.shape, ds_numel=values.numel(), ds_optim_param=True)
                    member.data = values if member is family.own else values.new_empty(0)

    def is_absent(self, parameter: nn.Parameter) -> bool:
        return parameter in self.families and self.families[parameter].own is not parameter

    def refuse_gradients_of_absent(self) -> list[RemovableHandle]:
        def refuse(gradient: torch.Tensor) -> None:
            if not gradient.numel():
                raise RuntimeError(
                    "The loss uses the weights of an expert outside its layer, as a penalty on model.parameters() "
                    "does, and this rank does not hold that expert. Use the optimizer's weight_decay, leave the "
                    "experts out, or pass expert_parallel_size=1."
                )

        return [p.register_hook(refuse) for p in self.families if self.is_absent(p) and p.requires_grad]

    def split_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Take the experts out of the user's groups, and return groups of their own for this rank's."""
        for group in optimizer.param_groups:
            held = set(group["params"])
            own = [p for p, family in self.families.items() if p is family.own and p in held and p.requires_grad]
            group["params"] = [parameter for parameter in group["params"] if parameter not in self.families]
            for name in dict.fromkeys(vars(parameter)["group_name"] for parameter in own):
                members = [parameter for parameter in own if vars(parameter)["group_name"] == name]
                self._copies.append((group, {"params": members, "moe": True, "name": name}))
        self.follow_settings()
        return [copy for _, copy in self._copies]

    def follow_settings(self) -> None:
        """Schedulers and callbacks change the user's groups."""
        for group, copy in self._copies:
            copy.update({key: value for key, value in optimizers.settings(group).items() if key != "name"})

    def recognised(self) -> AbstractContextManager[Any]:
        """The engine looks for its own class of layer before it honours expert groups."""
        kinds = (deepspeed_engine.MoE, MoE)
        return mock.patch.object(deepspeed_engine, "MoE", kinds) if self._copies else nullcontext()

    @contextmanager
    def whole(self) -> Iterator[None]:
        links, absent = {layer: layer._link for layer in self.peers}, list(filter(self.is_absent, self.families))
        marks = {p: {key: vars(p).pop(key) for key in _MARKS if key in vars(p)} for p in self.families}
        try:
            for family in dict.fromkeys(self.families.values()):
                for member, values in family.share(family.own.detach()):
                    if member is not family.own:
                        member.data = values
            for layer in links:
                layer._link = None
            yield
        finally:
            for parameter in absent:
                parameter.data, parameter.grad = torch.empty(0, dtype=parameter.dtype, device=self._device), None
            for parameter, own in marks.items():
                vars(parameter).update(own)
            for layer, link in links.items():
                layer._link = link
