"""What unpadding needs of the Trainer's loop: a trial now and then, and a step done again if it has read padding."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import is_users_callback
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.run import output_readers
from fastnlp_ds.integration.run.script import TrainerScript
from fastnlp_ds.reporting.means import Means
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.rounds import Round
from fastnlp_ds.training.loss.ways import STATES_WEIGHT
from fastnlp_ds.training.padding.redoing import Kept
from fastnlp_ds.training.padding.trial import Outcome, PaddingTrial
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.trial.batches import TrialBatch, size_of
from fastnlp_ds.training.trial.runs import Reach, Trial
from fastnlp_ds.training.trial.snapshot import Snapshot

_COUNTS = ("global_forward_batches", "batch_idx_in_epoch", "cur_epoch_idx")
_EVENTS_IN_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizers_step")
_EVENTS_BETWEEN = ("on_train_batch_begin", "on_train_batch_end")
_LONGEST_WAIT = 256  # in batches, of a new form of call for its trial
_MOST_ROWS = 16
_MOST_FEATURES = 32  # of each vector that a trial compares
_LONGER = 4  # than the first batch, a later one may well be


class UnpaddedBatches:
    """Runs a Trainer's batches with their padding left out. A loop that calls no `batch_step_fn` stays padded."""

    def __init__(self, trainer: Any, runtime: Runtime, script: TrainerScript, means: Means) -> None:
        self._means = means
        self._trainer = trainer
        self._runtime = runtime
        self._script = script
        self._step = runtime.require_step()
        self._unpadding = runtime.unpadding
        self._num_batches = 0
        self._stateful: list[Any] = []  # the modules whose state a step that is done again must find as it was
        self._buffers: list[torch.Tensor] = []  # that it changes in place
        self._shown: set[tuple[str, str]] = set()

    @contextmanager
    def in_epoch(self) -> Iterator[None]:
        """A block in which the loop's batches come here first."""
        loop = self._trainer.train_batch_loop
        with ExitStack() as stack:
            if self._unpadding.stacks and hasattr(loop, "batch_step_fn"):
                run_batch = functools.partial(self._run_batch, loop.batch_step_fn)
                stack.enter_context(overrides.own_attribute(loop, "batch_step_fn", run_batch))
            yield

    def _run_batch(self, batch_step: Callable[[Any, Any], None], trainer: Any, batch: Any) -> None:
        self._num_batches += 1
        is_due, may_add = self._trial_due(batch)
        if is_due:
            with self._runtime.access.paused("a trial of unpadding"), self._runtime.supervisor.exchanging("a trial"):
                self._try(self._step.batch.of_rank or self._step.batch, may_add=may_add)
        kept = self._kept(batch_step, batch) if self._unpadding.ways else None
        is_watched = bool(self._script.own_batch_step) or self._runtime.access.is_watched("on_after_backward")
        with self._unpadding.in_batch(), self._step.redoing.in_batch(kept, checks_at_once=is_watched):
            batch_step(trainer, batch)
        self._show()

    # The trial

    def _trial_due(self, batch: Any) -> tuple[bool, bool]:
        """Whether a trial is due, and whether it may unpad more forms of call. Collective.

        One is due as a run begins, at batches 8, 64, 512 and so on, and after a call of a new form. That of a resumed
        run only checks the saved ways, since more would change the dropout.
        """
        unpadding = self._unpadding
        number = self._trainer.global_forward_batches + 1
        is_first = self._num_batches == 1
        is_turn = number.bit_count() == 1 or number % _LONGEST_WAIT == 0
        if not (is_first or is_turn):
            return False, False
        is_again = bool(unpadding.ways) and number.bit_count() == 1 and number.bit_length() % 3 == 1
        is_wanted = is_turn and (unpadding.is_wanted or is_again)
        unpadding.is_wanted &= not is_turn
        packs_itself = getattr(self._runtime.model, STATES_WEIGHT, False)
        if is_first and not (unpadding.is_resumed or packs_itself):
            sizes = [(t[..., 0] if t.is_floating_point() and t.ndim > 2 else t).numel() for t in tensors_in(batch)]
            stacks = [stack for stack in unpadding.stacks if stack.name not in unpadding.refusals]
            is_wanted = any(unpadding.prices(stack).may_pay(_LONGER * max(sizes, default=0)) for stack in stacks)
        may_add = collectives.maximum([is_wanted]) == [1]
        return may_add or (is_first and bool(unpadding.ways)), may_add

    def _try(self, own: MicroBatch, *, may_add: bool) -> None:
        """Try the longest of a batch's samples, the shortest and one between them. A step may need more."""
        shares = Round(own, self._runtime.group, self._script.in_order).shares()
        if not shares:
            return
        samples = sorted(shares[0], key=size_of, reverse=True)
        chosen = [samples[at] for at in sorted({0, len(samples) // 2, len(samples) - 1})]
        batches = [TrialBatch(self._script.collate, each) for each in (chosen, shares[0][:_MOST_ROWS])]
        reaches = dict.fromkeys([Reach(), self._script.narrowed(Reach(on_train_batch_begin=True))])
        trial = Trial(self._runtime)
        is_read = functools.cache(self._is_read)
        for batch, reach in itertools.product(batches, reaches):
            run_step = functools.partial(self._run_step, trial, batch, reach)
            if PaddingTrial(self._unpadding, run_step, is_read, is_coarse=trial.is_coarse).run(may_add=may_add):
                break
        self._stateful = trial.layers.open_modules

    def _is_read(self, field: str) -> bool:
        return output_readers.may_read(self._trainer, self._script.own_batch_step, field)

    def _run_step(
        self, trial: Trial, batch: TrialBatch, reach: Reach, within: Callable[[], AbstractContextManager[Any]]
    ) -> Outcome:
        """The loss may be made later from its outputs, so a run counts once `train_step` has returned."""
        trainer = self._trainer
        train_step = trainer.train_step
        outcome = Outcome(None)

        def noting(given: Any) -> Any:
            outputs = train_step(given)
            with torch._C.DisableTorchFunction():
                outcome.fields = map_tensors(_fields_of(outputs), _thinned)
            return outputs

        with overrides.own_attribute(trainer, "train_step", noting):
            run = trial.run(self._script, batch, reach, within=within)
        model = self._runtime.model
        is_norm = any(getattr(module, "track_running_stats", False) for module in model.modules())
        self._buffers = list(model.buffers()) if run.written or is_norm else []
        has_failed = collectives.maximum([outcome.fields is None]) == [1]
        return Outcome(None if has_failed else outcome.fields, map_tensors(run.state, _thinned))

    def _show(self) -> None:
        """Say once what becomes of each stack's padding."""
        for name, line in self._unpadding.latest.items() - self._shown:
            messages.table({"Padding:": f"in {name or 'the model'} it is {line}"})
            self._shown.add((name, line))

    # Doing a step again

    def _kept(self, batch_step: Callable[[Any, Any], None], batch: Any) -> Kept:
        trainer = self._trainer
        hooks = [hook for event in _EVENTS_IN_STEP for hook in trainer.callback_manager.callback_fns.get(event, ())]
        owners = self._script.owners(Reach(batch_step=True))
        # Between a step's micro-batches, a callback may change any layer, as when it picks an adapter.
        may_change = trainer.accumulation_steps > 1 and any(map(self._runtime.access.is_watched, _EVENTS_BETWEEN))
        modules = self._runtime.model.modules() if may_change else self._stateful
        snapshot = Snapshot([*modules, *owners, *filter(is_users_callback, hooks)])
        for tensor in (*tensors_in(batch), *self._buffers):
            snapshot.keep(tensor)
        snapshot.keep_small()
        counts = {name: getattr(trainer, name) for name in _COUNTS}
        again = functools.partial(self._run_again, batch_step, copy.copy(batch), counts)
        forget = functools.partial(self._means.forget, trainer.global_forward_batches)
        return Kept(copy.copy(self._step.batch), snapshot, randomness.capture(self._runtime.device), again, forget)

    def _run_again(self, batch_step: Callable[[Any, Any], None], batch: Any, counts: dict[str, int]) -> None:
        trainer = self._trainer
        with ExitStack() as stack:
            for name, count in counts.items():
                stack.callback(setattr, trainer, name, getattr(trainer, name))
                setattr(trainer, name, count)
            batch_step(trainer, batch)


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Some features of each token, since three runs' logits would raise the peak."""
    if tensor.ndim < 3 or tensor.layout is not torch.strided:
        return tensor.detach()
    return tensor.detach()[..., :: max(tensor.shape[-1] // _MOST_FEATURES, 1)].clone()


def _fields_of(outputs: Any) -> dict[str, Any]:
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if dataclasses.is_dataclass(outputs):
        return {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    return {"loss": outputs}
