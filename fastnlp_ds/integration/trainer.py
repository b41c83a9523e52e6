"""What our driver adds to fastNLP's Trainer, in the order in which it happens. `Step` is in `training/step.py`."""

import inspect
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastNLP import Trainer

from fastnlp_ds import overrides
from fastnlp_ds.callbacks import PreemptionCallback
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.distributed.calls import Part, same_call
from fastnlp_ds.integration import checks
from fastnlp_ds.integration.builtin import adapters, savers
from fastnlp_ds.integration.run.exact_batches import ExactBatches
from fastnlp_ds.integration.run.feed import Feed
from fastnlp_ds.integration.run.length import RunLength
from fastnlp_ds.integration.run.progress import Progress
from fastnlp_ds.integration.run.unpadded_batches import UnpaddedBatches
from fastnlp_ds.integration.user_events import UserEvents, UserEventsMixin
from fastnlp_ds.reporting.display import Display
from fastnlp_ds.reporting.ending import Ending
from fastnlp_ds.reporting.means import Means


def attach(trainer: Any) -> None:
    """Give a Trainer the mixin, as its construction ends and before its callbacks hear of that."""
    if not isinstance(trainer, TrainerMixin):
        user_events = UserEvents(trainer, trainer.driver.runtime)
        overrides.add_mixin(trainer, TrainerMixin, in_front=True)
        trainer.attach_to_driver(user_events)


class TrainerMixin(UserEventsMixin):
    """Stands in front of the Trainer's own class, which may be a subclass of the user's.

    `UserEvents` runs an event's callbacks, or a subclass's own step, as the user's code. The attributes have two
    underscores, which keeps them apart from a subclass's.
    """

    def attach_to_driver(self, user_events: UserEvents) -> None:
        """Take the settings that a config may have changed, check the ranks' Trainers, and make the helpers."""
        driver = self.driver
        runtime = self.__runtime = driver.runtime
        self.__step = runtime.require_step()
        self.accumulation_steps = driver.accumulation_steps
        self.fp16 = driver.fp16
        if self.optimizers is None:  # type: ignore[has-type]
            self.optimizers = driver.optimizers if len(driver.optimizers) > 1 else driver.optimizers[0]
        self._user_events = user_events
        checks.check_trainer(self)
        self.__savers = savers.adapt(self, runtime)
        adapters.adapt(self, runtime, driver.stated_arguments.callbacks)
        self.__preemptions = [c for c in self.callback_manager.all_callbacks if isinstance(c, PreemptionCallback)]
        self.__batches = ExactBatches(self, runtime)
        self.__means = Means(self, runtime)
        unpadded = UnpaddedBatches(self, runtime, self.__batches.script, self.__means)
        self.__feed = Feed(self, runtime, self.__batches, unpadded)
        self.__progress = Progress(self, runtime, self.__feed, self.__preemptions)
        self.__length = RunLength(self, runtime, self.__feed)
        self.__display = Display(self, self.__means, driver.stated_arguments.callbacks)
        self.__ending = Ending(self, runtime)
        runtime.calls.register(self)
        driver.follow_trainer(self, self.__progress, self.__means)

    @property
    def dataloader(self) -> Any:
        """This rank's share of the training data. Setting it to a loader of all the data shares that out."""
        return self.__dict__["dataloader"]

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        self.__dict__["dataloader"] = self.__feed.replacements.take(loader)

    # The run

    @overrides.signature_of(Trainer.run)
    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().run).bind(*args, **kwargs).arguments
        with self.__on_all_ranks("run"):
            began = time.monotonic()
            self.__feed.replacements.begin_run()
            self.__length.check(given.get("num_train_batch_per_epoch", -1), resumes=bool(given.get("resume_from")))
            with (
                self.__feed.in_loop(after_epoch=self.__length.leave_room),
                Background.of(self.__runtime.job).finishing(),
                savers.claiming_folders(self.__savers),
            ):
                checks.check_run(resumes=given.get("resume_from") is not None)
                with self._user_events.running():
                    result = super().run(*args, **kwargs)
            self.__length.check_remainder()
            self.__ending.show(time.monotonic() - began)
        return result

    def on_train_begin(self) -> None:
        self.__ending.begin()
        self.__length.plan(self.__progress.take_batches_done())
        with self.__progress.beginning_run():
            super().on_train_begin()
        self.__length.leave_room(self.cur_epoch_idx)

    def on_train_epoch_begin(self) -> None:
        with self.__progress.beginning_epoch():
            super().on_train_epoch_begin()
        self.__display.begin_epoch()

    # Each batch

    def on_fetch_data_begin(self) -> None:
        self.__progress.begin_batch()
        super().on_fetch_data_begin()

    def move_data_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.kwargs.get("use_dist_sampler", True):
            batch = self.__runtime.share_batch(batch, in_step=True)
        return super().move_data_to_device(batch, *args, **kwargs)

    def on_train_batch_begin(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        self.__feed.weigh_current_batch()
        with self.__batches.beginning_batch(batch):
            super().on_train_batch_begin(batch, *args, **kwargs)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """fastNLP calls `driver.model_call`, and that `Step.forward`."""
        with self.__batches.in_train_step():
            outputs = self._user_events.call("train_step", super().train_step, *args, **kwargs)
        self.__batches.after_train_step(outputs)
        return outputs

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """fastNLP calls `on_before_backward`, and then `driver.backward`, and that `Step.backward`."""
        return self._user_events.call("backward", super().backward, *args, **kwargs)

    def on_before_backward(self, outputs: Any) -> None:
        with self.__means.announcing(outputs):
            self.__batches.before_backward(super().on_before_backward, outputs)
            self.__step.note_outputs(outputs)

    def on_after_backward(self) -> None:
        self.__batches.recorded("on_after_backward", super().on_after_backward)

    def on_before_optimizers_step(self, optimizers: Any) -> None:
        if self.__runtime.access.is_watched("on_before_optimizers_step"):
            self.__step.redoing.check("the callbacks before a step")
        self.__batches.recorded("on_before_optimizers_step", super().on_before_optimizers_step, optimizers)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Once an accumulation, a TorchGradClipCallback calls `Step.clip`, and then `driver.step` calls `Step.run`."""
        return self._user_events.call("step", super().step, *args, **kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Then `driver.zero_grad` calls `Step.zero_grad`."""
        return self._user_events.call("zero_grad", super().zero_grad, *args, **kwargs)

    def on_train_batch_end(self) -> None:
        self.__display.end_batch()
        if self.__progress.end_batch():
            super().on_train_batch_end()

    def step_evaluate(self) -> None:
        self.__progress.evaluate("step", super().step_evaluate, super())

    # After each epoch

    def on_train_epoch_end(self) -> None:
        self.__display.end_epoch()
        if self.__progress.end_epoch():
            super().on_train_epoch_end()

    def epoch_evaluate(self) -> None:
        self.__progress.evaluate("epoch", super().epoch_evaluate, super())

    def on_evaluate_end(self, results: Any) -> None:
        self.__ending.note_results(results)
        self.__progress.end_evaluation()
        super().on_evaluate_end(results)

    # The end

    def on_exception(self, exception: BaseException) -> None:
        self.__length.note_failure()
        self.driver.on_exception()  # fastNLP leaves this out for an EarlyStopException, which one rank may raise alone
        super().on_exception(exception)

    def on_train_end(self) -> None:
        self.__feed.replacements.is_running = False
        with ExitStack() as stack:
            for callback in reversed(self.__preemptions):
                stack.enter_context(callback.ending_run())
            super().on_train_end()

    # Saving and loading. Rank 0 may save alone, and the others then make the same call.

    @overrides.signature_of(Trainer.save_model)
    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        with self.__on_all_ranks("save_model", same_call(TrainerMixin.save_model, self, args, kwargs)):
            result = super().save_model(*args, **kwargs)
            self.__ending.note_model(args[0] if args else kwargs.get("folder"))
        return result

    @overrides.signature_of(Trainer.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        part = same_call(TrainerMixin.save_checkpoint, self, args, kwargs)
        with self.__on_all_ranks("save_checkpoint", part):
            result = super().save_checkpoint(*args, **kwargs)
            self.__ending.note_checkpoint(args[0] if args else kwargs.get("folder"))
        return result

    @overrides.signature_of(Trainer.load_model)
    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        with self.__on_all_ranks("load_model"):
            return super().load_model(*args, **kwargs)

    @overrides.signature_of(Trainer.load_checkpoint)
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with self.__on_all_ranks("load_checkpoint"):
            return super().load_checkpoint(*args, **kwargs)

    @contextmanager
    def __on_all_ranks(self, name: str, part: Part | None = None) -> Iterator[None]:
        calls = self.__runtime.calls
        with calls.on_all_ranks(f"trainer.{name}()", self, part):
            yield
        calls.keep(self)
