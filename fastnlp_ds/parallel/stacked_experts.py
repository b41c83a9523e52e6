"""Spreading the experts of Transformers' models, whose weights are stacked, over the ranks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import is_users_hook
from fastnlp_ds.devices.fused.grouped import Groups
from fastnlp_ds.distributed import consistency
from fastnlp_ds.distributed.job import Job, in_user_code
from fastnlp_ds.hf.experts import Adapter, Bypassed, Experts, experts_in, is_on, stacked_weights
from fastnlp_ds.nn import routing
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.npu import FusedOptions
from fastnlp_ds.nn.spread import STATISTICS, Exchanging, relinked
from fastnlp_ds.parallel import tensor
from fastnlp_ds.tensors import raw, uncompiled
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parallel.experts import SharedByExpertsLayout, StackedLayout, gather_as_one

_INSTEAD = "Leave expert_parallel out, and strategy 'deepspeed_stage_3' shards them."


def check(model: nn.Module, optimizer: Optimizers | None) -> None:
    """Raise unless the model's stacked experts can be spread."""
    for experts in experts_in(model):
        if why := experts.why_unusual():
            raise ValueError(f"expert_parallel cannot spread the experts of {experts.path}: {why}. {_INSTEAD}")
    tensor.check_optimizers(model, stacked_weights(model), optimizer, "expert_parallel")


def spread(model: nn.Module, size: int, job: Job) -> list["StackedExperts"]:
    """Have each layer's experts run on `size` ranks, once the engine has cut their weights. Collective."""
    found = experts_in(model)
    if size == 1:
        for experts in found:
            if experts.runs_one_by_one:  # and the data decides how many, which stage 3 could not follow
                gather_as_one(experts.module)
        return []
    owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "frozen_copies")]
    copies = {weight: copy for owner in owners for weight, copy in owner.frozen_copies().items()}
    return [StackedExperts(experts, *job.mesh.split(size, job.group_timeout), copies) for experts in found]


class StackedExperts(Exchanging, overrides.Forward):
    """The forward of one layer's experts. It sends each token to the ranks that hold its experts, and back.

    :param copies: for each weight that a frozen copy takes the place of in some passes, as in DPO, that copy.
    """

    def __init__(
        self, experts: Experts, peers: Peers, replicas: Peers, copies: Mapping[nn.Parameter, nn.Parameter]
    ) -> None:
        super().__init__(experts.module)
        self.experts = experts
        self.peers = peers
        self._stacked = experts.stacked()
        self.slices = {weight: StackedLayout(weight, 0, peers, replicas) for weight in self._stacked.values()}
        self._places = [
            (module, name, parameter)
            for module in experts.outermost.modules()
            for name, parameter in module.named_parameters(recurse=False)
        ]
        self._copies = {parameter: copies[parameter] for *_, parameter in self._places if parameter in copies}
        self._wholes: dict[nn.Parameter, torch.Tensor] = {}
        for *_, parameter in self._places:
            if parameter not in self.slices:
                SharedByExpertsLayout(parameter).attach()
        for wrapper in experts.wrappers:
            Bypassed(wrapper)

    @uncompiled  # a traced exchange would lose its gradient
    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        tokens, expert_ids, weights = self.experts.arguments(args, kwargs)
        kind = tokens.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else next(iter(self.slices)).dtype
        rows = tokens.reshape(-1, tokens.shape[-1]).to(dtype)
        expert_ids = expert_ids.reshape(len(rows), expert_ids.shape[-1])
        weights = weights.reshape(expert_ids.shape)
        adapters = list(filter(is_on, self.experts.adapters()))
        with ExitStack() as stack:
            if self._put_weights_in_place(stack):
                outputs = self._route(rows, expert_ids, weights, adapters, Peers())
            else:
                route = partial(self._route, rows, expert_ids, weights, adapters, self.peers)
                outputs = self._announced(dtype, route, self._variant(adapters))
        return outputs.to(tokens.dtype).view(tokens.shape)

    def _put_weights_in_place(self, stack: ExitStack) -> bool:
        """Give the module all experts if this rank has them now, as in a callback, and return whether it has."""
        weights = {}
        for name, parameter in self._stacked.items():
            weight = _held(self.module, name)
            if in_user_code():
                weights[name] = weight[:]  # which reads whole
            elif weight is not parameter:
                weights[name] = weight
            elif parameter in self._wholes:
                weights[name] = self._wholes[parameter]
        is_whole = len(weights) == len(self._stacked)
        for name, weight in weights.items():
            weight = weight if is_whole else self.slices[self._stacked[name]].own(weight)
            stack.enter_context(overrides.own_attribute(self.module, name, weight))
        return is_whole

    def _route(
        self, rows: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor, adapters: list[Adapter], peers: Peers
    ) -> torch.Tensor:
        num_experts = self.experts.num_experts
        options = FusedOptions(weights=weights)
        training = torch.is_grad_enabled() or self.module.training  # reentrant checkpointing begins without gradients
        scales = [wrapper.scaling[name] for wrapper, name in adapters]
        setting = consistency.digest([self._variant(adapters), scales, self._wrap_gradient_hooks()])
        same = {f"the adapters and gradient hooks that {self.experts.path} has on": setting}
        with torch.autocast(rows.device.type, enabled=False):
            with raw():  # a trial would take the sorting of the tokens for a mixing of rows
                sent = routing.send(
                    rows, expert_ids, num_experts, peers, options, training=training, trusted=True, settings=same
                )
            groups = Groups(sent._counts, rows.device)
            outputs = self.experts.run(sent.tokens, groups, peers.rank * len(groups.counts), adapters)
            with raw():
                return routing.bring_back(outputs, sent, weights)

    def _variant(self, adapters: list[Adapter]) -> int:
        """What a rank needs to serve this call: a bit for whether copies are in place, and one for each adapter."""
        has_copies = any(_held(module, name) is not parameter for module, name, parameter in self._places)
        return has_copies + sum(2 << at for at, each in enumerate(self.experts.adapters()) if each in adapters)

    def _serve(self, dtype: torch.dtype, variant: int) -> None:
        adapters = [each for at, each in enumerate(self.experts.adapters()) if variant & (2 << at)]
        with ExitStack() as stack:
            for module, name, parameter in self._places:
                weight: torch.Tensor = self._copies.get(parameter, parameter) if variant & 1 else parameter
                if weight is not parameter and parameter in self.slices:
                    weight = self.slices[parameter].own(weight)
                stack.enter_context(overrides.own_attribute(module, name, weight))
            first = next(iter(self.slices))
            width = self.slices[first].shape[1 if self.module.is_transposed else 2]
            no_ids = first.new_empty((0, 1), dtype=torch.int64)
            self._route(first.new_empty((0, width), dtype=dtype), no_ids, no_ids.float(), adapters, self.peers)

    def _wrap_gradient_hooks(self) -> int:
        """Have the user's hooks on the weights get the gradient of all experts, and return how many there are."""
        count = 0
        for parameter in self.slices:
            hooks = parameter._backward_hooks or {}
            for key, hook in hooks.items():
                if is_users_hook(hook):
                    hooks[key] = hook = partial(self._run_hook, parameter, hook)
                count += getattr(hook, "func", None) == self._run_hook
        return count

    def _run_hook(self, parameter: nn.Parameter, hook: Any, gradient: torch.Tensor) -> Any:
        if self._link:
            self._link.announce(STATISTICS, 0)
        return tensor.on_whole(parameter, hook, gradient)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Give this rank a copy of every expert for a block, to compute with alone. Collective."""
        with raw():
            wholes = dict(each for weight, part in self.slices.items() for each in part.join(weight.detach()))
        with overrides.attribute(self, "_wholes", wholes), relinked({self: None}):
            yield


def _held(module: nn.Module, name: str) -> Any:
    """A module's weight, or what has taken its place. It reads past stage 3's dict, which would gather the weight."""
    return vars(module).get(name, dict.get(module._parameters, name))
