"""Deciding before each pass whether its batch is cut. One that is known to fit is left alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.memory import gib
from fastnlp_ds.devices import malloc
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.chunks.backbones import Backbones, Known
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.left_out import computed
from fastnlp_ds.training.chunks.logits import Logits, is_head
from fastnlp_ds.training.chunks.step_trial import StepTrial
from fastnlp_ds.training.error_hints import is_out_of_memory
from fastnlp_ds.training.rows import plans
from fastnlp_ds.training.rows.budget import CUTS_ITSELF, Allowance
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_WHOLE_SHARE = 0.5  # of the room, for calls that are not cut, where the cost of the code around them is unknown
_LEAST_SHARE = 0.1  # of the room, for the backbones


@dataclass
class _Tried:
    """What has been tried for one kind of pass, besides its costs: the modules, and the forms of batch."""

    known: Known = field(default_factory=Known)
    unmeasurable: set[str] = field(default_factory=set)
    checked: set[str] = field(default_factory=set)


class Cutter:
    """Runs a model's forward passes within its budget."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._budget = runtime.budget
        self._cuts_itself = any(getattr(module, CUTS_ITSELF, False) for module in runtime.model.modules())
        self._tried: dict[Allowance, _Tried] = {}
        self._shown: set[str] = set()
        self.are_outputs_read: Callable[[], bool] = lambda: False  # whether code of the user's reads more than the loss
        self._has_cut = False  # since the last backward pass

    @functools.cached_property
    def _candidates(self) -> dict[str, nn.Module]:
        """A linear layer keeps only its input, so running it again would save nothing, unless it gives logits."""
        within = {inner for module in self._budget.wrapped for inner in module.modules() if inner is not module}
        found = {name: module for name, module in plans.candidates(self._runtime).items() if module not in within}
        return {name: module for name, module in found.items() if type(module) is not nn.Linear or is_head(module)}

    def forward(self, run: Call, call: Call, batch: Any, *, with_all_ranks: bool) -> Any:
        """Return `run(batch)`, which makes the pass around the script's `call`."""
        budget = self._budget
        step = self._runtime.step
        by_rows = step.loss.passes.backbones.plans if step and step.loss and step.batch.is_whole else None
        with budget.in_pass(with_all_ranks=with_all_ranks, by_rows=by_rows is not None) as allowance:
            if self._cuts_itself or (allowance.is_training and step is None):
                return run(batch)
            form = f"{list(batch) if isinstance(batch, dict) else ''} {[each.ndim for each in tensors_in(batch)]}"
            if allowance.is_training:
                budget.follow_freezing()
                form += f" {budget.num_trained}"
            if not budget.most_rows and self._is_known_to_fit(allowance, form, Size.of(batch)):
                return run(batch)
            if allowance.is_training:
                return self._train(allowance, run, call, batch, form, [name for name, _ in by_rows or ()])
            # The model's own forward may be the script's `evaluate_step`, which is not to be called more often.
            return self._call_by_call(allowance, run, batch, form, {n: m for n, m in self._candidates.items() if n})

    def backward(self) -> AbstractContextManager[None]:
        """A backward pass. On a CPU rank that lacks memory, the gradients of many chunks must leave no gaps in it."""
        is_tight = self._has_cut and self._runtime.accelerator.on_cpu and not self._budget.most_rows
        self._has_cut = False
        return malloc.returning_freed_memory() if is_tight else nullcontext()

    def _is_known_to_fit(self, allowance: Allowance, form: str, size: Size) -> bool:
        """A batch without tensors shows nothing, as when the step makes them from text."""
        measured = allowance.costs.get(f"step {form}") or allowance.costs.get(f"calls {form}")
        cost = measured or self._budget.bound_for(self._runtime.model)
        return self._fits(allowance, cost if size.entries else None, size)

    def _fits(self, allowance: Allowance, cost: Cost | None, size: Size) -> bool:
        room = allowance.room
        return not allowance.maximum([cost is None or cost.of(size) > room])[0]

    def _train(self, allowance: Allowance, run: Call, call: Call, batch: Any, form: str, by_rows: list[str]) -> Any:
        """`by_rows` names the backbones that run on a replica's rows. Only what they get can be cut further."""
        tried = self._tried_for(allowance)
        costs = allowance.costs
        size = Size.of(batch)
        most_rows = self._budget.most_rows
        num_rows = self._num_rows(batch)
        trial = functools.partial(StepTrial, allowance, call, batch, num_rows)
        whole, outside = f"step {form}", f"outside {form}"
        if not most_rows:
            is_new = whole not in costs and form not in tried.unmeasurable
            if allowance.maximum([is_new and num_rows > 1 and size.entries > 0])[0]:
                self._note(costs, whole, trial().cost(), tried.unmeasurable, form)
            if self._fits(allowance, costs.get(whole), size):
                return run(batch)

        candidates = {name: m for name, m in self._candidates.items() if not any(_holds(name, n) for n in by_rows)}
        if by_rows:  # a head's chunks would be shared out again
            candidates = {name: module for name, module in candidates.items() if not is_head(module)}
        is_worth_it = num_rows > most_rows if most_rows else whole in costs
        if allowance.maximum([is_worth_it and form not in tried.checked])[0]:
            self._note(costs, outside, trial().cost_outside(tried.known, candidates), set(), form)
            tried.checked.add(form)
        if most_rows:
            return self._cut(Backbones(allowance, tried.known, 0, 0), candidates, run, batch, "")
        if allowance.maximum([outside not in costs])[0]:
            return self._call_by_call(allowance, run, batch, form, candidates)

        room = allowance.room
        around = costs[outside].of(size)
        needed = around + (costs[whole].of(size) - around) / (self._runtime.group.replicas.size if by_rows else 1)
        if by_rows and not allowance.maximum([needed > room])[0]:
            return run(batch)
        why = f", since a batch needs {gib(needed)} and {gib(room)} are free"
        if around > (1 - _LEAST_SHARE) * room:
            why += f", of which the code around that needs {gib(around)}"
        backbones = Backbones(allowance, tried.known, max(room - around, _LEAST_SHARE * room), 0)
        return self._cut(backbones, candidates, run, batch, why)

    @staticmethod
    def _note(costs: dict[str, Cost], name: str, cost: Cost | None, failed: set[str], form: str) -> None:
        if cost is None:
            failed.add(form)
        else:
            costs.setdefault(name, cost)  # a checkpoint's stays

    def _call_by_call(
        self, allowance: Allowance, run: Call, batch: Any, form: str, candidates: dict[str, nn.Module]
    ) -> Any:
        """A pass whose cost is unknown, in which each call is cut if it does not fit."""
        size = Size.of(batch)
        name = f"calls {form}"
        is_by_memory = not self._budget.most_rows
        room = allowance.room if is_by_memory else 0
        backbones = Backbones(allowance, self._tried_for(allowance).known, room, _WHOLE_SHARE)
        outputs = self._cut(backbones, candidates, run, batch, f", since {gib(room)} are free" * is_by_memory)
        for_entry = backbones.most_needed / _WHOLE_SHARE / max(size.entries, 1)
        if size.entries and for_entry:
            allowance.costs[name] = Cost(for_entry, length=size.length, growing_share=1)
        return outputs

    def _cut(self, backbones: Backbones, candidates: dict[str, nn.Module], run: Call, batch: Any, why: str) -> Any:
        with self._explained(backbones, why), backbones.running(candidates):
            outputs = run(batch)
            has_logits = any(isinstance(tensor, Logits) for tensor in tensors_in(outputs))
            are_read = has_logits and backbones.allowance.maximum([self.are_outputs_read()])[0]
            outputs = map_tensors(
                outputs, lambda own: own if isinstance(own, Logits) and not are_read else computed(own)
            )
        self._has_cut |= bool(backbones.cut) and torch.is_grad_enabled()
        line = backbones.describe(why)
        topic = repr((torch.is_grad_enabled(), [*backbones.cut], [*backbones.refused]))
        if line and topic not in self._shown:
            self._shown.add(topic)
            self._budget.show(line if torch.is_grad_enabled() else f"in evaluation, {line}")
        return outputs

    @contextmanager
    def _explained(self, backbones: Backbones, why: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error) and (line := backbones.describe(why)):
                messages.add_note(error, f"In this pass, {line}.")
            raise

    def _tried_for(self, allowance: Allowance) -> _Tried:
        return self._tried.setdefault(allowance, _Tried())

    def _num_rows(self, batch: Any) -> int:
        """The number of samples, if the batch shows as many rows, and otherwise its first tensor's."""
        step = self._runtime.require_step()
        lengths = [len(tensor) for tensor in tensors_in(batch) if tensor.ndim and not tensor.is_nested]
        return step.batch.size if step.is_fed and step.batch.size in lengths else next(iter(lengths), 0)


def _holds(outer: str, inner: str) -> bool:
    """Whether the module of one name lies within that of another."""
    return inner != outer and inner.startswith(f"{outer}." if outer else "")
