"""Giving a script's own loss the gradient of the big batch, in the order in which that happens in a round.

`begin_round` may run a trial, which picks the way. `forward` runs `train_step`. By weights, `weigh` then reads the
loss's graph, has it tried if its shape is new, and works out each term's factor. By rows, nothing is left to weigh.
"""

import functools
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fastnlp_ds.distributed import consistency
from fastnlp_ds.training.draws import Draws
from fastnlp_ds.training.loss import factors, kinds, shapes, values
from fastnlp_ds.training.loss.factors import Part, RoundWeights, Weighing
from fastnlp_ds.training.loss.failures import Failures
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.news import News
from fastnlp_ds.training.loss.passes import Passes
from fastnlp_ds.training.loss.shapes import Report, groups_in
from fastnlp_ds.training.loss.terms import Group, Term, as_known, grouped, own_value, terms_of
from fastnlp_ds.training.loss.ways import Ways
from fastnlp_ds.training.trial.runs import Script
from fastnlp_ds.training.trial.verdict import STATES_ITS_WEIGHT, Verdict, Way
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

# What a rank has to say of its pass. All ranks follow the largest flag.
_IS_NEW = 1
_IS_STATED = 2
_HAS_FAILED = 3
_WEIGHING = "the weighing of a loss"


class ExactLoss:
    """One Trainer's loss, over several replicas or under accumulation."""

    def __init__(self, runtime: "Runtime", script: Script, draws: Draws, accumulation: int) -> None:
        self._runtime = runtime
        self._accumulation = accumulation
        self.passes = Passes(runtime, draws)
        self.ways = Ways(runtime, script, self.passes, draws)
        self.trial = self.ways.trial
        self.news = News(runtime, script, self.ways, self.passes)
        self._failures = Failures(runtime, self.passes)
        self.round_weights = RoundWeights()
        self._num_rounds = 0
        self._batch = MicroBatch()
        self._described = kinds.Batch(0)
        self._widths: Any = None
        self._is_causal = kinds.has_causal(runtime.model)

    @property
    def adds_up_over_rounds(self) -> bool:
        """Whether the step's result is known not to depend on which samples share a round."""
        is_one_term = self.ways.way is Way.WEIGHTS and len(self.ways.proof.kinds) == 1
        return (self.ways.way is Way.STATED or is_one_term) and not self.passes.has_statistics

    def begin_round(self, batch: MicroBatch) -> None:
        """Run a trial before rounds 1, 2, 4, 8 and so on. Collective."""
        self._num_rounds += 1
        if self._num_rounds.bit_count() == 1 and not self.ways.is_settled:
            with self._runtime.access.paused("a trial of the loss"):
                self.ways.review(self.ways.round_of(batch))

    def begin_batch(self, batch: MicroBatch) -> None:
        """Begin the passes of a micro-batch."""
        self._batch = batch
        self.news.begin(batch)
        is_recorded = self.ways.way in (Way.WEIGHTS, Way.UNKNOWN) and not batch.is_whole
        is_apart = self.ways.goes_by_rows and not batch.is_whole  # as it is of another task than some other replica's
        self.passes.begin(batch, self.trial.layers.names if is_recorded else None, pools=not is_apart)

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `train_step`."""
        if self.passes.record:
            self._described = kinds.Batch(self._batch.count, kinds.labels_in(batch), self._is_causal)
            self._widths = None if self.ways.seen.is_uneven else kinds.widths_of(batch)
            if self.news.can_begin_again and self._runtime.group.replicas.size > 1:
                call = functools.partial(self._failures.holding_back, call)
        return self.passes.forward(call, batch)

    def end_forward(self) -> None:
        """Raise an error that `train_step` has had, unless the big batch has none and the ranks begin again with it.

        The other ranks hear of it in `_agree`. If they have gone elsewhere, the error is raised all the same.
        """
        error = self._failures.error
        if error is None:
            return
        self._failures.error = None
        runtime = self._runtime
        with runtime.access.paused(_WEIGHING), runtime.supervisor.exchanging("a forward pass"):
            with suppress(consistency.DifferentPlaces):
                consistency.compare(_WEIGHING, None, _HAS_FAILED)
                self.news.try_failure(is_own=True)
            raise error

    def for_callbacks(self, loss: Any) -> Any:
        """A loss with the big batch's value. A new graph is tried first, as the batch may begin again. Collective."""
        runtime = self._runtime
        if self.passes.record is None:
            return loss
        with runtime.access.paused(_WEIGHING), self.passes.unwatched():
            own = torch.as_tensor(loss)
            weighing = self._weighing(own)
            if weighing is None or runtime.group.replicas.size == 1:
                return loss
            value = values.mean_over_ranks(torch.as_tensor(weighing.shown), runtime.job)
            return values.stand_in(own, value)

    def weigh(self, loss: torch.Tensor) -> Weighing | None:
        """A backward pass's factors, or None if the batch counts by its own word. Collective, but awaits no card."""
        batch = self._batch
        if batch.is_whole:
            if batch.stated is not None and not self.ways.have_paths_differed:
                self.ways.adopt(Verdict(Way.STATED, STATES_ITS_WEIGHT), self.ways.round_of(batch))
            return Weighing(batch.count, shown=loss.detach())
        if self.passes.record is None:
            return None
        weighing = self._weighing(loss)
        if self.news.is_first_pass:
            self._failures.usual_layer_calls = self.passes.record.num_layer_calls
        self.passes.record.clear()
        self.news.note_backward()
        return weighing

    def _weighing(self, loss: torch.Tensor) -> Weighing | None:
        batch = self._batch
        runtime = self._runtime
        terms = terms_of(loss)
        if (agreed := self._agree(terms)) is None:
            return None
        parts, reports, are_equal = agreed
        on_card = any(report.on_card for report in reports)
        sums = factors.totals(parts, batch.count, runtime.job, runtime.group.size, are_equal=are_equal, on_card=on_card)
        weighing = factors.weigh(own_value(loss, terms), parts, batch.count, sums, runtime.group.replicas.size)
        return replace(weighing, may_differ=len(reports) > 1)

    def _agree(self, terms: list[Term]) -> tuple[list[Part], list[Report], bool] | None:
        """Compare the ranks' graphs. While they are alike and known, that takes one small exchange.

        Returns this rank's part of each rank's terms, the reports that differ, and whether the counts are all equal.
        """
        ways = self.ways
        terms = [as_known(term, ways.proof.kinds, is_first_pass=self.news.is_first_pass) for term in terms]
        is_tried = False
        while ways.way in (Way.WEIGHTS, Way.UNKNOWN):
            groups = grouped([term for term in terms if not term.is_idle], ways.proof.pooled)
            is_known = all(ways.proof.kinds.get(group) for group in groups)
            parts = self._parts(groups, groups_in(groups)) if is_known else []
            report = self._report(terms, groups, parts)
            is_new = self._batch.count > 0 and not (is_known and (is_tried or report.features <= ways.seen.features))
            own_flag = _IS_STATED if self._batch.stated is not None else _IS_NEW * is_new
            counts = consistency.digest(factors.host_numbers(parts, self._batch.count))
            found = consistency.compare(_WEIGHING, report, own_flag, counts, -counts)
            flag, most, least = found.maxima
            if flag == _HAS_FAILED:
                self.news.try_failure(is_own=False)
                continue
            if not (flag or found.differing):
                return parts, [report], most == -least

            reports = found.differing or [report] * self._runtime.mesh.size
            if flag == _IS_STATED or self.news.are_of_different_tasks(reports):
                return None
            if (is_tried and not flag) or not self.news.take(reports):
                wanted = groups_in(set().union(*(each.features for each in reports if not each.is_repeat)))
                return self._parts(groups, wanted), reports, False
            is_tried = True
        return None

    def _parts(self, groups: dict[Group, list[Term]], wanted: list[Group]) -> list[Part]:
        parts = []
        for group in wanted:
            kind = self.ways.proof.kinds[group][0]
            terms = groups.get(group, [])
            parts.append(Part(kind, terms, kinds.amount(kind, terms, self._described, pooled=group[1] is None)))
        return parts

    def _report(self, terms: list[Term], groups: dict[Group, list[Term]], parts: list[Part]) -> Report:
        assert self.passes.record is not None
        known = self.ways.proof.kinds
        unknown = {group: own for group, own in groups.items() if not known.get(group)}
        features = shapes.features_of(self.passes.record.places, groups, self._batch.count)
        return Report(
            features=features | {("has edited the batch or the loss", code) for code in self.news.edits},
            multipliers=shapes.multipliers_of(groups, known),
            widths=self._widths,
            is_repeat=not self._batch.count,
            on_card=any(isinstance(part.amount.count, torch.Tensor) for part in parts),
            layers=frozenset(name for term in terms for name in term.key.layers),
            guesses={group: kinds.guess(own, self._described, self._accumulation) for group, own in unknown.items()},
            looks_mixed=any(term.looks_mixed for own in unknown.values() for term in own),
        )
