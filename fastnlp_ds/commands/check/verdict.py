"""Deciding whether the gaps are rounding, and laying them out for the user."""

import textwrap
from dataclasses import dataclass
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.commands.check.gaps import Distance, Gaps, StepGaps, combined, distances_in


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest relative gaps that rounding explains in one precision."""

    loss: float
    gradient: float
    parameter: float  # one parameter's gradient
    least_share: float  # of the whole gradient, by which a smaller parameter's is judged: its true one may be 0
    update: float
    turned: float  # the share of an evaluation's outputs that are no floats
    once: float  # how many times its limit a gap may be in a single step, as when rounding turns a ReLU or a router


_LIMITS = {  # from the coarsest
    "bf16": Limits(loss=2e-2, gradient=5e-2, parameter=0.15, least_share=0.1, update=2e-2, turned=0.3, once=2),
    "fp16": Limits(loss=3e-3, gradient=1.5e-2, parameter=5e-2, least_share=0.1, update=5e-3, turned=0.1, once=3),
    "fp32": Limits(loss=1e-4, gradient=3e-4, parameter=3e-3, least_share=0.01, update=1e-3, turned=1e-3, once=30),
}
_MUON_UPDATE = 5e-2  # it computes in bf16
_METRIC = 1e-4
_LEAST_METRIC = 2e-2  # smaller results are judged as if they had this size, since fastNLP rounds them to six places


@dataclass(frozen=True)
class _Row:
    title: str
    gap: float
    limit: float
    detail: str = ""
    is_excused: bool = False

    @property
    def is_rounding(self) -> bool:
        return self.gap <= self.limit or self.is_excused


def report(gaps: Gaps, setup: str, draws: list[str]) -> tuple[bool, str]:
    """Whether the check has passed, and the text to print. `draws` names where the script draws random numbers."""
    used = {"fp16" if name == "tf32" else name for name in gaps.precisions}
    precision = next(name for name in _LIMITS if name in used)
    limits = _LIMITS[precision]
    steps = {number: step for number, step in enumerate(gaps.steps, 1) if not step.has_overflowed}
    rows = [*_loss_rows(steps, limits), *_gradient_rows(steps, limits), *_update_rows(steps, gaps, limits)]
    rows += _evaluation_rows(gaps, limits, is_exact=precision == "fp32" or not gaps.has_own_outputs)

    skipped = len(gaps.steps) - len(steps)
    extent = f"{len(steps)} step(s)" + (f", besides {skipped} that overflowed," if skipped else "")
    count = max(map(len, gaps.results.values()), default=0)
    extent += " and " + {0: "no evaluation, as the Trainer has none", 1: "one evaluation"}.get(
        count, f"{count} evaluations"
    )
    width = max((len(row.title) for row in rows), default=0) + 2
    lines = [f"Checked {extent}: {setup}.", "", f"{'':<{width}}{'gap':>8}{'limit':>9}"]
    for row in rows:
        mark = "TOO LARGE" if not row.is_rounding else "once" if row.gap > row.limit else "ok"
        lines.append(f"{row.title:<{width}}{row.gap:>8.1e}{row.limit:>9.1e}  {mark:<11}{row.detail}".rstrip())

    wrong = [row.title for row in rows if not row.is_rounding]
    has_gradients = any(step.gradients for step in steps.values())
    has_updates = any(row.title == "update" for row in rows) and not gaps.unstepped
    if has_gradients and has_updates and not wrong and not gaps.parting:
        sharper = "" if precision == "fp32" else " A check in fp32 shows smaller faults."
        return True, "\n".join([*lines, "", f"PASSED: every gap is within the rounding of {precision}.{sharper}"])
    if gaps.parting:
        lines += ["", f"FAILED: {gaps.parting}."]
    elif wrong:
        lines += ["", f"FAILED: rounding in {precision} does not explain the gap in: {messages.some(wrong)}."]
    elif has_gradients:
        idle = messages.some(gaps.unstepped) if gaps.unstepped else "the optimizers"
        lines += ["", f"FAILED: no update was compared for {idle}: no step has changed a weight. Try more --steps."]
    else:
        lines += ["", "FAILED: no step had a finite gradient, so nothing shows that the runs are the same."]
    if draws:
        lines.append(
            f"The script draws random numbers in {messages.some(draws)}. If they differ, they cause such gaps."
        )
    if wrong and wrong[0] in ("loss", "gradient"):
        lines.append("If train_step returns a loss_weight, that must be what its loss is divided by. Try without it.")
        if any(set(step.updates.values()) == {Distance()} for step in list(steps.values())[1:]):
            lines.append("If it accumulates by itself: the ranks weigh a step's batches by their samples or labels.")
    return False, "\n".join(lines)


def _loss_rows(steps: dict[int, StepGaps], limits: Limits) -> list[_Row]:
    rows = []
    for number, step in steps.items():
        if step.losses:
            (distance,) = distances_in(*step.losses)
            rows.append(_Row("loss", distance.relative(1), limits.loss, f"{_pair(*step.losses)}, at step {number}"))
    return _worst(rows, limits.once)


def _gradient_rows(steps: dict[int, StepGaps], limits: Limits) -> list[_Row]:
    wholes = []
    parameters = []
    for number, step in steps.items():
        of_passes = [(distances, combined(list(distances.values()))) for distances in step.gradients]
        place = f"at step {number}"
        wholes += _worst([_Row("gradient", whole.relative(), limits.gradient, place) for _, whole in of_passes])
        parameters += _worst(
            [
                _Row(
                    "worst parameter", d.relative(limits.least_share * whole.size), limits.parameter, f"{name}, {place}"
                )
                for distances, whole in of_passes
                for name, d in distances.items()
            ]
        )
    return [*_worst(wholes, limits.once), *_worst(parameters, limits.once)]


def _update_rows(steps: dict[int, StepGaps], gaps: Gaps, limits: Limits) -> list[_Row]:
    limit = _MUON_UPDATE if any("muon" in name.lower() for name in gaps.optimizers) else limits.update
    updates = []
    others = []
    for number, step in steps.items():
        for name, distance in step.updates.items():
            if distance != Distance():
                updates.append(_Row("update", distance.relative(), limit, f"{name}, at step {number}"))
        for name, distance in step.others.items():
            if distance != Distance():
                others.append(_Row("other state", distance.relative(), limits.parameter, f"{name}, at step {number}"))
    return [*_worst(updates), *_worst(others)]


def _evaluation_rows(gaps: Gaps, limits: Limits, *, is_exact: bool) -> list[_Row]:
    rows = []
    if gaps.outputs:
        rows.append(_Row("evaluation's outputs", combined(gaps.outputs).relative(), limits.gradient))
    if gaps.num_predictions:
        rows.append(_Row("predictions", gaps.num_turned / gaps.num_predictions, limits.turned))
    for name, pairs in gaps.results.items():
        rows += _worst([_metric_row(name, pair, limits, is_exact=is_exact) for pair in reversed(pairs)])
    return rows


def _metric_row(name: str, pair: tuple[Any, Any], limits: Limits, *, is_exact: bool) -> _Row:
    gap = max((distance.relative(_LEAST_METRIC if is_exact else 1) for distance in distances_in(*pair)), default=0)
    return _Row(name, gap, _METRIC if is_exact else limits.loss, _pair(*pair))


def _worst(rows: list[_Row], once: float = 1) -> list[_Row]:
    """The row with the largest gap, if there is any. It may be `once` times its limit, if the others are far below."""
    if not rows:
        return []
    worst, *others = sorted(rows, key=lambda row: -row.gap)
    is_excused = bool(others) and others[0].gap <= worst.limit / min(once, 3) and worst.gap <= once * worst.limit
    return [_Row(worst.title, worst.gap, worst.limit, worst.detail, is_excused)]


def _pair(theirs: Any, own: Any) -> str:
    shown = [
        f"{value:.6g}" if isinstance(value, float) else textwrap.shorten(str(value), 40) for value in (theirs, own)
    ]
    return f"{shown[0]} on the ranks, {shown[1]} in one process"
