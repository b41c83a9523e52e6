"""Where a Trainer is in its run, such that a resumed run does each thing that the stopped one had not yet done."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from fastNLP import TorchWarmupCallback

from fastnlp_ds import messages
from fastnlp_ds.callbacks import event_place
from fastnlp_ds.data import position, randomness, same_data, streams
from fastnlp_ds.data.orders import batch_size_of
from fastnlp_ds.data.randomness import RandomState
from fastnlp_ds.data.reading import Start
from fastnlp_ds.distributed import collectives
from fastnlp_ds.evaluation.loop import running_statistics
from fastnlp_ds.integration.builtin import callback_state
from fastnlp_ds.integration.checkpoints import stated_settings
from fastnlp_ds.integration.run.feed import Feed
from fastnlp_ds.training.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A moment at which no gradient was waiting for a step. A checkpoint carries on from one of these."""

    epoch: int
    batch: int
    global_batch: int
    random: RandomState
    epoch_random: RandomState | None  # as the epoch's iterator was made; None between epochs
    buffers: dict[str, torch.Tensor]
    stream: streams.Place | None


class Progress:
    """Follows one Trainer, through wrappers around its own event methods, so that it runs before any callback.

    :param rows: describes the training data, as it was when the Trainer was built.
    """

    def __init__(self, trainer: Any, runtime: Runtime, feed: Feed, rows: dict[str, Any] | None) -> None:
        assert runtime.step is not None
        self.trainer, self._runtime, self._step = trainer, runtime, runtime.step
        state = trainer.trainer_state  # and not the Trainer, which the model must not keep alive
        self._step.batch_number = lambda: state.global_forward_batches
        self._device, self._feed, self._replicas = runtime.job.device, feed, runtime.group.replicas
        self._rows = rows
        self._stated_settings: list[dict[str, Any]] | None = None  # the optimizer's, as the first run began
        self.unfinished_event: dict[str, Any] | None = None  # whose callbacks a resumed run must finish
        self._seen_event: dict[str, Any] | None = None
        self._evaluating: str | None = None  # which kind of evaluation, up to the end of its callbacks
        self._batches_done: int | None = None
        self._statistics = running_statistics(runtime.model)
        self._mark: Mark | None = None
        self._epoch_random: RandomState | None = None
        self._steps_at_fetch: int | None = None  # the engine's count as the current batch began; None between batches
        self._evaluation_due: str | None = None
        self._stated_n_batches = trainer.n_batches
        self._first = {"accumulation": trainer.accumulation_steps, "n_batches": trainer.n_batches}
        self._at_train_begin: Callable[[], None] | None = None
        # A resumed run replays the batches up to here, and mutes the events that the stopped run had already seen.
        self._seen_batches = self._seen_epochs = -1.0
        self._seen_due: str | None = None
        self._epochs_begun = self._seen_beginnings = 0
        self._events = {name: getattr(trainer, name) for name in event_place.EVENTS}
        for name in _WRAPPED:
            setattr(trainer, name, functools.partial(getattr(self, f"_{name}"), getattr(trainer, name)))
        for callback in trainer.callback_manager.all_callbacks:
            if isinstance(callback, TorchWarmupCallback):
                callback_state.stated_warmup(callback)

    def _on_train_begin(self, event: Callable[[], None]) -> None:
        self._stated_settings = self._stated_settings or stated_settings(self._step.optimizer.param_groups)
        event()
        action, self._at_train_begin = self._at_train_begin, None
        if action is not None:
            action()

    def _on_train_epoch_begin(self, event: Callable[[], None]) -> None:
        self._epochs_begun = self.trainer.cur_epoch_idx + 1
        # Callbacks may need this event to set themselves up, so it is repeated, and only its lasting effects undone.
        seen = self._epochs_begun <= self._seen_beginnings
        with callback_state.unchanged(self.trainer, self._step.optimizer) if seen else contextlib.nullcontext():
            event()
        self._epoch_random = randomness.capture(self._device)

    def _on_fetch_data_begin(self, event: Callable[[], None]) -> None:
        self._steps_at_fetch = self._runtime.engine.global_steps
        self._set_mark()
        event()

    def _set_mark(self) -> None:
        if not self._step.pending:
            self._mark = self._now()

    def _on_train_batch_end(self, event: Callable[[], None]) -> None:
        self._steps_at_fetch = None
        self._runtime.freezing.replay()
        if self.trainer.global_forward_batches > self._seen_batches:
            self._evaluation_due = "step"
            event()

    def _step_evaluate(self, evaluate: Callable[[], None]) -> None:
        self._evaluate_if_unseen(evaluate, "step", self.trainer.global_forward_batches - self._seen_batches)

    def _on_train_epoch_end(self, event: Callable[[], None]) -> None:
        self._steps_at_fetch = self._epoch_random = None
        if self.trainer.cur_epoch_idx > self._seen_epochs:
            self._evaluation_due = "epoch"
            event()

    def _epoch_evaluate(self, evaluate: Callable[[], None]) -> None:
        self._evaluate_if_unseen(evaluate, "epoch", self.trainer.cur_epoch_idx - self._seen_epochs)

    def _evaluate_if_unseen(self, evaluate: Callable[[], None], kind: str, ahead: float) -> None:
        if ahead > 0 or (ahead == 0 and self._seen_due == kind):
            self._seen_due, self._evaluation_due, self._evaluating = None, kind, kind
            unfinished, self._seen_event = self._seen_event, None
            if unfinished and unfinished["event"] == "on_evaluate_end":
                self._evaluation_due = None
            if unfinished:
                event_place.finish_event(self.trainer, self._events[unfinished["event"]], unfinished)
            if self._evaluation_due:
                evaluate()
        self._evaluation_due = self._evaluating = None

    def _on_evaluate_end(self, event: Callable[[Any], None], results: Any) -> None:
        self._evaluation_due = None
        event(results)

    def _on_exception(self, event: Callable[[BaseException], None], error: BaseException) -> None:
        # The Trainer does not tell the driver of an EarlyStopException, which one rank may have raised alone.
        self.trainer.driver.on_exception()
        event(error)

    def _now(self, ahead: int = 0) -> Mark:
        trainer = self.trainer
        return Mark(
            epoch=trainer.cur_epoch_idx,
            batch=trainer.batch_idx_in_epoch + ahead,
            global_batch=trainer.global_forward_batches + ahead,
            random=randomness.capture(self._device),
            epoch_random=self._epoch_random,
            buffers={name: buffer.clone() for name, buffer in self._statistics.items()},
            stream=self._feed.place,
        )

    def mark(self) -> Mark:
        """The moment of the last optimizer step, or now if nothing has been computed since."""
        in_batch = self._steps_at_fetch is not None
        if in_batch and self._steps_at_fetch != self._runtime.engine.global_steps and not self._step.pending:
            return self._now(ahead=1)  # the Trainer counts a batch only after the step's callbacks
        return self._mark if self._mark and (in_batch or self._step.pending or self._feed.stopped) else self._now()

    def describe(self, mark: Mark) -> dict[str, Any]:
        """What a later run needs to carry on from a mark."""
        trainer, mesh = self.trainer, self._runtime.mesh
        replaying = trainer.global_forward_batches < self._seen_batches
        cut = self._feed.stopped  # by n_batches, so a longer run goes on inside that epoch
        due = None if cut else self._evaluation_due or (self.unfinished_event and self._evaluating)
        return {
            "epoch": mark.epoch,
            "batch": mark.batch,
            "unfinished": max(trainer.global_forward_batches, self._seen_batches, mark.global_batch)
            - mark.global_batch,
            "epochs_begun": max(self._epochs_begun, self._seen_beginnings),
            "epochs_ended": max(trainer.cur_epoch_idx - cut, self._seen_epochs),
            "evaluation_due": self._seen_due if replaying else due,
            "unfinished_event": self._seen_event if replaying else self.unfinished_event,
            "rows": self._rows,
            "stated_settings": self._stated_settings,
            "global_batch": mark.global_batch,
            "seed": self._feed.seed,
            "streams": self._places(mark),
            "accumulation": trainer.accumulation_steps,
            "first": self._first,
            "data": position.describe(position.bare(trainer.dataloader), self._replicas.size),
            "callbacks": callback_state.collect(trainer) if mesh.rank == 0 else None,
        }

    def _places(self, mark: Mark) -> list[dict[str, Any] | None] | None:
        """The place in a stream: one if the driver splits it, and otherwise each rank's."""
        loader = position.bare(self.trainer.dataloader)
        if not streams.is_stream(loader):
            return None
        own = mark.stream.to_plain() if mark.stream else None
        is_dealt = streams.ways_of(loader) == self._replicas.size
        return [own] if is_dealt else collectives.gather(own)[:: self._runtime.group.size]

    def _own_place(self, saved: dict[str, Any]) -> streams.Place | None:
        loader, peers, places = position.bare(self.trainer.dataloader), self._replicas, saved.get("streams")
        if not (places and streams.is_stream(loader)):
            return None
        count = 1 if streams.ways_of(loader) == peers.size else peers.size
        own = places[peers.rank % count] if len(places) == count else None
        if saved["batch"] and (len(places) != count or (own and len(own["workers"]) != max(loader.num_workers, 1))):
            raise ValueError(
                "The checkpoint stopped inside a stream, where each worker, and with use_dist_sampler=False each rank, "
                "has its own place. Keep their numbers, or pass resume_training=False to start a new run from it."
            )
        return streams.Place.from_plain(own) if own else None

    def take_batches_done(self) -> int | None:
        """The batches that the resumed run had done, where the number of its epoch does not tell."""
        done, self._batches_done = self._batches_done, None
        return done

    def plan(self, saved: dict[str, Any]) -> int:
        """How many batches of the saved epoch are done, in this Trainer's batches. Changes nothing."""
        loader = position.bare(self.trainer.dataloader)
        self._own_place(saved)
        return position.batches_now(saved["data"], saved["batch"], loader, self._replicas.size)

    def check_data(self, saved: dict[str, Any]) -> None:
        """Raise if rank 0 would go on with other rows than the saved run had, where that loses or leaks some."""
        if saved.get("rows") and self._rows and self._runtime.mesh.rank == 0:
            is_inside = 0 < saved["batch"] != saved["data"]["num_batches"]
            loader = position.bare(self.trainer.dataloader)
            same_data.check_resumed(saved["rows"], self._rows, loader, inside_epoch=is_inside)

    def resume(self, saved: dict[str, Any], random: dict[str, Any] | None) -> tuple[Any, int]:
        """The dataloader to go on with, and its count of finished batches. `random` is None for a new rank."""
        trainer, batch = self.trainer, self.plan(saved)
        loader = position.in_saved_order(
            position.bare(trainer.dataloader), saved["data"], self._replicas.rank, self._replicas.size
        )
        steps, unfinished = trainer.accumulation_steps, saved["unfinished"]
        self._feed.seed, self._feed.place = saved.get("seed", self._feed.seed), self._own_place(saved)
        self._feed.stopped, self._batches_done = False, None
        if "global_batch" in saved and not position.has_steady_length(loader):
            before, now = position.samples_per_batch(saved["data"], loader, self._replicas.size)
            done = saved["global_batch"] * before // now
            self._batches_done = done if steps == saved["accumulation"] and before == now else done - done % steps
        self._compare_layouts(saved, loader, batch)
        self._first, self._stated_settings = saved["first"], saved.get("stated_settings")
        callback_state.restore(trainer, saved["callbacks"], self._first["accumulation"])
        self._mark = self._epoch_random = self._steps_at_fetch = None
        self._epochs_begun = self._seen_beginnings = saved.get("epochs_begun", 0)
        position.catch_up(loader, saved["data"], saved["epoch"])
        self._seen_epochs, self._seen_due = saved["epochs_ended"], saved["evaluation_due"]
        self._seen_event = saved.get("unfinished_event")

        def restore(key: str) -> None:
            if random and random[key]:
                randomness.restore(random[key], self._device)

        def at_train_begin() -> None:
            self._seen_batches = trainer.global_forward_batches + unfinished * steps / saved["accumulation"]
            restore("random")
            if not unfinished and trainer.cur_epoch_idx == self._seen_epochs and self._seen_due:
                (trainer.step_evaluate if self._seen_due == "step" else trainer.epoch_evaluate)()

        def before_iterator() -> None:
            if batch:
                position.check_order(loader, saved["data"], saved["epoch"])
            restore("epoch_random")
            self._epoch_random = randomness.capture(self._device)

        def after_skipping() -> None:
            # Persistent workers draw their seed in a run's first epoch only, so this pass has drawn one too many.
            if batch or (saved["epoch"] and streams.has_persistent_workers(loader)):
                restore("random")
                self._set_mark()

        self._at_train_begin = at_train_begin
        start = Start(skip=batch, place=self._feed.place, after=after_skipping)
        return position.Remainder(loader, start, before_iterator), batch

    def _compare_layouts(self, saved: dict[str, Any], loader: Any, batch: int) -> None:
        trainer, first = self.trainer, saved["first"]
        (old_size, old_ranks), size = saved["data"]["layout"], batch_size_of(loader)
        steps, ranks = trainer.accumulation_steps, self._replicas.size
        before, now = (old_size or 1) * old_ranks * saved["accumulation"], (size or 1) * ranks * steps
        steady = position.has_steady_length(loader)
        if before != now:
            messages.warn(
                f"The global batch was {before} when this checkpoint was saved, and is {now} now, so the run goes on "
                f"with other steps. To keep them, make batch size x ranks x accumulation_steps equal {before}."
            )
        elif steps != saved["accumulation"] and steady and (len(loader) * saved["epoch"] + batch) % steps:
            messages.warn("The epochs do not divide into the same steps under this layout, so the next step is short.")
        stated = self._stated_n_batches
        if before == now and steps != first["accumulation"] and stated == first["n_batches"] != -1:
            trainer.n_batches = -(-stated * steps // first["accumulation"])
            messages.info(
                f"n_batches={stated} counted the first run's micro-batches, and is {trainer.n_batches} of these."
            )


_WRAPPED = (
    *("on_train_begin", "on_train_epoch_begin", "on_fetch_data_begin", "on_train_batch_end", "step_evaluate"),
    *("on_train_epoch_end", "epoch_evaluate", "on_evaluate_end", "on_exception"),
)
