"""The value of the big batch's loss, by weights: each rank's part of it, and a stand-in that callbacks can read."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from fastnlp_ds.distributed.job import Job
from fastnlp_ds.training.loss.record import noted
from fastnlp_ds.training.loss.terms import Term
from fastnlp_ds.training.loss.weights import Weight, is_one, times


def part_of_round(own: torch.Tensor, factors: Sequence[tuple[Term, Weight]], by_samples: float) -> torch.Tensor:
    """This rank's part of the big batch's loss. What no term accounts for, such as a constant, counts by samples."""
    if all(is_one(factor) for _, factor in factors) and by_samples == 1:
        return own
    with torch._C.DisableTorchFunction():
        known = [(value, factor) for term, factor in factors if (value := term.share_of_loss) is not None]
        others = [factor for term, factor in factors if term.key.stack is None and term.value is None]
        rest = own - sum(value for value, _ in known)
        constant = sum(slope.applied_to(value) for term, _ in factors for value, slope in term.constants)
        rest = times(rest, others[0]) if others else times(torch.where(rest.isfinite(), rest, constant), by_samples)
        return sum((times(value, factor) for value, factor in known), rest)


def mean_over_ranks(part: torch.Tensor, job: Job) -> torch.Tensor:
    """The big batch's loss, from each rank's part. Collective, but awaits no card."""
    total = part.to(job.device) / job.mesh.size
    dist.all_reduce(total, group=job.mesh.world.group)
    return total


def stand_in(loss: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A tensor with the gradient of a rank's loss, and another value. A loss that needs no gradient is kept."""
    if not loss.requires_grad:
        return loss
    with torch._C.DisableTorchFunction():
        result = loss.clone()
        result.detach().copy_(value)
        note = noted(result)
        note.value = loss.detach()
        note.offset = note.value.float().sum() - result.detach().float().sum()
    return result
