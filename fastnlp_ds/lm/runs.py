"""Taking a batch that does not fit, or that has more documents than `micro_batch_size`, a run of them at a time."""

import dataclasses
import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.hf import routers
from fastnlp_ds.hf.models import base_of, padding_token
from fastnlp_ds.lm.packing import BY_ROW, IGNORED, Batch
from fastnlp_ds.lm.scoring import Route, Scores, score
from fastnlp_ds.lm.shortcuts import activations
from fastnlp_ds.tensors import map_tensors
from fastnlp_ds.training.chunks.settings import has_hooks_within
from fastnlp_ds.training.rows import budget, recompute

_WITH_ALL_KEPT = 2  # at most, since a replay also keeps the activations that `fewer_kept` would not


def score_in_runs(model: Any, batch: Batch, route: Route, *, summed: bool) -> Scores:
    """What `score` gives. If the batch is cut, each run keeps nothing, and backward runs it again."""
    if batch.lengths is not None and not route.packs:
        batch = batch.padded(padding_token(model))
    lengths = batch.widths()
    growth = _WITH_ALL_KEPT if route.packs and torch.is_grad_enabled() else 1
    leanest = dataclasses.replace(route, keeps_fewer=growth > 1)
    runs = budget.runs(model, lengths, functools.partial(_probe_scoring, model, batch, leanest), growth)
    if len(runs) == 1 or stays_whole(model, batch, route):
        is_worth_it = activations.pays(model, sum(lengths), batch.device) or budget.is_tight(model, lengths, growth)
        return score(model, batch, leanest if is_worth_it else route, summed=summed)
    forward = functools.partial(_values, model, route, max(lengths))
    parts = []
    routings = []
    for run in runs:
        values, *routing = recompute.run(model, forward, (rows_for(batch, run),), {}, batch.device)
        parts.append(values if run else values[:0])
        routings.append([own if run else own * 0 for own in routing])
    values = torch.cat(parts)
    totals = tuple(torch.stack(each).sum(0) for each in zip(*routings, strict=True))
    return Scores(values.sum() if summed else values, batch, batch.targets()[0], routing=totals)


def rows_for(batch: Batch, run: range) -> Batch:
    """For an empty run it is the shortest document, which keeps this rank in step with the others."""
    if not run:
        lengths = batch.widths()
        shortest = lengths.index(min(lengths))
        run = range(shortest, shortest + 1)
    return batch.part(run)


def _values(model: Any, route: Route, longest: int, batch: Batch) -> tuple[torch.Tensor, ...]:
    with ExitStack() as stack:
        for rotary in _rotaries(model, "longrope") if batch.lengths else ():
            stack.enter_context(overrides.around_forward(rotary, _with_position, longest - 1))
        scores = score(model, batch, route, width=longest)
    return scores.values, *scores.routing


def _with_position(last: int, forward: Any, x: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a rotary embedding that picks its frequencies by the largest position, as it would on the whole batch."""
    outputs = forward(x, nn.functional.pad(position_ids, (0, 1), value=last), *args, **kwargs)
    return map_tensors(outputs, lambda tensor: tensor[:, :-1])


def _rotaries(model: Any, kind: str) -> list[nn.Module]:
    return [module for module in model.modules() if kind in str(vars(module).get("rope_type"))]


def stays_whole(model: Any, batch: Batch, route: Route) -> bool:
    """Whether cutting could change the result. It then says so."""
    if route.is_watched or has_hooks_within(model):
        why = "a hook within it must see the whole batch"
    elif route.mixes_rows:
        why = "a row's results depend on the other rows"
    elif route.adds_loss and not batch.inputs.keys().isdisjoint(BY_ROW):
        why = "its adapter takes an input for each row, and may add a term to the loss"
    elif route.adds_loss:
        why = "it adds a term of its own to the loss, which may mix rows"
    elif names := batch.unsplittable_inputs():
        why = f"nothing shows which part of {messages.some(names)} belongs to which row"
    elif _rotaries(model, "dynamic"):
        why = "its dynamic rotary embedding changes with each pass"
    else:
        return False
    messages.warn_once(
        f"The batches of {type(base_of(model)).__name__} are not cut to micro_batch_size or to the free memory, since "
        f"{why}. If one does not fit, use a smaller batch_size with more accumulation_steps, and raise with them "
        f"any number of batches, such as a warm-up's."
    )
    return True


def _probe_scoring(model: Any, batch: Batch, route: Route, row: int) -> None:
    """A head that runs in chunks gets no labels, since its memory does not grow with them."""
    alone = batch.part(range(row, row + 1))
    if route.finish is not None:
        alone = dataclasses.replace(alone, labels=torch.full_like(alone.labels, IGNORED))
    with routers.computed_by(model, routers.of_one_batch):
        score(model, alone, route)
