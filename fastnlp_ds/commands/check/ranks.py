"""The run as written: the script trains on its ranks, and rank 0 records what happens."""

import inspect
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
import wrapt
import xxhash
from fastNLP import Trainer

from fastnlp_ds.commands.check import record
from fastnlp_ds.commands.check.draws import FixedDraws
from fastnlp_ds.commands.check.outside import Outside
from fastnlp_ds.commands.check.record import (
    Backward,
    Batch,
    End,
    Evaluation,
    Record,
    Setup,
    Share,
    Start,
    StepEnd,
    Tensors,
)
from fastnlp_ds.commands.check.settings import Settings
from fastnlp_ds.config import resolve
from fastnlp_ds.data.sharding import loaders, position, samples
from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import launch
from fastnlp_ds.integration.builtin import adapters
from fastnlp_ds.integration.driver import DeepSpeedDriver
from fastnlp_ds.integration.run.feed import Feed
from fastnlp_ds.integration.run.script import TrainerScript
from fastnlp_ds.reporting.display import plain_results
from fastnlp_ds.tensors import moved, raw, tensors_in
from fastnlp_ds.training.full_tensors.sources import runtime_of

_MOST_OVERFLOWS = 32  # fp16's loss scale halves at each
_MOST_STEPS_TO_UPDATE = 64  # for a script that accumulates by itself
_MOST_OUTPUT_BYTES = 2**30
_MOST_STRAY_PASSES = 8
_UNSIZED = 2**40
_CPU_RANKS = 2


class Ranks:
    """Implements `Run` on each rank. Its methods are collective."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._record = Record(settings.record)
        self._counts: Counter[str] = Counter()
        self._digests: dict[str, int] = {}  # of the weights as they were last recorded
        self._with_gradient: set[str] = set()  # the names of the parameters that have had one
        self._updated: set[str] = set()  # and of those that an optimizer's step has changed
        self._evaluated: Counter[Any] = Counter()  # this rank's batches of each dataloader, in the latest evaluation
        self._output_bytes = 0
        self._is_in_step = False
        wrapt.wrap_function_wrapper(resolve, "_settle_batch", _without_accumulation)
        wrapt.wrap_function_wrapper(DeepSpeedDriver, "predict", self._predict)

    def plan(self, original: Callable[..., Any], device: Any, wanted: str) -> Any:
        """Ask the command for ranks, if the script leaves them to a launcher."""
        if str(device) in ("None", CPU) and not (Job.current() or launch.under_launcher()):
            kind = accelerator.detect() if wanted == "auto" else accelerator.Accelerator(wanted)
            self._settings.end_run("needs_ranks", str(kind.num_cards() or _CPU_RANKS))
        return original(device, wanted)

    def sharded_init(self, block: AbstractContextManager[None]) -> AbstractContextManager[None]:
        return block

    def construct(self, controller: Any, original: Callable[..., None], call: inspect.BoundArguments) -> None:
        driver = call.arguments.get("driver")
        is_ours = isinstance(driver, DeepSpeedDriver) or driver == "deepspeed"
        if isinstance(controller, Trainer) and not is_ours and call.kwargs.get("deepspeed_kwargs") is None:
            advice = "Add deepspeed_kwargs={'strategy': 'auto'}."
            self._settings.end_run("impossible", f"Its Trainer has no deepspeed_kwargs. {advice}")
        original(*call.args, **call.kwargs)
        if isinstance(controller, Trainer):
            if controller.driver.outside_ddp:
                why = "Its model is a DeepSpeed engine, which fastNLP's own driver cannot run. Pass the model itself."
                self._settings.end_run("impossible", why)
            self._write_setup(controller)

    def _write_setup(self, trainer: Any) -> None:
        driver = trainer.driver
        runtime = driver.runtime
        precision = resolve.precision_of(driver.config)
        is_clipped_by_callback = adapters.stated_max_norm(driver.stated_arguments.callbacks) is not None
        setup = Setup(
            description=f"{driver.strategy}, {runtime.mesh.size} rank(s) on {runtime.device.type}, {precision}",
            device=runtime.device,
            precision=precision,
            config=driver.config,
            max_norm=0.0 if is_clipped_by_callback else driver.config["gradient_clipping"],
            set_grad_to_none=bool(driver.set_grad_to_none),
            batches_per_epoch=collectives.maximum([loaders.length_of(trainer.dataloader) or _UNSIZED])[0],
        )
        self._append("setup", setup)

    def _append(self, name: str, value: Any) -> None:
        if launch.local_rank() == 0:
            self._record.write(f"{name}-{self._counts[name]}", value)
        self._counts[name] += 1

    def _predict(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        rows = original(*args, **kwargs)
        self._append("predictions", rows)
        return rows

    def begin(self, trainer: Any, num_eval_batches: int) -> None:
        self._trainer = trainer
        self._num_eval_batches = num_eval_batches
        self._runtime = runtime = trainer.driver.runtime
        self._step = runtime.require_step()
        self._means = trainer.driver.loss_means.new_reader()
        self._draws = FixedDraws(trainer, runtime.device)
        self._outside = Outside(trainer.driver.unwrap_model(), self._record_outside_gradient)
        self._engine_steps = runtime.engine.global_steps
        self._append("entry", Start(weights=self._changed_weights()))
        wrapt.wrap_function_wrapper(Feed, "__iter__", lambda original, _, a, k: self._recorded(original(*a, **k)))
        wrapt.wrap_function_wrapper(TrainerScript, "prepared", self._note_whole_batch)
        wrapt.wrap_function_wrapper(self._step, "backward", self._backward)
        for evaluator in record.evaluators_of(trainer):
            wrapt.wrap_function_wrapper(evaluator, "run", self._evaluate)
            wrapt.wrap_function_wrapper(evaluator, "evaluate_step", self._evaluate_batch)

    def _recorded(self, batches: Iterator[Any]) -> Iterator[Any]:
        """An epoch's batches. A step is all that happens until the loop asks for the next."""
        for batch in batches:
            self._begin_step(batch)
            yield batch
            self._end_step()
            steps = self._counts["steps"] - min(self._counts["overflows"], _MOST_OVERFLOWS)
            if steps >= self._settings.steps and (steps >= _MOST_STEPS_TO_UPDATE or not self._unstepped()):
                self.finish()

    def _unstepped(self) -> list[str]:
        """The Trainer's optimizers that have had a gradient, and have changed nothing yet."""
        found = []
        for number, optimizer in enumerate(self._trainer.driver.optimizers, 1):
            names = record.trained_in_model(self._trainer, [optimizer]).keys()
            if names & self._with_gradient and not names & self._updated:
                found.append(f"optimizer {number} ({type(optimizer).__name__})")
        with self._runtime.access.paused("the check's count of the updates"):
            return collectives.gather(found)[0]

    def _begin_step(self, batch: Any) -> None:
        micro_batch = self._step.batch
        own = micro_batch.of_rank or micro_batch
        with self._runtime.access.paused("the check's record of a batch"):
            is_counted = own.count > 0 and self._runtime.group.leads
            gathered = collectives.gather((own.samples(), samples.pickled([batch])) if is_counted else None)
        stored = [each for each in gathered if each]
        shares = [pickle.loads(own_samples) for own_samples, _ in stored if own_samples]
        if len(shares) < len(stored):
            why = "The samples of a batch cannot be pickled, or cannot be read again outside the loader's workers."
            self._settings.end_run("impossible", why)
        places = [(replica, at) for replica, share in enumerate(shares) for at in range(len(share))]
        if not isinstance(shares[0][0], samples.Row):
            numbered = [[(replica, at) for at in range(len(share))] for replica, share in enumerate(shares)]
            places = samples.in_order(position.bare(self._trainer.dataloader), numbered)
        outside = {name: p for name, p in self._outside.find_new().items() if runtime_of(p) is None}
        self._outside.parameters |= outside
        self._batch = Batch(
            epoch=self._trainer.cur_epoch_idx,
            samples=[shares[replica][at] for replica, at in places],
            shares=[
                Share(places=[row for row, place in enumerate(places) if place[0] == replica], batch=own_batch)
                for replica, (_, own_batch) in enumerate(stored)
            ],
            outside=_copies(outside),
        )
        if micro_batch.is_whole:
            self._take_as_whole(batch)
        self._batch_number = self._counts["entry"]
        self._append("entry", self._batch)
        self._is_in_step = True
        self._has_overflowed = False
        self._draws.begin_batch()

    def _note_whole_batch(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """A step that turns out to need all replicas' rows begins again, on a batch that rank 0 collates."""
        if not self._runtime.trial and launch.local_rank() == 0:
            self._take_as_whole(args[0])
            self._record.write(f"entry-{self._batch_number}", self._batch)
        return original(*args, **kwargs)

    def _take_as_whole(self, batch: Any) -> None:
        self._batch.shares = [Share(places=list(range(len(self._batch.samples))), batch=samples.pickled([batch]))]

    def _backward(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._counts["stray passes"] += not self._is_in_step
        if self._counts["stray passes"] > _MOST_STRAY_PASSES:
            why = "It trains on batches that are not the Trainer's. Have its loop read the dataloader that it is given."
            self._settings.end_run("impossible", why)
        gradients = {}
        is_finite = True
        with self._runtime.access.paused("the check's record of the gradients"), raw(), torch.no_grad():
            for name, parameter in record.trained_in_model(self._trainer).items():
                if (gradient := self._step.gradients.whole(parameter)) is not None:
                    is_finite &= bool(gradient.sum().isfinite())
                    if launch.local_rank() == 0:
                        gradients[name] = gradient.to(CPU)
        self._with_gradient.update(name for name, gradient in gradients.items() if gradient.any())
        self._has_overflowed |= not is_finite
        self._append("entry", Backward(gradients=gradients if is_finite else None))
        return result

    def _record_outside_gradient(self, name: str) -> None:
        if not self._runtime.trial:
            self._append(f"gradient of {name}", self._outside.parameters[name].grad)

    def _end_step(self) -> None:
        self._draws.end_batch()
        self._is_in_step = False
        weights = self._changed_weights()
        if self._runtime.engine.global_steps != self._engine_steps:
            self._updated.update(weights)
        self._engine_steps = self._runtime.engine.global_steps
        with self._runtime.access.paused(None):
            self._trainer.driver.loss_means.collect()
        outside = _copies(self._outside.parameters)
        self._append("entry", StepEnd(loss=self._means.take().get("loss"), weights=weights, outside=outside))
        self._counts.update(steps=1, overflows=self._has_overflowed)

    def _changed_weights(self) -> Tensors:
        """Whole, with all the digits that the engine has. Only rank 0 gets any."""
        changed = {}
        with self._runtime.access.paused("the check's record of the weights"), raw(), torch.no_grad():
            for name, tensor in record.weights_of(self._trainer).items():
                holder = runtime_of(tensor)
                whole = holder.layout(tensor).whole_weight() if holder else tensor.detach().clone()
                if launch.local_rank() == 0:
                    whole = whole.to(CPU).contiguous()
                    digest = xxhash.xxh3_64_intdigest(whole.view(-1).view(torch.uint8).numpy().data)
                    if digest != self._digests.get(name):
                        changed[name] = whole
                    self._digests[name] = digest
        return changed

    def finish(self) -> NoReturn:
        if self._is_in_step:  # a callback has stopped the run
            self._end_step()
        self._append("entry", End(unstepped=self._unstepped()))
        record.evaluate(self._trainer, self._num_eval_batches)
        collectives.barrier()
        self._settings.end_run("recorded")

    def _evaluate(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        self._counts["evaluations"] += 1
        self._evaluated.clear()
        with self._draws.evaluating():
            results = original(*args, **kwargs)
        num_batches = (*args, kwargs.get("num_eval_batch_per_dl", -1))[0]
        if num_batches != -1:
            with self._runtime.access.paused("the check's record of an evaluation"):
                num_batches = max(sum(collectives.gather(self._evaluated), Counter[Any]()).values(), default=1)
        self._append("entry", Evaluation(results=plain_results(results or {}), num_batches=num_batches))
        return results

    def _evaluate_batch(self, original: Any, evaluator: Any, args: Any, kwargs: Any) -> Any:
        """Count a batch of an evaluation, and keep its outputs while there is room."""
        name = record.name_of_outputs(self._counts["evaluations"], args[0])
        outputs = original(*args, **kwargs)
        if self._runtime.group.leads:
            self._evaluated[evaluator.cur_dataloader_name] += 1
            self._output_bytes += sum(tensor.nbytes for tensor in tensors_in(outputs))
            if name and self._output_bytes < _MOST_OUTPUT_BYTES and (stored := samples.pickled([moved(outputs, CPU)])):
                self._record.write(name, stored)
        return outputs


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to(CPU, copy=True) for name, tensor in tensors.items()}


def _without_accumulation(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Have a config take a step for each batch, once it is known to have no conflict as it is written."""
    config, run, replicas = args
    conflicts = original(config, run, replicas)
    config.update(gradient_accumulation_steps=1, train_batch_size=config["train_micro_batch_size_per_gpu"] * replicas)
    return conflicts
