"""Trying `train_step` on a few rows of a batch: what they cost, and whether chunks leave the loss as it is."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding.samples import first_rows
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.chunks.backbones import Backbones, Key, Known
from fastnlp_ds.training.chunks.calls import Call as ModuleCall
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.logits import is_head
from fastnlp_ds.training.chunks.meter import Meter, lengths_in
from fastnlp_ds.training.loss.stated_weights import field_of
from fastnlp_ds.training.rows import plans
from fastnlp_ds.training.rows.budget import Allowance
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.runs import Reach, Trial
from fastnlp_ds.zero.forward import Call

_MEASURED_ROWS = 2
_COMPARED_ROWS = 4
_MOST_ATTEMPTS = 6


class StepTrial:
    """Runs `call` on the first of a batch's `num_rows`. Its methods are collective among ranks that keep step."""

    def __init__(self, allowance: Allowance, call: Call, batch: Any, num_rows: int) -> None:
        self._allowance = allowance
        self._trial = Trial(allowance.budget.runtime)
        self._call = call
        self._batch = batch
        self._num_rows = num_rows
        self._lengths = lengths_in(tensors_in(batch))
        self._edited_weights: set[torch.Tensor] = set()

    def cost(self) -> Cost | None:
        """That of a pass in which nothing is cut, or None if the step cannot run on two rows."""
        meter = Meter(self._lengths)
        is_run = self._loss(_MEASURED_ROWS, meter, keeps_dropout=True) is not None
        return meter.total.cost(self._size(_MEASURED_ROWS)) if is_run else None

    def cost_outside(self, known: Known, candidates: Mapping[str, nn.Module]) -> Cost | None:
        """Find the backbones and the outputs that are not read, and return the cost of all that lies around them."""
        expected = self._loss(_COMPARED_ROWS, Meter(()))
        known.edited_weights |= self._edited_weights
        known.puts_heads_off = expected is not None and any(map(is_head, candidates.values()))
        for _ in range(_MOST_ATTEMPTS if expected is not None else 0):
            backbones = _InTwoChunks(self._allowance, known, self._trial, Meter(()))
            loss = self._loss(_COMPARED_ROWS, backbones.meter, backbones.watching(candidates))
            if self._allowance.maximum([bool(backbones.with_used_gradients)])[0]:
                for key in backbones.with_used_gradients or backbones.keys:
                    backbones.refuse(key, "the step uses the gradient at one of its outputs")
                continue
            if not self._allowance.maximum([not self._is_near(loss, expected)])[0]:
                known.unread |= backbones.unread()
                backbones = _InTwoChunks(self._allowance, known, self._trial, Meter(self._lengths))
                self._loss(_COMPARED_ROWS, backbones.meter, backbones.running(candidates))
                return backbones.meter.total.cost(self._size(_COMPARED_ROWS))
            for key in () if known.puts_heads_off else backbones.keys:
                backbones.refuse(key, "the loss reads more of it than its outputs")
            known.puts_heads_off = False
        return None

    def _is_near(self, loss: float | None, expected: float | None) -> bool:
        if loss is None or expected is None:
            return False
        tolerance = plans.tolerance(is_coarse=self._trial.is_coarse)
        return math.isnan(expected) or math.isclose(loss, expected, rel_tol=tolerance, abs_tol=0.1 * tolerance)

    def _size(self, count: int) -> Size:
        return Size.of(first_rows(self._batch, count, self._num_rows))

    def _loss(
        self,
        count: int,
        meter: Meter,
        within: AbstractContextManager[Any] | None = None,
        *,
        keeps_dropout: bool = False,
    ) -> float | None:
        """The loss of so many rows, or None after an error on any rank."""
        trial = self._trial
        losses: list[float] = []

        def run(batch: Any) -> None:
            assert trial.sandbox is not None
            trial.sandbox.on_save = meter.keep
            trial.sandbox.forbids_exchanges = True
            with meter:
                outputs = trial.forward(self._call, batch)
            loss = outputs if isinstance(outputs, torch.Tensor) else field_of(outputs, "loss")
            given = tensors_in(outputs if loss is None else loss)  # a mapping may compute it from them
            losses.append(sum(float(tensor.detach().float().sum()) for tensor in given))

        batch = TrialBatch(lambda _: first_rows(self._batch, count, self._num_rows), [None] * count)
        script: Any = _OneCall(run)
        with ExitStack() as stack:
            stack.callback(trial.clear)
            if not self._allowance.keeps_step:
                stack.enter_context(collectives.as_if_alone("a trial"))
                stack.enter_context(suppress(torch.OutOfMemoryError))  # a chunk of fewer rows may still fit
            done = trial.run(
                script, batch, Reach(), within=lambda: within or nullcontext(), keeps_dropout=keeps_dropout
            )
            self._edited_weights |= done.edited_weights
            if not done.error:
                return next(iter(losses), None)
        return None


class _OneCall:
    """As much of a `Script` as one run of a trial needs."""

    def __init__(self, run: Callable[[Any], None]) -> None:
        self._run = run

    def run(self, batch: Any, _: Reach) -> None:
        self._run(batch)

    def owners(self, *_: Any) -> list[Any]:
        return []

    collating = callback_classes = owners


class _InTwoChunks(Backbones):
    """Cuts every backbone, and keeps what happens within one from the `meter`."""

    def __init__(self, allowance: Allowance, known: Known, trial: Trial, meter: Meter) -> None:
        super().__init__(allowance, known, 0, 0)
        self.meter = meter
        self.keys: dict[Key, None] = {}
        self._trial = trial
        self._joined: dict[int, tuple[Key, int, torch.Tensor]] = {}
        self._used: set[int] = set()
        self.with_used_gradients: set[Key] = set()  # whose joined outputs lack the part that flows through the others

    @contextmanager
    def watching(self, candidates: Mapping[str, nn.Module]) -> Iterator[None]:
        """Run them, and note which of their outputs the step uses."""
        assert self._trial.sandbox is not None
        self._trial.sandbox.on_use = lambda tensors: self._used.update(self._joined.keys() & map(id, tensors))
        self._trial.sandbox.on_gradient_use = self._note_gradient_use
        with self.running(candidates):
            yield

    def _note_gradient_use(self, tensors: list[torch.Tensor]) -> None:
        for key, _, _ in (self._joined[id(tensor)] for tensor in tensors if id(tensor) in self._joined):
            if (
                len({number for own, number, tensor in self._joined.values() if own == key and tensor.requires_grad})
                > 1
            ):
                self.with_used_gradients.add(key)

    def unread(self) -> dict[Key, frozenset[int]]:
        """The outputs with a vector for each token that the step has not used."""
        large = {at for at, (*_, tensor) in self._joined.items() if tensor.ndim > 2 and tensor.is_floating_point()}
        unread = {self._joined[at][:2] for at in large} - {self._joined[at][:2] for at in self._used}
        return {key: frozenset(number for own, number in unread if own == key) for key in self.keys}

    def _chunks_for_head(self, hidden: torch.Tensor, width: int) -> int:
        return 2

    def _num_chunks(self, call: ModuleCall, key: Key) -> int | str:
        with self._around_chunks():
            found = self._why_not(call.module) or self._backbone(call, key)
        return found if isinstance(found, str) else 2

    def _in_chunks(self, call: ModuleCall, key: Key, count: int) -> Any:
        self.keys[key] = None
        with self._around_chunks():
            outputs = super()._in_chunks(call, key, count)
        if outputs is not None:
            rows = self._known.backbones[key].plan.outputs
            for number, tensor in enumerate(tensors_in(outputs)):
                if rows[number] and number not in self._known.unread.get(key, ()):
                    self._joined[id(tensor)] = key, number, tensor
                    self.meter.add(tensor)
            for tensor in call.tensors if torch.is_grad_enabled() else ():
                self.meter.keep(tensor)
        return outputs

    def _around_chunks(self) -> AbstractContextManager[None]:
        return overrides.attribute(self.meter, "is_counting", False)
