"""The log-probabilities of labels from a model's head, a chunk of tokens at a time, without the whole logits."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.devices import randomness
from fastnlp_ds.lm.shortcuts.sums import Sum, SummingLinear
from fastnlp_ds.parallel import batch_group
from fastnlp_ds.parallel.tensor import belongs_to_others
from fastnlp_ds.tensors import raw
from fastnlp_ds.tensors.graphs import uncompiled
from fastnlp_ds.training.rows import recompute
from fastnlp_ds.zero.copies import copy_with_weights
from fastnlp_ds.zero.parallel import autotp
from fastnlp_ds.zero.parallel.slices import SliceLayout, slice_of

Operation = Callable[[torch.Tensor], torch.Tensor]
_FEWEST_ROWS = 128


@uncompiled
def log_probabilities(
    head: nn.Module,
    finish: Sequence[Operation],
    hidden: torch.Tensor,
    places: torch.Tensor,
    targets: torch.Tensor,
    *,
    summed: bool,
) -> torch.Tensor:
    """Each target's log-probability, in fp32, or their sum.

    :param finish: what the model does to the head's output, such as scaling or capping it.
    :param places: for each target, its row of `hidden`.
    """
    if (group := batch_group.running()) is None:
        return _of_rows(head, finish, hidden.index_select(0, places), targets, None, summed=summed)
    peers = group.peers
    hidden = autotp.enter(hidden, group.peers)
    if part := slice_of(next(head.parameters())):  # each rank has a part of the vocabulary, and finds the same values
        values = _of_rows(head, finish, hidden.index_select(0, places), targets, part, summed=summed)
        return autotp.scaling_gradient(values, peers.size)
    own = torch.arange(len(places), device=places.device).tensor_split(peers.size)[peers.rank]
    values = _of_rows(head, finish, hidden[places[own]], targets[own], None, summed=summed)
    return autotp.leave_as_sum(values if summed else values.new_zeros(len(places)).index_copy(0, own, values), peers)


def _of_rows(
    head: nn.Module,
    finish: Sequence[Operation],
    hidden: torch.Tensor,
    targets: torch.Tensor,
    part: SliceLayout | None,
    *,
    summed: bool,
) -> torch.Tensor:
    with raw() if part else nullcontext():
        # By name, since DPO's reference may hide one. Touching one gathers it at stage 3.
        weights = [(weight := operator.attrgetter(name)(head)).view_as(weight) for name, _ in head.named_parameters()]
    kind = hidden.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    # A sum's gradients are known up to a factor, which saves running the head again. fp16 needs the loss scale first.
    at_once = summed and torch.is_grad_enabled() and torch.float16 not in (autocast, *(w.dtype for w in weights))
    runner = _Head(head, finish, targets, autocast, part)
    result: torch.Tensor = _Chunked.apply(runner, summed, at_once, hidden, *weights)  # type: ignore[no-untyped-call]
    return result


class _Chunked(torch.autograd.Function):
    """Computes the labels' log-probabilities and their gradients chunk by chunk, and keeps no logits."""

    @staticmethod
    def forward(ctx: Any, head: "_Head", summed: bool, at_once: bool, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.head = head
        ctx.random = None if head.is_linear else randomness.capture(inputs[0].device)
        ctx.save_for_backward(*inputs)
        if recompute.is_replaying():  # only to get those inputs back
            return inputs[0].new_zeros(() if summed else len(inputs[0]), dtype=torch.float32)
        factors = torch.ones((), device=inputs[0].device) if at_once else None
        values, gradients = head.run(inputs, ctx.needs_input_grad[3:], factors)
        ctx.gradients = gradients if at_once else None
        return values.sum() if summed else values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        if gradients is not None:
            return None, None, None, *(each if each is None else each.mul_(factors) for each in gradients)
        with randomness.preserved(factors.device):
            if ctx.random is not None:  # for an adapter's dropout
                randomness.restore(ctx.random, factors.device)
            return None, None, None, *ctx.head.run(ctx.saved_tensors, ctx.needs_input_grad[3:], factors)[1]


@dataclass
class _Head:
    """Runs a head on plain tensors: the ranks have different numbers of chunks, so no hook may see them."""

    module: nn.Module
    finish: Sequence[Operation]
    targets: torch.Tensor
    autocast: torch.dtype | None
    part: SliceLayout | None  # of the vocabulary

    @property
    def is_linear(self) -> bool:
        return type(self.module) is nn.Linear

    def run(
        self, inputs: Sequence[torch.Tensor], wanted: Sequence[bool], factors: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """The log-probabilities, and the wanted gradients of their sum with these `factors`, if there are any."""
        hidden, *weights = (tensor.detach() for tensor in inputs)
        wanted = [each and factors is not None for each in wanted]
        rows = max(hidden.shape[1] // 2, _FEWEST_ROWS)  # the logits of a chunk are half the size of the weight
        sums = [Sum(has_many_terms=len(hidden) > rows) if needs else None for needs in wanted[1:]]
        if self.is_linear:
            weights = [weight.to(self.autocast or weight.dtype) for weight in weights]
            hidden = hidden.to(weights[0].dtype)
            chunk = functools.partial(self._linear_chunk, weights, sums)
        else:
            weights = [nn.Parameter(weight, needs) for weight, needs in zip(weights, wanted[1:], strict=True)]
            chunk = functools.partial(self._any_chunk, self._copy(weights, sums), weights, sums)
        values = []
        to_hidden = torch.empty_like(hidden) if wanted[0] else None
        with torch.autocast(hidden.device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
            for start in range(0, max(len(hidden), 1), rows):
                part = slice(start, start + rows)
                own = None if factors is None or not any(wanted) else factors.expand(len(hidden))[part]
                values.append(
                    chunk(hidden[part], self.targets[part], own, None if to_hidden is None else to_hidden[part])
                )
        return torch.cat(values), [to_hidden, *(each.total if each else None for each in sums)]

    def _linear_chunk(
        self, weights: Any, sums: Any, hidden: torch.Tensor, targets: torch.Tensor, factors: Any, to_hidden: Any
    ) -> torch.Tensor:
        """By hand, which lets go of the logits sooner than autograd would."""
        traced = factors is not None and bool(self.finish)
        output = nn.functional.linear(hidden, *weights).requires_grad_(traced)
        with torch.set_grad_enabled(traced):
            logits = self._finished(output.clone() if traced else output)
        values, slope = _picked(logits.detach(), targets, factors, self.part)
        if slope is None:
            return values
        slope = torch.autograd.grad(logits, output, slope)[0] if traced else slope.to(hidden.dtype)
        del output, logits
        if to_hidden is not None:
            to_hidden.copy_(slope @ weights[0])
        if sums[0]:
            sums[0].add_product(slope.T, hidden)
        if any(sums[1:]):
            sums[1].add(slope.sum(0))
        return values

    def _copy(self, weights: list[Any], sums: list[Sum | None]) -> nn.Module:
        """The head with these weights. Its widest linear layers cast theirs once, and sum its gradient in place."""
        module = copy_with_weights(self.module, dict(zip(self.module.parameters(), weights, strict=True)).__getitem__)
        sum_of = dict(zip(weights, sums, strict=True))
        largest = max(weight.numel() for weight in weights)
        for layer in module.modules():
            if type(layer) is nn.Linear and layer.weight in sum_of and layer.weight.numel() == largest:
                vars(layer)["forward"] = SummingLinear(layer.weight, layer.bias, sum_of[layer.weight], self.autocast)
        return module

    def _any_chunk(
        self, module: Any, weights: Any, sums: Any, hidden: torch.Tensor, targets: Any, factors: Any, to_hidden: Any
    ) -> torch.Tensor:
        hidden.requires_grad_(to_hidden is not None)
        with torch.set_grad_enabled(factors is not None):
            logits = self._finished(module.forward(hidden[None])[0])
        values, slope = _picked(logits.detach(), targets, factors)
        if slope is not None and logits.requires_grad:
            adders = {weight: each.add for weight, each in zip(weights, sums, strict=True) if each}
            adders |= {} if to_hidden is None else {hidden: to_hidden.copy_}
            found = torch.autograd.grad(logits, list(adders), slope, allow_unused=True)
            for add, gradient in zip(adders.values(), found, strict=True):
                if gradient is not None:
                    add(gradient)
        return values

    def _finished(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits[None] if self.finish else logits
        for operation in self.finish:
            logits = operation(logits)
        return logits.squeeze(0) if self.finish else logits


def _picked(
    logits: torch.Tensor, targets: torch.Tensor, factors: Any, part: SliceLayout | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The targets' log-probabilities, and the gradient by the logits of their sum with these factors."""
    if part is None:
        table = logits.log_softmax(-1, dtype=torch.float32)
        hits = factors
        values = table.gather(1, targets[:, None])[:, 0]
    else:
        table, targets, is_own, values = _over_slices(logits.float(), targets, part)
        hits = None if factors is None else factors * is_own
    if factors is None:
        return values, None
    return values, table.exp_().mul_(-factors[:, None]).scatter_add_(1, targets[:, None], hits[:, None])


def _over_slices(logits: torch.Tensor, targets: torch.Tensor, part: SliceLayout) -> tuple[torch.Tensor, ...]:
    """This rank's log-probabilities, the targets' places among them, whether they lie there, and the targets' own."""
    foreign = belongs_to_others(targets, part)
    targets = (targets - part.bounds[0]).masked_fill(foreign, 0)
    own = torch.stack([logits.logsumexp(-1), logits.gather(1, targets[:, None])[:, 0].masked_fill(foreign, 0)])
    each = own.new_empty(part.peers.size * 2, len(targets))
    if len(targets):
        dist.all_gather_into_tensor(each, own, part.peers.group)
    total = each[0::2].logsumexp(0)
    return logits - total[:, None], targets, ~foreign, each[1::2].sum(0) - total
