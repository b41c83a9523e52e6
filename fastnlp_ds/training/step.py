"""The optimizer step."""

import math
from contextlib import nullcontext
from itertools import compress
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.parallel.batch_group import BatchGroup
from fastnlp_ds.parallel.layers import SpreadLayers
from fastnlp_ds.tensors import raw
from fastnlp_ds.training.full_tensors.sources import Kind
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING, Access
from fastnlp_ds.training.gradients import Gradients
from fastnlp_ds.training.loss import stated_weights
from fastnlp_ds.training.loss.micro_batch import MicroBatch, zeroed_if_weightless
from fastnlp_ds.training.loss.weights import is_one
from fastnlp_ds.training.precision import Precision
from fastnlp_ds.training.unrounded import plain
from fastnlp_ds.zero.engine import Zero, without_gradients

_MOST_SKIPS_IN_A_ROW = 20
_AFTER_STEP = ("on_after_optimizers_step", "on_before_zero_grad")
_NUM_LOOKS_ON_A_CARD = 8  # for labels of -100, since each waits for the card


class Step:
    """Takes backward passes until it is run, and then updates the weights."""

    def __init__(self, zero: Zero, layers: SpreadLayers, precision: Precision, job: Job, group: BatchGroup) -> None:
        self._shares_batches = group.size > 1
        self._precision, self._job, self._access = precision, job, Access.of(job)
        self.batch, self._is_fed, self._num_looks = MicroBatch(), False, 0
        self._ignores_labels = False
        self.max_norm = 0.0  # the config's gradient_clipping, unless a callback does that clipping
        self.set_grad_to_none = False  # as fastNLP's option: whether a step leaves no gradient, or one of zero
        self.updating = False  # it stays True if an update is interrupted
        self._trainer_state: Any = None
        self.left_out: set[torch.Tensor] = set()  # in no optimizer, so that in PyTorch gradients have piled up on them
        self._warned_of: set[nn.Parameter] = set()
        self._skips_in_a_row, self._warned_of_skip = 0, False
        self.attach(zero, layers)

    def attach(self, zero: Zero, layers: SpreadLayers) -> None:
        """Step this engine from now on."""
        assert zero.inner is not None and zero.reducer is not None
        self._zero, self._inner, self._reducer, self.optimizer = zero, zero.inner, zero.reducer, zero.inner.user
        self._trained, self.gradients = list(zero.sharding.pieces), Gradients(zero, layers, self._job)
        self._layers, self._names = layers, {parameter: name for name, parameter in zero.model.named_parameters()}
        zero.engine.step = self.run  # or a script that steps the engine itself would go unclipped

    @property
    def pending(self) -> bool:
        """Whether gradients are waiting for a step."""
        return self.gradients.pending

    def count_batches_by(self, trainer_state: Any) -> None:
        """Follow a Trainer's count of batches. It is not given the Trainer, which the model must not keep alive."""
        self._trainer_state = trainer_state

    def batch_number(self) -> int:
        """How many batches the Trainer has finished, if there is one."""
        return 0 if self._trainer_state is None else self._trainer_state.global_forward_batches

    def begin_batch(self, batch: MicroBatch | None) -> None:
        """Weigh the next backward passes as this micro-batch. With None, each forward pass begins one that weighs 1."""
        self.batch, self._is_fed = batch or MicroBatch(), batch is not None
        if not self.pending:
            self.gradients.weights.reset()

    def note_forward(self, batch: Any, outputs: Any, *, of_model_itself: bool) -> None:
        """Take the micro-batch's weight from a forward pass, unless it has had a backward pass."""
        if not self._is_fed:
            self.begin_batch(None)
        if self.batch.counted:
            return
        weight = stated_weights.stated_weight(outputs)
        if weight is None and of_model_itself:
            weight = stated_weights.transformers_weight(self._zero.model, batch, outputs)
        self.batch.stated = self.batch.stated if weight is None else weight
        self._num_looks += 1
        looks = self._num_looks <= _NUM_LOOKS_ON_A_CARD or self._job.placement.accelerator.on_cpu
        self._ignores_labels = weight is None and looks and stated_weights.ignores_labels(batch, outputs)

    def note_outputs(self, outputs: Any) -> None:
        """Take it from the outputs that a Trainer is about to backpropagate, which a mapping may have changed."""
        if not self.batch.counted and (weight := stated_weights.stated_weight(outputs)) is not None:
            self.batch.stated = weight

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False) -> None:
        """Add a loss's gradients, by its micro-batch's weight, to those since the last step."""
        with self._access.paused("a backward pass", [Kind.GRADIENT]):
            self._reducer.check()
            self.gradients.stepped = {}
            is_local = not (self._reducer.during_backward or self._layers or self._shares_batches)
            with nullcontext() if is_local else self._job.supervisor.exchanging("a backward pass"):
                self._backward(loss, retain_graph=retain_graph)

    def _backward(self, loss: torch.Tensor, *, retain_graph: bool) -> None:
        batch, weights, reducer = self.batch, self.gradients.weights, self._reducer
        self.left_out.update(parameter for parameter in self._zero.unstepped if parameter.requires_grad)
        weights.ignores_labels = weights.ignores_labels or (self._ignores_labels and batch.stated is None)
        weight, loss, reached = batch.weight, plain(loss).float(), set() if batch.count else set(reducer.reached)
        factor, batch.counted = weights.factor(weight, counts=not batch.counted), True
        with (
            without_gradients(self._zero.unstepped),
            zeroed_if_weightless(weight, self._trained, self._layers),
            self._precision.rounding(),
        ):
            reducer.backward(
                loss if is_one(factor) else loss * factor, self._zero.loss_scale, retain_graph=retain_graph
            )
        if not batch.count:  # one process would not have run it
            reducer.reached = reached

    def zero_grad(self, parameters: list[nn.Parameter] | None = None, *, set_to_none: bool) -> None:
        """Drop these gradients, or all. Collective."""
        with self._access.paused("zero_grad", [Kind.GRADIENT]):
            self.gradients.discard(parameters)
            if set_to_none:
                self.gradients.set_to_none(parameters)
                self._access.drop_gradients(self._names if parameters is None else parameters)

    def set_gradients(self, edits: dict[nn.Parameter, torch.Tensor | None]) -> None:
        """Do what assigning these to `.grad` does in one process. Collective."""
        given = {parameter: values for parameter, values in edits.items() if values is not None}
        if dropped := [parameter for parameter in edits if parameter not in given]:
            self.gradients.discard(dropped)
            self.gradients.set_to_none(dropped)
        if not self.pending and not any(values.any() for values in given.values()):
            self.gradients.discard(given)
            self.gradients.present.update(given)
        elif given:
            self.gradients.set_whole(given)

    def run(self, lr_kwargs: Any = None) -> None:
        """Take one step, if there are gradients. Collective."""
        access = self._access
        may_be_read = access.in_user_code
        with access.paused("an optimizer step", EVERYTHING), raw():
            self._inner.kept = {} if may_be_read or any(map(access.is_watched, _AFTER_STEP)) else None
            self._run(lr_kwargs)
            access.wholes.has_drawn = False

    def _run(self, lr_kwargs: Any) -> None:
        if not self.pending:
            return
        with without_gradients(self._zero.unstepped):
            self._reducer.check()  # the other ranks may still be inside the pass that failed here
            self._job.supervisor.check()
            self._check_parameters()
            active = self._agree()
            self.gradients.finish()
            self.gradients.spread_overflow()
            if self.max_norm:
                self.gradients.clip_norm(self.max_norm)
            self._inner.overflow = not self._zero.checks_overflow and not math.isfinite(self.gradients.norm())
            self.gradients.unscale()
            applied = self._update(active, lr_kwargs)
        self._clear(active)
        if not self._zero.scales_loss:
            self._count_skips(applied)

    def _clear(self, active: set[nn.Parameter]) -> None:
        gradients = self.gradients
        present = set(gradients.present) if gradients.weights.should_skip_step() else active
        gradients.reset()
        gradients.set_to_none()
        gradients.present.update(() if self.set_grad_to_none else present)
        if (kept := self._inner.kept) is not None:  # PyTorch has them until zero_grad. An overflow has left none
            pieces, nan = self._zero.sharding.pieces, torch.full((), math.nan)
            gradients.stepped = {p: kept.get(p, nan.expand(pieces[p].stop - pieces[p].start)) for p in active}
            self._inner.kept = None
        try:
            gradients.weights.check()
        finally:
            gradients.weights.reset()
            self.batch.counted = False  # a batch may take several steps

    def _update(self, active: set[nn.Parameter], lr_kwargs: Any) -> bool:
        tables = [(table, table.settings()) for table in self.gradients.tables.values()]  # before a schedule moves on
        self.updating = True
        weights = self.gradients.weights
        applied = self._zero.update(active, weights.should_skip_step, lr_kwargs)
        for table, settings in tables:
            if applied and table.placeholder in active and not weights.should_skip_step():
                table.step(settings)
            if self._inner.kept is not None:
                self._inner.kept[table.placeholder] = table.dense_gradient()
            table.discard()
        self._zero.state.accept_weights()
        self.updating = False
        return applied

    def _check_parameters(self) -> None:
        held, pieces = self.optimizer.by_parameter(), self._zero.sharding.pieces
        if late := [self._names[p] for p in held if p not in pieces and p.grad is not None and p.grad.numel()]:
            raise RuntimeError(
                f"{messages.some(late)} became trainable inside a forward pass, when ZeRO cannot take on a parameter. "
                f"Unfreeze it before the batch, in a callback such as on_train_batch_begin."
            )

    def _settings(self) -> dict[str, Any]:
        groups = [(optimizer, group) for optimizer in self.optimizer for group in optimizer.param_groups]
        return {
            f"{key} of group {number} ({type(optimizer).__name__})": value.item() if torch.is_tensor(value) else value
            for number, (optimizer, group) in enumerate(groups)
            for key, value in group.items()
            if isinstance(value, int | float | str | tuple) or (key == "lr" and torch.is_tensor(value))
        }

    def _agree(self) -> set[nn.Parameter]:
        """Check that all ranks take the same step, follow any edits, and return the parameters that have a gradient."""
        state, counts = self._zero.state, [self._reducer.arrivals[parameter] for parameter in self._trained]
        edited, most = set(state.edited()), max(counts)
        flags = bool(edited), not 0 < min(counts) == most or len(self._reducer.reached) < len(counts)
        own = self.batch_number(), self._settings()
        differing, (any_edited, uneven) = consistency.compare("an optimizer step", own, *flags)
        if differing:
            _refuse_differences(*zip(*differing, strict=True))
        for placeholder, table in self.gradients.tables.items():
            table.check_use(edited=placeholder in edited)
        if any_edited:
            state.check_edits(self.gradients.tables)
            state.follow_edits()
        if not uneven:
            return set(self._trained)
        has = [parameter in self._reducer.reached or parameter in self.gradients.present for parameter in self._trained]
        found = collectives.maximum([*has, *(count < most for count in counts)])
        self._reducer.expect_late(set(compress(self._trained, found[len(has) :])))
        active = set(compress(self._trained, found))
        self._warn_of([p for p in self._trained if p in active and not (p.requires_grad or p in self._reducer.reached)])
        return active

    def _warn_of(self, frozen: list[nn.Parameter]) -> None:
        if frozen := [parameter for parameter in frozen if parameter not in self._warned_of]:
            self._warned_of.update(frozen)
            messages.warn(
                f"{messages.some(self._names[p] for p in frozen)} became frozen, and weight decay and momentum go on "
                f"moving them, as they do without DeepSpeed: fastNLP leaves them a gradient of zero. To stop that, "
                f"pass torch_kwargs={{'set_grad_to_none': True}}."
            )

    def _count_skips(self, applied: bool) -> None:
        self._skips_in_a_row = 0 if applied else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The gradients of {_MOST_SKIPS_IN_A_ROW} steps in a row held NaN or infinity, so the run is not "
                f"training. Check the data and the loss, or resume from a checkpoint with a lower learning rate."
            )
        if self._skips_in_a_row and not self._warned_of_skip:
            self._warned_of_skip = True
            messages.warn(
                f"Step {self._zero.engine.global_steps} was skipped, as its gradients hold NaN or infinity. Later "
                f"skips are counted in driver.model.skipped_steps. Check the data and the loss, or lower the learning "
                f"rate."
            )


def _refuse_differences(batches: tuple[int, ...], settings: tuple[dict[str, Any], ...]) -> None:
    if min(batches) != max(batches):
        raise RuntimeError(
            f"One rank steps in batch {min(batches)} and another in batch {max(batches)}, so one has skipped a step "
            f"alone. Decide to skip on all ranks together, for instance with "
            f"any(trainer.driver.all_gather(skip, None))."
        )
    for rank, own in enumerate(settings):
        for key in (key for key in settings[0] | own if repr(own.get(key)) != repr(settings[0].get(key))):
            raise RuntimeError(
                f"The ranks step with different settings: {key} is {settings[0].get(key)} on rank 0 and {own.get(key)} "
                f"on rank {rank}. Change a setting alike on all ranks. Give ReduceLROnPlateau an evaluation's result, "
                f"or a loss that is averaged with trainer.driver.all_gather(loss, None), and not one rank's own."
            )
