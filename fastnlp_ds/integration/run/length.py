"""How long a Trainer's run is, where fastNLP cannot tell: ranks with unequal data, and streams without a length."""

import math
from typing import Any, NoReturn

from fastNLP import TorchWarmupCallback

from fastnlp_ds import messages
from fastnlp_ds.data.sharding import loaders, orders, position
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.builtin.warmup import GIVE_A_LENGTH, warm_up_without_total
from fastnlp_ds.integration.run.feed import Feed
from fastnlp_ds.training.runtime import Runtime


class _Unknown(float):
    """A count that is larger than any other, and that nothing can be computed from."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"The training data has no length, so this count of batches or epochs is not known. {GIVE_A_LENGTH}"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __int__ = __index__ = _refuse


UNKNOWN = _Unknown(math.inf)


class RunLength:
    """Refuses a run that cannot take a step, and corrects the counts that fastNLP has planned it by."""

    def __init__(self, trainer: Any, runtime: Runtime, feed: Feed) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._feed = feed
        self._by_epochs = True
        self._has_failed = False
        self._earlier_batches = 0

    def check(self, most_per_epoch: int, *, resumes: bool) -> None:
        """Raise unless a run that is about to start has enough batches. Collective."""
        trainer = self._trainer
        if trainer.n_batches is UNKNOWN:
            trainer.n_batches = -1
        self._by_epochs = trainer.n_batches == -1
        self._has_failed = False
        self._earlier_batches = trainer.global_forward_batches
        per_epoch = self._per_epoch()
        if most_per_epoch != -1:
            per_epoch = min(per_epoch, most_per_epoch)
        if (trainer.n_epochs if self._by_epochs else trainer.n_batches) <= 0:
            return
        if per_epoch == 0:
            raise self._no_batch()
        if per_epoch is UNKNOWN:
            total = UNKNOWN if self._by_epochs else trainer.n_batches
        else:
            total = per_epoch * (trainer.n_epochs if self._by_epochs else -(-trainer.n_batches // per_epoch))
        if not (resumes or self._earlier_batches) and total < trainer.accumulation_steps:
            raise self._no_step(total)
        for callback in trainer.callback_manager.all_callbacks:
            if total is UNKNOWN and isinstance(callback, TorchWarmupCallback):
                warm_up_without_total(trainer, callback)

    def plan(self, batches_done: int | None) -> None:
        """Set the Trainer's counts as training begins. `batches_done` is what a checkpoint says. Collective."""
        trainer = self._trainer
        per_epoch = trainer.num_batches_per_epoch = self._per_epoch()
        is_unsized = loaders.length_of(self._feed.replacements.first) is None
        if self._by_epochs:
            trainer.n_batches = per_epoch if per_epoch is UNKNOWN else per_epoch * trainer.n_epochs
        else:
            trainer.n_epochs = UNKNOWN if is_unsized else -(-trainer.n_batches // max(per_epoch, 1))
        if batches_done is not None:
            trainer.global_forward_batches = batches_done
        elif is_unsized:
            trainer.global_forward_batches = self._earlier_batches
        else:
            trainer.global_forward_batches = per_epoch * trainer.cur_epoch_idx + trainer.batch_idx_in_epoch
        self._feed.stop_at(trainer.n_batches if is_unsized and not self._by_epochs else None)

    def leave_room(self, next_epoch: int) -> None:
        """Raise `n_batches`, which was planned by the first epoch, lest it end a run whose later ones are longer."""
        trainer = self._trainer
        varies = not (self._feed.replacements.any or position.has_steady_length(position.bare(trainer.dataloader)))
        if self._by_epochs and varies and next_epoch < trainer.n_epochs:
            trainer.n_batches = max(trainer.n_batches, trainer.global_forward_batches + 1)

    def note_failure(self) -> None:
        """Note that an exception has ended the run, so that batches may be left over."""
        self._has_failed = True

    def check_remainder(self) -> None:
        """Warn if the run's last batches did not fill a step, and raise if it took none. Collective."""
        done = self._trainer.global_forward_batches
        steps = self._trainer.accumulation_steps
        if self._has_failed or not done % steps or not collectives.maximum([self._runtime.has_gradients])[0]:
            return
        if done < steps:
            raise self._no_step(done)
        messages.warn(
            f"The last {done % steps} batch(es) of each rank were not trained on, as they do not fill a step of "
            f"accumulation_steps={steps}. To use them, choose a number that divides the run's {done} batches."
        )

    def _per_epoch(self) -> Any:
        replacements = self._feed.replacements
        own = loaders.length_of(replacements.first if replacements.records else self._trainer.dataloader)
        most, unknown = collectives.maximum([own or 0, own is None])
        return UNKNOWN if unknown else most

    def _no_batch(self) -> ValueError:
        loader = position.bare(self._trainer.dataloader)
        size = loaders.length_of(getattr(loader, "dataset", ()))
        cause = "Give it data, and num_train_batch_per_epoch at least 1."
        if size and loaders.length_of(loader) == 0:
            batch = f"{orders.batch_size_of(loader)} x {self._runtime.group.replicas.size} rank(s)"
            cause = f"drop_last drops all {size} samples, which do not fill one batch of {batch}. Switch it off."
        return ValueError(f"The training dataloader has no batch. {cause}")

    def _no_step(self, total: int) -> ValueError:
        return ValueError(
            f"The whole run has {total} batch(es) a rank, and an optimizer step needs accumulation_steps="
            f"{self._trainer.accumulation_steps}. Lower that, or train for longer."
        )
