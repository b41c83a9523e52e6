"""A causal model's log-probabilities for the labels of a batch, by the fastest route that is right for it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnlp_ds import overrides
from fastnlp_ds.devices.kernels import sent, upload
from fastnlp_ds.hf import routers
from fastnlp_ds.hf.models import padding_token
from fastnlp_ds.lm import adapters
from fastnlp_ds.lm.packing import Batch
from fastnlp_ds.lm.shortcuts import activations, attention, embedding, head, prefixes


@dataclass(frozen=True, kw_only=True)
class Route:
    """How a model is run. The default is the plain way: padded, with its whole logits."""

    packs: bool = False
    finish: Sequence[head.Operation] | None = None  # what follows its head, if that can run in chunks
    shares: bool = False  # whether a prefix that packed documents have in common runs once. It needs both of the above
    adds_loss: bool = False  # whether its loss is more than the cross-entropy and a router's loss
    keeps_fewer: bool = False  # whether backward computes the cheapest activations again
    has_usual_loss: bool = False  # whether its own loss is known to be those
    mixes_rows: bool = False  # whether a row's results depend on the other rows of a padded batch
    pads_embedding: bool = False  # whether the embedding of a packed batch runs on padded rows
    is_watched: bool = False  # whether a hook must see the whole batch


@dataclass(frozen=True)
class Scores:
    """The labels' log-probabilities, or their sum."""

    values: torch.Tensor
    batch: Batch
    places: np.ndarray[Any, Any]
    added_loss: torch.Tensor | float = 0.0
    routing: tuple[torch.Tensor, ...] = ()  # the statistics of its routers, if its loss has a term for them

    def other_terms(self, model: Any) -> torch.Tensor | float:
        """What the model adds to its cross-entropy. A router's loss is that of all replicas' batches: collective."""
        balancing = (routers.coefficient_of(model) * routers.loss_of(model, own) for own in self.routing)
        return sum(balancing, self.added_loss)

    def by_document(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each document's log-likelihood, and its number of labels."""
        numbers = self.batch.numbers()[self.places]
        documents, counts = upload([numbers, np.bincount(numbers, minlength=len(self.batch))], self.batch.device)
        return self.values.new_zeros(len(self.batch)).index_add(0, documents, self.values), counts.clone()


def score(model: Any, batch: Batch, route: Route, *, summed: bool = False, width: int = 0) -> Scores:
    """Run the model once. If the batch is part of another, `width` is that of the other's longest document."""
    if batch.lengths is not None and not route.packs:
        batch = batch.padded(padding_token(model))
    places, targets = batch.targets()
    sharing = prefixes.find(batch.input_ids, batch.lengths) if route.shares and batch.lengths else None
    routing = []

    def note_routing(logits: Any, top_k: int, mask: torch.Tensor | None) -> None:
        if torch.is_grad_enabled():  # a token of a shared prefix counts for each of its documents
            counts = upload([np.bincount(sharing.sources)], batch.device)[0] if sharing else mask
            routing.append(routers.statistics(logits, top_k, counts))

    with ExitStack() as stack:
        inputs = {"use_cache": False, "return_dict": True}
        inputs |= stack.enter_context(attention.inputs_for(model, batch, sharing))
        stack.enter_context(adapters.recomputing_with_hooks(model, batch.device))
        if route.pads_embedding and batch.lengths:
            stack.enter_context(embedding.padded(model, batch.lengths, width or max(batch.lengths), batch.device))
        if route.keeps_fewer:
            stack.enter_context(activations.fewer_kept())
        if not route.adds_loss:
            stack.enter_context(routers.computed_by(model, note_routing))
        if route.finish is not None:
            rows, labels = upload([sharing.sources[places] if sharing else places, targets], batch.device)
            values = _in_chunks(model, inputs, route.finish, rows, labels, summed)
            return Scores(values, batch, places, routing=tuple(routing))
        outputs = model(**inputs, **({"labels": sent(batch.labels, batch.device)} if route.adds_loss else {}))
    values = of_logits(outputs.logits, batch)
    added = 0.0
    if route.adds_loss:  # without labels its loss is NaN. Backward must pass it all the same, as on the other ranks
        added = outputs.loss + values.mean() if len(values) else outputs.loss.nan_to_num() * 0
    return Scores(values.sum() if summed else values, batch, places, added, tuple(routing))


def of_logits(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The labels' log-probabilities. Any tokens that prompt tuning has put in front are passed over."""
    places, targets = upload(batch.targets(), batch.device)
    rows = logits[:, -batch.input_ids.shape[1] :].flatten(0, 1).index_select(0, places)
    return -torch.nn.functional.cross_entropy(rows.float(), targets, reduction="none")


def _in_chunks(
    model: Any,
    inputs: dict[str, Any],
    finish: Sequence[head.Operation],
    places: torch.Tensor,
    targets: torch.Tensor,
    summed: bool,
) -> torch.Tensor:
    """The chunks run within the model's one call of its head, so stage 3 gathers and frees its weight as usual."""
    module = model.get_output_embeddings()
    found = list[torch.Tensor]()

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape[:-1] != inputs["input_ids"].shape:
            raise ValueError("The model's head does not get one state for each token.")
        return head.log_probabilities(module, finish, hidden.flatten(0, 1), places, targets, summed=summed)

    def take(_: Any, arguments: tuple[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
        found.append(values)
        return arguments[0].new_zeros(1, 1, 1)  # for the model to finish in place of logits

    with overrides.own_attribute(module, "forward", forward), module.register_forward_hook(take):
        model(**inputs)
    (values,) = found
    return values
