"""Choosing the way to the big batch's loss, by trials."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastnlp_ds import messages
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.draws import Draws
from fastnlp_ds.training.loss.kinds import Kind
from fastnlp_ds.training.loss.micro_batch import MicroBatch
from fastnlp_ds.training.loss.passes import Passes
from fastnlp_ds.training.loss.record import Rescaled
from fastnlp_ds.training.loss.rounds import Round
from fastnlp_ds.training.loss.shapes import Seen
from fastnlp_ds.training.rows import memory
from fastnlp_ds.training.rows.search import Search
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.proof import Proof
from fastnlp_ds.training.trial.runs import Reach, Script, Trial
from fastnlp_ds.training.trial.tasks import Tasks
from fastnlp_ds.training.trial.verdict import FEWEST_ROWS, Examination, Verdict, Way

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

STATES_WEIGHT = "states_loss_weight"
"""A model whose attribute of this name is true gets no trial."""


class Ways:
    """Holds the `way`, and what the trials have shown. Those of its methods that take a round are collective."""

    def __init__(self, runtime: "Runtime", script: Script, passes: Passes, draws: Draws) -> None:
        self._runtime = runtime
        self._script = script
        self._passes = passes
        self._draws = draws
        self.trial = Trial(runtime)
        self.tasks = Tasks(self.trial, script)
        self.way = Way.STATED if getattr(runtime.model, STATES_WEIGHT, False) else Way.UNKNOWN
        self.why = ""
        self.proof = Proof()
        self.seen = Seen()
        self.reach = Reach()
        self.have_paths_differed = False
        self._is_open = False  # whether the way by rows was only taken for lack of proof
        self._working: TrialBatch | None = None
        self._shown = ""

    @property
    def goes_by_rows(self) -> bool:
        """Whether every rank is to get the whole batch."""
        return self.way is Way.ROWS and self._runtime.group.replicas.size > 1

    @property
    def is_settled(self) -> bool:
        """Whether no further trial could change anything."""
        return self.way is Way.STATED or (self.way is Way.ROWS and not self.goes_by_rows)

    def round_of(self, batch: MicroBatch) -> Round:
        """The round in which this is this rank's batch."""
        return Round(batch, self._runtime.group, self._script.in_order)

    def examine(self, round: Round, reach: Reach, preferred: Sequence[int] = (), *, thorough: bool = False) -> Verdict:
        """Run a trial on a round's samples."""
        if not (shares := round.shares(preferred)):
            return Verdict(Way.UNKNOWN, "the samples of a batch cannot be had")
        with self._runtime.supervisor.exchanging("a trial of the loss"):
            self.trial.layers.update()
            shares = shares[:1] if self.tasks.differ(shares, reach) else shares
            examination = Examination(self._runtime, self.trial, self._script, reach, shares)
            verdict = examination.verdict(self.proof, round.everything, thorough=thorough)
            self.trial.clear()
        if not self.trial.pools_routers:
            self._passes.keep_routers_apart()
        samples = [sample for share in shares for sample in share]
        self._working = examination.working or TrialBatch(self._script.collate, (samples * 2)[:FEWEST_ROWS])
        if verdict.shared_generators is not None:
            self._draws.shared = verdict.shared_generators
            self._draws.has_decisions = verdict.has_decisions
        return verdict

    def review(self, round: Round) -> None:
        """Run the trial that is due before a round. The way by rows is only left if it was taken for lack of proof."""
        verdict = self.examine(round, self.reach, thorough=self.way is Way.UNKNOWN)
        if verdict.way is Way.UNKNOWN:
            return
        if self.way is Way.ROWS and not (self._is_open and verdict.way is Way.WEIGHTS):
            verdict = Verdict(Way.ROWS, self.why, Proof(is_open=self._is_open and verdict.proof.is_open))
        self.adopt(verdict, round)

    def adopt(self, verdict: Verdict, round: Round, reach: Reach | None = None) -> None:
        """Take a verdict's way from now on, and the `reach` that its trial needed."""
        self.reach = reach or self.reach
        self.way = verdict.way
        self.why = verdict.why
        self._is_open = verdict.proof.is_open
        if verdict.way is Way.WEIGHTS:
            self.proof = verdict.proof
            if verdict.is_complete:
                self.seen.add(verdict.features, is_uneven=verdict.is_uneven)
            self._show(f"by weights, {_described(self.proof)}")
        elif verdict.way is Way.STATED:
            self._show(f"as the step computes it, since {verdict.why}")
        elif self._runtime.group.replicas.size == 1:
            self._show(f"batches weigh by their samples, since {verdict.why}")
        else:
            self._find_backbones(round)

    def after_different_paths(self, round: Round, why: str) -> None:
        """Go by rows, with every batch norm outside the backbones, since the ranks did not come to the same ones."""
        if self.have_paths_differed:
            raise RuntimeError(
                f"The ranks took different paths through the model with the same batch: {why}. Make train_step do the "
                f"same on every rank. {memory.KEEP_APART}"
            )
        self.have_paths_differed = True
        self.go_by_rows(round, self.why if self.way is Way.ROWS else why)

    def go_by_rows(self, round: Round, why: str) -> None:
        """Take the way by rows, whatever a trial says."""
        self.examine(round, self.reach)
        self.adopt(Verdict(Way.ROWS, why), round)

    def _find_backbones(self, round: Round) -> None:
        runtime = self._runtime
        job = runtime.job
        if self._working is None:
            raise ValueError(cannot_join(self.why, "their samples cannot be had"))
        with runtime.supervisor.exchanging("a trial of the loss"):
            search = Search(runtime, self.trial, self._script, self.reach, pools=not self.have_paths_differed)
            found = collectives.share(search.find(self._working, self._passes.backbones.plans))
            self.trial.clear()
        free = -collectives.maximum([-job.accelerator.free_bytes(len(job.placement.devices))])[0]
        memory.check(found, sum(round.counts), free, self.why)
        self._passes.use_backbones(found.plans)
        names = messages.some(dict.fromkeys(name or "the model's forward" for name, _ in found.plans), 4)
        how = f"by rows, around {names}" if names else "whole on every rank, so more ranks gain nothing"
        self._show(f"{how}, since {self.why}")

    def _show(self, line: str) -> None:
        if line != self._shown:
            messages.table({"Loss:": line})
        self._shown = line


def cannot_join(why: str, obstacle: str) -> str:
    """The error for a loss that needs the whole batch, where that cannot be made."""
    return (
        f"The loss does not split over ranks: {why}. So the ranks' batches must be joined, but {obstacle}. Have the "
        f"DataLoader collate them, from samples that can be pickled. {memory.KEEP_APART}"
    )


def _described(proof: Proof) -> str:
    """A term that is rescaled after `train_step` is known both before and after that, and counts once."""
    found = {(key._replace(rescaled=Rescaled.NO), at): own[0] for (key, at), own in proof.kinds.items() if own}
    kinds = list(found.values())
    if len(kinds) == 1:
        return f"since it is one {'sum' if kinds[0] is Kind.SUM else 'mean'}"
    return f"since each of its {len(kinds)} terms is a sum or a mean"
