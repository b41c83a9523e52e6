"""A place in an epoch, and the dataloader that carries on from it under any batch size and number of ranks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import Any

from fastNLP.core.samplers import ReproducibleBatchSampler
from torch.utils import data

from .. import messages
from .loaders import batch_size_of, dealer_of, has_order, order_of, with_order
from .samplers import DealtSamples, EarlierOrder, inner_samplers


def describe(loader: Any, world_size: int) -> dict[str, Any]:
    """What a later run needs, besides a count of batches, to find its place."""
    samplers = inner_samplers(order_of(loader)) if hasattr(loader, "batch_sampler") else []
    layout = [batch_size_of(loader), world_size]
    earlier = getattr(samplers[-1], "source", None) if samplers else None
    if isinstance(earlier, EarlierOrder):
        samplers = [earlier.batch_sampler]
    dealer = dealer_of(loader)
    own_order = dealer is not None and not isinstance(earlier, EarlierOrder)
    return {
        "draws": {"history": list(dealer.draws.history), "digest": dealer.draws.digest}
        if dealer is not None and own_order
        else None,
        "layout": layout,
        "order_layout": [earlier.batch_size, earlier.world_size] if isinstance(earlier, EarlierOrder) else layout,
        "seed": next((s.seed for s in samplers if isinstance(getattr(s, "seed", None), int)), None),
        "num_batches": len(loader),
        "num_samples": len(loader.dataset) if hasattr(getattr(loader, "dataset", None), "__len__") else None,
    }


def batches_now(saved: dict[str, Any], num_batches: int, loader: Any, world_size: int) -> int:
    """How many of this loader's batches stand for the first `num_batches` of the saved epoch, rounded down."""
    now = describe(loader, world_size)
    if num_batches and saved["num_samples"] != now["num_samples"]:
        raise ValueError(
            f"The checkpoint stopped inside an epoch of {saved['num_samples']} samples, and this dataset has "
            f"{now['num_samples']}. Use the same data, or pass resume_training=False to start a new run from it."
        )
    if num_batches >= saved["num_batches"]:
        return len(loader)
    (old_size, old_ranks), (size, ranks) = saved["layout"], now["layout"]
    if not (old_size and size):
        old_size = size = 1
    return min(int(num_batches * old_size * old_ranks // (size * ranks)), len(loader))


def in_saved_order(loader: Any, saved: dict[str, Any], rank: int, world_size: int) -> Any:
    """The loader, made to give out samples in the order of the run that `saved` describes."""
    if not has_order(loader):
        return loader
    order = order_of(loader)
    earlier = getattr(inner_samplers(order)[-1], "source", None)
    if isinstance(earlier, EarlierOrder):
        order = earlier.batch_sampler
    for sampler in inner_samplers(order):
        if saved["seed"] is not None and isinstance(getattr(sampler, "seed", None), int):
            sampler.seed = saved["seed"]
    size, (old_size, old_ranks) = batch_size_of(loader), saved["order_layout"]
    if not isinstance(order, ReproducibleBatchSampler) or not (size and old_size):
        return loader
    if (size, world_size) == (old_size, old_ranks):
        return with_order(loader, order)
    sampler = DealtSamples(EarlierOrder(order, batch_size=old_size, world_size=old_ranks), seed=0)
    sampler.set_distributed(num_replicas=world_size, rank=rank, pad=True)
    return with_order(loader, data.BatchSampler(sampler, size, drop_last=False))


def catch_up(loader: Any, saved: dict[str, Any], epoch: int) -> None:
    """Bring a user's sampler to where it was before `epoch` began."""
    dealer, draws = dealer_of(loader), saved.get("draws")
    if dealer is not None and draws:
        dealer.draws.catch_up(dealer.seed, list(takewhile(lambda drawn: drawn < epoch, draws["history"])))


def check_order(loader: Any, saved: dict[str, Any], epoch: int) -> None:
    """For a resume inside `epoch`, whose order has been drawn again."""
    dealer, draws = dealer_of(loader), saved.get("draws")
    if dealer is not None and draws and draws["history"][-1:] == [epoch] and dealer.digest() != draws["digest"]:
        messages.warn(
            f"Your {type(dealer.source).__name__} gives another order than it did before the checkpoint, so the rest "
            f"of this epoch repeats some samples and misses others. Keep its batch size and seed, and shuffle from "
            f"`set_epoch` or the global generators."
        )


class Remainder:
    """A dataloader whose first pass leaves out `skip` batches, without loading them where it has a sampler.

    `before` runs as that pass begins and `after` once the batches are skipped. They put the random state back,
    which creating an iterator and shuffling both draw from.
    """

    def __init__(self, loader: Any, skip: int, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.loader = loader
        self._before: Callable[[], None] | None = before
        if has_order(loader):
            self._batches: Iterable[Any] = with_order(loader, _SkipsOnce(order_of(loader), skip, after))
        else:
            self._batches = _SkipsOnce(loader, skip, after)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches" if name == "get_batch_indices" else "loader"), name)

    def __iter__(self) -> Iterator[Any]:
        before, self._before = self._before, None
        if before is not None:
            before()
        return iter(self._batches)


class _SkipsOnce:
    def __init__(self, batches: Any, skip: int, after: Callable[[], None]) -> None:
        self._batches, self._skip = batches, skip
        self._after: Callable[[], None] | None = after

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self._batches)
        after, self._after = self._after, None
        if after is not None:
            for _ in islice(iterator, self._skip):
                pass
            after()
        yield from iterator
