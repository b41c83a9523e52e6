"""Spreading the experts of MoE layers over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastnlp_ds import messages
from fastnlp_ds.config.presets import expert_parallel_size
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.moe import MoE
from fastnlp_ds.nn.spread import relinked
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parallel.experts import ExpertLayout, deepspeeds_own, gather_as_one
from fastnlp_ds.zero.stages import Stage


def _layers(model: nn.Module, world_size: int, stage: Stage, stated: int | None) -> Iterator[tuple[str, MoE, int]]:
    for path, layer in model.named_modules():
        if isinstance(layer, MoE):
            size = expert_parallel_size(
                layer.expert_parallel_size or stated, layer.num_experts, world_size, stage.number
            )
            yield path or "the model", layer, size


def check(model: nn.Module, optimizer: Optimizers | None, stage: Stage, world_size: int, stated: int | None) -> None:
    """Raise unless the experts can be spread as they ask to be, or else as `expert_parallel` has `stated`."""
    if foreign := deepspeeds_own(model):
        raise ValueError(
            f"{messages.some(foreign)} is DeepSpeed's own MoE layer, whose clipping and checkpoints would be wrong "
            f"here. Use fastnlp_ds.nn.MoE."
        )
    group_of = {p: index for index, g in enumerate(optimizer.param_groups if optimizer else []) for p in g["params"]}
    for path, layer, size in _layers(model, world_size, stage, stated):
        if world_size % size:
            raise ValueError(
                f"{path} has expert_parallel_size={size}, which does not divide the {world_size} rank(s). Leave it "
                f"out, and the largest that fits is taken."
            )
        if size > 1 and stage.sharding.shards_weights:
            raise ValueError(
                f"ZeRO stage 3 cannot hold experts that are spread over ranks, as those of {path} are. Use strategy "
                f"'deepspeed_stage_2', or leave out expert_parallel_size and expert_parallel, and stage 3 partitions "
                f"them itself."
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
    inside = set(layer.experts.modules())
    listed = [p for expert in layer.experts for p in expert.parameters()]
    outside = {p for module in model.modules() if module not in inside for p in module.parameters(recurse=False)}
    if len(set(listed)) < len(listed) or not outside.isdisjoint(listed):
        return "they share a parameter, with each other or with another layer"
    saved = [
        name for m in inside for name, _ in m.named_buffers(recurse=False) if name not in m._non_persistent_buffers_set
    ]
    if saved or any(hasattr(module, "_spreads") for module in inside):
        return "they hold persistent buffers, such as running statistics, or layers that are spread themselves"
    return None


class SpreadExperts:
    """Spreads a model's experts. Those of other ranks stay in it, empty, so that all ranks know the same names."""

    def __init__(self, model: nn.Module, stage: Stage, job: Job, stated: int | None) -> None:
        self.peers: dict[MoE, Peers] = {}
        self._layouts: list[ExpertLayout] = []
        self._device = job.device
        for _, layer, size in _layers(model, job.mesh.size, stage, stated):
            gather_as_one(layer.experts)  # since the data decides which of them run
            if size > 1:
                self._spread(layer, *job.mesh.split(size, job.group_timeout))
        self.held = [layout for layout in self._layouts if layout.holder is layout.parameter]
        self.absent = [layout.parameter for layout in self._layouts if layout.holder is not layout.parameter]

    def _spread(self, layer: MoE, peers: Peers, replicas: Peers) -> None:
        self.peers[layer] = peers
        count = layer.num_experts // peers.size
        for place in range(count):
            for members in zip(*(expert.parameters() for expert in layer.experts[place::count]), strict=True):
                for member in members:
                    self._layouts.append(ExpertLayout(member, members, peers, replicas))
                    values = collectives.from_rank_zero(member.data, self._device)
                    member.data = values if member is members[peers.rank] else values.new_empty(0)

    def refuse_gradients_of_absent(self) -> list[RemovableHandle]:
        """Make it an error for a loss to use the weights of another rank's expert."""

        def refuse(gradient: torch.Tensor) -> None:
            if not gradient.numel():
                raise RuntimeError(
                    "The loss uses the weights of an expert outside its layer, as a penalty on model.parameters() "
                    "does, and this rank does not hold that expert. Use the optimizer's weight_decay, leave the "
                    "experts out, or pass expert_parallel_size=1."
                )

        return [parameter.register_hook(refuse) for parameter in self.absent if parameter.requires_grad]

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Give this rank every expert for a block. Collective."""
        try:
            for layout in self.held:
                for member, values in layout.join(layout.holder.detach()):
                    if member is not layout.holder:
                        member.data = values
            with relinked(dict.fromkeys(self.peers)):
                yield
        finally:
            for parameter in self.absent:
                parameter.data = torch.empty(0, dtype=parameter.dtype, device=self._device)
                parameter.grad = None
