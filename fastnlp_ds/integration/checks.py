"""Comparing the ranks' datasets before a dataloader is shared out."""

from typing import Any

from fastnlp_ds.data import fingerprints, same_data
from fastnlp_ds.data.fingerprints import Fingerprint
from fastnlp_ds.data.orders import has_order, order_of
from fastnlp_ds.data.samplers import inner_samplers
from fastnlp_ds.distributed import collectives, consistency


def _fingerprint_of(loader: Any) -> Fingerprint:
    return fingerprints.of(loader.dataset, has_workers=loader.num_workers > 0)


def agree_on(loader: Any, *, driver_splits: bool) -> Fingerprint | None:
    """Raise unless all ranks that share out this loader's dataset hold the same. Collective.

    Returns its fingerprint, unless each rank has data of its own.
    """
    samplers = inner_samplers(order_of(loader)) if has_order(loader) else []
    is_shared = bool(samplers) and (driver_splits or any(getattr(each, "num_replicas", 1) > 1 for each in samplers))
    (any_apart,) = consistency.compare("the sharing out of a dataloader", None, not is_shared).maxima
    return None if any_apart else same_data.check_ranks(collectives.gather(_fingerprint_of(loader)))


def describe(loader: Any, fingerprint: Fingerprint | None) -> dict[str, Any] | None:
    """What a checkpoint keeps of a Trainer's data. A stream has its own check."""
    if not has_order(loader):
        return None
    return same_data.describe(loader, fingerprint or _fingerprint_of(loader))
