"""Giving a script's own loss the gradient of the big batch, in the order in which that happens in a round.

`begin_round` may run a trial, and says whether the round is to be one whole batch. `passes` runs `train_step`. `weigh`
reads the loss's graph, has a shape tried that is new, and works out each term's factor.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fastnlp_ds import messages
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.draws import Draws
from fastnlp_ds.training.loss import factors, kinds
from fastnlp_ds.training.loss.factors import Part, RoundWeights, Weighing
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.passes import Passes
from fastnlp_ds.training.loss.rounds import Round
from fastnlp_ds.training.loss.shapes import EDITED, Report, groups_in
from fastnlp_ds.training.loss.terms import COMPILED, Group, Term, as_known, grouped, terms_of
from fastnlp_ds.training.loss.ways import Ways
from fastnlp_ds.training.rows.memory import KEEP_APART
from fastnlp_ds.training.trial.runs import Reach, Script
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.verdict import OTHER_LAYERS, Verdict, Way, shape_of
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_IS_STATED = 2
_IS_NEW = 1


class BeginAgain(BaseException):
    """The micro-batch must begin again, as the way has changed. All ranks raise it, and the script is not to catch it."""


class ExactLoss:
    """One Trainer's loss, over several replicas or under accumulation."""

    def __init__(self, runtime: "Runtime", script: Script, draws: Draws, accumulation: int) -> None:
        self._runtime = runtime
        self._script = script
        self._accumulation = accumulation
        self._num_replicas = runtime.group.replicas.size
        self.passes = Passes(runtime, draws)
        self.ways = Ways(runtime, script, self.passes, draws)
        self.trial = self.ways.trial
        self.round_weights = RoundWeights()
        self.can_begin_again = False
        self.wider = Reach()  # the code of the user's that was seen to matter in this micro-batch
        self._num_rounds = 0
        self._batch = MicroBatch()
        self._described = kinds.Batch(0)
        self._widths: Any = None
        self._is_first = True  # whether the micro-batch has had no backward pass
        self._is_causal = kinds.has_causal(runtime.model)

    @property
    def is_on_trial(self) -> bool:
        """Whether the code that is running is a trial's."""
        return self.trial.sandbox is not None

    @property
    def goes_by_rows(self) -> bool:
        """Whether every rank is to get the whole batch."""
        return self.ways.way is Way.ROWS and self._num_replicas > 1

    @property
    def adds_up_over_rounds(self) -> bool:
        """Whether the step's result is known not to depend on which samples share a round."""
        is_one_term = self.ways.way is Way.WEIGHTS and len(self.ways.proof.kinds) == 1
        return (self.ways.way is Way.STATED or is_one_term) and not self.passes.has_norms

    def round_of(self, batch: MicroBatch) -> Round:
        """The round in which this is this rank's batch."""
        return Round(batch, self._runtime.group, self._script.in_order)

    def begin_round(self, batch: MicroBatch) -> None:
        """Run a trial if one is due. Collective."""
        self._num_rounds += 1
        is_settled = self.ways.way is Way.STATED or (self.ways.way is Way.ROWS and not self.goes_by_rows)
        if not is_settled and self._num_rounds.bit_count() == 1:
            with self._runtime.access.paused("a trial of the loss"):
                self.ways.review(self.round_of(batch))

    def begin_batch(self, batch: MicroBatch) -> None:
        """Begin the passes of a micro-batch."""
        self._batch = batch
        self._is_first = True
        self.wider = Reach()
        is_recorded = self.ways.way in (Way.WEIGHTS, Way.UNKNOWN) and not batch.is_whole
        is_apart = self.goes_by_rows and not batch.is_whole  # as it is of another task than some other replica's
        self.passes.begin(batch, self.trial.layers if is_recorded else None, pools=not is_apart)

    def take_snapshot(self, reach: Reach) -> None:
        """Note the state from which this much of the script begins, in case it must be tried or run again."""
        if self.passes.record or self.passes.has_norms:
            modules = self.trial.open_modules
            self.passes.snapshots.append(Snapshot([*modules, *users_hooks(modules), *self._script.owners(reach)]))

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `train_step`."""
        if self.passes.record:
            self._described = kinds.Batch(self._batch.count, kinds.labels_in(batch), self._is_causal)
            self._widths = None if self.ways.seen.is_uneven else kinds.widths_of(batch)
        return self.passes.forward(call, batch)

    def check(self, loss: torch.Tensor) -> None:
        """Have a new graph tried before the user's callbacks see its loss, as the batch may begin again. Collective."""
        if self.passes.record and self._is_first:
            with self._runtime.access.paused("the weighing of a loss"), self.passes.unwatched():
                self._agree(terms_of(loss), is_final=False)

    def weigh(self, loss: torch.Tensor) -> Weighing | None:
        """A backward pass's factors, or None if the batch counts by its own word. Collective, and no card is awaited."""
        batch = self._batch
        if batch.is_whole:
            if batch.stated is not None and not self.ways.have_paths_differed:
                self.ways.adopt(Verdict(Way.STATED, "it states its loss_weight"), self.round_of(batch))
            return Weighing(batch.count, shown=loss.detach())
        if (record := self.passes.record) is None:
            return None
        with record.forgetting():
            agreed = self._agree(terms_of(loss), is_final=True)
        self._is_first = False
        if agreed is None:
            return None
        parts, reports, are_equal = agreed
        runtime = self._runtime
        on_card = any(report.on_card for report in reports)
        sums = factors.totals(parts, batch.count, runtime.job, runtime.group.size, are_equal=are_equal, on_card=on_card)
        return replace(factors.weigh(loss, parts, batch.count, sums, self._num_replicas), may_differ=len(reports) > 1)

    def end_batch(self) -> None:
        """Let go of the micro-batch's graphs."""
        self._is_first = True
        self.passes.begin(MicroBatch(), None, pools=False)

    def _agree(self, terms: list[Term], *, is_final: bool) -> tuple[list[Part], list[Report], bool] | None:
        """This rank's part of every rank's terms, the reports unless all are one, and whether the counts are equal."""
        assert self.passes.record is not None
        ways = self.ways
        is_tried = False
        terms = [as_known(term, ways.proof.kinds) for term in terms]
        while True:
            groups = grouped([term for term in terms if not term.is_idle], ways.proof.pooled)
            is_new = not all(ways.proof.kinds.get(group) for group in groups)
            own_parts = [] if is_new else self._parts(groups, groups_in(groups))
            idle = frozenset(name for term in terms if term.is_idle for name in term.key.layers)
            report = replace(self._report(groups, own_parts), idle=idle)
            is_new = self._batch.count > 0 and (is_new or not (is_tried or report.features <= ways.seen.features))
            numbers = consistency.digest(factors.host_numbers(own_parts, self._batch.count))
            flag = _IS_STATED if self._batch.stated is not None else _IS_NEW if is_new else 0
            differing, (flag, most, least) = consistency.compare(
                "the weighing of a loss", report, flag, numbers, -numbers
            )
            if flag == _IS_STATED:
                return None
            if not (flag or differing):
                return own_parts, [report], most == -least
            reports = differing or [report] * self._runtime.mesh.size
            if self._are_of_different_tasks(reports):
                return None
            if self._runtime.zero.lockstep and self._reach_other_layers(reports):
                self._take_rows(OTHER_LAYERS)
            if not ((flag or not is_tried) and self._take_news(reports)):
                wanted = groups_in(set().union(*(each.features for each in reports if not each.is_repeat)))
                return (self._parts(groups, wanted) if is_final else []), reports, False
            is_tried = True
            if ways.way not in (Way.WEIGHTS, Way.UNKNOWN):
                return None

    def _are_of_different_tasks(self, reports: list[Report]) -> bool:
        layers = {
            frozenset(key.layers for key, _ in groups_in(each.features)) for each in reports if not each.is_repeat
        }
        if len(layers) < 2 or not self._script.deals_batches():
            return False
        with self.passes.snapshots[-1].going_back() if self.passes.snapshots else nullcontext():
            return self.ways.tasks.differ(self.round_of(self._batch).all_shares() or [], self.ways.reach)

    def _reach_other_layers(self, reports: list[Report]) -> bool:
        reached = {
            frozenset(name for key, _ in groups_in(each.features) for name in key.layers) | each.idle
            for each in reports
        }
        return len(reached) > 1 and self._num_replicas > 1 and self._is_first and self.can_begin_again

    def _take_rows(self, why: str) -> None:
        round = self.round_of(self._batch)
        with self.passes.snapshots[-1].going_back():
            self.ways.examine(round, self.ways.reach)
            self.ways.adopt(Verdict(Way.ROWS, why), round)
        raise BeginAgain

    def _parts(self, groups: dict[Group, list[Term]], wanted: list[Group]) -> list[Part]:
        parts = []
        for group in wanted:
            kind = self.ways.proof.kinds[group][0]
            terms = groups.get(group, [])
            parts.append(Part(kind, terms, kinds.amount(kind, terms, self._described, pooled=group[1] is None)))
        return parts

    def _report(self, groups: dict[Group, list[Term]], parts: list[Part]) -> Report:
        assert self.passes.record is not None
        known = self.ways.proof.kinds
        unknown = {group: terms for group, terms in groups.items() if not known.get(group)}
        guesses = {group: kinds.guess(terms, self._described, self._accumulation) for group, terms in unknown.items()}
        followed = {group: terms for group, terms in groups.items() if known.get(group, [])[:1] != [Kind.INVERSE]}
        features = shape_of(self.passes.record.places, groups)
        features |= {
            ("several", group)
            for group, terms in groups.items()
            if group[1] is None and len(terms) % max(self._batch.count, 1)
        }
        return Report(
            features=features | ({EDITED} if self.wider.on_train_batch_begin else set()),
            multipliers={group: followed[group][0].slope.known_multiplier for group in groups_in(followed)},
            widths=self._widths,
            is_repeat=not self._batch.count,
            on_card=any(isinstance(part.amount.count, torch.Tensor) for part in parts),
            guesses=guesses,
            mixing={
                group
                for group, terms in unknown.items()
                if any(t.mixes or (t.bends_scalars and t.key.layers) for t in terms)
            },
        )

    def _take_news(self, reports: list[Report]) -> bool:
        """Have whatever is new in the ranks' graphs tried. Returns whether anything was."""
        ways = self.ways
        own = [report for report in reports if not report.is_repeat]
        new, partial = ways.seen.take_news(own)
        guesses = {group: kind for report in reversed(own) for group, kind in report.guesses.items()}
        if not (new or partial or guesses):
            return False
        # A term that reads no layer's output is a penalty on the weights.
        wanted = {
            each
            for each in new | set(guesses)
            if each == EDITED or each not in guesses or each[0].layers or each[0] == COMPILED
        }
        if wanted or partial:
            rank_of = {
                repr(report): rank for rank, report in reversed(list(enumerate(reports))) if not report.is_repeat
            }
            preferred = sorted(
                rank_of.values(), key=lambda rank: (-len(reports[rank].features & (wanted | partial)), rank)
            )
            if self._try(wanted, preferred[:2] + preferred[-1:], set().union(*(report.mixing for report in own))):
                return True
        for group, kind in guesses.items():
            if not ways.proof.kinds.get(group) and (group[1] is None) == (group[0] in ways.proof.pooled):
                ways.proof.kinds[group] = [kind]
        return True

    def _try(self, wanted: set[Any], preferred: list[int], mixing: set[Group]) -> bool:
        """Run trials that take more and more of the script, until one shows what the ranks have seen.

        Returns whether the way is no longer by weights.
        """
        ways = self.ways
        round = self.round_of(self._batch)
        is_first = self._is_first
        if (COMPILED, 0) in wanted:
            ways.proof.kinds.setdefault((COMPILED, 0), [])
        verdict = Verdict(Way.UNKNOWN)
        for reach in self._reaches() if is_first else [ways.reach]:
            layers = self.trial.layers
            snapshots = self.passes.snapshots[: 1 if reach.on_train_batch_begin else None]
            with snapshots[-1].going_back() if snapshots and is_first else nullcontext():
                verdict = ways.examine(round, reach, preferred, thorough=True)
                is_shown = verdict.way is Way.WEIGHTS and _shows(verdict, wanted)
                has_other_layers = verdict.way is Way.WEIGHTS and layers != self.trial.layers
                if verdict.way in (Way.ROWS, Way.STATED) or is_shown or has_other_layers:
                    ways.reach = reach
                    ways.adopt(verdict, round)
                    ways.seen.forget(
                        set() if verdict.is_complete else {each for each in wanted if each[1] is not False}
                    )
                    break
        else:
            if not (verdict.way is Way.WEIGHTS and is_first and self.can_begin_again):
                self._refuse_mixing(mixing, verdict)
                return False
            ways.reach = reach
            ways.adopt(Verdict(Way.ROWS, "a trial does not take the path that the step has taken"), round)
            has_other_layers = False
        if self.goes_by_rows or (has_other_layers and not is_shown and is_first and self.can_begin_again):
            self._begin_again()
        return ways.way is not Way.WEIGHTS

    def _reaches(self) -> list[Reach]:
        """The least of the script that is known to matter, and then all that may."""
        least = self.ways.reach
        flags = self.wider.on_train_batch_begin, self.wider.on_before_backward
        has_edited_batch, has_edited_loss = map(bool, collectives.maximum(flags))
        least = replace(least, on_train_batch_begin=least.on_train_batch_begin or has_edited_batch)
        step = replace(least, batch_step=True, on_before_backward=least.on_before_backward or has_edited_loss)
        reaches = [least, step, replace(step, on_train_batch_begin=True)]
        return list(dict.fromkeys(map(self._script.narrowed, reaches)))

    def _begin_again(self) -> None:
        if self._is_first and self.can_begin_again:
            raise BeginAgain
        raise RuntimeError(
            f"The loss has stopped splitting over ranks: {self.ways.why}. That needs the whole batch, and this one cannot "
            f"begin again, as it has had a backward pass or the loop is your own. Have train_step compute that term "
            f"from the first batch on, with a coefficient of 0 until it is to count. {KEEP_APART}"
        )

    def _refuse_mixing(self, mixing: set[Group], verdict: Verdict) -> None:
        if mixing and self._num_replicas > 1:
            raise ValueError(
                f"A term of the loss mixes the rows of its batch, and no trial can run it"
                f"{f' ({verdict.why})' if verdict.why else ''}. Have train_step add it to the loss that it returns, for "
                f"batches of any size. {KEEP_APART}"
            )
        if verdict.way is Way.UNKNOWN:
            messages.warn_once(f"The loss is weighed as its graph suggests, since no trial can run it: {verdict.why}")


def _shows(verdict: Verdict, wanted: set[Any]) -> bool:
    """Whether a trial has had the terms, and has reached the places with a gradient, that the ranks have."""
    shown = set().union(*verdict.shapes)
    keys = {group[0] for group, own in verdict.proof.kinds.items() if own}
    places = [] if (COMPILED, 0) in wanted else [each for each in wanted if each != EDITED and each[1] is True]
    return all(group[0] in keys for group in groups_in(wanted - {EDITED})) and shown.issuperset(places)
