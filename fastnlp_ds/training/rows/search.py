"""Finding the backbones: the outermost modules that give each row the same outputs, whichever rows are beside it."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.consistency import DifferentPlaces
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.rows import packed, statistics
from fastnlp_ds.training.rows.backbones import Backbones
from fastnlp_ds.training.rows.meeting import Exchanges, PathsDiffer
from fastnlp_ds.training.rows.plans import Dims, Plan, Plans, candidates, compared, form_of, guesses, tolerance
from fastnlp_ds.training.trial.batches import TrialBatch
from fastnlp_ds.training.trial.runs import Reach, Run, Script, Trial

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_MOST_CALLS = 16  # in one pass, or it is a loop over rows or over time


@dataclass(frozen=True)
class Found:
    """The backbones' plans, and the bytes for each sample of the whole batch that every rank needs."""

    plans: Plans
    gathered_bytes: float
    other_bytes: float


class Search:
    """Tries the modules of one model on one batch. With `pools`, a backbone may hold a batch norm."""

    def __init__(self, runtime: "Runtime", trial: Trial, script: Script, reach: Reach, *, pools: bool) -> None:
        self._runtime = runtime
        self._trial = trial
        self._script = script
        self._reach = reach
        self._pools = pools
        self._tolerance = tolerance(is_coarse=trial.is_coarse)
        self._plans: dict[tuple[str, str], Plan | None] = {}
        self._calls = Counter[str]()
        self._is_trying = False

    def find(self, batch: TrialBatch, earlier: Plans) -> Found:
        """Find the backbones, and check that the batch's loss is the same with them. Collective.

        `earlier` plans stay for the calls that this batch does not make.
        """
        plain = self._trial.run(self._script, batch, self._reach)
        modules = {} if plain.found.differentiates_weights else self._candidates(plain)
        self._trial.run(self._script, batch, self._reach, within=lambda: self._trying(modules))
        kept = {key: plan for key, plan in earlier.items() if key[0] in modules}
        plans = {key: plan for key, plan in (kept | self._plans).items() if plan and self._calls[key[0]] <= _MOST_CALLS}
        outer = {f"{name}." if name else "" for name, _ in plans}
        plans = {key: plan for key, plan in plans.items() if not any(key[0].startswith(o) and key[0] for o in outer)}
        found = self._checked(plans, batch, plain) if plans else None
        return found or Found({}, 0, plain.found.kept_bytes / batch.num_samples)

    def _candidates(self, plain: Run) -> dict[str, nn.Module]:
        mixing = {module for modules in plain.found.mixing.values() for module in modules}
        excluded = mixing | self._trial.layers.stateful
        return {
            name: module
            for name, module in candidates(self._runtime).items()
            if module not in excluded and (self._pools or not statistics.meeting_layers(module))
        }

    @contextmanager
    def _trying(self, modules: dict[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in modules.items():
                stack.enter_context(overrides.around_forward(module, self._try, name, module))
            yield

    def _try(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module, and first try it on some of its rows. If that fails, the modules within it are tried."""
        if self._is_trying:
            return forward(*args, **kwargs)
        return packed.by_rows(functools.partial(self._try_rows, name, module), forward, args, kwargs)

    def _try_rows(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (form := form_of((args, kwargs))) is None:
            return forward(*args, **kwargs)
        self._calls[name] += 1
        key = name, form
        if self._plans.get(key, True) is not None and self._calls[name] <= _MOST_CALLS:
            with overrides.attribute(self, "_is_trying", True):
                plan = self._plan_for(module, forward, (args, kwargs))
            plans = collectives.gather(plan)
            self._plans[key] = plan if all(other == self._plans.get(key, plan) for other in plans) else None
        with overrides.attribute(self, "_is_trying", self._plans.get(key) is not None):
            return forward(*args, **kwargs)

    def _plan_for(self, module: nn.Module, forward: Any, given: Any) -> Plan | None:
        for size, dims in guesses(tensors_in(given)):
            plan = None
            with suppress(Exception):  # it takes no fewer rows, or none in that place
                plan = self._compare(module, forward, given, dims, size) if size > 1 else None
            if collectives.maximum([plan is None]) == [0]:
                return plan
        return None

    def _compare(self, module: nn.Module, forward: Any, given: Any, dims: Dims, size: int) -> Plan | None:
        replay = statistics.Replay()

        def run(start: int, length: int) -> Any:
            remaining = iter(dims)
            args, kwargs = map_tensors(
                given, lambda t: t if (dim := next(remaining)) is None else t.narrow(dim, start, length).clone()
            )
            with self._trial.pooling(replay):
                return forward(*args, **kwargs)

        whole = run(0, size)
        parts = []
        for start, stop in pairwise(
            sorted({0, 1, size - 1, size})
        ):  # a trial's longest row is first, and its shortest last
            replay.begin_part()
            parts.append(run(start, stop - start))
        plan = compared(module, dims, size, whole, parts, is_coarse=self._trial.is_coarse)
        return plan if replay.adds_up() else None

    def _checked(self, plans: Plans, batch: TrialBatch, plain: Run) -> Found | None:
        """Run the batch as it will be run. A module may give the loss more than its outputs, as through a hook."""
        model = self._runtime.model
        exchanges = Exchanges(model, self._runtime.group.replicas)
        backbones = Backbones(model, dict(plans), exchanges, self._unmeasured)
        gathered: dict[int, tuple[tuple[str, str], int, torch.Tensor]] = {}
        used: set[int] = set()

        @contextmanager
        def by_rows() -> Iterator[None]:
            assert self._trial.sandbox is not None
            self._trial.sandbox.on_use = lambda tensors: used.update(gathered.keys() & map(id, tensors))
            backbones.on_gather = lambda key, number, whole: gathered.update({id(whole): (key, number, whole)})
            with backbones.running(), self._trial.pooling(backbones.pool):
                yield

        try:
            run = self._trial.run(self._script, batch, self._reach, within=by_rows)
        except (PathsDiffer, DifferentPlaces):  # which all ranks raise
            return None
        is_other = bool(run.error) or abs(run.loss - plain.loss) > self._tolerance * (abs(plain.loss) + 0.1)
        if collectives.maximum([is_other]) == [1]:
            return None
        read = collectives.share({gathered[at][:2] for at in used})
        plans = {
            key: replace(
                plan, unread=frozenset(n for n, rows in enumerate(plan.outputs) if rows and (key, n) not in read)
            )
            if key in self._plans
            else plan
            for key, plan in backbones.plans.items()
        }
        num_bytes = sum(whole.nbytes for key, number, whole in gathered.values() if (key, number) in read)
        return Found(plans, num_bytes / batch.num_samples, run.found.kept_bytes / batch.num_samples)

    def _unmeasured(self) -> Any:
        return overrides.attribute(self._trial.sandbox, "is_measuring", False)
