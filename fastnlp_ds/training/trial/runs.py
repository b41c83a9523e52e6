"""One run of a trial: from a batch to its loss, on every rank alike, unseen by the engine, and leaving no trace."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.devices import malloc, randomness
from fastnlp_ds.distributed import consistency
from fastnlp_ds.distributed.failure import interception
from fastnlp_ds.hf import routers
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.loss import kinds, stated_weights, values
from fastnlp_ds.training.loss.record import Place, Record
from fastnlp_ds.training.loss.terms import Term, is_any_within_another, own_value, terms_of
from fastnlp_ds.training.rows import statistics
from fastnlp_ds.training.trial import fixed_draws
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.gradients import Outputs, Sketch
from fastnlp_ds.training.trial.layers import Layers
from fastnlp_ds.training.trial.sandbox import Findings, LossFound, NothingSaved, Sandbox, saving_nothing
from fastnlp_ds.training.trial.snapshot import Change, Snapshot
from fastnlp_ds.training.trial.state import may_be_read_later
from fastnlp_ds.training.trial.writes import KeepingWeights
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_SEED = (1,)
_END = "the end of a trial's run"
_MOST_ITEMS = 2**22  # of a container or an array that a trial puts back


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How much of the script a trial runs besides `train_step`. It takes more only where the loss depends on it."""

    batch_step: bool = False
    on_train_batch_begin: bool = False
    on_before_backward: bool = False


class Script(Protocol):
    """The user's code from some samples to their loss."""

    def collate(self, samples: list[Any]) -> Any:
        """The batch that the loader would make."""

    def in_order(self, shares: list[list[Any]]) -> list[Any]:
        """All ranks' samples, in the order of one process."""

    def deals_batches(self) -> bool:
        """Whether the replicas take turns at whole batches, and do not share out each one."""

    def narrowed(self, reach: Reach) -> Reach:
        """Without the parts of which the script has none."""

    def run(self, batch: Any, reach: Reach) -> torch.Tensor:
        """The batch's loss. It may raise `LossFound` instead."""

    def collating(self) -> list[Any]:
        """The functions whose state collating may change."""

    def callback_classes(self) -> list[type]:
        """Those of the Trainer's callbacks."""

    def owners(self, reach: Reach) -> list[Any]:
        """The objects and functions, besides the model, whose state a run may change."""


@dataclass
class Run:
    """What came of one."""

    batch: kinds.Batch
    found: Findings
    error: str | None = None
    is_stated: bool = False
    loss: float = 0.0
    terms: list[Term] = field(default_factory=list)
    sketches: list[Sketch] = field(default_factory=list)  # of each term's gradient
    places: dict[Place, bool] = field(default_factory=dict)
    widths: Any = None  # to which its batch is padded
    path: list[str] = field(default_factory=list)  # the layers that it has called
    called: set[nn.Module] = field(default_factory=set)  # all the modules
    state: list[Any] = field(default_factory=list)  # what the step has stored
    lasting: list[Any] = field(default_factory=list)  # those of its values that are no mere log
    written: list[Any] = field(default_factory=list)  # and those of them that it has written in place
    edited_weights: set[torch.Tensor] = field(default_factory=set)
    num_router_losses: int = 0
    random: randomness.RandomState = field(default_factory=dict)  # as it was left


class Trial:
    """Runs a script's batches. A batch that is run `whole` is the one with which later parts are compared."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.layers = Layers(runtime.model)
        self.is_coarse = runtime.precision.is_coarse(runtime.device)
        self.sandbox: Sandbox | None = None  # while a run lasts
        self._pool: statistics.Pool = _alone
        self.pools_routers = True  # unless the script computes their loss for each row by itself
        with randomness.reseeded(runtime.device, _SEED, but=()):
            self.first_random = randomness.capture(None)  # with which every run begins
        self.clear()

    def clear(self) -> None:
        """Let go of all that the runs so far have computed."""
        self.replay = statistics.Replay()
        outside = self._runtime.require_step().gradients.outside.candidates
        weights = {f"outside {list(tensor.shape)} {number}": tensor for number, tensor in enumerate(outside)}
        self.outputs = Outputs(dict(self._runtime.model.named_parameters()) | weights, self.is_coarse)
        self.record = Record({})
        self._whole_loss: torch.Tensor | None = None
        self._run = Run(kinds.Batch(0), Findings())

    def run_whole(self, script: Script, batch: TrialBatch, reach: Reach) -> Run:
        """Run a batch with which its parts will be compared, and again if it shows that a module is no layer."""
        while True:
            layers = self.layers.names
            self.clear()
            run = self.run(script, batch, reach, compares=True)
            if layers == self.layers.names:
                return run

    def run_part(self, script: Script, batch: TrialBatch, reach: Reach) -> Run:
        """Run a part of that batch."""
        self.replay.begin_part()
        self.outputs.begin_part()
        return self.run(script, batch, reach, compares=True)

    def run(
        self,
        script: Script,
        batch: TrialBatch,
        reach: Reach,
        *,
        compares: bool = False,
        after: TrialBatch | None = None,
        distortion: float = 1,
        keeps_dropout: bool = False,
        within: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Run:
        """Run a batch, perhaps `after` another. If the trial `compares` it, sketch its gradients. Collective."""
        modules = self.layers.modules
        layers = self.layers.names
        roots = [*modules, *users_hooks(modules), *script.owners(reach)]
        before = Snapshot([*roots, *script.collating()], most_items=_MOST_ITEMS)
        shapes = {shape_of(weight) for weight in self._runtime.model.parameters()}
        sandbox = Sandbox(shapes, distortion, keeps_dropout=keeps_dropout)
        run = self._run = Run(kinds.Batch(batch.num_samples), sandbox.found)
        weights = KeepingWeights()
        loss = None
        with before.undoing(), self._isolated(sandbox, compares=compares):
            fixed_draws.switch_off_dropout(() if keeps_dropout else modules)
            unchanged = Snapshot(roots, most_items=_MOST_ITEMS)
            sandbox.snapshots += [before, unchanged]
            try:
                with within():
                    for each in filter(None, (after, batch)):
                        loss = self._loss_of(script, each, reach, weights)
            except torch.OutOfMemoryError:
                raise
            except consistency.DifferentPlaces as error:
                if _END not in error.topics:
                    raise
                loss = None
            except Exception as error:
                run.error = f"{type(error).__name__}: {error}"
            run.edited_weights = weights.edited
            self._note_state(unchanged.changes(), weights.left_out, script.callback_classes())
            if loss is not None and not run.error and not run.found.calls_backward:
                is_needless = run.is_stated or run.found.calls_distributed or layers != self.layers.names
                self._note_loss(loss, sketches=compares and not is_needless)
        run.error = _error_of_any_rank(run.error)
        return run

    @contextmanager
    def _isolated(self, sandbox: Sandbox, *, compares: bool) -> Iterator[None]:
        runtime = self._runtime
        modules = self.layers.modules
        pooling = [*statistics.meeting_layers(runtime.model), *statistics.experts(runtime.model)]
        pooling = [layer for layer in pooling if self.pools_routers or not routers.is_routed(layer)]
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(_remove_new_hooks, modules, users_hooks(modules))
            for parameter in runtime.model.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
            stack.enter_context(randomness.preserved(runtime.device))
            if runtime.accelerator.on_cpu:
                stack.enter_context(malloc.returning_freed_memory())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(overrides.attribute(self, "sandbox", sandbox))
            stack.enter_context(overrides.attribute(runtime, "trial", self))
            stack.enter_context(runtime.zero.on_trial(set(self.layers.open_modules)))
            stack.enter_context(statistics.pooling(pooling, functools.partial(self._run_pool, compares), None))
            stack.enter_context(self.pooling(self.replay if compares else _alone))
            for module in modules:
                stack.enter_context(overrides.around_forward(module, self._run_module, module, compares))
            yield

    def _run_pool(self, compares: bool, layer: nn.Module, own: torch.Tensor) -> torch.Tensor:
        pooled = self._pool(layer, own)
        self._run.num_router_losses += routers.is_routed(layer)
        if not (compares and routers.is_routed(layer)):
            return pooled
        with torch._C.DisableTorchFunction():
            return self.outputs.cut(statistics.ROUTERS, pooled)

    def pooling(self, pool: statistics.Pool) -> AbstractContextManager[None]:
        """A block in which batch norms and routers get their statistics from `pool`."""
        return overrides.attribute(self, "_pool", pool)

    def _loss_of(self, script: Script, batch: TrialBatch, reach: Reach, weights: KeepingWeights) -> torch.Tensor:
        assert self.sandbox is not None
        device = self._runtime.device
        self.record = Record(self.layers.names)
        with randomness.reseeded(device, (0,), but=()):
            made = batch.make()
        with randomness.reseeded(device, _SEED, but=()):
            try:
                with self.sandbox, weights, interception.watching(self.sandbox.note_exchange):
                    return script.run(made, reach)
            except LossFound as found:
                return found.loss
            finally:
                self._run.random = randomness.capture(None)

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `train_step` for the run that is under way."""
        runtime = self._runtime
        run = self._run
        run.batch = kinds.Batch(run.batch.num_samples, kinds.labels_in(batch), kinds.has_causal(runtime.model))
        run.widths = kinds.widths_of(batch)
        with overrides.attribute(self.sandbox, "in_step", True):
            outputs = runtime.prepared(lambda given: self.record.watch(call, given))(batch)
        runtime.layers.end_pass()
        self.note_outputs(outputs)
        return outputs

    def note_outputs(self, outputs: Any) -> None:
        """Note what `train_step` has returned, or what a mapping or a callback has made of that."""
        assert self.sandbox is not None
        self._run.is_stated |= stated_weights.field_of(outputs, "loss_weight") is not None
        self.sandbox.on_use(tensors_in(outputs))

    def show_whole_loss(self, outputs: Any) -> None:
        """Put a stand-in with the whole batch's value in the loss's place, as callbacks get in a real pass."""
        loss = stated_weights.field_of(outputs, "loss")
        if not isinstance(loss, torch.Tensor) or self._runtime.group.replicas.size == 1:
            return
        if not self.outputs.is_part or self._whole_loss is None:
            with torch._C.DisableTorchFunction():
                self._whole_loss = loss.detach().clone()
        stated_weights.set_field(outputs, "loss", values.stand_in(loss, self._whole_loss))

    def _run_module(self, module: nn.Module, compares: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        sandbox = self.sandbox
        assert sandbox is not None
        layer = None if sandbox.in_layer else self.layers.names.get(module)
        is_whole = compares and not self.outputs.is_part
        if is_whole and not sandbox.in_layer:
            self.layers.note_call(module)
        self._run.called.add(module)
        with ExitStack() as stack:
            sandbox.modules.append(module)
            stack.callback(sandbox.modules.pop)
            if isinstance(module, SpreadLayer):
                stack.enter_context(overrides.attribute(sandbox, "is_trusting", True))
            if layer is not None:
                self._run.path.append(layer)
                stack.enter_context(overrides.attribute(sandbox, "in_layer", True))
                stack.enter_context(saving_nothing(sandbox.on_save))
            outputs = forward(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if is_whole and not sandbox.is_trusting:
                self.layers.note_outputs(module, tensors_in(outputs))
            if layer is not None and compares:
                return map_tensors(outputs, lambda tensor: self.outputs.cut(layer, tensor))
        return outputs

    def _note_state(self, changes: list[Change], edits_of_weights: list[torch.Tensor], readers: list[type]) -> None:
        assert self.sandbox is not None
        run = self._run
        run.state = [*(change.value for change in changes), *edits_of_weights]
        lasting = [change for change in changes if may_be_read_later(change, readers)]
        run.lasting = [change.value for change in lasting]
        run.written = [*(change.value for change in lasting if change.in_place), *edits_of_weights]
        self.sandbox.on_use(tensors_in(run.state))
        if run.batch.num_samples > 1 and not self.outputs.is_part:
            for change in changes:
                self.layers.note_change(change, run.batch.num_samples)
            self.layers.update()

    def _note_loss(self, loss: torch.Tensor, *, sketches: bool) -> None:
        run = self._run
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            run.error = "the loss is no scalar that needs a gradient"
            return
        terms = terms_of(loss)
        run.loss = float(own_value(loss, terms))
        run.places = self.record.places
        try:
            terms = [term for term in terms if not term.is_idle]
            if is_any_within_another(terms):
                run.found.mixing.setdefault("a term of the loss is a function of another", [])
            with self._runtime.precision.rounding():
                run.sketches = [self.outputs.sketch(term) for term in terms] if sketches else []
        except NothingSaved:
            run.found.mixing.setdefault("the loss reads a value from inside a layer", [])
        else:
            run.terms = [dataclasses.replace(term, node=None, ends=()) for term in terms]


def _error_of_any_rank(own: str | None) -> str | None:
    """A rank that has failed alone may find the others within their run, as at stage 3. That ends theirs too."""
    try:
        errors = consistency.compare(_END, own or "").differing
    except consistency.DifferentPlaces as error:  # they have had it too, in `Trial.run`, and are coming here
        own = own or str(error)
        errors = consistency.compare(_END, own).differing
    return next(filter(None, errors), own)


def _remove_new_hooks(modules: Iterable[nn.Module], known: list[Any]) -> None:
    """The attribute by which a step knows that it has added them is undone too."""
    for module in modules:
        added = [hook for hook in users_hooks([module]) if hook not in known]
        for table in (module._forward_pre_hooks, module._forward_hooks) if added else ():
            for key in [key for key, hook in table.items() if hook in added]:
                del table[key]


def _alone(_: nn.Module, own: torch.Tensor) -> torch.Tensor:
    return own[None]
