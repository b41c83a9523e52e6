"""Comparing the ranks' datasets before a dataloader is shared out."""

from typing import Any

from ..data import fingerprints, same_data
from ..data.fingerprints import Fingerprint
from ..data.orders import has_order, order_of
from ..data.samplers import inner_samplers
from ..distributed import collectives, consistency


def agree_on(loader: Any, *, driver_splits: bool) -> Fingerprint | None:
    """Have all ranks that share out this loader's dataset hold the same, or raise. Collective.

    Returns its fingerprint, unless each rank has data of its own.
    """
    samplers = inner_samplers(order_of(loader)) if has_order(loader) else []
    is_shared = bool(samplers) and (driver_splits or any(getattr(each, "num_replicas", 1) > 1 for each in samplers))
    dataset = loader.dataset if samplers else None
    flags = not is_shared, same_data.is_from_a_split_taken_over(dataset)
    any_apart, follows_split = consistency.compare("the sharing out of a dataloader", None, *flags).maxima
    if follows_split or not any_apart:
        same_data.take_rank_zeros_split(dataset, collectives.gather, collectives.share)
    return None if any_apart else same_data.check_ranks(dataset, collectives.gather)


def describe(loader: Any, fingerprint: Fingerprint | None) -> dict[str, Any] | None:
    """What a checkpoint keeps of a Trainer's data. A stream has its own check."""
    if not has_order(loader):
        return None
    return same_data.describe(loader.dataset, fingerprint or fingerprints.of(loader.dataset))
