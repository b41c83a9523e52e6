"""The user's code from a batch's samples to its loss: running it for a trial, and again if a batch must begin anew."""

import functools
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from fastNLP.core.controllers.loops import TrainBatchLoop
from fastNLP.core.utils import match_and_substitute_params

from fastnlp_ds import overrides
from fastnlp_ds.authorship import is_users, is_users_callback
from fastnlp_ds.data.sharding import samples
from fastnlp_ds.devices import randomness
from fastnlp_ds.integration.user_events import EVENTS
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.loss.exact import BeginAgain, ExactLoss
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.stated_weights import field_of
from fastnlp_ds.training.loss.ways import cannot_join
from fastnlp_ds.training.rows.meeting import PathsDiffer
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.trial.runs import Reach

_BEGIN = "on_train_batch_begin"
_BEFORE_BACKWARD = "on_before_backward"


class TrainerScript:
    """A Trainer's script, whose `loss` is made exact. It has none with one replica and no accumulation."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._step = runtime.require_step()
        self._loader: Any = None
        self._batch_step: Callable[[Any, Any], None] = TrainBatchLoop.batch_step_fn
        self._own_batch_step: Any = None  # the user's, unwrapped
        self.indices: Any = None  # of the latest whole batch
        self.loss: ExactLoss | None = None
        if runtime.group.replicas.size > 1 or trainer.accumulation_steps > 1:
            self.loss = ExactLoss(runtime, self, self._step.draws, trainer.accumulation_steps)

    # For a trial

    def collate(self, given: list[Any]) -> Any:
        """The batch that the loader would make."""
        return samples.collated(self._loader, given)[0]

    def in_order(self, shares: list[list[Any]]) -> list[Any]:
        """All ranks' samples, in the order of one process."""
        return samples.in_order(self._loader, shares)

    def deals_batches(self) -> bool:
        """Whether the replicas take turns at whole batches, and do not share out each one."""
        return samples.deals_batches(self._loader) or not self._trainer.kwargs.get("use_dist_sampler", True)

    def _callbacks(self, event: str) -> list[Any]:
        return list(filter(is_users_callback, self._trainer.callback_manager.callback_fns.get(event, ())))

    def narrowed(self, reach: Reach) -> Reach:
        """Without the parts of which the script has none."""
        is_watched = self._runtime.access.is_watched
        reach = replace(reach, on_train_batch_begin=reach.on_train_batch_begin and is_watched(_BEGIN))
        return replace(reach, batch_step=reach.batch_step and bool(self._own_batch_step or reach.on_before_backward))

    def owners(self, reach: Reach) -> list[Any]:
        """The objects and functions, besides the model, whose state this much of the script may change."""
        trainer = self._trainer
        collate = getattr(samples.source_of(self._loader), "collate_fn", None)
        found = [
            trainer.input_mapping,
            trainer.output_mapping,
            trainer if is_users(type(trainer)._class_before_mixin) else None,
        ]
        found += [
            collate,
            getattr(collate, "__wrapped__", None),
            getattr(self._loader, "dataset", None),
        ] * reach.collate
        found += [self._own_batch_step] * reach.batch_step
        found += self._callbacks(_BEGIN) * reach.on_train_batch_begin
        found += self._callbacks(_BEFORE_BACKWARD) * reach.on_before_backward
        return [owner for owner in found if owner is not None and not isinstance(owner, dict)]

    def run(self, batch: Any, reach: Reach) -> torch.Tensor:
        """A batch's loss. Only the callbacks within `reach` hear of it."""
        assert self.loss is not None
        trainer = self._trainer
        trial = self.loss.trial

        def announce(event: str, *args: Any) -> None:
            for callback in self._callbacks(event):
                callback(trainer, *args)

        def before_backward(outputs: Any) -> None:
            if reach.on_before_backward:
                trial.record.watch(functools.partial(announce, _BEFORE_BACKWARD), outputs, notes_places=False)
            trial.note_outputs(outputs)

        with ExitStack() as stack:
            for name in (*EVENTS, "step", "zero_grad"):
                stack.enter_context(overrides.own_attribute(trainer, name, lambda *_, **__: None))
            stack.enter_context(overrides.own_attribute(trainer, _BEFORE_BACKWARD, before_backward))
            batch = self._prepared(batch)
            if reach.on_train_batch_begin:
                announce(_BEGIN, batch, None)
            if reach.batch_step:
                trial.record.watch(functools.partial(self._batch_step, trainer), batch, notes_places=False)
                raise RuntimeError("the batch has had no backward pass")
            outputs = trainer.train_step(batch)
            trial.note_outputs(outputs)
            return trainer.extract_loss_from_outputs(outputs)  # type: ignore[no-any-return]

    def _prepared(self, batch: Any) -> Any:
        trainer = self._trainer
        return trainer.move_data_to_device(match_and_substitute_params(trainer.input_mapping, batch))

    # In the loop

    def note_batch_step(self) -> None:
        """Note the user's `batch_step_fn`, as a run begins."""
        own = getattr(self._trainer.train_batch_loop, "batch_step_fn", None)
        self._own_batch_step = None if own is TrainBatchLoop.batch_step_fn else own

    @contextmanager
    def in_epoch(self, loader: Any) -> Iterator[None]:
        """A block in which the step makes the loss of this loader's batches exact."""
        loop = self._trainer.train_batch_loop
        self._loader = loader
        with ExitStack() as stack:
            stack.enter_context(overrides.attribute(self._step, "loss", self.loss))
            if self.loss and hasattr(loop, "batch_step_fn"):
                self._batch_step = loop.batch_step_fn
                stack.enter_context(overrides.own_attribute(loop, "batch_step_fn", self._run_batch))
            yield

    def begin_round(self, batch: Any, own: MicroBatch) -> tuple[Any, MicroBatch]:
        """This rank's batch, or that of all replicas if the loss needs it. Collective."""
        if self.loss is None:
            return batch, own
        self.loss.begin_round(own)
        return (self.loss.goes_by_rows and self._whole(own)) or (batch, own)

    def _whole(self, own: MicroBatch) -> tuple[Any, MicroBatch] | None:
        """All replicas' batches as one, unless they are of different tasks."""
        assert self.loss is not None
        with self._runtime.access.paused("the fetching of a batch"):
            round = self.loss.round_of(own)
            round.seed = randomness.next_seed()
            shares = round.all_shares()
            if shares and self.loss.ways.tasks.differ(shares, self.loss.ways.reach):
                return None
            self._step.draws.join(round.seed)
        try:
            if shares is None:
                raise samples.CannotJoin("their samples cannot be had")
            batch, self.indices = samples.collated(self._loader, self.in_order(shares))
        except samples.CannotJoin as error:
            raise ValueError(cannot_join(self.loss.ways.why, str(error))) from None
        count = sum(map(len, shares))
        return batch, MicroBatch(count=count, size=count, is_whole=True, of_rank=own, seed=round.seed + 1)

    @contextmanager
    def beginning_batch(self, batch: Any) -> Iterator[None]:
        """Surround `on_train_batch_begin`, and note whether a callback of the user's edits the batch."""
        loss = self._step.loss
        if loss is None:
            yield
            return
        is_watched = self._runtime.access.is_watched(_BEGIN)
        before = _identity_of(batch) if is_watched else None
        if is_watched:
            loss.take_snapshot(Reach(batch_step=True, on_train_batch_begin=True, on_before_backward=True))
        yield
        if before is not None and _identity_of(batch)[1] != before[1]:
            loss.wider = replace(loss.wider, on_train_batch_begin=True)
        loss.take_snapshot(Reach(batch_step=True, on_before_backward=True))

    def before_backward(self, announce: Callable[[Any], None], outputs: Any) -> None:
        """Call `on_before_backward`, and note whether a callback of the user's changes the loss."""
        loss = self._step.loss
        if loss is None or loss.passes.record is None or not self._runtime.access.is_watched(_BEFORE_BACKWARD):
            return announce(outputs)
        before = field_of(outputs, "loss")
        node = getattr(before, "grad_fn", None)
        if node is not None:
            self._step.note_outputs(outputs)
            loss.check(before)
        loss.passes.record.watch(announce, outputs, notes_places=False)
        if getattr(field_of(outputs, "loss"), "grad_fn", None) is not node:
            loss.wider = replace(loss.wider, on_before_backward=True)

    def recorded(self, event: str, announce: Callable[[], None]) -> None:
        """Call an event in which a callback of the user's may make a further pass, calling the model itself."""
        record = self._step.loss and self._step.loss.passes.record
        if record and self._runtime.access.is_watched(event):
            record.watch(lambda _: announce(), None, notes_places=False)
        else:
            announce()

    @contextmanager
    def in_train_step(self) -> Iterator[None]:
        """Surround `train_step`. An `output_mapping` may compute the loss, so it is recorded too."""
        loss = self._step.loss
        mapping = self._trainer.output_mapping
        record = loss and (loss.trial.record if loss.is_on_trial else loss.passes.record)
        with ExitStack() as stack:
            if record and callable(mapping):
                watched = functools.partial(record.watch, mapping)
                stack.enter_context(overrides.attribute(self._trainer, "output_mapping", watched))
            yield

    def _run_batch(self, trainer: Any, batch: Any) -> None:
        loss = self.loss
        assert loss is not None
        with ExitStack() as stack:
            stack.callback(loss.end_batch)
            stack.enter_context(overrides.attribute(loss, "can_begin_again", True))
            while True:
                try:
                    if self._own_batch_step and loss.passes.record:
                        return loss.passes.record.watch(
                            functools.partial(self._batch_step, trainer), batch, notes_places=False
                        )  # type: ignore[no-any-return]
                    return self._batch_step(trainer, batch)
                except BeginAgain:
                    why = None
                except PathsDiffer as error:
                    why = str(error)
                batch = self._begin_again(batch, why)

    def _begin_again(self, batch: Any, why_paths_differ: str | None) -> Any:
        """Undo the micro-batch so far, and return the batch to run in its place."""
        loss = self.loss
        assert loss is not None
        own = self._step.batch.of_rank or self._step.batch
        if self._step.batch.counted:
            raise RuntimeError(f"The ranks took different paths in a further pass of a batch: {why_paths_differ}.")
        repeats_event = loss.ways.reach.on_train_batch_begin
        for snapshot in loss.passes.snapshots[: 1 if repeats_event else None][-1:]:
            snapshot.restore()
        if why_paths_differ:
            with self._runtime.access.paused("a trial of the loss"):
                loss.ways.after_different_paths(loss.round_of(own), why_paths_differ)
        if whole := loss.goes_by_rows and self._whole(own):
            batch = _put_into(batch, self._prepared(whole[0]))
            own = whole[1]
        self._step.begin_batch(replace(own, stated=None))
        loss.passes.keeps_weights = True
        if repeats_event and whole:
            with self._runtime.access.user_code(self._runtime):
                for callback in self._callbacks(_BEGIN):
                    callback(self._trainer, batch, self.indices)
        loss.take_snapshot(Reach(batch_step=True, on_before_backward=True))
        return batch


def _identity_of(batch: Any) -> tuple[list[torch.Tensor], list[tuple[int, int]]]:
    tensors = tensors_in(batch)
    return tensors, [(id(tensor), tensor._version) for tensor in tensors]


def _put_into(batch: Any, whole: Any) -> Any:
    """A callback may have kept the batch for a second pass, so that object gets the whole's fields if it can."""
    if isinstance(batch, MutableMapping):
        batch.update(whole)
    elif isinstance(batch, list):
        batch[:] = whole
    else:
        return whole
    return batch
