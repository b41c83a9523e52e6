"""What an exact loss needs of the Trainer's loop: the whole batch, a record of callbacks, and a second beginning."""

import functools
import pickle
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding import samples
from fastnlp_ds.data.sharding.reading import Fetched
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.run import output_readers
from fastnlp_ds.integration.run.script import BEFORE_BACKWARD, BEGIN, TrainerScript
from fastnlp_ds.tensors import identity_of
from fastnlp_ds.training.loss.exact import ExactLoss
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.news import BeginAgain
from fastnlp_ds.training.loss.stated_weights import field_of, set_field
from fastnlp_ds.training.loss.ways import cannot_join
from fastnlp_ds.training.rows.meeting import PathsDiffer
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.trial.snapshot import Snapshot


class ExactBatches:
    """Runs a Trainer's batches under its exact `loss`. One replica without accumulation needs none."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._step = runtime.require_step()
        self.script = TrainerScript(trainer, runtime)
        self.indices: Any = None  # of the latest whole batch
        self._before_fetch: Snapshot | None = None
        self._returned: Any = None  # the node of the loss that `train_step` has given a step of the user's
        self.loss: ExactLoss | None = None
        if runtime.group.replicas.size > 1 or trainer.accumulation_steps > 1:
            self.loss = ExactLoss(runtime, self.script, self._step.draws, trainer.accumulation_steps)

    @contextmanager
    def in_epoch(self, loader: Any) -> Iterator[None]:
        """A block in which the step makes the loss of this loader's batches exact."""
        loop = self._trainer.train_batch_loop
        self.script.begin_epoch(loader)
        with ExitStack() as stack:
            stack.enter_context(overrides.attribute(self._step, "loss", self.loss))
            are_read = functools.partial(output_readers.may_read, self._trainer, self.script.own_batch_step)
            stack.enter_context(overrides.attribute(self._runtime.cutter, "are_outputs_read", are_read))
            if self.loss and hasattr(loop, "batch_step_fn"):
                run_batch = functools.partial(self._run_batch, self.loss)
                stack.enter_context(overrides.own_attribute(loop, "batch_step_fn", run_batch))
            yield

    def before_fetch(self) -> None:
        """Note the collate function's state. If the whole batch is collated, that is to count as the only call."""
        self._before_fetch = Snapshot(self.script.collating()) if self.loss and not self.loss.ways.is_settled else None

    def begin_round(self, batch: Any, kept: Any, fetched: Fetched) -> tuple[Any, MicroBatch]:
        """This rank's batch, or all replicas' if the loss needs that. `kept` is a copy to stay unedited. Collective."""
        load = functools.partial(self._samples_of, kept, fetched)
        own = MicroBatch(count=fetched.count, size=fetched.size, samples=load)
        self._runtime.budget.begin_round()
        if self.loss is None:
            return batch, own
        self._step.search_outside(own)  # so that a trial sees those gradients too
        self.loss.begin_round(own)
        return self._whole(self.loss, own) or (batch, own)

    def _samples_of(self, batch: Any, fetched: Fetched) -> bytes | None:
        """A batch's pickled samples, or else its rows."""
        with Snapshot([getattr(samples.source_of(self.script.loader), "dataset", None)]).undoing():
            return (fetched.samples and fetched.samples()) or samples.rows_of(batch, fetched.size)

    def _whole(self, loss: ExactLoss, own: MicroBatch) -> tuple[Any, MicroBatch] | None:
        """All replicas' batches as one, if the loss goes by rows and they are of one task."""
        ways = loss.ways
        if not ways.goes_by_rows:
            return None
        with self._runtime.access.paused("the fetching of a batch"):
            if (shares := ways.round_of(own).all_shares()) is None:
                raise ValueError(cannot_join(ways.why, "their samples cannot be had"))
            if ways.tasks.differ(shares, ways.reach):
                return None
            if self._before_fetch:
                self._before_fetch.restore()
            stored = collectives.share(self._collated(shares) if self._runtime.mesh.rank == 0 else None)
        if not isinstance(stored, bytes):
            raise ValueError(cannot_join(ways.why, stored or "the result cannot be pickled"))
        batch, self.indices, seed = pickle.loads(stored)
        self._step.draws.join(seed)
        count = sum(map(len, shares))
        return batch, MicroBatch(count=count, size=count, is_whole=True, of_rank=own, seed=seed + 1)

    def _collated(self, shares: list[list[Any]]) -> bytes | str | None:
        """The pickled batch with a seed for all ranks, or what stands in its way. Collating may be random."""
        try:
            with randomness.preserved(None):
                randomness.seed_from(seed := randomness.next_seed(), 0)
                return samples.pickled([*samples.collated(self.script.loader, self.script.in_order(shares)), seed])
        except samples.CannotJoin as error:
            return str(error)

    @contextmanager
    def beginning_batch(self, batch: Any) -> Iterator[None]:
        """Surround `on_train_batch_begin`, and note whether a callback of the user's edits the batch."""
        if (loss := self._step.loss) is None:
            yield
            return
        loss.passes.note_delivery(batch)
        is_watched = self._runtime.access.is_watched(BEGIN)
        before = identity_of(batch) if is_watched else None
        if is_watched:
            loss.news.take_snapshot(before_event=True)
        yield
        if is_watched and identity_of(batch) != before:
            loss.news.note_edit(BEGIN)
        loss.news.take_snapshot(before_event=False)

    @contextmanager
    def in_train_step(self) -> Iterator[None]:
        """Surround `train_step`. An `output_mapping` may compute the loss, so it is recorded too."""
        mapping = self._trainer.output_mapping
        watcher = self._runtime.trial or (self._step.loss and self._step.loss.passes)
        with ExitStack() as stack:
            if watcher and watcher.record and callable(mapping):
                watched = functools.partial(watcher.record.watch, mapping)
                stack.enter_context(overrides.attribute(self._trainer, "output_mapping", watched))
            yield

    def after_train_step(self, outputs: Any) -> None:
        """Note its loss, to tell if a step of the user's goes backward from another."""
        if self.script.own_batch_step and not self._runtime.trial:
            self._returned = _node_of_loss(outputs)

    def before_backward(self, announce: Callable[[Any], None], outputs: Any) -> None:
        """Call `on_before_backward`, with the big batch's loss, and note whether the user's code changes it."""
        if self._step.loss and self.script.own_batch_step and _node_of_loss(outputs) is not self._returned:
            self._step.loss.news.note_edit("batch_step")
        self._returned = None
        loss = self._step.loss if self._runtime.access.is_watched(BEFORE_BACKWARD) else None
        if loss and (own := field_of(outputs, "loss")) is not None:
            self._step.note_outputs(outputs)
            set_field(outputs, "loss", loss.for_callbacks(own))
        before = _node_of_loss(outputs) if loss else None
        self.recorded(BEFORE_BACKWARD, announce, outputs)
        if loss and _node_of_loss(outputs) is not before:
            loss.news.note_edit(BEFORE_BACKWARD)

    def recorded(self, event: str, announce: Callable[..., None], *args: Any) -> None:
        """Call an event in which a callback of the user's may add to the loss, or call the model for a further pass."""
        record = self._step.loss and self._step.loss.passes.record
        if record and self._runtime.access.is_watched(event):
            record.watch(lambda _: announce(*args), None, notes_places=False)
        else:
            announce(*args)

    def _run_batch(self, loss: ExactLoss, trainer: Any, batch: Any) -> None:
        step = functools.partial(self.script.batch_step, trainer)
        with ExitStack() as stack:
            stack.callback(loss.passes.end)
            stack.enter_context(overrides.attribute(loss.news, "is_caught", True))
            while True:
                try:
                    if self.script.own_batch_step and loss.passes.record:
                        loss.passes.record.watch(step, batch, notes_places=False)
                    else:
                        step(batch)
                    return
                except BeginAgain:
                    different_paths = None
                except PathsDiffer as error:
                    different_paths = str(error)
                batch = self._begin_again(loss, batch, different_paths)

    def _begin_again(self, loss: ExactLoss, batch: Any, different_paths: str | None) -> Any:
        """Undo the micro-batch so far, and return the batch to run in its place."""
        ways = loss.ways
        own = self._step.batch.of_rank or self._step.batch
        if self._step.batch.counted:
            raise RuntimeError(f"The ranks took different paths through the model in a second pass: {different_paths}.")
        if snapshot := loss.news.snapshot_for(ways.reach):
            snapshot.restore()
        if different_paths:
            with self._runtime.access.paused("a trial of the loss"):
                ways.after_different_paths(ways.round_of(own), different_paths)
        if whole := self._whole(loss, own):
            batch = _put_into(batch, self.script.prepared(whole[0]))
            own = whole[1]
        self._step.begin_batch(replace(own, stated=None))
        loss.passes.keep_weights()
        with self.beginning_batch(batch), self._runtime.access.user_code(self._runtime):
            if whole and ways.reach.on_train_batch_begin:
                self.script.announce(BEGIN, batch, self.indices)
        return batch


def _node_of_loss(outputs: Any) -> Any:
    return getattr(field_of(outputs, "loss"), "grad_fn", None)


def _put_into(batch: Any, whole: Any) -> Any:
    """A callback may have kept the batch for a second pass, so that object gets the whole's fields if it can."""
    if isinstance(batch, MutableMapping):
        batch.update(whole)
    elif isinstance(batch, list):
        batch[:] = whole
    else:
        return whole
    return batch
