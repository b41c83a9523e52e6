"""Keeping a TorchWarmupCallback's rates right without a known total, and under another accumulation."""

from typing import Any

from fastnlp_ds import overrides
from fastnlp_ds.overrides import replace_hook

GIVE_A_LENGTH = "Pass the Trainer n_batches, or give the dataset a __len__."


def stated_warmup(callback: Any) -> float:
    """The `warmup` argument, which the callback turns into a fraction when training begins."""
    return float(vars(callback).setdefault("_given_warmup", callback.warmup))


def keep_warmup(trainer: Any, callback: Any, warmup: float, first_accumulation: int) -> None:
    """The callback counts in micro-batches, so under another accumulation it would give the steps other rates."""
    if warmup > 1 and stated_warmup(callback) == warmup:
        on_train_begin = callback.on_train_begin

        def begin(trainer: Any) -> None:
            callback.warmup = 0.0
            on_train_begin(trainer)
            callback.warmup = warmup * trainer.accumulation_steps / first_accumulation / trainer.n_batches

        replace_hook(trainer, callback, "on_train_begin", begin)

    def set_rates(trainer: Any, _: Any) -> None:
        steps = trainer.accumulation_steps
        progress = (
            ((trainer.global_forward_batches + 1) / steps + 1 - 1 / first_accumulation) * steps / callback.t_steps
        )
        for optimizer in trainer.driver.optimizers:  # like the callback, it starts at the first rate for each
            for rate, group in zip(callback.initial_lrs, optimizer.param_groups, strict=False):
                group["lr"] = rate * callback.get_lr(progress)

    replace_hook(trainer, callback, "on_before_optimizers_step", set_rates)


def warm_up_without_total(trainer: Any, callback: Any) -> None:
    """A constant rate after a number of batches needs no total, although the callback divides by one."""
    warmup = stated_warmup(callback)
    if 0 < warmup <= 1 or callback.get_lr.__name__ != "_get_constant_lr":
        raise ValueError(
            f"TorchWarmupCallback needs the run's total for a warm-up that is a share of it, and for a linear decay. "
            f"The training data has no length. {GIVE_A_LENGTH} Or use warmup=<batches> with schedule='constant'."
        )

    def on_train_begin(trainer: Any) -> None:
        with overrides.attribute(trainer.trainer_state, "n_batches", trainer.accumulation_steps * 2**40):
            callback.on_train_begin(trainer)

    replace_hook(trainer, callback, "on_train_begin", on_train_begin)
