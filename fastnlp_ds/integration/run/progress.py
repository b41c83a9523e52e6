"""Where a Trainer is in its run, such that a resumed run does each thing that the stopped one had not yet done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from fastnlp_ds import messages
from fastnlp_ds.callbacks import event_place
from fastnlp_ds.data.comparison import same_data
from fastnlp_ds.data.sharding import position
from fastnlp_ds.data.sharding.reading import Start
from fastnlp_ds.data.streams import streams
from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.randomness import RandomState
from fastnlp_ds.evaluation.loop import running_statistics
from fastnlp_ds.integration.builtin import callback_state
from fastnlp_ds.integration.run import resume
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
    loader: Any


@dataclass(kw_only=True)
class Seen:
    """What the run that was stopped had already done. A resumed run replays its batches, and mutes these events."""

    batches: float = -1
    epochs_begun: int = 0
    epochs_ended: int = -1
    evaluation_due: str | None = None  # "step" or "epoch", if it had yet to evaluate there
    unfinished_event: dict[str, Any] | None = None  # whose remaining callbacks are to be called


class Progress:
    """Follows one Trainer through its run, and describes and restores its place there.

    :param preemptions: its PreemptionCallbacks, which may save in the middle of an event.
    """

    def __init__(self, trainer: Any, runtime: Runtime, feed: Feed, preemptions: list[Any]) -> None:
        self.trainer = trainer
        self._runtime = runtime
        self._step = runtime.require_step()
        self._step.count_batches_by(trainer.trainer_state)
        self._device = runtime.device
        self._replicas = runtime.group.replicas
        self._feed = feed
        self._replacements = feed.replacements
        self._preemptions = preemptions
        self._statistics = running_statistics(runtime.model)
        self._stated_n_batches = trainer.n_batches

        # As the first run began, if this is a resumed one.
        self._first = {"accumulation": trainer.accumulation_steps, "n_batches": trainer.n_batches}
        self._stated_settings: list[dict[str, Any]] | None = None  # the optimizer's

        self._mark: Mark | None = None
        self._epochs_begun = 0
        self._epoch_random: RandomState | None = None
        self._steps_at_fetch: int | None = None  # the engine's count as the current batch began; None between batches
        self._evaluation_due: str | None = None
        self._evaluating: str | None = None  # which kind of evaluation, up to the end of its callbacks

        self._seen = Seen()
        self._batches_done: int | None = None
        self._at_train_begin: Callable[[], None] | None = None
        self._at_epoch_begin: Callable[[], None] | None = None

    @contextmanager
    def beginning_run(self) -> Iterator[None]:
        """Surround `on_train_begin`. A resumed run then takes up its random state, and any evaluation that is due."""
        self._stated_settings = self._stated_settings or resume.stated_settings(self._step.optimizer.param_groups)
        self._replacements.begin_training()
        yield
        self._replacements.restore_plan()
        action = self._at_train_begin
        self._at_train_begin = None
        if action is not None:
            action()

    @contextmanager
    def beginning_epoch(self) -> Iterator[None]:
        """Surround `on_train_epoch_begin`. A resume repeats it for callbacks that need it, and undoes its effects."""
        self._epochs_begun = self.trainer.cur_epoch_idx + 1
        is_repeat = self._epochs_begun <= self._seen.epochs_begun
        self._replacements.begin_event("on_train_epoch_begin")
        with callback_state.unchanged(self.trainer, self._step.optimizer) if is_repeat else nullcontext():
            yield
        is_saved_loader = self._replacements.catch_up(is_repeat=is_repeat)
        action = self._at_epoch_begin
        self._at_epoch_begin = None
        if action is not None and (is_saved_loader or is_repeat):
            action()
        self._epoch_random = randomness.capture(self._device)

    def begin_batch(self) -> None:
        """Note that a batch is about to be fetched."""
        self._steps_at_fetch = self._runtime.engine.global_steps
        self._set_mark()

    def _set_mark(self) -> None:
        if not self._step.pending:
            self._mark = self._now()

    def end_batch(self) -> bool:
        """Note the end of a batch, and return whether it is news to the callbacks."""
        self._steps_at_fetch = None
        self._runtime.freezing.replay()
        is_new: bool = self.trainer.global_forward_batches > self._seen.batches
        if is_new:
            self._evaluation_due = "step"
        return is_new

    def end_epoch(self) -> bool:
        """Note the end of an epoch, and return whether it is news to the callbacks."""
        self._steps_at_fetch = self._epoch_random = None
        is_new: bool = self.trainer.cur_epoch_idx > self._seen.epochs_ended
        if is_new:
            self._evaluation_due = "epoch"
            self._replacements.begin_event("on_train_epoch_end")
        return is_new

    def evaluate(self, kind: str, evaluate: Callable[[], None], events: Any) -> None:
        """Evaluate after a "step" or an "epoch", unless the stopped run had. First finish an event that it was in.

        :param events: has the Trainer's events, as they are without the mixin's overrides.
        """
        seen = self._seen
        if kind == "step":
            ahead = self.trainer.global_forward_batches - seen.batches
        else:
            ahead = self.trainer.cur_epoch_idx - seen.epochs_ended
        if ahead > 0 or (ahead == 0 and seen.evaluation_due == kind):
            unfinished = seen.unfinished_event
            seen.evaluation_due = seen.unfinished_event = None
            self._evaluation_due = self._evaluating = kind
            if unfinished:
                if unfinished["event"] == "on_evaluate_end":
                    self._evaluation_due = None
                event_place.finish_event(self.trainer, getattr(events, unfinished["event"]), unfinished)
            if self._evaluation_due:
                evaluate()
        self._evaluation_due = self._evaluating = None

    def end_evaluation(self) -> None:
        """Note that an evaluation has given its results."""
        self._evaluation_due = None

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
            loader=self._feed.loader_in_use,
        )

    def mark(self) -> Mark:
        """The moment of the last optimizer step, or now if nothing has been computed since."""
        in_batch = self._steps_at_fetch is not None
        if in_batch and self._steps_at_fetch != self._runtime.engine.global_steps and not self._step.pending:
            return self._now(ahead=1)  # the Trainer counts a batch only after the step's callbacks
        return self._mark if self._mark and (in_batch or self._step.pending or self._feed.stopped) else self._now()

    def describe(self, mark: Mark) -> dict[str, Any]:
        """What a later run needs to carry on from a mark."""
        trainer = self.trainer
        seen = self._seen
        loader = mark.loader
        is_cut = self._feed.stopped  # by n_batches, so a longer run goes on inside that epoch
        if trainer.global_forward_batches < seen.batches:  # the replay is not over
            unfinished_event = seen.unfinished_event
            due = seen.evaluation_due
        else:
            unfinished_event = next(filter(None, (each.unfinished_event for each in self._preemptions)), None)
            due = None if is_cut else self._evaluation_due or (unfinished_event and self._evaluating)
        return {
            "epoch": mark.epoch,
            "batch": mark.batch,
            "unfinished": max(trainer.global_forward_batches, seen.batches, mark.global_batch) - mark.global_batch,
            "epochs_begun": max(self._epochs_begun, seen.epochs_begun),
            "epochs_ended": max(trainer.cur_epoch_idx - is_cut, seen.epochs_ended),
            "evaluation_due": due,
            "unfinished_event": unfinished_event,
            "rows": self._replacements.rows,
            "replaced": self._replacements.describe(mark.epoch),
            "stated_settings": self._stated_settings,
            "global_batch": mark.global_batch,
            "seed": self._feed.seed,
            "streams": resume.stream_places(loader, mark.stream, self._runtime.group),
            "accumulation": trainer.accumulation_steps,
            "first": self._first,
            "data": position.describe(loader, self._replicas.size),
            "callbacks": callback_state.collect(trainer) if self._runtime.mesh.rank == 0 else None,
        }

    def take_batches_done(self) -> int | None:
        """The batches that the resumed run had done, where the number of its epoch does not tell."""
        done = self._batches_done
        self._batches_done = None
        return done

    def check(self, saved: dict[str, Any]) -> None:
        """Raise if this Trainer cannot go on from a saved place, or would lose or leak rows. Changes nothing."""
        if _is_on_replacement(saved):  # which is checked once it has been set
            return
        loader = self._replacements.first
        rows = self._replacements.rows
        resume.own_stream_place(saved, loader, self._replicas)
        position.batches_now(saved["data"], saved["batch"], loader, self._replicas.size)
        if saved["rows"] and rows and self._runtime.mesh.rank == 0:
            is_inside = 0 < saved["batch"] != saved["data"]["num_batches"]
            same_data.check_resumed(saved["rows"], rows, loader, inside_epoch=is_inside)

    def restore(self, saved: dict[str, Any], random: dict[str, Any] | None) -> tuple[Any, int]:
        """Go to a saved place. Returns the dataloader to go on with, and its count of finished batches.

        :param random: this rank's saved generators, or None for a rank that the saved run did not have.
        """
        trainer = self.trainer
        replicas = self._replicas
        steps = trainer.accumulation_steps
        first = self._replacements.first
        replaced = saved.get("replaced")
        planned = saved | {"data": replaced["first"]} if replaced else saved  # the run's counts are in these batches
        before, now = position.samples_per_batch(planned["data"], first, replicas.size)
        self._replacements.restore(replaced, before / now)
        if _is_on_replacement(saved):
            self._feed.resume(saved["seed"], None)
            remainder = position.Remainder(first, Start(), lambda: None)
            batch = saved["batch"] * before // now
        else:
            remainder, batch = self._go_to_place(first, saved, random)
        self._batches_done = resume.batches_done(planned, remainder.loader, replicas.size, steps)
        self._first = saved["first"]
        if resume.keeps_global_batch(planned, remainder.loader, batch, replicas.size, steps):
            self._convert_n_batches()
        self._stated_settings = saved["stated_settings"]
        callback_state.restore(trainer, saved["callbacks"], self._first["accumulation"])
        self._mark = self._epoch_random = self._steps_at_fetch = None
        self._epochs_begun = saved["epochs_begun"]
        seen = self._seen = Seen(
            batches=self._seen.batches,  # which is known once the run has been planned
            epochs_begun=self._epochs_begun,
            epochs_ended=saved["epochs_ended"],
            evaluation_due=saved["evaluation_due"],
            unfinished_event=saved["unfinished_event"],
        )

        def at_train_begin() -> None:
            seen.batches = trainer.global_forward_batches + saved["unfinished"] * steps / saved["accumulation"]
            self._restore_random(random, "random")
            if not saved["unfinished"] and trainer.cur_epoch_idx == seen.epochs_ended and seen.evaluation_due:
                evaluate = trainer.step_evaluate if seen.evaluation_due == "step" else trainer.epoch_evaluate
                evaluate()

        def at_epoch_begin() -> None:
            """Put the loader at the saved place if callbacks have set it since the load."""
            given = position.bare(trainer.dataloader)
            if self._replacements.records:
                trainer.dataloader, trainer.batch_idx_in_epoch = self._go_to_place(given, saved, random)
                trainer.start_batch_idx_in_epoch = trainer.batch_idx_in_epoch

        self._at_train_begin = at_train_begin
        self._at_epoch_begin = at_epoch_begin
        return remainder, batch

    def _restore_random(self, random: dict[str, Any] | None, key: str) -> None:
        if random and random[key]:
            randomness.restore(random[key], self._device)

    def _go_to_place(
        self, given: Any, saved: dict[str, Any], random: dict[str, Any] | None
    ) -> tuple[position.Remainder, int]:
        """The loader, made to go on from the saved place, and its count of finished batches."""
        replicas = self._replicas
        batch = position.batches_now(saved["data"], saved["batch"], given, replicas.size)
        loader = position.in_saved_order(given, saved["data"], replicas.rank, replicas.size)
        self._feed.resume(saved["seed"], resume.own_stream_place(saved, given, replicas))
        position.catch_up(loader, saved["data"], saved["epoch"])

        def before_iterator() -> None:
            if batch:
                position.check_order(loader, saved["data"], saved["epoch"])
            self._restore_random(random, "epoch_random")
            self._epoch_random = randomness.capture(self._device)

        def after_skipping() -> None:
            # Persistent workers draw their seed in a run's first epoch only, so this pass has drawn one too many.
            if batch or (saved["epoch"] and streams.has_persistent_workers(loader)):
                self._restore_random(random, "random")
                self._set_mark()

        start = Start(skip=batch, place=self._feed.place, after=after_skipping)
        return position.Remainder(loader, start, before_iterator), batch

    def _convert_n_batches(self) -> None:
        """Keep the run's number of steps, if the script states the same `n_batches` under another accumulation."""
        trainer = self.trainer
        stated = self._stated_n_batches
        if trainer.accumulation_steps != self._first["accumulation"] and stated == self._first["n_batches"] != -1:
            trainer.n_batches = -(-stated * trainer.accumulation_steps // self._first["accumulation"])
            messages.info(
                f"n_batches={stated} counted the first run's micro-batches, and is {trainer.n_batches} of these."
            )


def _is_on_replacement(saved: dict[str, Any]) -> bool:
    """Whether a saved run's epoch has a loader that a callback had set."""
    replaced = saved.get("replaced")
    return bool(replaced and replaced["records"][0]["epoch"] <= saved["epoch"])
