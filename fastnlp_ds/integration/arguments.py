"""What a Trainer or an Evaluator has stated, as far as that concerns its driver."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.resolve import Run
from fastnlp_ds.data.sharding import loaders, orders
from fastnlp_ds.integration.builtin import adapters
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers

_DEFAULTS = {"fp16": False, "accumulation_steps": 1, "model_wo_auto_param_call": False}


class StatedArguments(dict[str, Any]):
    """The arguments of all that were handed one driver. A later one's default does not replace an earlier choice."""

    def add(self, arguments: dict[str, Any]) -> None:
        """Take those of one more Trainer or Evaluator."""
        self.update({key: value for key, value in arguments.items() if key not in _DEFAULTS or value != _DEFAULTS[key]})

    @property
    def callbacks(self) -> list[Any]:
        """The argument `callbacks` as a list."""
        given = self.get("callbacks")
        return list(given) if isinstance(given, list | tuple) else [given]

    def to_run(self, optimizers: list[Any], num_replicas: int, check_loader: Callable[[Any], None]) -> Run:
        """What the config is resolved from."""
        loader = self.get("train_dataloader")
        optimizer = Optimizers(optimizers) if len(optimizers) > 1 else next(iter(optimizers), None)
        trains = optimizer is not None or "optimizers" in self
        whole = orders.global_batch_size_of(loader)
        run = Run(
            training=trains or None,
            optimizer=optimizer,
            batch_size=-(-whole // num_replicas) if whole else orders.batch_size_of(loader),
            global_batch_size=whole,
            accumulation_steps=self.get("accumulation_steps", 1),
            fp16=self.get("fp16", False),
            max_grad_norm=adapters.stated_max_norm(self.callbacks),
            scheduler_callback=adapters.stated_schedule(self.callbacks),
        )
        if self.get("evaluating") and not trains:
            return replace(run, training=False)
        if loader is None or not self.get("check_dataloader_legality", True):
            return run
        check_loader(loader)
        if self.get("use_dist_sampler", True):
            per_epoch = loaders.num_batches_per_rank(loader, num_replicas)
        else:
            per_epoch = loaders.length_of(loader)
        num_batches = self.get("n_batches", -1)
        if num_batches == -1:
            num_batches = (per_epoch or 0) * self.get("n_epochs", 0) or None
        return replace(run, num_batches=num_batches)


def usable_torch_kwargs(torch_kwargs: dict[str, Any] | None, options: Options) -> dict[str, Any]:
    """Those of a Trainer's `torch_kwargs` that hold on DeepSpeed. It warns of the others."""
    given = dict(torch_kwargs or {})
    non_blocking = given.pop("non_blocking", True) and options.non_blocking
    set_grad_to_none = given.pop("set_grad_to_none", None)
    if options.set_grad_to_none is not None:
        set_grad_to_none = options.set_grad_to_none
    if given:
        messages.warn(f"Of torch_kwargs, {messages.some(given)} has no effect on DeepSpeed.")
    return {"non_blocking": non_blocking, "set_grad_to_none": set_grad_to_none}


def prediction_settings(trainer: Any) -> dict[str, Any]:
    """The arguments with which a Trainer's Evaluator calls the model, also if it has none."""
    settings = {"evaluate_fn": trainer.evaluate_fn}
    for key in ("input_mapping", "output_mapping"):
        shared = getattr(trainer, key) if trainer.kwargs.get(f"train_{key}") is None else None
        settings[key] = trainer.kwargs.get(f"evaluate_{key}") or shared
    return settings
