"""Finding the prefixes that packed documents share, such as a system prompt, so that the model runs them once."""

from dataclasses import dataclass
from itertools import pairwise

import torch

_LEAST_SAVING = 1 / 16  # of the tokens. Less would not pay for the copies around attention


@dataclass(frozen=True)
class Sharing:
    """Which tokens of a packed batch are run. In a causal model, a token's states depend on its prefix alone."""

    distinct: torch.Tensor  # the place in the batch of one token for each distinct prefix
    sources: torch.Tensor  # for each token of the batch, which of those has its states


def find(input_ids: torch.Tensor, lengths: list[int]) -> Sharing | None:
    """The sharing among documents of these lengths, if it is worth having."""
    documents = input_ids.flatten().cpu().split(lengths)
    owners = torch.arange(input_ids.numel(), device=documents[0].device)
    in_order = sorted(zip(documents, owners.split(lengths), strict=True), key=lambda pair: pair[0].tolist())
    for (earlier, its_owners), (later, own) in pairwise(in_order):  # no other earlier one shares more with it
        common = int((earlier[: len(later)] == later[: len(earlier)]).cumprod(0).sum())
        own[:common] = its_owners[:common]
    distinct, sources = owners.unique(return_inverse=True)
    if len(distinct) > (1 - _LEAST_SAVING) * len(sources):
        return None
    return Sharing(distinct.to(input_ids.device), sources.to(input_ids.device))
