"""Backward passes, the gradients between them and the step, and the step."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import nn

from .. import messages
from . import collectives, stage3_hooks
from .layers import SpreadLayers
from .ordering import FixedOrder, intercept
from .partitions import Piece, is_aliased
from .state import EngineState

_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_MOST_SKIPS_IN_A_ROW = 20


class Stepper:
    """The engine runs with `managed_gradient_accumulation` off: it accumulates until it is told to step."""

    def __init__(
        self, state: EngineState, optimizer: torch.optim.Optimizer, frozen: list[nn.Parameter], layers: SpreadLayers
    ) -> None:
        """`frozen` lists the optimizer's parameters that need no gradient, which the engine has left out."""
        self.state, self.partitions = state, state.partitions
        self.engine, self.zero = self.partitions.engine, self.partitions.zero
        self.stepping = False
        self.norm_wanted = False
        self.norm: float | None = None  # of the last step's gradients before any clipping, if it was wanted
        self.batch_number: Callable[[], int] = lambda: 0
        self.optimizer = optimizer
        self._stage = self.engine.zero_optimization_stage()
        self._names = {parameter: name for name, parameter in state.model.named_parameters()}
        self._trained = list(self.partitions.pieces)
        self._num_groups = len(optimizer.param_groups)
        self._frozen = frozen
        self._arrivals: dict[torch.Tensor, int] = {}
        self._warned: set[nn.Parameter] = set()
        self._reduced = self._clip_due = self._clipped = self._warned_of_skip = self._in_backward = False
        self._skips_in_a_row = 0
        self._norm_taken = False
        self._layers, self._roll_call = layers, layers.roll_call
        self._tables = {p: table for p, table in layers.tables.items() if p in self.partitions.pieces}
        self._warned.update(self._tables)  # an unused table does stay as it is
        self._order = FixedOrder(self.zero, self._roll_call) if self._stage == 2 else None
        if self._roll_call:
            self._roll_call.order = self._order
        if self._stage in (1, 2):
            intercept(self.zero, "reduce_independent_p_g_buckets_and_remove_grads", self._unshare)
        if self._stage == 1:
            intercept(self.zero, "reduce_gradients", lambda **_: self._fill_missing())
        if self._stage == 3:
            stage3_hooks.keep_for_backward(self.zero.parameter_offload.get_param_coordinator())
            stage3_hooks.reduce_leaves_last(self.zero)
        self.handles = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in self._trained]
        self.handles.append(optimizer.register_step_pre_hook(self._refuse_direct_step))

    @property
    def pending(self) -> bool:
        """Whether gradients are waiting for a step."""
        return bool(self._arrivals) or self.engine._unmanaged_backward_count > 0

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._arrivals[parameter] = self._arrivals.get(parameter, 0) + 1
        self._reopen()

    def _reopen(self) -> None:
        """More gradients are coming. To average again leaves what was averaged as it is, except for experts."""
        if self._reduced and self._stage == 0:
            for family in dict.fromkeys(self.partitions.families.values()):
                if family.own.grad is not None:
                    family.own.grad.mul_(family.peers.size)
        self._reduced = False

    def _unshare(self, parameter: torch.Tensor, _group: int) -> None:
        """A gradient too large for a bucket is reduced in place, and autograd may have given its memory to another."""
        gradient = parameter.grad
        if gradient is not None and gradient.numel() > self.zero.reduce_bucket_size and is_aliased(gradient):
            parameter.grad = gradient.clone()

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self.engine._running_engine_step:
            raise RuntimeError(
                "optimizer.step() was called directly, but DeepSpeed holds the gradients, so it would do nothing or "
                "let the ranks drift apart. Call trainer.backward(outputs) and trainer.step()."
            )

    def backward(self, loss: torch.Tensor) -> None:
        loss = loss.float()
        if isinstance(self.zero, ZeROOptimizer):
            # The engine only does this when the loss came straight out of its own forward.
            self.zero.set_gradient_accumulation_boundary(False)
        elif self.engine.fp16_enabled():
            loss = loss * self.loss_scale  # at stage 0 DeepSpeed 0.20 divides by the scale and never multiplies
        self._refuse_if_interrupted()
        self._reopen()
        self._in_backward = True
        self.engine.backward(loss, scale_wrt_gas=False)
        if self._roll_call and not self._order:
            self._roll_call.end()
        if self._stage == 3:
            stage3_hooks.check_reduced(self.zero, self._names)
        self._in_backward = False

    def _refuse_if_interrupted(self) -> None:
        if self._in_backward and self._stage >= 2:
            raise RuntimeError(
                f"A backward pass ended in an error, and ZeRO stage {self._stage} cannot undo the half that it had "
                f"reduced. Restart from a checkpoint. To catch such errors and go on, use 'deepspeed_stage_1'."
            )

    def _fill_missing(self) -> None:
        if self._stage == 1:
            self.zero.setup_buckets()
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _reduce(self) -> None:
        """Stages 2 and 3 reduce during backward. Stages 0 and 1 would wait for the step."""
        if self._stage == 0 and self.engine.world_size == 1:  # DeepSpeed would still copy every gradient twice
            self._fill_missing()
        elif self._stage < 2 and not self._reduced:
            self.engine._running_engine_step = True
            try:
                self.engine.allreduce_gradients(self.engine.zero_reduce_bucket_size())
            finally:
                self.engine._running_engine_step = False
            self._reduced = True

    def _select(self, parameters: Iterable[torch.Tensor] | None) -> list[Piece]:
        if not self.pending:
            raise RuntimeError("There are no gradients now. Read them in on_before_optimizers_step.")
        self._refuse_if_interrupted()
        self._reduce()
        wanted = None if parameters is None else set(map(self.partitions.holder, parameters))  # type: ignore[arg-type]
        return [piece for parameter, piece in self.partitions.pieces.items() if wanted is None or parameter in wanted]

    @contextmanager
    def gradients(self, parameters: Iterable[torch.Tensor] | None, *, whole: bool) -> Iterator[dict[str, torch.Tensor]]:
        wanted = set(self._names if parameters is None else parameters)
        pieces = self._select(wanted)
        self._take_norm()
        self._clip_if_due()
        lent: dict[str, torch.Tensor] = {}
        stored = []
        for piece in pieces:
            gradient, scale = self._gradient(piece)
            values, own = gradient.float() if scale == 1 else gradient.float() / scale, slice(None)
            found: Iterable[tuple[nn.Parameter, torch.Tensor]] = [(piece.parameter, values)]
            if whole and piece.parameter in self._tables:
                values, own = self._tables[piece.parameter].whole_gradient()  # type: ignore[assignment]
                found = [(piece.parameter, values)]
            elif whole:
                found = self.partitions.assemble(piece, values)
                own = slice(piece.start, piece.stop)
            lent |= {self._names[parameter]: values for parameter, values in found if parameter in wanted}
            stored += [(piece, gradient, scale, own)] if piece.parameter in wanted else []
        yield lent
        for piece, gradient, scale, own in stored:
            values = lent[self._names[piece.parameter]]
            values = (values if piece.parameter in self._tables else values.reshape(-1))[own].view(gradient.shape)
            if self.engine.fp16_enabled():  # an edit must not hide an overflow from the loss scaler
                values = torch.where(gradient.isfinite(), values.to(gradient.device) * scale, gradient)
            if values.data_ptr() != gradient.data_ptr():
                gradient.copy_(values)
            self.partitions.gradient_changed(piece)

    def _gradient(self, piece: Piece) -> tuple[torch.Tensor, float]:
        """This rank's part, to be edited in place, and the loss scale that is still in it."""
        if piece.parameter in self._tables:
            return self._tables[piece.parameter].gradient(self.loss_scale), 1.0
        return self.partitions.gradient(piece), self.loss_scale

    def clip_norm(self, max_norm: float, parameters: Iterable[torch.Tensor] | None) -> None:
        """The engine clips as it steps, at no cost, unless someone looks at the gradients in between."""
        if parameters is None and max_norm == self.engine.gradient_clipping() and not self._clipped:
            self._clip_due = True
        elif self.pending:
            self._clip_if_due()
            self._clip(self._held_of(parameters), max_norm)

    def _held_of(self, parameters: Iterable[torch.Tensor] | None) -> list[Piece]:
        wanted = set(self._names if parameters is None else parameters)
        return [piece for piece in self._select(wanted) if piece.parameter in wanted]

    def _clip_if_due(self) -> None:
        if self._clip_due:
            self._clip_due, self._clipped = False, True
            self._clip(self._select(None), self.engine.gradient_clipping())

    def _norm_of(self, pieces: list[Piece]) -> float:
        summed, device = self._layers or not self.partitions.replicated, self.engine.device
        norms, divisors = [torch.zeros((), device=device)], [1.0]
        for piece in pieces:
            gradient, scale = self._gradient(piece)
            copies = (
                self.partitions.num_copies(piece.parameter) if summed and piece.parameter not in self._tables else 1
            )
            norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32).to(device))
            divisors.append(scale * math.sqrt(copies))
        squares = (torch.stack(norms) / torch.tensor(divisors, device=device)).square().sum()
        if summed:
            dist.all_reduce(squares)
        return math.sqrt(squares.item())

    def _take_norm(self) -> None:
        if self.norm_wanted and not self._norm_taken:
            self.norm, self._norm_taken = self._norm_of(self._select(None)), True

    def _clip(self, pieces: list[Piece], max_norm: float) -> None:
        self._take_norm()
        factor = max_norm / (self._norm_of(pieces) + 1e-6)
        if factor < 1:
            for piece in pieces:
                self._gradient(piece)[0].mul_(factor)
                self.partitions.gradient_changed(piece)

    def discard(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        wanted = set(self._trained if parameters is None else parameters)
        if self.pending and self.partitions.trains_any(wanted):
            for piece in self._held_of(wanted):
                if piece.parameter in self._tables:
                    self._tables[piece.parameter].discard()
                self.partitions.gradient(piece).zero_()
                self.partitions.gradient_changed(piece)
            if wanted.issuperset(self._trained):
                self._start_over()

    def step(self) -> None:
        if not self.pending:
            return
        self._refuse_if_interrupted()
        self._take_census()
        self._reduce()
        self._take_norm()
        engine, max_norm = self.engine, self.engine.gradient_clipping()
        if self._layers:
            self._prepare_layers(max_norm)
        of_tables = [(table, table.settings()) for table in self._tables.values()]  # before a schedule moves on
        vars(self.optimizer)["_opt_called"] = True  # what torch's schedulers look for
        self.stepping = True
        engine.enable_backward_allreduce = False
        self.set_max_norm(0.0 if self._clipped else max_norm)
        try:
            engine.step()
        finally:
            engine.enable_backward_allreduce, engine._running_engine_step = True, False
            self.set_max_norm(max_norm)
        for table, settings in of_tables:
            if engine.was_step_applied():
                table.step(settings)
            table.discard()
        self.stepping = False
        self._start_over()
        self.state.stepped()
        if not engine.fp16_enabled():
            self._count_skips()

    def _prepare_layers(self, max_norm: float) -> None:
        """The engine knows nothing of the tables' gradients, and its norm of the experts' is not the true one."""
        self._layers.experts.follow_settings()
        if self._tables and not math.isfinite(self._norm_of(self._select(self._tables))):
            for piece in self._select(None):  # so that the engine skips this step as it would for one of its own
                self.partitions.gradient(piece).fill_(math.nan)
                self.partitions.gradient_changed(piece)
        elif max_norm and not self._clipped:
            self._clip_due = True
            self._clip_if_due()

    def _count_skips(self) -> None:
        self._skips_in_a_row = 0 if self.engine.was_step_applied() else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The gradients of {_MOST_SKIPS_IN_A_ROW} steps in a row held NaN or infinity, so the run is not "
                f"training. Check the data and the loss, or resume from a checkpoint with a lower learning rate."
            )
        if self._skips_in_a_row and not self._warned_of_skip:
            self._warned_of_skip = True
            messages.warn(
                f"Step {self.engine.global_steps} was skipped, as its gradients hold NaN or infinity. Later skips are "
                f"counted in driver.model.skipped_steps. Check the data and the loss, or lower the learning rate."
            )

    def set_max_norm(self, max_norm: float) -> None:
        self.engine._config.gradient_clipping = max_norm
        if hasattr(self.zero, "clip_grad"):
            self.zero.clip_grad = max_norm

    def _start_over(self) -> None:
        self._arrivals.clear()
        self.engine._unmanaged_backward_count = 0
        self._reduced = self._clip_due = self._clipped = self._norm_taken = False

    def _take_census(self) -> None:
        """One small exchange before each step, for all that the ranks must agree on."""
        if len(self.optimizer.param_groups) != self._num_groups or any(p.requires_grad for p in self._frozen):
            raise RuntimeError(
                "Parameters were unfrozen or added to the optimizer after the Trainer was built, and ZeRO would never "
                "update them. Keep them trainable from the start with a learning rate of 0, or build a new Trainer."
            )
        if self.zero is not self.optimizer and (frozen := [p for p in self._trained if not p.requires_grad]):
            raise RuntimeError(
                f"{messages.some(self._names[p] for p in frozen)} became frozen after the Trainer was built, and "
                f"weight decay and momentum would go on moving them. Give them a group of their own and set its "
                f"learning rate to 0, or build a new Trainer."
            )
        counts = [self._arrivals.get(parameter, 0) for parameter in self._trained]
        most = max(counts)
        batch = self.batch_number()
        report = [batch, -batch, self.state.edit_lost(), self.state.edited()]
        report += [*map(bool, counts), *(count < most for count in counts)]
        latest, earliest, lost, edited, *flags = collectives.maximum(report, self.engine.device)
        if latest != -earliest:
            raise RuntimeError(
                f"One rank steps in batch {-earliest} and another in batch {latest}, so one has skipped a step alone. "
                f"Decide to skip on all ranks together, for instance with any(trainer.driver.all_gather(skip, None))."
            )
        if lost:
            raise RuntimeError(
                "Weights were edited in place, and at ZeRO stage 3 such an edit is lost. Make it on every rank under "
                "`with trainer.driver.weights(write=True):`."
            )
        for stand_in, table in self._tables.items():
            table.check_use(edited=self.state.was_edited(stand_in))
        if edited:
            self.state.follow_edits()
        used, missed = flags[: len(counts)], flags[len(counts) :]
        if self._order and any(missed):
            self._order.postpone({parameter for parameter, flag in zip(self._trained, missed, strict=True) if flag})
        unused = [p for p, flag in zip(self._trained, used, strict=True) if not flag and p not in self._warned]
        if unused:
            self._warned.update(unused)
            messages.warn(
                f"No gradient reached {messages.some((self._names[p] for p in unused), 20)} in this step. ZeRO steps "
                f"such parameters with a zero gradient, so weight decay and momentum still move them, where PyTorch "
                f"would skip them. Set requires_grad=False on those that are never used."
            )

    @property
    def _scaler(self) -> Any:
        return getattr(self.zero, "loss_scaler", None) or getattr(self.zero, "loss_scale_config", None)

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale) if self.engine.fp16_enabled() else 1.0

    def counters(self) -> dict[str, Any]:
        """The engine's own state, apart from tensors."""
        engine, dynamic = self.engine, self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()
        return {
            "counts": {name: getattr(engine, name) for name in ("global_steps", "global_samples", "skipped_steps")},
            "loss_scale": {name: getattr(self._scaler, name) for name in _LOSS_SCALE_FIELDS} if dynamic else None,
            "scheduler": engine.lr_scheduler.state_dict() if engine.lr_scheduler else None,
        }

    def set_counters(self, saved: dict[str, Any]) -> None:
        now = self.counters()
        vars(self.engine).update(saved["counts"])
        if saved["loss_scale"] and now["loss_scale"]:
            vars(self._scaler).update(saved["loss_scale"])
        if saved["scheduler"] and now["scheduler"]:
            self.engine.lr_scheduler.load_state_dict(saved["scheduler"])
