"""How long a Trainer's run is, where fastNLP cannot tell: ranks with unequal data, and streams without a length."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn

from fastNLP import TorchWarmupCallback

from fastnlp_ds import messages, overrides
from fastnlp_ds.callbacks.hooks import replace_hook
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.manifest import CheckpointError
from fastnlp_ds.data import loaders, orders, position
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.builtin import callback_state
from fastnlp_ds.integration.run.feed import Feed
from fastnlp_ds.integration.run.progress import Progress
from fastnlp_ds.training.runtime import Runtime

_FIX = "Pass the Trainer n_batches, or give the dataset a __len__."


class _Unknown(float):
    """A count that is larger than any other, and that nothing can be computed from."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"The training data has no length, so this count of batches or epochs is not known. {_FIX}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __int__ = __index__ = _refuse


UNKNOWN = _Unknown(math.inf)


class RunLength:
    """Surrounds a Trainer's `run`: refuses one that cannot take a step, corrects its counts, and feeds its loop."""

    def __init__(self, trainer: Any, runtime: Runtime, feed: Feed, progress: Progress) -> None:
        assert runtime.step is not None
        self._trainer, self._step, self._feed, self._progress = trainer, runtime.step, feed, progress
        for name in ("run", "on_train_begin", "on_train_batch_begin", "on_before_backward", "on_exception"):
            original = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(original)(functools.partial(getattr(self, f"_{name}"), original)))
        self._job = runtime.job
        self._by_epochs, self._failed, self._earlier_batches = True, False, 0

    def _run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, given = self._trainer, inspect.signature(run).bind(*args, **kwargs).arguments
        if trainer.n_batches is UNKNOWN:
            trainer.n_batches = -1
        self._by_epochs, self._failed = trainer.n_batches == -1, False
        self._earlier_batches = trainer.global_forward_batches
        per_epoch, limit = self._per_epoch(), given.get("num_train_batch_per_epoch", -1)
        per_epoch = per_epoch if limit == -1 else min(per_epoch, limit)
        if (trainer.n_epochs if self._by_epochs else trainer.n_batches) > 0:
            self._check(per_epoch, is_new=not (given.get("resume_from") or trainer.global_forward_batches))
        loop, own = trainer.train_batch_loop, vars(trainer.train_batch_loop).get("run")
        loop.run = functools.partial(self._run_epoch, loop.run)
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            self._finish_saving(would_hide=not isinstance(error, SystemExit))
            raise
        finally:
            del loop.run
            vars(loop).update({"run": own} if own else {})
        self._finish_saving(would_hide=False)
        self._after_run()
        return result

    def _finish_saving(self, *, would_hide: bool) -> None:
        """Wait for a save in the background. Its failure must not hide an error that is ending the run."""
        try:
            if not self._job.supervisor.broken:
                Background.of(self._job).wait(free_memory=True)
        except CheckpointError as error:
            if not would_hide:
                raise
            messages.warn(str(error))

    def _run_epoch(self, run: Callable[[Any, Any], None], trainer: Any, loader: Any) -> None:
        try:
            run(trainer, self._feed.over(loader))
        finally:
            self._step.begin_batch(None)
        self._leave_room(trainer.cur_epoch_idx + 1)

    def _leave_room(self, next_epoch: int) -> None:
        """`n_batches` was planned by the first epoch, and must not end a run whose later ones are longer."""
        trainer = self._trainer
        varies = not position.has_steady_length(position.bare(trainer.dataloader))
        if self._by_epochs and varies and next_epoch < trainer.n_epochs:
            trainer.n_batches = max(trainer.n_batches, trainer.global_forward_batches + 1)

    def _per_epoch(self) -> Any:
        own = loaders.length_of(self._trainer.dataloader)
        most, unknown = collectives.maximum([own or 0, own is None])
        return UNKNOWN if unknown else most

    def _check(self, per_epoch: Any, *, is_new: bool) -> None:
        trainer, steps = self._trainer, self._trainer.accumulation_steps
        if per_epoch == 0:
            loader, ranks = position.bare(trainer.dataloader), trainer.driver.runtime.group.replicas.size
            size = loaders.length_of(getattr(loader, "dataset", ()))
            cause = "Give it data, and num_train_batch_per_epoch at least 1."
            if size and loaders.length_of(loader) == 0:
                batch = f"{orders.batch_size_of(loader)} x {ranks} rank(s)"
                cause = f"drop_last drops all {size} samples, which do not fill one batch of {batch}. Switch it off."
            raise ValueError(f"The training dataloader has no batch. {cause}")
        if per_epoch is UNKNOWN:
            total = UNKNOWN if self._by_epochs else trainer.n_batches
        else:
            total = per_epoch * (trainer.n_epochs if self._by_epochs else -(-trainer.n_batches // per_epoch))
        if is_new and total < steps:
            raise self._no_step(total)
        for callback in trainer.callback_manager.all_callbacks if total is UNKNOWN else ():
            if isinstance(callback, TorchWarmupCallback):
                _warm_up_without_total(trainer, callback)

    def _no_step(self, total: int) -> ValueError:
        return ValueError(
            f"The whole run has {total} batch(es) a rank, and an optimizer step needs accumulation_steps="
            f"{self._trainer.accumulation_steps}. Lower that, or train for longer."
        )

    def _on_train_begin(self, event: Callable[[], None]) -> None:
        trainer, per_epoch = self._trainer, self._per_epoch()
        unsized = loaders.length_of(position.bare(trainer.dataloader)) is None
        trainer.num_batches_per_epoch = per_epoch
        if self._by_epochs:
            trainer.n_batches = per_epoch if per_epoch is UNKNOWN else per_epoch * trainer.n_epochs
        else:
            trainer.n_epochs = UNKNOWN if unsized else -(-trainer.n_batches // max(per_epoch, 1))
        done = self._progress.take_batches_done()
        if done is None:
            done = self._earlier_batches if unsized else per_epoch * trainer.cur_epoch_idx + trainer.batch_idx_in_epoch
        trainer.global_forward_batches = done
        self._feed.stops_at = trainer.n_batches if unsized and not self._by_epochs else None
        event()
        self._leave_room(trainer.cur_epoch_idx)

    def _on_train_batch_begin(self, event: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._feed.take()
        event(*args, **kwargs)

    def _on_before_backward(self, event: Callable[[Any], None], outputs: Any) -> None:
        event(outputs)
        self._step.note_outputs(outputs)

    def _on_exception(self, event: Callable[[BaseException], None], error: BaseException) -> None:
        self._failed = True
        event(error)

    def _after_run(self) -> None:
        done, steps = self._trainer.global_forward_batches, self._trainer.accumulation_steps
        if self._failed or not done % steps or not collectives.maximum([self._step.pending])[0]:
            return
        if done < steps:
            raise self._no_step(done)
        messages.warn(
            f"The last {done % steps} batch(es) of each rank were not trained on, as they do not fill a step of "
            f"accumulation_steps={steps}. To use them, choose a number that divides the run's {done} batches."
        )


def _warm_up_without_total(trainer: Any, callback: Any) -> None:
    """A constant rate after a number of batches needs no total, although the callback divides by one."""
    warmup = callback_state.stated_warmup(callback)
    if 0 < warmup <= 1 or callback.get_lr.__name__ != "_get_constant_lr":
        raise ValueError(
            f"TorchWarmupCallback needs the run's total for a warm-up that is a share of it, and for a linear decay. "
            f"The training data has no length. {_FIX} Or use warmup=<batches> with schedule='constant'."
        )

    def on_train_begin(trainer: Any) -> None:
        with overrides.attribute(trainer.trainer_state, "n_batches", trainer.accumulation_steps * 2**40):
            callback.on_train_begin(trainer)

    replace_hook(trainer, callback, "on_train_begin", on_train_begin)
