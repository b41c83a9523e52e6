"""fastNLP's Driver interface on DeepSpeed. The work itself is done in the layers below."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import deepspeed
import torch
from fastNLP.core.drivers.torch_driver import TorchDriver
from fastNLP.core.drivers.torch_driver.deepspeed import DeepSpeedDriver as StockDriver
from fastNLP.core.samplers import ReproducibleBatchSampler, ReproducibleSampler
from fastNLP.envs import FASTNLP_NO_SYNC

from . import messages
from .callbacks import adapters
from .callbacks.progress import Progress
from .checkpoint import models, training
from .config.options import parse_options
from .config.presets import Config, name_of, strategy_of
from .config.resolve import Run
from .data import loaders
from .nn.spread import called_by_trainer
from .runtime import agreement, collectives, declared, hints, launch, metrics, startup, summary
from .runtime.engine import Runtime, user_model
from .runtime.evaluation import Evaluation
from .runtime.stepper import Stepper
from .runtime.wrapper import bind


class DeepSpeedDriver(StockDriver):  # type: ignore[misc]
    """Trains and evaluates on DeepSpeed, on GPUs, NPUs or CPU ranks, with the results of plain PyTorch.

    :param model: a module, or an engine that you initialised.
    :param parallel_device: as the Trainer's `device`: an index, a name, a torch.device, a list of those, or -1.
    :param is_pull_by_torch_run: has no effect, since a launcher is detected.
    :param fp16: the same as `deepspeed_kwargs={"precision": "fp16"}`.
    :param deepspeed_kwargs: see docs/configuration.md.
    :param kwargs: the Trainer's other arguments, such as `train_dataloader` and `accumulation_steps`.
    """

    model: Any

    def __init__(
        self,
        model: torch.nn.Module,
        parallel_device: Any = None,
        is_pull_by_torch_run: bool = False,
        fp16: bool = False,
        deepspeed_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or isinstance(model, _PARALLEL_WRAPPERS):
            raise ValueError(
                f"DeepSpeed needs a plain torch module, not a {type(model).__name__}. Pass the model itself."
            )
        self._options = options = declared.reconciled(parse_options(deepspeed_kwargs), user_model(model))
        for name in ("setup_config", "configure_ddp"):
            if getattr(type(self), name) is not getattr(StockDriver, name):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which fastnlp_ds never calls. Give your settings as "
                    f"deepspeed_kwargs={{'config': ...}}, or pass an engine that you initialised as the model."
                )
        if kwargs.pop("torch_kwargs", None):
            messages.warn("torch_kwargs has no effect on DeepSpeed. Put non_blocking in deepspeed_kwargs.")
        plain = {"non_blocking": options.non_blocking, "set_grad_to_none": options.set_grad_to_none}
        TorchDriver.__init__(self, model, fp16=False, torch_kwargs=plain, **kwargs)
        deepspeed.utils.logger.setLevel(options.logging_level)
        for handler in deepspeed.utils.logger.handlers:
            handler.setLevel(options.logging_level)

        self.outside_ddp = isinstance(model, deepspeed.DeepSpeedEngine)
        self._placement, self.world_size = launch.plan(parallel_device, options.accelerator)
        self.is_pull_by_torch_run = launch.under_launcher()
        own_device = vars(model)["device"] if self.outside_ddp else self._placement.devices[self.local_rank]
        self.model_device: torch.device = own_device
        self.parallel_device = self.model_device if self.is_pull_by_torch_run else self._placement.devices
        self.global_rank = int(os.environ.get("RANK", 0))
        self.output_from_new_proc = str(kwargs.get("output_from_new_proc", "only_error"))
        self.strategy = options.strategy or "deepspeed"
        self.fp16 = fp16
        self.config: Config = {}
        self.accumulation_steps = self.train_micro_batch_size = 1
        self._data_device, self._master_port = self.model_device, None
        self._has_setup, self._has_ddpwrapped, self._trainer_is_new = False, True, False
        self._optimizers: list[Any] = []
        self._runtime: Runtime | None = None
        self._evaluation: Evaluation | None = None
        self._progress: Progress | None = None
        self._stated: dict[str, Any] = {}
        self._take_arguments(fp16=fp16, **kwargs)

    def _take_arguments(self, **arguments: Any) -> None:
        """Note what a Trainer or Evaluator states. One that was handed this driver may add to it."""
        defaults = {"fp16": False, "accumulation_steps": 1, "model_wo_auto_param_call": False}
        self._stated |= {
            key: value for key, value in arguments.items() if key not in defaults or value != defaults[key]
        }
        if "optimizers" in arguments:
            self.wo_auto_param_call = self._stated.get("model_wo_auto_param_call", False)
            self._trainer_is_new = True

    @property
    def runtime(self) -> Runtime:
        """For this package's own callbacks and patches. It is no part of the public interface."""
        if self._runtime is None:
            raise RuntimeError("The driver has no engine yet. Call driver.setup() first.")
        if self._runtime.released:
            raise RuntimeError("A later Trainer or Evaluator has taken this model over. Use that one.")
        return self._runtime

    @property
    def _stepper(self) -> Stepper:
        if self.runtime.stepper is None:
            raise RuntimeError("This driver was set up without an optimizer. Call set_optimizers before setup.")
        return self.runtime.stepper

    def set_optimizers(self, optimizers: Any = None) -> None:
        given = [] if optimizers is None else optimizers if isinstance(optimizers, list | tuple) else [optimizers]
        if self._runtime is None:
            self.optimizers = list(given)
        else:
            startup.check_same_optimizer(self.runtime, given)

    def setup(self) -> None:
        """Check everything, start or join the ranks, and build the engine."""
        if len(self.optimizers) > 1:
            raise ValueError(
                f"DeepSpeed takes one optimizer, not {len(self.optimizers)}. Give a single optimizer several "
                f"parameter groups instead."
            )
        if self._runtime is not None and not self._trainer_is_new:
            return
        run = self._run()
        self._runtime = startup.start(
            self.model,
            run,
            self._options,
            self._placement,
            world_size=self.world_size,
            output=self.output_from_new_proc,
            current=self._runtime,
        )
        engine = self.model = self._runtime.engine
        self.config, self.global_rank = self._runtime.config, self._runtime.world.rank
        self.accumulation_steps = self.config["gradient_accumulation_steps"]
        self.train_micro_batch_size = self.config["train_micro_batch_size_per_gpu"]
        self.fp16 = engine.fp16_enabled()
        self.strategy = name_of(strategy_of(self.config))
        # The engine's optimizer has further groups for experts, whose number depends on the world size.
        shown = self._runtime.optimizer if self._runtime.layers.experts.found else engine.optimizer
        self._optimizers = [shown] if self._runtime.stepper else []
        self._has_setup, self._trainer_is_new = True, False
        if self._runtime.stepper and run.training:
            summary.show(self._runtime, self.strategy, run.batch_size)

    def _run(self) -> Run:
        stated = self._stated
        loader, optimizer = stated.get("train_dataloader"), next(iter(self.optimizers), None)
        run = Run(
            training=True if optimizer is not None or "optimizers" in stated else None,
            optimizer=optimizer,
            batch_size=loaders.batch_size_of(loader),
            accumulation_steps=stated.get("accumulation_steps", 1),
            fp16=stated.get("fp16", False),
            max_grad_norm=adapters.stated_max_norm(stated.get("callbacks")),
            scheduler_callback=adapters.stated_schedule(stated.get("callbacks")),
        )
        if stated.get("evaluating") and optimizer is None and "optimizers" not in stated:
            return replace(run, training=False)
        if loader is None or not stated.get("check_dataloader_legality", True):
            return run
        self.check_dataloader_legality(loader)
        split = stated.get("use_dist_sampler", True)
        per_epoch = loaders.num_batches_per_rank(loader, self.world_size) if split else len(loader)
        num_batches = stated.get("n_batches", -1)
        return replace(
            run, num_batches=num_batches if num_batches != -1 else per_epoch * stated.get("n_epochs", 0) or None
        )

    def _attach(self, trainer: Any) -> None:
        """Called as a Trainer finishes its construction, before its callbacks hear of it."""
        trainer.accumulation_steps, trainer.fp16 = self.accumulation_steps, self.fp16
        if trainer.optimizers is None:
            trainer.optimizers = self.runtime.optimizer
        agreement.follow(trainer)
        adapters.adapt(trainer, self.runtime, self._stated.get("callbacks"))
        self._progress = Progress(trainer, self.runtime)

    def unwrap_model(self) -> torch.nn.Module:
        return user_model(self.model)

    def model_call(self, batch: Any, fn: Callable[..., Any], signature_fn: Callable[..., Any] | None) -> Any:
        call = bind(fn, signature_fn, match_arguments=not self.wo_auto_param_call)
        with called_by_trainer():
            return (self._evaluation or self.runtime).forward(call, batch)

    def backward(self, loss: torch.Tensor) -> None:
        with self.runtime.only_optimized():
            self._stepper.backward(loss)

    def step(self) -> None:
        with self.runtime.only_optimized():
            self._stepper.step()

    def zero_grad(self) -> None:
        """A step clears the gradients by itself. This drops those that have not been stepped."""
        if self.runtime.stepper is not None:
            self.runtime.stepper.discard()

    @contextlib.contextmanager
    def gradients(
        self, parameters: Iterable[torch.Tensor] | None = None, *, whole: bool = True
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The gradients by parameter name: averaged over ranks, accumulated, unscaled and in fp32.

        Edits are kept when the block ends. Every rank must enter it, usually in `on_before_optimizers_step`.

        That of a ShardedEmbedding holds only the rows that were used, in the order of their ids.

        :param parameters: the ones wanted; by default all that are trained.
        :param whole: if False, only the elements that this rank holds, in no particular shape. That needs no
            gathering, and suits elementwise edits.
        """
        with self.runtime.only_optimized(), self._stepper.gradients(parameters, whole=whole) as gradients:
            yield gradients

    def weights(self, *, write: bool = False) -> contextlib.AbstractContextManager[None]:
        """A block in which the model has its whole weights, at any stage. Every rank must enter it.

        :param write: keep the edits made in it, which must be in place and the same on all ranks.
        """
        return self.runtime.whole_model(write=write)

    def get_evaluate_context(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        return self._evaluating

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        if self._evaluation is not None:
            yield
            return
        self._evaluation = Evaluation(self.runtime)
        try:
            with hints.explained(self.config), self._evaluation.running():
                yield
        finally:
            self._evaluation = None

    def _results(self, evaluator: Any, get_metric: Callable[[], Any]) -> Any:
        """Called in place of `Evaluator.get_metric`, which ends the pass over a dataloader."""
        if self._evaluation is not None:
            step, signature = evaluator._evaluate_step, evaluator._evaluate_step_signature_fn
            self._evaluation.finish_pass(bind(step, signature, match_arguments=not self.wo_auto_param_call))
        with metrics.combined(evaluator.metrics_wrapper._metrics, self.model_device):
            return get_metric()

    def set_dist_repro_dataloader(self, dataloader: Any, dist: Any = None, reproducible: bool = False) -> Any:
        if isinstance(dist, ReproducibleSampler | ReproducibleBatchSampler):
            dist.set_distributed(num_replicas=self.world_size, rank=self.global_rank, pad=True)
            return loaders.with_sampler(dataloader, dist)
        if dist is None:
            return dataloader
        if dist not in ("dist", "unrepeatdist"):
            raise ValueError(f"dist must be 'dist', 'unrepeatdist', None or a reproducible sampler, not {dist!r}.")
        shard = loaders.shard_for_training if dist == "dist" else loaders.shard_for_evaluation
        return shard(dataloader, self.global_rank, self.world_size, collectives.share)

    def set_sampler_epoch(self, dataloader: Any, cur_epoch_idx: int) -> None:
        loaders.set_epoch(dataloader, cur_epoch_idx)
        loaders.check_agreement(dataloader, collectives.gather, training=cur_epoch_idx >= 0)

    def save_model(self, filepath: Any, only_state_dict: bool = False, *, trainable_only: bool = False) -> None:
        """Write one ordinary state dict, whatever `only_state_dict` says. Every rank must call it."""
        models.save_model(self.runtime, filepath, trainable_only=trainable_only)

    def load_model(self, filepath: Any, only_state_dict: bool = False, *, strict: bool = True) -> None:
        """Load a state dict, safetensors or the weights of a checkpoint. Every rank must call it."""
        models.load_model(self.runtime, filepath, strict=strict)

    def save_checkpoint(
        self,
        folder: str | Path,
        states: dict[str, Any],
        dataloader: Any,
        only_state_dict: bool = True,
        should_save_model: bool = True,
    ) -> None:
        """The weights are always saved: a `model_save_fn` may leave out digits that an exact resume needs."""
        states = dict(states)
        num_batches = states.pop("num_consumed_batches", 0)
        if self._progress is not None and "trainer_state" in states:
            training.save_run(self.runtime, Path(folder), states, self._progress)
            return
        if dataloader is not None:
            states["sampler_states"] = self.get_sampler_state(dataloader, num_batches)
        training.save_states(self.runtime, Path(folder), states)

    def load_checkpoint(
        self, folder: str | Path, dataloader: Any, only_state_dict: bool = True, should_load_model: bool = True
    ) -> dict[str, Any]:
        states = training.load(
            self.runtime, Path(folder), self._progress, resume=dataloader is not None, keep_edits=not should_load_model
        )
        sampler_states = states.pop("sampler_states", None)
        if dataloader is not None and sampler_states is not None:
            states |= self.load_sampler_state(dataloader, sampler_states)
        return states

    def barrier(self) -> None:
        muted = int(os.environ.get(FASTNLP_NO_SYNC, 0))
        if self._runtime is not None and not (muted or self._runtime.world.supervisor.broken):
            collectives.barrier(self.model_device)

    def all_gather(self, obj: Any, group: Any = None) -> list[Any]:
        return list(super().all_gather(obj, group))

    def on_exception(self) -> None:
        error = sys.exc_info()[1]
        if self._runtime is not None and error is not None:
            hints.explain(error, self._runtime.config)
            batch = self._progress.trainer.global_forward_batches if self._progress else 0
            self._runtime.world.supervisor.raised_everywhere(error, f"{batch} {self._runtime.engine.global_steps}")


_PARALLEL_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
