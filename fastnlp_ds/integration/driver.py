"""fastNLP's Driver interface on DeepSpeed. The work itself is done in the layers below."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import deepspeed
import torch
from fastNLP.core.drivers.torch_driver import TorchDriver
from fastNLP.core.drivers.torch_driver.deepspeed import DeepSpeedDriver as StockDriver
from fastNLP.core.samplers import ReproducibleBatchSampler, ReproducibleSampler
from fastNLP.core.utils import auto_param_call
from fastNLP.envs import FASTNLP_NO_SYNC

from fastnlp_ds.authorship import package_of
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.presets import Config, name_of, strategy_of
from fastnlp_ds.config.resolve import with_config_keys
from fastnlp_ds.data import batches
from fastnlp_ds.data.comparison.fingerprints import Fingerprint
from fastnlp_ds.data.sharding import loaders, orders
from fastnlp_ds.devices.kernels import pinned
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import first_draws, launch
from fastnlp_ds.evaluation import entry
from fastnlp_ds.evaluation.loop import Evaluation
from fastnlp_ds.integration import checks, prediction
from fastnlp_ds.integration.arguments import StatedArguments, prediction_settings, usable_torch_kwargs
from fastnlp_ds.integration.run.progress import Progress
from fastnlp_ds.integration.saving import SavingDriver
from fastnlp_ds.nn.spread import called_by_trainer
from fastnlp_ds.reporting import summary
from fastnlp_ds.reporting.means import Means
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training import closing, error_hints
from fastnlp_ds.training.forward_pass import forward_pass
from fastnlp_ds.training.full_tensors.sources import Kind
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING, Access
from fastnlp_ds.training.full_tensors.weight_blocks import users_block
from fastnlp_ds.training.padding import host_copies
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.setup import startup
from fastnlp_ds.zero import joining
from fastnlp_ds.zero.forward import Call, user_model
from fastnlp_ds.zero.stage3 import sharded_init


class DeepSpeedDriver(SavingDriver):
    """Trains and evaluates on DeepSpeed, on GPUs, NPUs or CPU ranks, with the results of plain PyTorch.

    :param model: a module, or an engine that you initialised.
    :param parallel_device: as the Trainer's `device`: an index, a name, a torch.device, a list of those, or -1.
    :param is_pull_by_torch_run: has no effect, since a launcher is detected.
    :param fp16: the same as `deepspeed_kwargs={"precision": "fp16"}`.
    :param deepspeed_kwargs: see docs/configuration.md.
    :param kwargs: the Trainer's other arguments, such as `train_dataloader` and `accumulation_steps`.
    """

    _runtime: Runtime | None = None
    _is_closed = False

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
        self._options = options = sharded_init.reconciled(parse_options(deepspeed_kwargs), user_model(model))
        for name in ("setup_config", "configure_ddp"):
            if getattr(type(self), name) is not getattr(StockDriver, name):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which fastnlp_ds never calls. Give your settings as "
                    f"deepspeed_kwargs={{'config': ...}}, or pass an engine that you initialised as the model."
                )
        torch_kwargs = usable_torch_kwargs(kwargs.pop("torch_kwargs", None), options)
        TorchDriver.__init__(self, model, fp16=False, torch_kwargs=torch_kwargs, **kwargs)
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
        self._data_device = self.model_device
        self._master_port = None
        self._has_setup = False
        self._has_ddpwrapped = True
        self._optimizers: list[Any] = []

        # These are for this package's own use, and no part of the public interface.
        self.stated_arguments = StatedArguments()
        self.data_fingerprint: Fingerprint | None = None  # of the training data, if the ranks have compared it
        self._progress = None  # of the latest Trainer, as are the means
        self.loss_means: Means | None = None
        self.running_evaluation: Evaluation | None = None
        self._prediction: dict[str, Any] = {}  # the Evaluator's arguments that say how to call the model
        self._trainer_is_new = False
        self.take_arguments(fp16=fp16, **kwargs)

    def take_arguments(self, **arguments: Any) -> None:
        """Note what a Trainer or Evaluator states. One that was handed this driver may add to it."""
        self.stated_arguments.add(arguments)
        if "optimizers" in arguments:
            self.wo_auto_param_call = self.stated_arguments.get("model_wo_auto_param_call", False)
            self._trainer_is_new = True

    def follow_trainer(self, trainer: Any, progress: Progress, means: Means) -> None:
        """Serve a new Trainer from now on."""
        self._progress = progress
        self.loss_means = means
        self._prediction = prediction_settings(trainer)

    def follow_evaluator(self, evaluator: Any) -> None:
        """Have `predict` call the model as a new Evaluator does, unless there is a Trainer."""
        if self._progress is None:
            names = "evaluate_fn", "input_mapping", "output_mapping"
            self._prediction = {name: getattr(evaluator, name) for name in names}

    @property
    def model(self) -> Any:
        """The engine, or before `setup` and after `close` the model itself."""
        return self._model if self._runtime is None else self._runtime.engine or self._runtime.model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    @property
    def runtime(self) -> Runtime:
        """The running engine and its helpers, for this package's own use. It is no part of the public interface."""
        if self._is_closed:
            raise RuntimeError("This driver was closed. Give the model to a new Trainer or Evaluator.")
        if self._runtime is None:
            raise RuntimeError("The driver has no engine yet. Call driver.setup() first.")
        if self._runtime.released:
            raise RuntimeError("A later Trainer or Evaluator has taken this model over. Use that one.")
        return self._runtime

    def set_optimizers(self, optimizers: Any = None) -> None:
        """Note the optimizers for `setup`. Afterwards they cannot change."""
        given = optimizers
        if not isinstance(given, list | tuple):
            given = [] if optimizers is None else [optimizers]
        if self._runtime is None:
            self.optimizers = list(given)
        else:
            startup.check_same_optimizer(self.runtime, given)

    def setup(self) -> None:
        """Check everything, start or join the ranks, and build the engine."""
        if self._runtime is not None and not self._trainer_is_new:
            return
        self._options = with_config_keys(self._options, self.world_size)
        run = self.stated_arguments.to_run(self.optimizers, self._replica()[1], self.check_dataloader_legality)
        access = Access.current()
        if access and not collectives.alone():
            access.calls.wait_at("the set-up of a Trainer or an Evaluator")
        with access.paused(None, EVERYTHING) if access else contextlib.nullcontext():
            if isinstance(self.model, deepspeed.DeepSpeedEngine):
                self._runtime = startup.start_on_engine(
                    self.model, run, self._options, self._join, again=self._has_setup
                )
            else:
                self._runtime = startup.start(
                    self.unwrap_model(), run, self._options, self._placement, self.world_size, self._join
                )
        if run.training or self._runtime.step is None or not self._options.unpad:
            self._runtime.unpadding.configure(is_on=self._options.unpad)
        self._runtime.belong_to(self)
        self._runtime.calls.register(self)
        self._is_closed = False
        self.config = self._runtime.config
        self.global_rank = self._runtime.mesh.rank
        self.accumulation_steps = self.config["gradient_accumulation_steps"]
        self.train_micro_batch_size = self.config["train_micro_batch_size_per_gpu"]
        self.fp16 = self.model.fp16_enabled()
        self.auto_cast = functools.partial(self._runtime.precision.autocasting, self.model_device)
        self.strategy = name_of(strategy_of(self.config))
        self._optimizers = list(self._runtime.optimizer or ())
        self._has_setup = True
        self._trainer_is_new = False
        if run.training or self._runtime.step is None or self._options.micro_batch_size != "auto":
            self._runtime.budget.configure(self._options.micro_batch_size)
        step = self._runtime.step
        if step and run.training is not False:  # an Evaluator leaves a Trainer's step as it is
            to_none = bool(self.set_grad_to_none) if run.training else None
            step.configure(max_norm=self.config["gradient_clipping"], set_grad_to_none=to_none)
        if step and run.training:
            summary.show(self._runtime, self.strategy, run)

    def _join(self) -> Job:
        with first_draws.OWN.handed_on(is_wanted=self.stated_arguments.get("use_dist_sampler") is not False):
            return joining.join(self._placement, self._options.timeout, self.output_from_new_proc)

    def _replica(self) -> tuple[int, int]:
        """Which share of the data this rank reads, and of how many."""
        size = self._runtime.group.size if self._runtime else self._options.ranks_per_batch
        return self.global_rank // size, self.world_size // size

    def check_dataloader_legality(self, dataloader: Any) -> None:
        if not isinstance(dataloader, torch.utils.data.DataLoader) or loaders.length_of(dataloader) is not None:
            super().check_dataloader_legality(dataloader)

    def move_data_to_device(self, batch: Any) -> Any:
        if self._runtime is None or self._runtime.accelerator.on_cpu:
            return self._moved(batch)
        on_host = tensors_in(batch)
        batch = self._moved(batch)
        host_copies.note(on_host, tensors_in(batch))
        return batch

    def _moved(self, batch: Any) -> Any:
        if self.non_blocking and self._runtime is not None and not self._runtime.accelerator.on_cpu:
            batch = map_tensors(batch, pinned)
        # fastNLP would guess at such a mapping's constructor, and the `to` of a tokenizer's output would wait.
        if batches.is_other_mapping(batch) and (not hasattr(batch, "to") or package_of(type(batch)) == "transformers"):
            return map_tensors(batch, lambda tensor: tensor.to(self.data_device, non_blocking=self.non_blocking))
        return super().move_data_to_device(batch)

    def unwrap_model(self) -> torch.nn.Module:
        return user_model(self.model)

    def model_call(self, batch: Any, fn: Callable[..., Any], signature_fn: Callable[..., Any] | None) -> Any:
        runtime = self.runtime
        call = self.bound_call(fn, signature_fn)
        with called_by_trainer():
            if self.running_evaluation:
                return self.running_evaluation.forward(call, batch)
            if runtime.trial:
                return runtime.trial.forward(call, batch)
            if runtime.step and torch.is_grad_enabled():
                return runtime.step.forward(call, batch, of_model_itself=fn is runtime.model)
            return forward_pass(runtime, call, batch)

    def bound_call(self, fn: Callable[..., Any], signature_fn: Callable[..., Any] | None) -> Call:
        """A function of a batch that calls a method of the model as fastNLP does."""

        def call(batch: Any) -> Any:
            by_name = isinstance(batch, dict) or (
                batches.is_other_mapping(batch) and not batches.is_wanted_whole(batch, signature_fn or fn)
            )
            if by_name and not self.wo_auto_param_call:
                return auto_param_call(fn, dict(batch), signature_fn=signature_fn)
            return fn(batch)

        return call

    def predict(self, dataloader: Any) -> list[dict[str, Any]]:
        """What `evaluate_step` returns for each sample, on the host and in one process's order.

        Each rank that calls it passes the whole dataloader, and gets all the samples. The Trainer's `evaluate_fn` and
        mappings apply, or without a Trainer the Evaluator's.
        """
        return prediction.predict(self, dataloader, self._prediction)

    def backward(self, loss: torch.Tensor) -> None:
        """Add a loss's gradients to those since the last step."""
        step = self.runtime.require_step()
        share = step.backward(loss)
        if self.loss_means is not None:
            self.loss_means.note(step.batch, loss, share)
        step.redoing.after_backward()

    def step(self) -> None:
        """Average, clip and apply the gradients. Every rank must call it."""
        self.runtime.require_step().run()

    def zero_grad(self) -> None:
        """Drop gradients that have not been stepped. A step clears them by itself."""
        if self.runtime.step is not None:
            self.runtime.step.zero_grad(set_to_none=bool(self.set_grad_to_none))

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
        access = self.runtime.access
        with contextlib.ExitStack() as stack:
            with access.paused("driver.gradients()"), self.runtime.zero.without_unstepped():
                shown = stack.enter_context(self.runtime.require_step().gradients.exposed(parameters, whole=whole))
            yield shown
            with access.paused("the end of driver.gradients()", [Kind.GRADIENT]):
                stack.close()

    def weights(
        self, parameters: Iterable[torch.Tensor] | None = None, *, write: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """A block in which the model has its whole weights, at any stage. Edits are kept.

        :param parameters: the ones wanted; by default all.
        :param write: keep rank 0's edits, whatever the others do. Otherwise all ranks must make the same.
        """
        return users_block(self.runtime, [parameters] if torch.is_tensor(parameters) else parameters, write=write)

    def close(self) -> None:
        """Free the engine, and leave an ordinary fp32 model and ordinary optimizers. Every rank must call it."""
        model = self.unwrap_model()
        if self._runtime is not None and not self._runtime.released:
            access = self._runtime.access
            with access.calls.entered("driver.close()", self), access.paused("driver.close()"):
                Background.of(self._runtime.job).wait(free_memory=True)
                closing.close(self._runtime)
        self._model = model
        self._runtime = None
        self._is_closed = True

    def get_evaluate_context(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        return self._evaluating

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        if self.running_evaluation is not None:
            yield
            return
        self.running_evaluation = Evaluation(self.runtime)
        try:
            with error_hints.explained(self.config), self.running_evaluation.running():
                yield
        finally:
            self.running_evaluation = None

    def set_dist_repro_dataloader(self, dataloader: Any, dist: Any = None, reproducible: bool = False) -> Any:
        rank, num_replicas = self._replica()
        if isinstance(dist, ReproducibleSampler | ReproducibleBatchSampler):
            dist.set_distributed(num_replicas=num_replicas, rank=rank, pad=True)
            return orders.with_sampler(dataloader, dist)
        if dist not in ("dist", "unrepeatdist", None):
            raise ValueError(f"dist must be 'dist', 'unrepeatdist', None or a reproducible sampler, not {dist!r}.")
        if self.world_size > 1:
            fingerprint = checks.agree_on_data(dataloader, driver_splits=dist is not None)
            if dist == "dist" or dataloader is self.stated_arguments.get("train_dataloader"):
                self.data_fingerprint = fingerprint
        if dist is None:
            return loaders.unsplit(dataloader)
        shard = loaders.shard_for_training if dist == "dist" else loaders.shard_for_evaluation
        return shard(dataloader, rank, num_replicas, collectives.share)

    def set_sampler_epoch(self, dataloader: Any, cur_epoch_idx: int) -> None:
        loaders.set_epoch(dataloader, cur_epoch_idx)
        compare = functools.partial(consistency.compare, "the start of a pass over a dataloader")
        has_own_share = self._progress is not None and not self._progress.trainer.kwargs.get("use_dist_sampler", True)
        loaders.check_agreement(
            dataloader, lambda own: compare(own).differing, same_length=cur_epoch_idx >= 0 and not has_own_share
        )

    def barrier(self) -> None:
        muted = int(os.environ.get(FASTNLP_NO_SYNC, 0))
        job = Job.current() if self._has_setup else None
        if job and not (muted or job.supervisor.broken):
            job.accelerator.synchronize()  # as the cards' own barrier does
            Access.of(job).calls.wait_at("a barrier")

    def all_gather(self, obj: Any, group: Any = None) -> list[Any]:
        return list(super().all_gather(obj, group))

    def on_exception(self) -> None:
        error = sys.exc_info()[1]
        if self._runtime is not None and error is not None and not isinstance(error, entry.Interrupted):
            error_hints.explain(error, self._runtime.config)
            self._runtime.access.serve_after(error)
            batch = self._progress.trainer.global_forward_batches if self._progress else 0
            self._runtime.supervisor.raised_everywhere(error, f"{batch} {self._runtime.engine.global_steps}")


_PARALLEL_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
