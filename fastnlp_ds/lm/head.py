"""The log-probabilities of labels from a model's head, a chunk of tokens at a time, without the whole logits."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.devices import randomness
from fastnlp_ds.parallel import batch_group
from fastnlp_ds.parallel.tensor import belongs_to_others
from fastnlp_ds.tensors import raw
from fastnlp_ds.training.rows import recompute
from fastnlp_ds.zero.copies import copy_with_weights
from fastnlp_ds.zero.parallel import autotp
from fastnlp_ds.zero.parallel.slices import SliceLayout, slice_of

Operation = Callable[[torch.Tensor], torch.Tensor]
_FEWEST_ROWS = 128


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
        return _of_rows(head, finish, hidden[places], targets, None, summed=summed)
    peers = group.peers
    hidden = autotp.enter(hidden, group.peers)
    if part := slice_of(next(head.parameters())):  # each rank has a part of the vocabulary, and finds the same values
        values = _of_rows(head, finish, hidden[places], targets, part, summed=summed)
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
        weights = [weight.view_as(weight) for weight in head.parameters()]  # touching one gathers it at stage 3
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
        if self.is_linear:
            weights = [weight.to(self.autocast or weight.dtype) for weight in weights]
            hidden = hidden.to(weights[0].dtype)
        else:
            weights = [nn.Parameter(weight, needs) for weight, needs in zip(weights, wanted[1:], strict=True)]
        chunk = self._linear_chunk if self.is_linear else self._any_chunk
        rows = max(hidden.shape[1] // 2, _FEWEST_ROWS)  # the logits of a chunk are half the size of the weight
        values = []
        sums = list[Any]([torch.empty_like(hidden) if wanted[0] else None, *(None for _ in weights)])
        with torch.autocast(hidden.device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
            for start in range(0, max(len(hidden), 1), rows):
                part = slice(start, start + rows)
                own = None if factors is None or not any(wanted) else factors.expand(len(hidden))[part]
                values.append(chunk(hidden, weights, part, own, wanted, sums))
        return torch.cat(values), sums

    def _linear_chunk(
        self, hidden: torch.Tensor, weights: Any, part: slice, factors: Any, wanted: Sequence[bool], sums: list[Any]
    ) -> torch.Tensor:
        """By hand, so that the weight's gradient is added in place, where autograd would make one for each chunk."""
        own = hidden[part]
        dtype = hidden.dtype
        traced = factors is not None and bool(self.finish)
        output = nn.functional.linear(own, *weights).requires_grad_(traced)
        with torch.set_grad_enabled(traced):
            logits = self._finished(output.clone() if traced else output)
        values, slope = _picked(logits.detach(), self.targets[part], factors, self.part)
        if slope is None:
            return values
        slope = torch.autograd.grad(logits, output, slope)[0] if traced else slope.to(dtype)
        del output, logits
        if wanted[0]:
            sums[0][part] = slope @ weights[0]
        if wanted[1] and sums[1] is not None and dtype == torch.float32:
            sums[1].addmm_(slope.T, own)
        elif wanted[1]:
            sums[1] = _added(sums[1], slope.T @ own)
        if any(wanted[2:]):
            sums[2] = _added(sums[2], slope.sum(0))
        return values

    def _any_chunk(
        self, hidden: torch.Tensor, weights: Any, part: slice, factors: Any, wanted: Sequence[bool], sums: list[Any]
    ) -> torch.Tensor:
        module = copy_with_weights(self.module, dict(zip(self.module.parameters(), weights, strict=True)).__getitem__)
        inputs = [hidden[part].requires_grad_(wanted[0]), *weights]
        with torch.set_grad_enabled(factors is not None):
            logits = self._finished(module.forward(inputs[0][None])[0])
        values, slope = _picked(logits.detach(), self.targets[part], factors)
        if slope is not None and logits.requires_grad:
            places = [at for at, needs in enumerate(wanted) if needs]
            found = torch.autograd.grad(logits, [inputs[at] for at in places], slope, allow_unused=True)
            for at, gradient in zip(places, found, strict=True):
                if at == 0:
                    sums[0][part] = gradient
                elif gradient is not None:
                    sums[at] = _added(sums[at], gradient)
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


def _added(total: torch.Tensor | None, more: torch.Tensor) -> torch.Tensor:
    """In fp32 from the second term on."""
    return more if total is None else total.float().add_(more)
