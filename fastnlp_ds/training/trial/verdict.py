"""A whole trial: which way gives the loss of the big batch, judging by some samples of a round."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding.samples import CannotJoin, Row
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.shapes import Feature, features_of
from fastnlp_ds.training.loss.terms import grouped
from fastnlp_ds.training.trial import mixing
from fastnlp_ds.training.trial.batches import TrialBatch, size_of, whole_and_parts
from fastnlp_ds.training.trial.proof import Proof, prove
from fastnlp_ds.training.trial.runs import Reach, Run, Script, Trial
from fastnlp_ds.training.trial.state import differ

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

FEWEST_ROWS = 4
CHEAP_BYTES = 2**26  # a trial takes more rows while they make no more than this in tensors
_SMALL_BYTES = 2**28
_COPIES_OF_LARGEST = 8  # that a run holds at once, as of the logits
STATES_ITS_WEIGHT = "it states its loss_weight"
OTHER_LAYERS = "the layers that it uses depend on the batch, and stage 3 needs the same on all ranks"
_KEEPS_STATE = "the step keeps state from its batch"
_DISTORTIONS = (1e3, 1e-3)


class Way(enum.Enum):
    """How the ranks come to the big batch's gradient."""

    STATED = enum.auto()  # as the script says, by its `loss_weight` or its own exchanges
    WEIGHTS = enum.auto()
    ROWS = enum.auto()
    UNKNOWN = enum.auto()  # the trial could not run the script


@dataclass
class Verdict:
    """What a trial has found. The ranks take rank 0's."""

    way: Way
    why: str = ""
    proof: Proof = field(default_factory=Proof)
    features: list[set[Feature]] = field(default_factory=list)  # of the whole's graph, and of each part's
    is_complete: bool = False  # whether it has had two samples, and has tested every term
    is_uneven: bool = False  # whether the parts were padded differently
    shared_generators: set[str] | None = None
    has_decisions: bool = False


class Examination:
    """Tries a script on the `shares` of a few replicas. `everything` is all replicas' samples, if they are few."""

    def __init__(self, runtime: "Runtime", trial: Trial, script: Script, reach: Reach, shares: list[list[Any]]) -> None:
        self._runtime = runtime
        self._trial = trial
        self._script = script
        self._reach = reach
        self._shares = shares
        self._longest = max(shares[0], key=size_of)  # to which the others are padded, so that it shows their cost
        self._most_rows = self._cheap_rows = FEWEST_ROWS
        self._most_repeats = 1  # of single samples, each as a part of its own
        self.working: TrialBatch | None = None  # a batch of several rows that the script can run

    def _batch(self, samples: list[Any]) -> TrialBatch:
        return TrialBatch(self._script.collate, samples)

    def _run(self, batch: TrialBatch, **options: Any) -> Run:
        return self._trial.run(self._script, batch, self._reach, **options)

    def verdict(self, known: Proof, everything: Callable[[int], list[Any] | None], *, thorough: bool) -> Verdict:
        """Collective. A `thorough` trial takes all the samples that fit, and another only a few."""
        first = self._run(self._batch([self._longest]))
        self._note_size(first)
        if collectives.share(first.num_router_losses):
            two_rows = self._run(self._batch([self._longest] * 2))
            self._trial.pools_routers = collectives.share(two_rows.num_router_losses <= first.num_router_losses)
        self._most_repeats = 3 if thorough else 1
        verdict = _by_first_look(first)
        if verdict is None:
            self._join_or_keep_one_share()
            num_rows = self._most_rows if thorough else self._cheap_rows
            verdict = collectives.share(self._compare(known, num_rows, everything))
            is_doubtful = verdict.proof.is_open or (verdict.proof.problem and self._trial.is_coarse)
            if is_doubtful and num_rows < min(self._most_rows, 1 + sum(map(len, self._shares))):
                verdict = collectives.share(self._compare(known, self._most_rows, everything))
            verdict = self._confirmed(verdict, num_rows, everything)
        if not first.error:
            verdict = collectives.share(self._with_draws(verdict, first))
        return verdict

    def _confirmed(self, verdict: Verdict, num_rows: int, everything: Callable[[int], list[Any] | None]) -> Verdict:
        """A term that only one part has would pass as any kind, so each share is also tried beside itself."""
        shares = self._shares
        weak = verdict.proof.tried - verdict.proof.shown
        for share in shares:
            if verdict.way is not Way.WEIGHTS or not weak:
                break
            with overrides.attribute(self, "_shares", [share, share]):
                again = collectives.share(self._compare(verdict.proof, num_rows, everything))
            if again.way is Way.ROWS and not again.proof.is_open:
                return again
            if again.way is Way.WEIGHTS:
                weak -= again.proof.shown
                verdict = replace(verdict, proof=again.proof)
        has_two = sum(map(len, shares)) > 1 or self._runtime.group.replicas.size == 1
        return replace(verdict, is_complete=has_two and not weak)

    def _note_size(self, one_row: Run) -> None:
        job = self._runtime.job
        fitting = job.accelerator.free_bytes(len(job.placement.devices)) // 2
        fitting //= max(_COPIES_OF_LARGEST * one_row.found.largest_bytes, 1)
        cheap = max(FEWEST_ROWS, CHEAP_BYTES // max(one_row.found.num_bytes, 1))
        # Nor is a trial to raise the run's peak, of which a real batch's tensors are a measure.
        usual = max(len(self._shares[0]) * one_row.found.num_bytes, _SMALL_BYTES)
        fitting = min(fitting, max(usual // max(_COPIES_OF_LARGEST * one_row.found.largest_bytes, 1), FEWEST_ROWS))
        self._most_rows, self._cheap_rows = (-n for n in collectives.maximum([-fitting, -min(cheap, fitting)]))

    def _join_or_keep_one_share(self) -> None:
        firsts = [share[0] for share in self._shares]
        try:
            if any(isinstance(sample, Row) for sample in firsts):
                self._script.collate(firsts)
        except CannotJoin:
            self._shares = self._shares[:1]

    def _compare(self, known: Proof, num_rows: int, everything: Callable[[int], list[Any] | None]) -> Verdict:
        trial = self._trial
        if num_rows < 2:
            return Verdict(Way.UNKNOWN, "two samples at once would not fit in memory")
        batch, part_batches = whole_and_parts(self._script.collate, self._shares, num_rows, self._most_repeats)
        if batch.num_samples > 2 * self._cheap_rows:  # a few rows find the layers, or all would be run twice
            few, _ = whole_and_parts(self._script.collate, self._shares, FEWEST_ROWS, 1)
            trial.run_whole(self._script, few, self._reach)
        whole = trial.run_whole(self._script, batch, self._reach)
        if verdict := _by_first_look(whole):
            return verdict
        if whole.error:
            return self._after_error(whole.error, everything)
        self.working = batch
        if why := collectives.share(next(iter(whole.found.mixing), None)):
            return Verdict(Way.ROWS, why)
        parts = [trial.run_part(self._script, part, self._reach) for part in part_batches]
        if error := next((part.error for part in parts if part.error), None):
            return Verdict(Way.ROWS, f"the step fails on a part of a batch ({error})")
        if why := collectives.share(
            next((why for part in parts for why in part.found.mixing if not part.sketches), None)
        ):
            return Verdict(Way.ROWS, why)
        if collectives.share(mixing.pairs_rows(whole.found.operations, [part.found.operations for part in parts])):
            return Verdict(Way.ROWS, "the step pairs each row with the others")
        if why := self._leaves_path([whole, *parts]):
            return Verdict(Way.ROWS, why)
        if not collectives.share(trial.replay.adds_up()):
            return Verdict(Way.ROWS, "a layer's statistics count padding, or depend on the rows' paths")
        proof = collectives.share(
            prove(whole, parts, known, is_coarse=trial.is_coarse, are_matched=trial.outputs.are_matched)
        )
        if proof.problem:
            return Verdict(Way.ROWS, proof.problem, proof)
        trial.clear()
        if why := self._branches_on_totals(batch, whole, proof) or self._keeps_state(
            batch, part_batches[-1], whole, parts[-1]
        ):
            return Verdict(Way.ROWS, why)
        features = [
            features_of(run.places, grouped(run.terms, proof.pooled), run.batch.num_samples) for run in (whole, *parts)
        ]
        return Verdict(Way.WEIGHTS, "", proof, features, is_uneven=len({run.widths for run in parts}) > 1)

    def _after_error(self, error: str, everything: Callable[[int], list[Any] | None]) -> Verdict:
        """The step may only take some sizes, as when a queue's length must be a multiple of the batch's."""
        samples = everything(self._most_rows)
        batch = self._batch(samples or self._shares[0])
        if batch.num_samples > self._most_rows or self._run(batch).error:
            return Verdict(Way.UNKNOWN, error)
        self.working = batch
        return Verdict(Way.ROWS, f"the step fails on a batch of another size ({error})")

    def _branches_on_totals(self, batch: TrialBatch, whole: Run, proof: Proof) -> str | None:
        """A threshold may lie between a rank's count and the big batch's."""

        def path(run: Run) -> Any:
            groups = grouped(run.terms, proof.pooled)
            scaled = [own for group, own in groups.items() if Kind.INVERSE not in proof.kinds.get(group, [])[:1]]
            multipliers = [[float(factor) for term in own for factor in term.slope.multipliers] for own in scaled]
            return [place for place, has_gradient in run.places.items() if has_gradient], multipliers

        if not collectives.share(whole.found.reads_totals):
            return None
        usual, *others = (self._run(batch, distortion=distortion) for distortion in (1, *_DISTORTIONS))
        if collectives.share(any(not run.error and path(run) != path(usual) for run in others)):
            return "the step branches on a sum or a mean over the batch"
        return self._leaves_path([usual, self._run(batch, distortion=0)]) if self._runtime.zero.lockstep else None

    def _leaves_path(self, runs: list[Run]) -> str | None:
        """As when a head only runs if the batch has labels for it."""
        paths = {(*run.path, frozenset(run.found.weights_read)) for run in runs if not run.error}
        return OTHER_LAYERS if collectives.share(self._runtime.zero.lockstep is not None and len(paths) > 1) else None

    def _keeps_state(self, batch: TrialBatch, part: TrialBatch, whole: Run, of_part: Run) -> str | None:
        """State that differs with the batch matters if the next loss reads it, or if it piles up and is no mere log."""
        if not collectives.share(differ(whole.state, of_part.state)):
            return None
        if collectives.share(differ(whole.written, of_part.written)):
            return _KEEPS_STATE
        one, another = (self._run(batch, after=earlier) for earlier in (batch, part))
        feeds = bool(one.error or another.error) or not math.isclose(one.loss, another.loss, rel_tol=1e-6, abs_tol=1e-9)
        feeds = feeds and not (math.isnan(one.loss) and math.isnan(another.loss))
        return _KEEPS_STATE if collectives.share(feeds or differ(one.lasting, another.lasting)) else None

    def _with_draws(self, verdict: Verdict, one_row: Run) -> Verdict:
        """Find the generators from which the step draws equally much for one row and for two."""
        untouched = self._trial.first_random
        drawn = {name for name in ("python", "numpy") if repr(one_row.random[name]) != repr(untouched[name])}
        decisions = one_row.found.num_decisions
        if drawn or decisions:
            two_rows = self._run(self._batch([self._longest] * 2))
            drawn = {name for name in drawn if repr(one_row.random[name]) == repr(two_rows.random[name])}
            decisions = min(decisions, decisions == two_rows.found.num_decisions)
        if decisions and self._runtime.device.type != CPU and not one_row.found.draws_on_host:
            drawn.add(CPU)
        return replace(verdict, shared_generators=drawn, has_decisions=bool(decisions))


def _by_first_look(run: Run) -> Verdict | None:
    flags = run.is_stated, run.found.calls_distributed, run.found.calls_backward
    is_stated, calls_distributed, calls_backward = collectives.maximum(flags)
    if is_stated or calls_distributed:
        return Verdict(Way.STATED, STATES_ITS_WEIGHT if is_stated else "it calls torch.distributed itself")
    if calls_backward:
        raise ValueError(
            "train_step calls backward() itself, so its gradients cannot be weighed and averaged over the ranks. Add "
            "that loss to the one that it returns. If a later pass needs the first one's gradients, as in FGM, make "
            "both in a batch_step_fn or a callback, with trainer.train_step(batch) and trainer.backward(outputs)."
        )
    return None
