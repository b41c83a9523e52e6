"""Giving a Trainer's loop its batches, in step with the other ranks, whenever each rank's data ends."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

from fastNLP.core.controllers.utils.utils import _TruncatedDataLoader

from fastnlp_ds import messages, overrides
from fastnlp_ds.data.sharding import loaders, position
from fastnlp_ds.data.sharding.reading import Batches, Fetched, Reader, Start
from fastnlp_ds.data.streams import streams
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.integration.run.exact_batches import ExactBatches
from fastnlp_ds.integration.run.replacements import Replacements
from fastnlp_ds.integration.run.unpadded_batches import UnpaddedBatches
from fastnlp_ds.tensors import moved
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.runtime import Runtime

_MOST_READ_AHEAD = 16  # by a loop of the user's


class Feed:
    """Stands in for the dataloader in the loop. A rank that has run out repeats a batch, which weighs nothing."""

    def __init__(self, trainer: Any, runtime: Runtime, exact: ExactBatches, unpadded: UnpaddedBatches) -> None:
        self._trainer = trainer
        self._exact = exact
        self._unpadded = unpadded
        self._runtime = runtime
        self._step = runtime.require_step()
        self._loader: Any = None  # of the pass under way
        self._source: Any = None  # that the reader was made for
        self._reader: Reader | None = None
        self._recent = deque[tuple[int, MicroBatch]](maxlen=_MOST_READ_AHEAD)
        self._batch = MicroBatch()  # the one in hand
        self._stops_at: float | None = None
        self.replacements = Replacements(trainer, runtime)
        self.seed = collectives.share(loaders.seed_of(position.bare(trainer.dataloader)))
        self.place: streams.Place | None = None  # of a stream, after the batches that the loop has taken
        self.stopped = False  # whether `stop_at` has cut an epoch short

    def stop_at(self, num_batches: float | None) -> None:
        """End the data at this count of the run's batches, where the epochs cannot be relied on to end."""
        self._stops_at = num_batches

    def resume(self, seed: int | None, place: streams.Place | None) -> None:
        """Go on with a saved run's seed, from its place in a stream."""
        if seed is not None:
            self.seed = seed
        self.place = place
        self.stopped = False

    def in_loop(self, after_epoch: Callable[[int], None]) -> AbstractContextManager[None]:
        """A block in which the Trainer's loop is given this in place of its dataloader."""
        loop = self._trainer.train_batch_loop
        run = loop.run
        self._exact.script.begin_run()

        def run_epoch(trainer: Any, loader: Any) -> None:
            self.replacements.follow_given()
            self._loader = loader
            try:
                with (
                    self._exact.in_epoch(position.bare(loader)),
                    self._unpadded.in_epoch(),
                    overrides.attribute(self.replacements, "is_in_epoch", True),
                ):
                    run(trainer, self)
            finally:
                self._step.begin_batch(None)
            after_epoch(trainer.cur_epoch_idx + 1)

        return overrides.own_attribute(loop, "run", run_epoch)

    @property
    def loader_in_use(self) -> Any:
        """That of the epoch under way, or else the Trainer's. A callback may have set the next epoch's already."""
        return position.bare(self._loader if self.replacements.is_in_epoch else self._trainer.dataloader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "get_batch_indices" and hasattr(self._loader, name):
            return self._batch_indices
        return getattr(vars(self).get("_loader"), name)

    def _batch_indices(self) -> Any:
        return self._exact.indices if self._batch.is_whole else self._reader and self._reader.loader.get_batch_indices()

    def __iter__(self) -> Iterator[Any]:
        trainer = self._trainer
        loader = position.bare(self._loader)
        own = loaders.length_of(self._loader)
        most, fewest = collectives.maximum([own or 0, -(own or 0)])
        if own is not None and not self.replacements.records:  # a sampler may cut each epoch into other batches
            trainer.num_batches_per_epoch = most
        is_regular = own is not None and most == -fewest and not streams.is_stream(loader)
        limit = most if isinstance(self._loader, _TruncatedDataLoader) else None
        if self.replacements.records and most - 1 > trainer.num_batches_per_epoch:
            limit = trainer.num_batches_per_epoch + 1
            messages.warn_once(
                "The new trainer.dataloader is longer than the first, and fastNLP ends an epoch one batch past "
                "trainer.num_batches_per_epoch. To train on all of it, raise that and trainer.n_batches."
            )
        accumulation = trainer.accumulation_steps
        done = trainer.global_forward_batches
        start = Start(
            epoch=trainer.cur_epoch_idx,
            seed=self.seed,
            accumulation=accumulation,
            pending=done % accumulation,
            stop=limit,
            may_mix_rounds=lambda: self._exact.loss is None or self._exact.loss.adds_up_over_rounds,
        )
        start = position.take_start(self._loader, start)
        self.place = start.place or (self.place if loader is self._source or self._source is None else None)
        if start.skip == limit:  # no batch will be asked for
            start.after()
        self.stopped = False
        batches = self._reader_of(loader).open(start)
        self._recent.clear()
        return self._in_step(batches, limit, num_certain=most if is_regular else 0)

    def _reader_of(self, loader: Any) -> Reader:
        """A new one for each epoch follows changes to the loader, but would lose its workers or its stream's state."""
        lasts = getattr(loader, "persistent_workers", False) or streams.is_stream(loader)
        if self._reader is None or not lasts or loader is not self._source:
            replicas = self._runtime.group.replicas
            self._source = loader
            self._reader = loaders.reader_of(loader, replicas.rank, apart=replicas.size > 1)
        return self._reader

    def _in_step(self, batches: Batches, limit: int | None, num_certain: int) -> Iterator[Any]:
        """Within an accumulation, ranks that know their number of batches do not wait for each other."""
        trainer = self._trainer
        first = self._trainer.batch_idx_in_epoch
        spare = None
        had_own = True
        before = trainer.global_forward_batches - first
        for number in itertools.count(first) if limit is None else range(first, limit):
            if self._stops_at is not None and before + number >= self._stops_at:
                self.stopped = True
                return
            self._exact.before_fetch()
            item = next(batches, None)
            if item is None and number < num_certain and (number == first or had_own):
                messages.alert(
                    f"The dataloader ended after {number} of its {num_certain} batches, so this rank misses the rest. "
                    f"A StopIteration that is raised in __getitem__ or the collate function does that."
                )
            if number == first or number >= num_certain or (before + number) % trainer.accumulation_steps == 0:
                item = self._meet(item)
            elif item is None:
                item = _own_copy(spare), Fetched(count=0)
            if item is None:
                self.place = self._reader and self._reader.place  # type: ignore[assignment]
                return self._check_had_data(number)
            batch, fetched = item
            spare = _own_copy(batch) if number + 1 < num_certain else None
            self.place = fetched.place or self.place
            had_own = fetched.count > 0
            batch, own = self._exact.begin_round(batch, _own_copy(batch), fetched)
            self._recent.append((number, own))
            self._weigh(own)
            yield batch

    def _meet(self, item: tuple[Any, Fetched] | None) -> tuple[Any, Fetched] | None:
        """This rank's batch, or another's as a repeat, or None if all have run out."""
        rank = self._runtime.mesh.rank
        read = (item[1].digest if item else "the end") if streams.ways_of(self._source) > 1 else None
        differing, (source, any_idle) = consistency.compare(
            "the fetching of a batch", read, rank if item else -1, not item
        )
        if differing:
            raise ValueError(loaders.STREAMS_DIFFER)
        if source < 0 or not any_idle:
            return item
        borrowed = collectives.share(moved(item[0], CPU) if item and rank == source else None, source)
        return item or (borrowed, Fetched(count=0))

    def _check_had_data(self, number: int) -> None:
        if number:
            return
        if self._stops_at is not None or not self._trainer.global_forward_batches:
            raise ValueError(
                f"The training data gave no batch in epoch {self._trainer.cur_epoch_idx}. Check that it is not empty, "
                f"that drop_last leaves a batch, and that a stream's __iter__ starts it anew."
            )
        messages.warn_once(
            "The training data gave no batch in a later epoch. A stream's __iter__ should start it anew."
        )

    def weigh_current_batch(self) -> None:
        """Tell the step what the Trainer's current batch weighs, since a loop of the user's may have read ahead."""
        self._weigh(dict(self._recent).get(self._trainer.batch_idx_in_epoch, self._batch))

    def _weigh(self, batch: MicroBatch) -> None:
        self._batch = batch
        self._step.begin_batch(copy.copy(batch))


def _own_copy(batch: Any) -> Any:
    """A mapping or a callback may take fields out of the batch that it gets."""
    return copy.copy(batch) if isinstance(batch, MutableMapping) else batch
