"""Going backward from a loss that reaches only modules outside the model, as that of a probe does."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import GradientEdge

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.tensors import checksum
from fastnlp_ds.training.loss import factors, kinds
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.micro_batch import zeroed_if_weightless
from fastnlp_ds.training.loss.terms import Term, terms_of
from fastnlp_ds.training.loss.weights import Weight

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_TOPIC = "a backward pass outside the model"
_SUM = 2  # torch's number for that reduction
_UNCLEAR = (
    "A backward pass reaches only modules outside the model, and its loss is not made of plain sums and means over the "
    "batch, so the ranks cannot weigh it. Add it to the loss that train_step returns."
)


def is_of_a_batch(runtime: "Runtime", loss: torch.Tensor) -> bool:
    """Whether a loss may be that of one replica's batch, for such a module."""
    step = runtime.step
    if step is None or not step.is_fed or step.batch.is_whole or runtime.group.replicas.size == 1:
        return False
    return bool(step.gradients.outside.reached_by(loss))


def backward(runtime: "Runtime", loss: torch.Tensor, *, retain_graph: bool) -> None:
    """Give the modules the gradient of all ranks' batches. Collective."""
    step = runtime.require_step()
    outside = step.gradients.outside
    with runtime.access.paused(_TOPIC), step.unwatched(), ExitStack() as stack:
        stack.enter_context(factors.applied(_factors(runtime, loss)))
        stack.enter_context(zeroed_if_weightless(step.batch.count, outside.candidates, runtime.layers))
        with outside.collecting():
            torch.autograd.backward(loss, retain_graph=retain_graph)
        outside.publish(loss, 1.0)


def _factors(runtime: "Runtime", loss: torch.Tensor) -> list[tuple[Term, Weight]]:
    """No trial reaches this loss, so its graph says what each term is a mean over."""
    step = runtime.require_step()
    terms = [term for term in terms_of(loss) if not term.is_idle]
    nodes = [term.key.node for term in terms]
    differing, (mixes,) = consistency.compare(_TOPIC, nodes, any(term.mixes for term in terms))
    if differing or mixes:
        raise RuntimeError(_UNCLEAR)
    batch = kinds.Batch(step.batch.count)
    leaves = step.gradients.outside.reached_by(loss)
    parts = []
    for term in terms:
        kind = _kind_of(term, batch, leaves)
        parts.append(factors.Part(kind, [term], kinds.amount(kind, [term], batch, pooled=False)))
    on_card = collectives.maximum([any(isinstance(part.amount.count, torch.Tensor) for part in parts)]) == [1]
    sums = factors.totals(parts, batch.num_samples, runtime.job, runtime.group.size, are_equal=False, on_card=on_card)
    return factors.weigh(loss.detach(), parts, batch.num_samples, sums, runtime.group.replicas.size).factors


def _kind_of(term: Term, batch: kinds.Batch, leaves: list[torch.Tensor]) -> Kind:
    if term.count is not None and not term.bends_scalars:
        return kinds.guess([term], batch, 1)
    shown = term.node._input_metadata[term.output]
    one = torch.ones(shown.shape, dtype=shown.dtype, device=getattr(shown, "device", leaves[0].device))
    edge = GradientEdge(term.node, term.output)
    gradients = torch.autograd.grad(edge, leaves, one, retain_graph=True, allow_unused=True)
    sums = [checksum(gradient.to_dense()).tolist() for gradient in gradients if gradient is not None]
    if not consistency.compare(_TOPIC, sums).differing:  # a penalty, which no batch has a part in
        return Kind.SAMPLES
    kind = None
    if term.key.node.startswith("Sum") or getattr(term.node, "_saved_reduction", None) == _SUM:
        slope = term.slope
        if slope.divisors:
            kind = Kind.SAMPLES if math.prod(map(float, slope.divisors)) == batch.num_samples else None
        elif slope.multipliers and math.isclose(slope.known_multiplier * batch.num_samples, 1):
            kind = Kind.SAMPLES
        else:
            kind = Kind.SUM
    found = {each for each, count in collectives.gather((kind, batch.num_samples)) if count}
    if len(found) > 1 or (kind := found.pop()) is None:
        raise RuntimeError(_UNCLEAR)
    return kind
