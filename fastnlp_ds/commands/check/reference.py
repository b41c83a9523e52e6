"""The reference: the script on fastNLP's own driver, in one process, following the record step by step.

After each comparison it takes the ranks' values over. So each gradient comes from the same weights, and each update
from the same gradients, and rounding cannot grow from step to step, as it does under Adam.
"""

import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
import wrapt
from fastNLP import Trainer

from fastnlp_ds import overrides
from fastnlp_ds.commands.check import record, verdict
from fastnlp_ds.commands.check.batches import BigBatches
from fastnlp_ds.commands.check.draws import FixedDraws
from fastnlp_ds.commands.check.gaps import Gaps
from fastnlp_ds.commands.check.outside import Outside
from fastnlp_ds.commands.check.plain_driver import PlainDriver
from fastnlp_ds.commands.check.record import Backward, Batch, End, Evaluation, Record, Setup, Start, StepEnd, Tensors
from fastnlp_ds.commands.check.settings import Settings
from fastnlp_ds.data.sharding import position, samples
from fastnlp_ds.devices.accelerator import CPU, Accelerator
from fastnlp_ds.distributed.launch.placement import Placement
from fastnlp_ds.hf import quantized
from fastnlp_ds.reporting.display import plain_results
from fastnlp_ds.tensors import moved, nodes_behind

Entry = TypeVar("Entry")
_ACTIONS = {
    Batch: "took a batch",
    Backward: "went backward",
    StepEnd: "ended a step",
    Evaluation: "evaluated",
    End: "ended the run",
}


class Reference:
    """Implements `Run`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._record = Record(settings.record)
        self._setups = self._record.read_all("setup")  # one for each Trainer
        self._setup: Setup = self._record.read("setup-0")
        self._predictions = self._record.read_all("predictions")
        self._entries = self._record.read_all("entry")
        self._next = next(self._entries)
        self._batches = BigBatches()
        self._gaps = Gaps()
        self._weights: Tensors = {}  # the ranks', as the step began
        self._outside_weights: Tensors = {}  # and those outside the model
        self._outside_gradients: dict[str, Iterator[torch.Tensor]] = {}  # the ranks', at each of their steps
        self._num_evaluations = 0
        self._losses: list[tuple[bool, float]] = []  # of this step, each with whether the Trainer has announced it
        self._is_in_step = False
        self._is_in_backward = False
        self._is_announced = False
        self._accelerator = Accelerator(self._setup.device.type)
        if not self._accelerator.on_cpu:
            getattr(torch, self._accelerator.kind).set_device(self._setup.device)

    def _join(self) -> None:
        """Be a group of one rank, for a script that calls torch.distributed."""
        if not dist.is_initialized():
            dist.init_process_group(self._accelerator.backend, store=dist.HashStore(), rank=0, world_size=1)

    def plan(self, original: Callable[..., Any], device: Any, wanted: str) -> Any:
        """One device, for a DeepSpeedDriver that the script builds. `construct` then makes it a plain one."""
        return Placement(accelerator=self._accelerator, devices=[self._setup.device]), 1

    def sharded_init(self, block: AbstractContextManager[None]) -> AbstractContextManager[None]:
        self._join()
        return nullcontext()

    def construct(self, controller: Any, original: Callable[..., None], call: inspect.BoundArguments) -> None:
        self._join()
        given = call.arguments
        given.get("kwargs", {}).pop("deepspeed_kwargs", None)
        given["fp16"] = False
        if isinstance(controller, Trainer):
            self._setup = next(self._setups)
            given["accumulation_steps"] = 1
        driver = given.get("driver")
        if not isinstance(driver, PlainDriver):
            options = {"model_wo_auto_param_call": given.get("model_wo_auto_param_call", False)}
            given["driver"] = PlainDriver(given["model"], self._setup, self._predictions, **options)
            if hasattr(driver, "follow_trainer"):  # the script goes on using its own object
                driver.__class__ = PlainDriver
                driver.__dict__ = vars(given["driver"])
        original(*call.args, **call.kwargs)
        if isinstance(controller, Trainer):
            controller.optimizers = controller.optimizers or controller.driver.optimizers[0]
            controller.dataloader = _Resized(controller.dataloader, self._setup.batches_per_epoch)

    def begin(self, trainer: Any, num_eval_batches: int) -> None:
        self._trainer = trainer
        self._num_eval_batches = num_eval_batches
        self._outside = Outside(trainer.driver.unwrap_model(), self._compare_outside_gradient)
        self._draws = FixedDraws(trainer, self._setup.device)
        self._take_over(self._take(Start).weights)
        self._gaps.note_precision(self._setup.precision)
        for dtype in quantized.compute_dtypes(trainer.driver.unwrap_model()) - {torch.float32}:
            self._gaps.note_precision("bf16" if dtype is torch.bfloat16 else "fp16")
        if self._accelerator.rounds_fp32_products():
            self._gaps.note_precision("tf32")
        loop = trainer.train_batch_loop
        run = loop.run
        loop.run = lambda trainer, loader: run(trainer, _Replayed(loader, self._epoch))
        wrapt.wrap_function_wrapper(torch.autograd, "backward", self._backward)
        wrapt.wrap_function_wrapper(trainer.driver, "backward", self._note_loss)
        wrapt.wrap_function_wrapper(trainer, "on_before_backward", self._announce)
        wrapt.wrap_function_wrapper(torch.autocast, "__enter__", self._note_autocast)
        for number, evaluator in enumerate(record.evaluators_of(trainer)):
            wrapt.wrap_function_wrapper(evaluator, "run", functools.partial(self._evaluate, number))
            wrapt.wrap_function_wrapper(evaluator, "evaluate_step", self._evaluate_batch)

    def _take(self, kind: type[Entry]) -> Entry:
        """The next entry. The check has failed if the ranks did something else at this point."""
        entry = self._next
        if not isinstance(entry, kind):
            self._gaps.parting = f"the ranks {_ACTIONS[type(entry)]} where one process {_ACTIONS[kind]}"
            self._end()
        self._next = next(self._entries, None)
        if isinstance(self._next, Batch) and self._next.epoch:
            self._trainer.n_epochs = max(self._trainer.n_epochs, self._next.epoch + 1)  # a guess, for a stream
        return entry

    def _epoch(self, loader: Any) -> Iterator[tuple[Any, Any]]:
        """The batches that the ranks had in this epoch, each with its indices."""
        while isinstance(self._next, Batch) and self._next.epoch <= self._trainer.cur_epoch_idx:
            recorded = self._take(Batch)
            self._find_outside(recorded.outside)
            try:
                batch = self._batches.collate(loader, recorded)
            except samples.CannotJoin as error:
                why = f"The ranks' batches come ready, and do not make one: {error}. Let the DataLoader make them."
                self._settings.end_run("impossible", why)
            self._is_in_step = True
            self._draws.begin_batch()
            yield batch
            self._end_step()
        if isinstance(self._next, End):
            self.finish()

    def _find_outside(self, theirs: Tensors) -> None:
        """Follow the new parameters outside the model. One with a row for each of a rank's samples has no match."""
        for name, own in self._outside.find_new().items():
            if name in theirs and theirs[name].shape == own.shape:
                self._outside.parameters[name] = own
                self._outside_gradients[name] = self._record.read_all(f"gradient of {name}")
                self._outside_weights[name] = theirs[name]
                own.detach().copy_(theirs[name])

    def _compare_outside_gradient(self, name: str) -> None:
        parameter = self._outside.parameters[name]
        theirs = next(self._outside_gradients[name], None)
        if theirs is not None and parameter.grad is not None:
            self._gaps.add_outside_gradient(name, theirs.to_dense(), parameter.grad.to_dense())
            parameter.grad = theirs.to(parameter.grad, copy=True)

    def _note_autocast(self, original: Any, block: Any, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if torch.is_autocast_enabled(kind := self._accelerator.kind):
            self._gaps.note_precision("bf16" if torch.get_autocast_dtype(kind) is torch.bfloat16 else "fp16")
        return result

    def _announce(self, original: Any, _: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._is_announced = True

    def _note_loss(self, original: Any, _: Any, args: Any, kwargs: Any) -> None:
        self._losses.append((self._is_announced, float(args[0].detach())))
        self._is_announced = False
        original(*args, **kwargs)

    def _backward(self, original: Any, _: Any, args: Any, kwargs: Any) -> None:
        roots = [args[0]] if isinstance(args[0], torch.Tensor) else args[0]
        if self._is_in_backward or not self._reaches_model(roots):  # a recomputed block makes a pass of its own
            original(*args, **kwargs)
            return
        with overrides.attribute(self, "_is_in_backward", True):
            original(*args, **kwargs)
        theirs = self._take(Backward).gradients
        parameters = record.trained_in_model(self._trainer)
        own = {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None}
        self._gaps.add_gradients(theirs, own)
        for name, gradient in own.items():
            parameters[name].grad = gradient
            if theirs is None:
                gradient.fill_(torch.nan)
            elif name in theirs:
                gradient.copy_(theirs[name])

    def _reaches_model(self, roots: list[torch.Tensor]) -> bool:
        """Whether a pass is the model's. One that reaches nothing at all is, as on a batch without labels."""
        leaves = [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
        reached = {leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}
        return not reached or not reached.isdisjoint(self._trainer.model.parameters())

    def _end_step(self) -> None:
        self._draws.end_batch()
        self._is_in_step = False
        end = self._take(StepEnd)
        losses = [loss for is_announced, loss in self._losses if is_announced] or [loss for _, loss in self._losses]
        self._losses = []
        own = record.weights_of(self._trainer)
        stepped = record.trained_in_model(self._trainer).keys()
        kinds = {type(optimizer).__name__ for optimizer in self._trainer.driver.optimizers}
        self._gaps.add_update(self._weights, self._weights | end.weights, own, stepped, kinds)
        self._gaps.add_update(self._outside_weights, end.outside, self._outside.parameters, (), set())
        self._outside_weights = end.outside
        for name, parameter in self._outside.parameters.items():
            parameter.detach().copy_(end.outside[name])
        self._gaps.end_step(end.loss, sum(losses) if losses else None)
        self._take_over(end.weights)

    def _take_over(self, changed: Tensors) -> None:
        self._weights |= changed
        own = record.weights_of(self._trainer)
        for name in own.keys() | self._weights.keys():
            if name not in own or name not in self._weights or own[name].shape != self._weights[name].shape:
                self._gaps.parting = f"{name} is missing from one run, or has another shape"
                self._end()
            own[name].detach().copy_(self._weights[name])

    def finish(self) -> NoReturn:
        if self._is_in_step:
            self._end_step()
        self._gaps.unstepped = self._take(End).unstepped
        record.evaluate(self._trainer, self._num_eval_batches)
        self._end()

    def _evaluate(self, number: int, original: Any, *_: Any) -> Any:
        theirs = self._take(Evaluation)
        self._num_evaluations += 1
        with self._draws.evaluating():
            own = original(theirs.num_batches)
        self._gaps.add_results(theirs.results, plain_results(own or {}), prefix=f"eval{number + 1}/" if number else "")
        return own

    def _evaluate_batch(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Compare a batch's outputs. The metrics get the ranks', since a rounding can turn a prediction."""
        batch = args[0]
        name = record.name_of_outputs(self._num_evaluations, batch)
        stored = self._record.read(name) if name else None
        own = original(*args, **kwargs)
        if stored is None or not isinstance(own, dict):
            self._gaps.has_own_outputs = True
            return own
        (theirs,) = pickle.loads(stored)
        self._gaps.add_outputs(theirs, moved(own, CPU))
        passed_on = {key for key, value in own.items() if isinstance(batch, dict) and batch.get(key) is value}
        return own | {key: moved(theirs[key], self._setup.device) for key in theirs.keys() - passed_on}

    def _end(self) -> NoReturn:
        draws = [f"torch's {name}" for name in sorted(self._draws.used)]
        if self._batches.are_random:
            draws.append("its dataset or its collate function")
        has_passed, text = verdict.report(self._gaps, self._setup.description, draws)
        self._settings.end_run("passed" if has_passed else "failed", text)


class _Resized(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A dataloader with the length that it has at the ranks' batch size, by which schedules are planned."""

    def __init__(self, loader: Any, length: int) -> None:
        super().__init__(loader)
        self._self_length = length

    def __len__(self) -> int:
        return self._self_length

    def __iter__(self) -> Iterator[Any]:
        yield from self.__wrapped__


class _Replayed:
    """Stands in for a dataloader in the Trainer's loop. `epoch` gives the batches, and is given the script's loader."""

    def __init__(self, loader: Any, epoch: Callable[[Any], Iterator[tuple[Any, Any]]]) -> None:
        self._loader = loader
        self._epoch = epoch
        self._indices = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = position.bare(self._loader)
        for batch, indices in self._epoch(loader.__wrapped__ if isinstance(loader, _Resized) else loader):
            self._indices = indices
            yield batch

    def get_batch_indices(self) -> Any:
        """Those of the latest batch, if the script's loader tells them."""
        return self._indices
