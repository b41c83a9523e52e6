"""A place in an epoch, and the dataloader that carries on from it under any batch size and number of ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from fastNLP.core.controllers.utils.utils import _TruncatedDataLoader
from fastNLP.core.samplers import ReproduceBatchSampler, ReproducibleBatchSampler
from torch.utils import data

from fastnlp_ds import messages
from fastnlp_ds.data.balanced import BalancedBatchSampler
from fastnlp_ds.data.sharding.loaders import dealer_of, length_of, samplers_of
from fastnlp_ds.data.sharding.orders import batch_size_of, has_order, layout_of, order_of, with_order
from fastnlp_ds.data.sharding.reading import Start
from fastnlp_ds.data.sharding.samplers import DealtBatches, DealtSamples, EarlierOrder, inner_samplers
from fastnlp_ds.data.streams import streams


def describe(loader: Any, world_size: int) -> dict[str, Any]:
    """What a later run needs, besides a count of batches, to find its place."""
    samplers = samplers_of(loader)
    layout = order_layout = layout_of(loader, world_size)
    draws = None
    earlier = getattr(samplers[-1], "source", None) if samplers else None
    if isinstance(earlier, EarlierOrder):
        samplers = [earlier.batch_sampler]
        order_layout = [earlier.batch_size, earlier.world_size]
    elif (dealer := dealer_of(loader)) is not None:
        draws = {"history": list(dealer.draws.history), "digest": dealer.draws.digest}
    return {
        "draws": draws,
        "layout": layout,
        "order_layout": order_layout,
        "seed": next((s.seed for s in samplers if isinstance(getattr(s, "seed", None), int)), None),
        "num_batches": length_of(loader),
        "repeats_weigh_nothing": getattr(samplers[0], "_may_repeat", True) if samplers else True,
        "num_samples": length_of(getattr(loader, "dataset", None)),
    }


def batches_now(saved: dict[str, Any], num_batches: int, loader: Any, world_size: int) -> int:
    """How many of this loader's batches stand for the first `num_batches` of the saved epoch, rounded down."""
    num_samples = length_of(getattr(loader, "dataset", None))
    if num_batches and saved["num_samples"] != num_samples:
        raise ValueError(
            f"The checkpoint stopped inside an epoch of {saved['num_samples']} samples, and this dataset has "
            f"{num_samples}. Use the same data, or pass resume_training=False to start a new run from it."
        )
    before, size = samples_per_batch(saved, loader, world_size)
    is_over = saved["num_batches"] is not None and num_batches >= saved["num_batches"]
    if not has_steady_length(loader):
        return -(-num_batches * before // size) if is_over else num_batches * before // size
    return len(loader) if is_over else min(num_batches * before // size, len(loader))


def samples_per_batch(saved: dict[str, Any], loader: Any, world_size: int) -> tuple[int, int]:
    """How much one batch on all ranks took in the saved run, and takes now: samples, or batches of varying size."""
    old_size, old_ranks = saved["layout"]
    size, ranks = layout_of(loader, world_size)
    return (old_size * old_ranks, size * ranks) if old_size and size else (old_ranks, ranks)


def has_steady_length(loader: Any) -> bool:
    """Whether every epoch is known to have as many batches as the first."""
    varies = isinstance(dealer := dealer_of(loader), DealtBatches) and loader.batch_sampler is dealer
    return not (varies or streams.is_stream(loader) or length_of(loader) is None)


def in_saved_order(loader: Any, saved: dict[str, Any], rank: int, world_size: int) -> Any:
    """The loader, made to give out samples in the order of the run that `saved` describes."""
    if not has_order(loader):
        return loader
    order = order_of(loader)
    earlier = getattr(inner_samplers(order)[-1], "source", None)
    if isinstance(earlier, EarlierOrder):
        order = earlier.batch_sampler
    if not saved["repeats_weigh_nothing"] and isinstance(order, BalancedBatchSampler):
        order._may_repeat = False
    if isinstance(order, DealtBatches) and not saved["draws"] and _can_split(order.source):
        order = order.source.set_distributed(num_replicas=world_size, rank=rank, pad=True) or order.source
        loader = with_order(loader, order)  # the saved run had left the splitting to it
    for sampler in inner_samplers(order):
        if saved["seed"] is not None and isinstance(getattr(sampler, "seed", None), int):
            sampler.seed = saved["seed"]
    size = batch_size_of(loader)
    old_size, old_ranks = saved["order_layout"]
    if not isinstance(order, ReproducibleBatchSampler) or not (size and old_size):
        return loader
    if (size, world_size) == (old_size, old_ranks):
        return with_order(loader, order)
    sampler = DealtSamples(EarlierOrder(order, batch_size=old_size, world_size=old_ranks), seed=0)
    sampler.set_distributed(num_replicas=world_size, rank=rank, pad=True)
    return with_order(loader, data.BatchSampler(sampler, size, drop_last=False))


def _can_split(sampler: Any) -> bool:
    return isinstance(sampler, ReproducibleBatchSampler) and not isinstance(sampler, ReproduceBatchSampler)


def catch_up(loader: Any, saved: dict[str, Any], epoch: int) -> None:
    """Bring a user's sampler to where it was before `epoch` began."""
    dealer = dealer_of(loader)
    draws = saved["draws"]
    if dealer is not None and draws:
        dealer.draws.catch_up(dealer.seed, list(takewhile(lambda drawn: drawn < epoch, draws["history"])))


def check_order(loader: Any, saved: dict[str, Any], epoch: int) -> None:
    """Warn if a resume inside `epoch` has drawn another order than the saved run had."""
    dealer = dealer_of(loader)
    draws = saved["draws"]
    if dealer is not None and draws and draws["history"][-1:] == [epoch] and dealer.digest() != draws["digest"]:
        messages.warn(
            f"Your {type(dealer.source).__name__} gives another order than it did before the checkpoint, so the rest "
            f"of this epoch repeats some samples and misses others. Keep its batch size and seed, and shuffle from "
            f"`set_epoch` or the global generators."
        )


class Remainder:
    """A dataloader whose first pass begins at `start`, without loading the earlier batches where it has a sampler.

    `before` runs as that pass begins and `start.after` once the batches are skipped. They put the random state back,
    which creating an iterator and shuffling both draw from.
    """

    def __init__(self, loader: Any, start: Start, before: Callable[[], None]) -> None:
        self.loader = loader
        self._before = before
        self._start: Start | None = start
        self._current: Iterable[Any] = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_current" if name == "get_batch_indices" else "loader"), name)

    def take_start(self) -> Start | None:
        """Begin the first pass, if that has not been done."""
        start = self._start
        self._start = None
        if start is not None:
            self._before()
        return start

    def __iter__(self) -> Iterator[Any]:
        start = self.take_start()
        self._current = self.loader
        if start is not None:
            if not has_order(self.loader):
                return _skipping(self.loader, start)
            self._current = with_order(self.loader, _skipping(order_of(self.loader), start))
        return iter(self._current)


def _skipping(batches: Any, start: Start) -> Iterator[Any]:
    """Yield the batches from `start` on."""
    iterator = iter(batches)
    for _ in islice(iterator, start.skip):
        pass
    start.after()
    yield from iterator


def bare(loader: Any) -> Any:
    """The loader within any that shortens its epochs or resumes one."""
    while isinstance(loader, _TruncatedDataLoader | Remainder):
        loader = loader.dataloader if isinstance(loader, _TruncatedDataLoader) else loader.loader
    return loader


def take_start(loader: Any, usual: Start) -> Start:
    """Where the next pass over a Trainer's loader begins."""
    while isinstance(loader, _TruncatedDataLoader):
        loader = loader.dataloader
    start = loader.take_start() if isinstance(loader, Remainder) else None
    return usual if start is None else replace(usual, skip=start.skip, place=start.place, after=start.after)
