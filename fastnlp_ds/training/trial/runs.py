"""One run of a trial: from a batch to its loss, on every rank alike, unseen by the engine, and leaving nothing behind."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import consistency
from fastnlp_ds.distributed.failure import interception
from fastnlp_ds.hf.trial import rounds_coarsely
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.loss import kinds, stated_weights
from fastnlp_ds.training.loss.record import Place, Record
from fastnlp_ds.training.loss.terms import Term, terms_of
from fastnlp_ds.training.rows import statistics
from fastnlp_ds.training.trial import fixed_draws
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.gradients import Outputs, Sketch
from fastnlp_ds.training.trial.sandbox import Findings, LossFound, Sandbox
from fastnlp_ds.training.trial.snapshot import Change, Snapshot
from fastnlp_ds.training.trial.writes import KeepingWeights
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_SEED = (1,)


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How much of the script a trial runs besides `train_step`. It takes more only where the loss depends on it."""

    batch_step: bool = False
    on_train_batch_begin: bool = False
    on_before_backward: bool = False
    collate: bool = False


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
    shapes: Any = None
    path: list[str] = field(default_factory=list)  # the layers that it has called
    called: set[nn.Module] = field(default_factory=set)  # all the modules
    state: list[Any] = field(default_factory=list)  # what the step has stored
    random: randomness.RandomState = field(default_factory=dict)  # as it was left


class Trial:
    """Runs a script's batches. It learns which modules are `layers`, of whose insides a loss shows nothing."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._names = {module: name for name, module in runtime.model.named_modules()}
        self._parents: dict[nn.Module, set[nn.Module]] = {}
        self._opened: set[nn.Module] = (
            set()
        )  # the modules that return a scalar or store anything, and those around them
        self.stateful: set[nn.Module] = set()  # those that store something of their rows, likewise
        self.layers: dict[nn.Module, str] = {}
        self.open_modules: list[nn.Module] = []  # the others, down to the layers
        self.is_coarse = rounds_coarsely([runtime.precision.dtype, runtime.precision.autocast], runtime.device)
        self.replay = statistics.Replay()
        self.outputs = Outputs({}, self.is_coarse)
        self.sandbox: Sandbox | None = None  # while a run lasts
        self.record = Record({})
        self._run = Run(kinds.Batch(0), Findings())
        self._in_layer = False
        self._has_moved = False  # whether the run has shown that a module is no layer
        self._pool: statistics.Pool = _alone
        with randomness.reseeded(runtime.device, _SEED, but=()):
            self.first_random = randomness.capture(None)
        self.begin()

    def begin(self) -> None:
        """Look at the model anew, and forget the last trial's whole batch."""
        model = self._runtime.model
        self._names = {module: name for name, module in model.named_modules()}
        self._parents = {module: set() for module in self._names}
        for module in self._names:
            for child in module.children():
                self._parents[child].add(module)
        self._find_layers()
        self.forget_whole()

    def forget_whole(self) -> None:
        """Take the next run for a whole batch, with which later ones are compared."""
        self.replay = statistics.Replay()
        self.outputs = Outputs(dict(self._runtime.model.named_parameters()), self.is_coarse)

    def _mark(self, module: nn.Module, marked: set[nn.Module]) -> None:
        if module not in marked:
            marked.add(module)
            for parent in self._parents.get(module, ()):
                self._mark(parent, marked)

    def _find_layers(self) -> None:
        self.layers = {}
        self.open_modules = []
        waiting = [self._runtime.model]
        while waiting:
            module = waiting.pop()
            is_open = module in self._opened or module is self._runtime.model
            is_list = type(module).forward is nn.Module.forward
            if isinstance(module, SpreadLayer) or not (is_open or is_list or next(module.parameters(), None) is None):
                self.layers[module] = self._names[module]
            else:
                self.open_modules.append(module)
            if module not in self.layers:
                waiting += module.children()

    def run_whole(self, script: Script, batch: TrialBatch, reach: Reach) -> Run:
        """Run a batch with which its parts will be compared. Collective."""
        while True:
            layers = self.layers
            self.forget_whole()
            run = self.run(script, batch, reach, compares=True)
            if layers == self.layers:
                return run

    def run_part(self, script: Script, batch: TrialBatch, reach: Reach) -> Run:
        """Run a part of that batch. Collective."""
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
        within: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Run:
        """Run a batch, perhaps `after` another, and sketch its terms' gradients if the trial `compares` it. Collective."""
        runtime = self._runtime
        roots = [*self._names, *users_hooks(self._names), *script.owners(dataclasses.replace(reach, collate=True))]
        snapshot = Snapshot(roots)
        with torch._C.DisableTorchFunction():
            shapes = {getattr(p, "ds_shape", p.shape) for p in runtime.model.parameters()}
        sandbox = Sandbox(snapshot, shapes, distortion)
        run = self._run = Run(kinds.Batch(batch.num_samples), sandbox.found)
        weights = KeepingWeights()
        with ExitStack() as stack:
            stack.enter_context(snapshot.undoing())
            stack.enter_context(self._isolated(sandbox, compares=compares))
            fixed_draws.switch_off_dropout(self._names)
            unchanged = Snapshot([*self._names, *users_hooks(self._names), *script.owners(reach)])
            sandbox.snapshots.append(unchanged)
            loss = None
            try:
                with within():
                    for each in filter(None, (after, batch)):
                        loss = self._loss_of(script, each, reach, weights)
            except (torch.OutOfMemoryError, consistency.DifferentPlaces):
                raise
            except Exception as error:
                run.error = f"{type(error).__name__}: {error}"
            self._note_state(unchanged, weights, learns=batch.num_samples > 1)
            if loss is not None and not run.error and not sandbox.found.calls_backward:
                self._note_loss(loss, compares=compares and not run.is_stated)
        errors = consistency.compare("the end of a trial's run", run.error or "").differing
        run.error = next(filter(None, errors), run.error)
        return run

    @contextmanager
    def _isolated(self, sandbox: Sandbox, *, compares: bool) -> Iterator[None]:
        runtime = self._runtime
        pooling = [*statistics.batch_norms(runtime.model), *statistics.experts(runtime.model)]
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(_remove_new_hooks, self._names, users_hooks(self._names))
            stack.enter_context(randomness.preserved(runtime.device))
            stack.enter_context(torch.enable_grad())
            for parameter in runtime.model.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(overrides.attribute(self, "sandbox", sandbox))
            stack.enter_context(runtime.zero.on_trial(set(self.open_modules)))
            stack.enter_context(statistics.pooling(pooling, lambda *given: self._pool(*given), None))
            stack.enter_context(self.pooling(self.replay if compares else _alone))
            for module in self._names:
                stack.enter_context(overrides.around_forward(module, self._run_module, module, compares))
            yield

    def pooling(self, pool: statistics.Pool) -> AbstractContextManager[None]:
        """A block in which batch norms and MoE layers get their statistics from `pool`."""
        return overrides.attribute(self, "_pool", pool)

    def _loss_of(self, script: Script, batch: TrialBatch, reach: Reach, weights: KeepingWeights) -> torch.Tensor:
        assert self.sandbox is not None
        device = self._runtime.device
        self.record = Record(self.layers)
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
        assert self.sandbox is not None
        runtime = self._runtime
        run = self._run
        run.batch = kinds.Batch(run.batch.num_samples, kinds.labels_in(batch), kinds.has_causal(runtime.model))
        run.shapes = kinds.widths_of(batch)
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

    def _run_module(self, module: nn.Module, compares: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        sandbox = self.sandbox
        assert sandbox is not None
        is_layer = module in self.layers and not self._in_layer
        if compares and not (self._in_layer or is_layer or self.outputs.is_part) and module not in self.open_modules:
            for parent in self._parents[module]:  # the step reaches into what was taken for a layer
                self._mark(parent, self._opened)
        with ExitStack() as stack:
            self._run.called.add(module)
            sandbox.modules.append(module)
            stack.callback(sandbox.modules.pop)
            if isinstance(module, SpreadLayer):
                stack.enter_context(overrides.attribute(sandbox, "is_trusting", True))
            if is_layer:
                self._run.path.append(self.layers[module])
                stack.enter_context(overrides.attribute(self, "_in_layer", True))
                stack.enter_context(_saving_nothing())
            outputs = forward(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            has_scalar = any(tensor.requires_grad and tensor.numel() == 1 for tensor in tensors_in(outputs))
            if has_scalar and compares and not self.outputs.is_part and not sandbox.is_trusting:
                self._mark(module, self._opened)
            if is_layer and compares:
                return map_tensors(outputs, lambda tensor: self.outputs.cut(self.layers[module], tensor))
        return outputs

    def _note_state(self, unchanged: Snapshot, weights: KeepingWeights, *, learns: bool) -> None:
        assert self.sandbox is not None
        changes = unchanged.changes()
        self._run.state = [*(change.value for change in changes), *weights.left_out]
        self.sandbox.on_use(tensors_in(self._run.state))
        self._has_moved = False
        if not self.outputs.is_part and learns:
            for change in changes:
                self._note_change(change)
            layers = self.layers
            self._find_layers()
            self._has_moved = layers != self.layers

    def _note_change(self, change: Change) -> None:
        if isinstance(change.root, nn.Module):
            modules = [change.root]
        else:  # a hook stands outside its module's forward
            hooked = [module for module in self._names if any(hook is change.root for hook in users_hooks([module]))]
            modules = [parent for module in hooked for parent in self._parents[module]]
        stored = [tensor for tensor in tensors_in(change.value) if tensor.is_floating_point()]
        has_rows = any(
            change.in_place or t.requires_grad or t.shape[:1] == (self._run.batch.num_samples,) for t in stored
        )
        for module in modules:
            self._mark(module, self._opened)
            if has_rows:
                self._mark(module, self.stateful)

    def _note_loss(self, loss: torch.Tensor, *, compares: bool) -> None:
        run = self._run
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            run.error = "the loss is no scalar that needs a gradient"
            return
        run.loss = float(loss.detach())
        run.places = self.record.places
        terms = [term for term in terms_of(loss) if not term.is_idle]
        if compares and not (self._has_moved or run.found.calls_distributed):
            try:
                with self._runtime.precision.rounding():
                    run.sketches = [self.outputs.sketch(term) for term in terms]
            except _NothingSaved:
                run.found.mixing.setdefault("the loss reads a value from inside a layer", [])
        run.terms = [dataclasses.replace(term, node=None, ends=()) for term in terms]


def _remove_new_hooks(modules: Iterable[nn.Module], known: list[Any]) -> None:
    """The attribute by which a step knows that it has added them is undone too."""
    for module in modules:
        added = [hook for hook in users_hooks([module]) if hook not in known]
        for table in (module._forward_pre_hooks, module._forward_hooks) if added else ():
            for key in [key for key, hook in table.items() if hook in added]:
                del table[key]


def _alone(_: nn.Module, own: torch.Tensor) -> torch.Tensor:
    return own[None]


class _NothingSaved(RuntimeError):
    """Backward has entered a layer."""


def _saving_nothing() -> AbstractContextManager[None]:
    """A block whose graph keeps no tensor, so that it takes the memory of an evaluation."""

    def unpack(_: None) -> torch.Tensor:
        raise _NothingSaved

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, unpack)
