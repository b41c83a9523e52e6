"""The micro-batch in hand: what it weighs, and keeping one that weighs nothing out of the gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from fastnlp_ds.data.sharding.samples import Load
from fastnlp_ds.parallel.layers import SpreadLayers
from fastnlp_ds.training.loss.weights import Weight
from fastnlp_ds.zero.layout import layout_of


@dataclass(kw_only=True)
class MicroBatch:
    """One rank's batch of `size` samples. `count` is that, or 0 for a repeat, which only keeps the rank in step."""

    count: int = 1
    size: int = 1
    samples: Load = lambda: None
    is_whole: bool = False  # whether it holds the samples of all replicas
    of_rank: "MicroBatch | None" = None  # and then this rank's own, from which it was made
    seed: int | None = None  # and what all ranks seed its first pass with
    stated: Weight | None = None  # the loss_weight of its latest forward pass, until its first backward pass
    agreed: Weight | None = None  # what its round weighs, if the ranks have worked that out
    counted: bool = False

    def state_weight(self, weight: Weight | None) -> None:
        """Note a forward pass's `loss_weight`, if it has one."""
        if weight is not None:
            self.stated = weight

    def count_once(self) -> bool:
        """Note a backward pass, and return whether it is the first since the last step."""
        is_first = not self.counted
        self.counted = True
        return is_first

    def count_anew(self) -> None:
        """Note a step. A batch may take several."""
        self.counted = False

    @property
    def weight(self) -> Weight:
        """What its loss weighs, by its own word or else by its samples."""
        return float(self.count) if self.stated is None or not self.count else self.stated


@contextmanager
def zeroed_if_weightless(weight: Weight, parameters: Iterable[torch.Tensor], layers: SpreadLayers) -> Iterator[None]:
    """Make this rank's gradients 0 in a backward pass whose weight is 0. An empty mean would make them NaN."""
    if not isinstance(weight, torch.Tensor) and weight != 0:
        yield
        return
    weightless = weight == 0 if isinstance(weight, torch.Tensor) else None

    def zeroed(gradient: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(gradient) if weightless is None else gradient.masked_fill(weightless, 0)

    with ExitStack() as stack:
        stack.enter_context(layers.editing_gradients(zeroed))
        for parameter in parameters:
            if parameter.requires_grad and not layout_of(parameter).has_peers_gradients:
                stack.enter_context(parameter.register_hook(zeroed))
        yield
