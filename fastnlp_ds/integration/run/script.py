"""A Trainer's script as a trial runs it: the user's code from a batch's samples to its loss."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from fastNLP.core.controllers.loops import TrainBatchLoop
from fastNLP.core.utils import match_and_substitute_params

from fastnlp_ds import overrides
from fastnlp_ds.authorship import is_users, is_users_callback
from fastnlp_ds.data.sharding import samples
from fastnlp_ds.integration.user_events import EVENTS, has_own
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.trial.runs import Reach

BEGIN = "on_train_batch_begin"
BEFORE_BACKWARD = "on_before_backward"


class TrainerScript:
    """Implements `Script` for the `loader` and the `batch_step` of the epoch under way."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self.loader: Any = None
        self.batch_step: Callable[[Any, Any], None] = TrainBatchLoop.batch_step_fn
        self.own_batch_step: Any = None  # the user's code within that: a function, or a subclass's `backward`

    def begin_run(self) -> None:
        """Note the user's `batch_step_fn`, before anything wraps it."""
        own = getattr(self._trainer.train_batch_loop, "batch_step_fn", None)
        kind = self._trainer._class_before_mixin
        own_backward = kind.backward if has_own(kind, "backward") else None
        self.own_batch_step = own_backward if own in (None, TrainBatchLoop.batch_step_fn) else own

    def begin_epoch(self, loader: Any) -> None:
        """Note the epoch's loader, and the function that the loop calls for each batch."""
        self.loader = loader
        self.batch_step = getattr(self._trainer.train_batch_loop, "batch_step_fn", TrainBatchLoop.batch_step_fn)

    def collate(self, given: list[Any]) -> Any:
        return samples.collated(self.loader, given)[0]

    def in_order(self, shares: list[list[Any]]) -> list[Any]:
        return samples.in_order(self.loader, shares)

    def deals_batches(self) -> bool:
        return samples.deals_batches(self.loader) or not self._trainer.kwargs.get("use_dist_sampler", True)

    def narrowed(self, reach: Reach) -> Reach:
        begins = reach.on_train_batch_begin and self._runtime.access.is_watched(BEGIN)
        steps = reach.batch_step and bool(self.own_batch_step or reach.on_before_backward)
        return replace(reach, on_train_batch_begin=begins, batch_step=steps)

    def collating(self) -> list[Any]:
        collate = getattr(samples.source_of(self.loader), "collate_fn", None)
        return [collate, getattr(collate, "__wrapped__", None)]

    def callback_classes(self) -> list[type]:
        return [type(callback) for callback in self._trainer.callback_manager.all_callbacks]

    def owners(self, reach: Reach) -> list[Any]:
        trainer = self._trainer
        found = [mapping for mapping in (trainer.input_mapping, trainer.output_mapping) if callable(mapping)]
        if is_users(type(trainer)._class_before_mixin):
            found.append(trainer)
        if reach.batch_step:
            found.append(self.own_batch_step)
        for event in (BEGIN, BEFORE_BACKWARD):
            found += self._callbacks(event) if getattr(reach, event) else []
        return found

    def _callbacks(self, event: str) -> list[Any]:
        return list(filter(is_users_callback, self._trainer.callback_manager.callback_fns.get(event, ())))

    def announce(self, event: str, *args: Any) -> None:
        """Tell an event to the user's code alone: a subclass of the Trainer, and callbacks."""
        trainer = self._trainer

        def call_callbacks(*given: Any) -> None:
            for callback in self._callbacks(event):
                callback(*given)

        with overrides.own_attribute(trainer.callback_manager, event, call_callbacks):
            getattr(trainer._class_before_mixin, event)(trainer, *args)

    def prepared(self, batch: Any) -> Any:
        """A loader's batch, mapped and moved as the loop does it."""
        return self._trainer.move_data_to_device(match_and_substitute_params(self._trainer.input_mapping, batch))

    def run(self, batch: Any, reach: Reach) -> torch.Tensor:
        trainer = self._trainer
        trial = self._runtime.trial
        assert trial is not None

        def before_backward(outputs: Any) -> None:
            if reach.on_before_backward:
                trial.show_whole_loss(outputs)
                trial.record.watch(functools.partial(self.announce, BEFORE_BACKWARD), outputs, notes_places=False)
            trial.note_outputs(outputs)

        with ExitStack() as stack:
            for name in (*EVENTS, "step", "zero_grad"):
                stack.enter_context(overrides.own_attribute(trainer, name, lambda *_, **__: None))
            stack.enter_context(overrides.own_attribute(trainer, BEFORE_BACKWARD, before_backward))
            batch = self.prepared(batch)
            if reach.on_train_batch_begin:
                self.announce(BEGIN, batch, None)
            if reach.batch_step:
                trial.record.watch(functools.partial(self.batch_step, trainer), batch, notes_places=False)
                raise RuntimeError("the batch has had no backward pass")
            outputs = trainer.train_step(batch)
            trial.note_outputs(outputs)
            loss: torch.Tensor = trainer.extract_loss_from_outputs(outputs)
            return loss
