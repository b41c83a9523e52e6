"""One training step, from top to bottom: `forward` and `backward` for each micro-batch, and then `run`.

`integration/trainer.py` says when the Trainer calls each, and `zero/engine.py` what DeepSpeed then does.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.tensors import raw
from fastnlp_ds.training.draws import Draws
from fastnlp_ds.training.forward_pass import forward_pass
from fastnlp_ds.training.full_tensors.sources import Kind
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING
from fastnlp_ds.training.gradients import Gradients, Parameters
from fastnlp_ds.training.loss import factors, stated_weights
from fastnlp_ds.training.loss.exact import ExactLoss
from fastnlp_ds.training.loss.factors import Weighing
from fastnlp_ds.training.loss.micro_batch import MicroBatch, zeroed_if_weightless
from fastnlp_ds.training.loss.terms import terms_of
from fastnlp_ds.training.loss.weights import Weight, is_one
from fastnlp_ds.training.padding.redoing import Redoing
from fastnlp_ds.training.step_checks import StepChecks, refuse_differences, settings_of
from fastnlp_ds.training.trial.sandbox import LossFound
from fastnlp_ds.training.unrounded import plain
from fastnlp_ds.zero.forward import Call
from fastnlp_ds.zero.optimizer import replicated, whole_states
from fastnlp_ds.zero.optimizer.inner_optimizer import KeptGradients, Steps, Update
from fastnlp_ds.zero.optimizer.state_view import showing_own_state

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_AFTER_STEP = ("on_after_optimizers_step", "on_before_zero_grad")


class Step:
    """Accumulates the gradients of micro-batches, each by its weight, and then updates the weights."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._access = runtime.access
        self._checks = StepChecks(runtime.model)
        self.gradients = Gradients(runtime.zero, runtime.layers, runtime.job)
        self.batch = MicroBatch()
        self.draws = Draws(runtime.device, runtime.group.replicas.rank)
        self.loss: ExactLoss | None = None  # while a Trainer's loop runs, unless a step is a single batch
        self.redoing = Redoing(runtime, self)
        self.updating = False  # it stays True if an update is interrupted
        self.left_out: set[torch.Tensor] = set()  # in no optimizer, so that in PyTorch gradients have piled up on them
        self.is_fed = False  # whether a Trainer says where each micro-batch begins
        self._trainer_state: Any = None
        self._max_norm = 0.0
        self._set_grad_to_none = False
        self.latest: tuple[torch.Tensor, Weight | None] | None = None  # the last backward pass's loss, and its result
        self._attach()

    def _attach(self) -> None:
        zero = self._zero = self._runtime.zero
        assert zero.optimizers is not None and zero.reducer is not None
        self.optimizer = zero.optimizers
        self._reducer = zero.reducer
        self._trained = list(zero.sharding.pieces)
        zero.engine.step = self.run  # or a script that steps the engine itself would go unclipped

    @contextmanager
    def changing_engines(self) -> Iterator[None]:
        """Carry the accumulated gradients over a block in which the runtime gets a new engine. Collective."""
        self.gradients.set_aside()
        reached = self._reducer.reached
        whole_states.store_edits(self._zero)
        with showing_own_state(self.optimizer):
            yield
        self._attach()
        self.gradients.attach(self._zero, reached=reached)

    def configure(self, *, max_norm: float, set_grad_to_none: bool | None) -> None:
        """Take a config's `gradient_clipping`, and fastNLP's `set_grad_to_none` unless it is None."""
        self._max_norm = max_norm
        if set_grad_to_none is not None:
            self._set_grad_to_none = set_grad_to_none

    def count_batches_by(self, trainer_state: Any) -> None:
        """Follow a Trainer's count of batches. It is not given the Trainer, which the model must not keep alive."""
        self._trainer_state = trainer_state

    def batch_number(self) -> int:
        """How many batches the Trainer has finished, if there is one."""
        return 0 if self._trainer_state is None else self._trainer_state.global_forward_batches

    @property
    def pending(self) -> bool:
        """Whether gradients are waiting for a step."""
        return self.gradients.pending

    # Each micro-batch

    def begin_batch(self, batch: MicroBatch | None) -> None:
        """Weigh the next backward passes as this micro-batch. With None, each forward pass begins one that weighs 1."""
        self.batch = batch or MicroBatch()
        self.is_fed = batch is not None
        self.search_outside(batch)
        if self.loss:
            self.loss.begin_batch(self.batch)
        if not self.pending:
            self.gradients.weights.reset()

    def search_outside(self, batch: MicroBatch | None) -> None:
        """Look for what the script trains outside the model, if that is due before this batch. None ends an epoch."""
        if batch is None:
            self.gradients.outside.search_if_due(None, 0)
        elif self.loss or self._zero.scales_loss or self._runtime.mesh.size > 1:
            self.gradients.outside.search_if_due(self.batch_number() + 1, batch.size)

    def forward(self, call: Call, batch: Any, *, of_model_itself: bool) -> Any:
        """Run `train_step`, and take the micro-batch's weight from its outputs, unless it has had a backward pass."""
        runtime = self._runtime
        with self.unwatched(), self.redoing.in_train_step():
            outputs = forward_pass(runtime, functools.partial(self._train_step, call), batch, call)
            if self.loss:
                self.loss.end_forward()
        if not self.is_fed:
            self.begin_batch(None)
        if not self.batch.counted:
            weight = stated_weights.stated_weight(outputs)
            if weight is None and of_model_itself and not self.is_fed:
                weight = stated_weights.transformers_weight(runtime.model, batch, outputs)
            self.batch.state_weight(weight)
        return outputs

    def _train_step(self, call: Call, batch: Any) -> Any:
        if collectives.alone():
            return call(batch)
        if self.loss:
            return self.loss.forward(call, batch)
        with self.draws.apart() if self._runtime.group.replicas.size > 1 else nullcontext():
            return call(batch)

    def unwatched(self) -> AbstractContextManager[None]:
        """A block of the driver's, within code of the script's whose loss is being recorded."""
        return self.loss.passes.unwatched() if self.loss else nullcontext()

    def note_outputs(self, outputs: Any) -> None:
        """Take that weight from the outputs that a Trainer is about to backpropagate, as a mapping may change it."""
        if not self.batch.counted:
            self.batch.state_weight(stated_weights.stated_weight(outputs))

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False) -> Weight | None:
        """Add a loss's gradients, by its micro-batch's weight, to those since the last step.

        Returns this rank's part of the round's loss, if the ranks have weighed its terms.
        """
        runtime = self._runtime
        if runtime.trial:
            raise LossFound(loss)
        self.redoing.before_backward()
        batch = self.batch
        outside = self.gradients.outside
        with self._access.paused("a backward pass", [Kind.GRADIENT]), self.unwatched(), ExitStack() as stack:
            self._reducer.check()
            self.gradients.clipped_norm = None
            loss = plain(torch.as_tensor(loss)).float()  # a batch without labels may give a plain 0
            weighing = self.loss.weigh(loss) if self.loss else None
            has_exchanges = self.loss is not None and self.loss.passes.exchanges.are_waiting()
            if self._reducer.during_backward or runtime.layers or runtime.group.size > 1 or has_exchanges:
                stack.enter_context(runtime.supervisor.exchanging("a backward pass"))
            self.gradients.take_up_stepped()
            self.left_out.update(parameter for parameter in self._zero.unstepped if parameter.requires_grad)

            if self.loss:
                loss = self.loss.passes.tied_to_pools(loss, may_differ=weighing is None or weighing.may_differ)
                stack.enter_context(self.loss.passes.backward())
                stack.enter_context(self._reducer.holding_while(self.loss.passes.exchanges.are_waiting))
            if weighing:
                weight: Weight = batch.count
                factor = self._weigh_round(weighing, stack)
            else:
                weight = 1.0 if has_exchanges and batch.count else batch.weight  # then its terms are zeroed instead
                factor = self._weigh_own(loss, stack, together=has_exchanges)
            reached_before = set() if batch.count else set(self._reducer.reached)
            zeroed = self._zeroed_if_weightless(weight)
            with zeroed, runtime.precision.rounding(), outside.collecting(), runtime.cutter.backward():
                self._zero.backward(loss if is_one(factor) else loss * factor, retain_graph=retain_graph)
            if not batch.count:  # it only repeats another rank's, and one process would not have run it
                self._reducer.set_reached(reached_before)
            if outside.is_in_use or (weighing and weighing.may_differ):
                self.gradients.weights.settle()
                outside.publish(loss, self._zero.gradient_scale)
            self.latest = loss.detach(), weighing.shown if weighing else None
        return self.latest[1]

    @contextmanager
    def _zeroed_if_weightless(self, weight: Weight) -> Iterator[None]:
        """Surround the pass alone. The gradients that have accumulated may be set aside for its length."""
        hooked = self.gradients.outside.candidates
        if not isinstance(weight, torch.Tensor) and weight == 0:
            hooked = [*self._trained, *hooked]
        with (
            self._reducer.zeroing_unless(weight != 0) if isinstance(weight, torch.Tensor) else nullcontext(),
            zeroed_if_weightless(weight, hooked, self._runtime.layers),
        ):
            yield

    def _weigh_round(self, weighing: Weighing, stack: ExitStack) -> Weight:
        """Give each term its factor, and return the round's, which is the same on all ranks."""
        assert self.loss is not None
        batch = self.batch
        counts = batch.count_once()
        if counts or batch.agreed is None:
            batch.agreed = self.loss.round_weights.next(weighing, is_first=not self.pending)
        stack.enter_context(factors.applied(weighing.factors))
        return self.gradients.weights.agreed_factor(batch.agreed, counts=counts)

    def _weigh_own(self, loss: torch.Tensor, stack: ExitStack, *, together: bool) -> Weight:
        """The factor of a micro-batch that weighs what it has stated, or else its samples."""
        weight = self.batch.weight
        if together and self.batch.count:  # its rows are in the statistics, so they have a gradient without any label
            is_weighty = (weight > 0).float() if isinstance(weight, torch.Tensor) else float(weight > 0)
            stack.enter_context(factors.applied([(term, is_weighty) for term in terms_of(loss)]))
        return self.gradients.weights.factor(weight, counts=self.batch.count_once(), together=together)

    # Once for each accumulation

    def clip(self, limit: float, parameters: Parameters, *, by_norm: bool) -> None:
        """Clip in a callback's turn, ahead of `run`. Collective."""
        with self._access.paused("the clipping of gradients", [Kind.GRADIENT]):
            if self.gradients.have_piled_up:
                self.gradients.take_up_stepped()
            if self.pending and by_norm:
                self.gradients.clip_norm(limit, parameters)
            elif self.pending:
                self.gradients.clip_value(limit, parameters)

    def run(self, lr_kwargs: Any = None) -> None:
        """Step all the optimizers, if there are gradients, and clear those. Collective."""
        self._run({optimizer: optimizer.step for optimizer in self.optimizer}, lr_kwargs, piles_up=False)

    def run_own(self, steps: Steps) -> None:
        """Take steps that the script calls itself. As in PyTorch, the gradients stay until `zero_grad`. Collective."""
        if collectives.alone() and self._runtime.mesh.size > 1:
            raise consistency.not_on_every_rank("optimizer.step()", "the others are not")
        self._run(steps, None, piles_up=True)

    def _run(self, steps: Steps, lr_kwargs: Any, *, piles_up: bool) -> None:
        if self._runtime.trial:
            return
        self.redoing.settle("the last check for a read of padding")
        access = self._access
        may_be_read = piles_up or access.in_user_code or any(map(access.is_watched, _AFTER_STEP))
        if piles_up or access.in_user_code or access.is_watched("on_before_optimizers_step"):
            self.gradients.clipped_norm = None  # the user's code may have changed them since
        with access.paused("an optimizer step", EVERYTHING), self.unwatched(), raw():
            if self.gradients.have_piled_up:
                self.gradients.take_up_stepped()
            if self.pending:
                kept: KeptGradients | None = {} if may_be_read else None
                with self._zero.without_unstepped():
                    active = self._agree()
                    applied = self._update(steps, active, kept, lr_kwargs)
                self._clear(active, kept, piles_up=piles_up and applied)
                if not self._zero.scales_loss:
                    self._checks.count_skips(self._zero.engine.global_steps, applied=applied)
            access.wholes.forget_draws()

    def settle(self) -> bool:
        """Weigh, average and clip the gradients ahead of a step, and return whether they are finite. Collective."""
        self.redoing.settle("the last check for a read of padding")
        with self._access.paused("the end of a closure", [Kind.GRADIENT]), self.unwatched(), raw():
            self.gradients.clipped_norm = None
            return not self.pending or math.isfinite(self._finish_gradients())

    def _agree(self) -> set[nn.Parameter]:
        """Check that all ranks take the same step, follow any edits, and return the parameters that have a gradient."""
        state = self._zero.state
        reducer = self._reducer
        reducer.check()  # the other ranks may still be inside the pass that failed here
        self._runtime.supervisor.check()
        self._checks.refuse_untrained(self.optimizer.by_parameter(), self._zero.sharding.pieces)

        counts = [reducer.arrivals[parameter] for parameter in self._trained]
        most = max(counts)
        is_even = 0 < min(counts) == most and len(reducer.reached) >= len(counts)
        edited = set(state.edited())
        own = self.batch_number(), settings_of(self.optimizer)
        flags = bool(edited), not is_even, whole_states.has_edits(self._zero), self.gradients.clipped_norm is None
        differing, maxima = consistency.compare("an optimizer step", own, *flags)
        any_edited, any_uneven, any_new_state, any_lacks_norm = maxima
        if any_lacks_norm:
            self.gradients.clipped_norm = None
        if differing:
            refuse_differences(*zip(*differing, strict=True))
        for table in self.gradients.tables:
            table.check_use(edited=table.parameter in edited)
        if any_edited:
            state.check_edits()
            state.follow_edits()
        if any_new_state:
            whole_states.store_edits(self._zero)
        if not any_uneven:
            return set(self._trained)

        has_gradient = [p in reducer.reached or p in self.gradients.present for p in self._trained]
        found = collectives.maximum([*has_gradient, *(count < most for count in counts)])
        reducer.expect_late(set(compress(self._trained, found[len(counts) :])))
        active = set(compress(self._trained, found))
        self._checks.warn_of_frozen({p for p in active if not (p.requires_grad or p in reducer.reached)})
        return active

    def _finish_gradients(self) -> float:
        """Weigh, average and clip them, and return their norm. To read that is a step's one wait for the card."""
        gradients = self.gradients
        if self._max_norm:
            gradients.clip_norm(self._max_norm)
        return gradients.norm() if gradients.clipped_norm is None else gradients.clipped_norm

    def _update(self, steps: Steps, active: set[nn.Parameter], kept: KeptGradients | None, lr_kwargs: Any) -> bool:
        """Step the optimizers: whole, in the engine, and on the rows of tables. Returns False after an overflow."""
        zero = self._zero
        assert zero.inner is not None
        whole = [optimizer for optimizer in zero.inner.replicated if optimizer in steps]
        norm = self._finish_gradients()
        should_skip = self.gradients.weights.should_skip_step
        held = self.optimizer.by_parameter() if self.gradients.tables else {}
        tables = [table for table in self.gradients.tables if held[table.parameter] in steps]
        settings = {table: table.settings() for table in tables}  # before a schedule moves on
        self.updating = True
        with self._runtime.views.updating(zero):
            for optimizer in whole:
                if math.isfinite(norm) and not should_skip():
                    replicated.step(zero, optimizer, steps[optimizer], active)
            self.gradients.unscale()
            update = Update(
                steps={optimizer: call for optimizer, call in steps.items() if optimizer not in whole},
                active=active,
                norm=norm,
                should_skip=should_skip,
                advances_schedule=not steps or next(iter(self.optimizer)) in steps,
                kept=kept,
            )
            applied = zero.update(update, lr_kwargs)
        for table in self.gradients.tables:
            if applied and table in settings and table.parameter in active and not should_skip():
                table.step(settings[table])
            if kept is not None:
                kept[table.parameter] = table.dense_gradient()
        zero.state.clear_edits()
        self.updating = False
        return applied

    def _clear(self, active: set[nn.Parameter], kept: KeptGradients | None, *, piles_up: bool) -> None:
        """Leave the gradients as PyTorch would have them now, and begin a new accumulation."""
        gradients = self.gradients
        present = set(gradients.present) if gradients.weights.should_skip_step() else active
        self._reducer.reset()
        gradients.clipped_norm = None
        gradients.outside.end_step()
        for table in () if piles_up else gradients.tables:
            table.forget_gradient()
        gradients.set_to_none()
        if not self._set_grad_to_none:
            gradients.note_present(present)
        if kept is not None:  # an overflow has left none
            pieces = self._zero.sharding.pieces
            nan = torch.full((), math.nan)
            stepped: dict[torch.Tensor, torch.Tensor]
            stepped = {p: kept.get(p, nan.expand(pieces[p].stop - pieces[p].start)) for p in active}
            gradients.keep_stepped(stepped, piles_up=piles_up)
        try:
            gradients.weights.check()
        finally:
            gradients.weights.reset()
            self.batch.count_anew()

    def zero_grad(self, parameters: list[nn.Parameter] | None = None, *, set_to_none: bool) -> None:
        """Drop these gradients, or all. Collective."""
        if self._runtime.trial:
            return
        with self._access.paused("zero_grad", [Kind.GRADIENT]):
            self.gradients.discard(parameters)
            if set_to_none:
                self.gradients.set_to_none(parameters)
                self._access.drop_gradients(self._runtime.model.parameters() if parameters is None else parameters)
