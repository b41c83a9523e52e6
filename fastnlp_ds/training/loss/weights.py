"""Weighing the losses of a step's micro-batches, on all ranks, so that its gradient is that of one big batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job

Weight = float | torch.Tensor
"""A tensor lies on a card, and the host does not wait for its value."""


class LossWeights:
    """Keeps the accumulated gradient at sum(weight x gradient) / unit, and makes the unit the mean weight when asked.

    The mean is known only after the last micro-batch, so until then the first one's stands in for it. With `narrow`
    gradients, which could overflow, the unit follows the mean at every micro-batch.

    :param scale: multiplies what has accumulated.
    :param collective: whether a backward pass joins the ranks' gradients, so that all must have one unit. Otherwise
        each rank has its own until they are reduced, and no rank waits for another.
    """

    def __init__(self, job: Job, scale: Callable[[Weight], None], *, collective: bool, narrow: bool) -> None:
        self._job = job
        self._scale = scale
        self._collective = collective
        self._narrow = narrow
        self.reset()

    def reset(self) -> None:
        """Begin a new accumulation."""
        self._own: tuple[Weight, int] = 0.0, 0  # a sum and a count that the other ranks have not been told
        self._all: tuple[Weight, int] = 0.0, 0
        self._unit: Weight | None = None
        self._shared = self._collective
        self._exact = True
        self._total: Callable[[], float] = lambda: 1.0

    def agreed_factor(self, weight: Weight, *, counts: bool) -> Weight:
        """As `factor`, for a weight that all ranks have alike. It needs no exchange, and 0 skips no step."""
        if self._own[1]:
            self._exchange()
        self._shared = True
        if counts:
            self._all = (self._all[0] + weight * self._job.mesh.size, self._all[1] + self._job.mesh.size)
            self._exact = False
        return self._over_unit(weight)

    def factor(self, weight: Weight, *, counts: bool, together: bool = False) -> Weight:
        """What to multiply a loss by. `counts` is False for a micro-batch's further backward passes.

        :param together: whether this pass joins the ranks' gradients, although not every one does.
        """
        self._shared |= together
        if counts:
            self._own = (self._own[0] + weight, self._own[1] + 1)
            self._exact = False
        if self._shared:
            self._exchange()
        return self._over_unit(weight)

    def _over_unit(self, weight: Weight) -> Weight:
        if self._unit is None or self._narrow:
            self._follow_mean()
        assert self._unit is not None
        return weight / self._unit

    def settle(self) -> None:
        """Scale the gradient to the weighted mean over all ranks. Collective, and the host waits for no card."""
        if not self._shared:
            self._exchange()
            self._shared = True
        if self._all[1]:  # or the user has set the gradients, and no batch has been weighed yet
            self._follow_mean()

    def should_skip_step(self) -> bool:
        """Whether the settled weights are all 0, or bad. After any other wait for a card, this needs none."""
        return not 0 < self._total() < math.inf

    def check(self) -> None:
        """Raise if any rank's settled weights held a bad value."""
        if not math.isfinite(self._total()):
            raise ValueError("A loss_weight was negative, NaN or infinite. It counts what the loss is a mean over.")

    def _follow_mean(self) -> None:
        if self._exact and self._unit is not None:
            return
        total, count = self._all if self._shared else self._own
        mean = total / max(count, 1)
        before = self._unit
        self._exact = True
        self._unit = torch.where(mean > 0, mean, 1.0) if isinstance(mean, torch.Tensor) else mean if mean > 0 else 1.0
        if before is not None and not is_one(factor := before / self._unit):
            self._scale(factor)

    def _exchange(self) -> None:
        total, count = self._own
        self._own = (0.0, 0)
        job = self._job
        on_card = isinstance(total, torch.Tensor)
        digest = consistency.digest((None if on_card else total, count))
        flags = consistency.compare("the adding up of the batches' weights", None, on_card, digest, -digest)
        any_on_card, highest, lowest = flags.maxima
        numbers = [0.0 if any_on_card else float(total), count]
        summed, all_count = [job.mesh.size * n for n in numbers] if highest == -lowest else collectives.total(numbers)
        joined: Any = summed
        if any_on_card:
            joined = torch.zeros((), device=job.device) + total
            dist.all_reduce(joined, group=job.mesh.world.group)
        if all_count:
            self._all = (self._all[0] + joined, self._all[1] + int(all_count))
            self._exact = False
            self._total = job.accelerator.read_later(self._all[0])


def times(value: torch.Tensor, factor: Weight) -> torch.Tensor:
    """Multiply. A factor of 0 also takes out the NaN of a mean over nothing."""
    if isinstance(factor, torch.Tensor):
        return torch.where(factor > 0, value * factor, 0.0).to(value.dtype)
    return value * factor if factor else torch.zeros_like(value)


def is_one(factor: Weight) -> bool:
    """Whether the host knows that multiplying by this changes nothing."""
    return not isinstance(factor, torch.Tensor) and factor == 1
