"""Trying a graph that a pass has just shown to be new, and beginning its micro-batch again if the way changes."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from fastnlp_ds import messages
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.passes import Passes
from fastnlp_ds.training.loss.shapes import Feature, Report, groups_in
from fastnlp_ds.training.loss.terms import COMPILED
from fastnlp_ds.training.loss.ways import Ways
from fastnlp_ds.training.rows.memory import KEEP_APART
from fastnlp_ds.training.trial.runs import Reach, Script
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.verdict import OTHER_LAYERS, Verdict, Way

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime


class BeginAgain(BaseException):
    """The micro-batch must begin again. All ranks raise it, and no handler of the script's is to catch it."""


class News:
    """Follows the micro-batch in hand. The methods that take `reports` are collective."""

    def __init__(self, runtime: "Runtime", script: Script, ways: Ways, passes: Passes) -> None:
        self._runtime = runtime
        self._script = script
        self._ways = ways
        self._passes = passes
        self._batch = MicroBatch()
        self.is_caught = False  # whether the code that is running will catch `BeginAgain`
        self.is_first_pass = True
        self.edits: set[str] = set()  # the code that has changed the batch or the loss, by its name in `Reach`

    def begin(self, batch: MicroBatch) -> None:
        """Begin a micro-batch."""
        self._batch = batch
        self.is_first_pass = True
        self.edits = set()

    def note_backward(self) -> None:
        """Note a backward pass, after which the micro-batch cannot begin again."""
        self.is_first_pass = False

    def note_edit(self, code: str) -> None:
        """Note that the user's code has changed the batch or the loss, in a pass that a trial can reach."""
        if self.is_first_pass:
            self.edits.add(code)

    def take_snapshot(self, *, before_event: bool) -> None:
        """Note the script's state, before or after `on_train_batch_begin`."""
        if self._passes.record or self._passes.has_statistics:
            modules = self._ways.trial.layers.open_modules
            owners = self._script.owners(
                Reach(batch_step=True, on_train_batch_begin=before_event, on_before_backward=True)
            )
            self._passes.snapshots.append(Snapshot([*modules, *users_hooks(modules), *owners]))

    def snapshot_for(self, reach: Reach) -> Snapshot | None:
        """The state from which that much of the script began."""
        snapshots = self._passes.snapshots
        return snapshots[0 if reach.on_train_batch_begin else -1] if snapshots and self.is_first_pass else None

    def _going_back(self, reach: Reach) -> AbstractContextManager[None]:
        return snapshot.going_back() if (snapshot := self.snapshot_for(reach)) else nullcontext()

    @property
    def can_begin_again(self) -> bool:
        """Whether the micro-batch can."""
        return self.is_first_pass and self.is_caught

    def are_of_different_tasks(self, reports: list[Report]) -> bool:
        """Whether the replicas' batches make no batch together."""
        ways = self._ways
        if len({report.layers for report in reports if not report.is_repeat}) < 2 or not self._script.deals_batches():
            return False
        with self._going_back(ways.reach):
            return ways.tasks.differ(ways.round_of(self._batch).all_shares() or [], ways.reach)

    def take(self, reports: list[Report]) -> bool:
        """Have whatever is new in the ranks' graphs tried, and give every term a kind. Returns whether anything was."""
        ways = self._ways
        if self._runtime.zero.lockstep and len({report.layers for report in reports}) > 1 and self.can_begin_again:
            with self._going_back(ways.reach):
                ways.go_by_rows(ways.round_of(self._batch), OTHER_LAYERS)
            raise BeginAgain

        own = {rank: report for rank, report in enumerate(reports) if not report.is_repeat}
        new, partial = ways.seen.take_unseen(list(own.values()))
        guesses = {group: kind for report in reversed(own.values()) for group, kind in report.guesses.items()}
        penalties = {group for group in guesses if not group[0].layers and group[0] != COMPILED}  # on the weights
        wanted = new.union(guesses) - penalties
        if wanted or partial:
            unlike = {repr(report): rank for rank, report in reversed(own.items())}
            ranks = sorted(unlike.values(), key=lambda rank: (-len(own[rank].features & (wanted | partial)), rank))
            self._try(wanted, [*ranks[:2], ranks[-1]], looks_mixed=any(report.looks_mixed for report in own.values()))
        for group, kind in guesses.items():
            if not ways.proof.kinds.get(group) and (group[1] is None) == (group[0] in ways.proof.pooled):
                ways.proof.kinds[group] = [kind]
        return bool(new or partial or guesses)

    def try_failure(self, *, is_own: bool) -> None:
        """Begin again by rows if a trial shows that a rank's error does not befall the big batch. Collective."""
        ways = self._ways
        round = ways.round_of(self._batch)
        failed = [rank for rank, has_failed in enumerate(collectives.gather(is_own)) if has_failed]
        others = [rank for rank in range(self._runtime.mesh.size) if rank not in failed]
        reach = self._reaches()[0]
        with self._going_back(reach):
            verdict = ways.examine(round, reach, [failed[0], *others], thorough=True)
            if verdict.way is not Way.ROWS:
                return
            ways.adopt(verdict, round, reach)
        raise BeginAgain

    def _try(self, wanted: set[Feature], ranks: list[int], *, looks_mixed: bool) -> None:
        """Run trials on those ranks' batches, with more and more of the script, until one has what is `wanted`."""
        ways = self._ways
        round = ways.round_of(self._batch)
        if (COMPILED, 0) in wanted:
            ways.proof.kinds.setdefault((COMPILED, 0), [])
        for reach in self._reaches():
            layers = ways.trial.layers.names
            with self._going_back(reach):
                verdict = ways.examine(round, reach, ranks, thorough=True)
                is_shown = _shows(verdict, wanted)
                # The pass has then named its terms after other layers than the trial has.
                is_stale = verdict.way is Way.WEIGHTS and not is_shown and layers != ways.trial.layers.names
                if not (is_shown or is_stale or verdict.way in (Way.ROWS, Way.STATED)):
                    continue
                ways.adopt(verdict, round, reach)
            if not verdict.is_complete:
                ways.seen.forget({feature for feature in wanted if feature[1] is not False})
            if ways.goes_by_rows or (is_stale and self.can_begin_again):
                self._begin_again()
            return
        if verdict.way is Way.WEIGHTS and self.can_begin_again:
            with self._going_back(reach):
                ways.adopt(Verdict(Way.ROWS, "a trial does not take the path that the step has taken"), round, reach)
            if ways.goes_by_rows:
                raise BeginAgain
        else:
            self._check_guess(verdict, looks_mixed=looks_mixed)

    def _reaches(self) -> list[Reach]:
        """The least of the script that is known to matter, and then all that may."""
        known = self._ways.reach
        if not self.is_first_pass:
            return [known]
        is_known = asdict(known)
        found = collectives.maximum([is_known[code] or code in self.edits for code in is_known])
        least = Reach(**{code: bool(is_needed) for code, is_needed in zip(is_known, found, strict=True)})
        least = replace(least, batch_step=least.batch_step or least.on_before_backward)
        step = replace(least, batch_step=True)
        return list(dict.fromkeys(map(self._script.narrowed, [least, step, replace(step, on_train_batch_begin=True)])))

    def _begin_again(self) -> None:
        if self.can_begin_again:
            raise BeginAgain
        raise RuntimeError(
            f"The loss has stopped splitting over ranks: {self._ways.why}. That needs the whole batch, and this one "
            f"cannot begin again, as it has had a backward pass or the loop is your own. Have train_step compute that "
            f"term from the first batch on, with a coefficient of 0 until it is to count. {KEEP_APART}"
        )

    def _check_guess(self, verdict: Verdict, *, looks_mixed: bool) -> None:
        if looks_mixed and self._runtime.group.replicas.size > 1:
            why = f" ({verdict.why})" if verdict.why else ""
            raise ValueError(
                f"A term of the loss mixes the rows of its batch, and no trial can run it{why}. Have train_step add "
                f"it to the loss that it returns, for batches of any size. {KEEP_APART}"
            )
        if verdict.way is Way.UNKNOWN:
            messages.warn_once(f"The loss is weighed as its graph suggests, since no trial can run it: {verdict.why}")


def _shows(verdict: Verdict, wanted: set[Feature]) -> bool:
    """Whether a trial has had the terms, and has reached the places with a gradient, that the ranks have."""
    keys = {group[0] for group, kinds in verdict.proof.kinds.items() if kinds}
    places = set() if (COMPILED, 0) in wanted else {feature for feature in wanted if feature[1] is True}
    has_terms = all(group[0] in keys for group in groups_in(wanted))
    return verdict.way is Way.WEIGHTS and has_terms and places <= set().union(*verdict.features)
