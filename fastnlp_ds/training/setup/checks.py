"""Checking that all ranks were set up alike. Otherwise they would hang or drift apart."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.presets import Config
from fastnlp_ds.distributed import consistency
from fastnlp_ds.parallel import tables
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers

_MAY_DIFFER = ("nvme_path", "tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler")
SAME_FILES = "Start every rank with the same script, arguments and files."


def check_set_up(model: nn.Module, optimizer: Optimizers | None, config: Config) -> None:
    """Raise on all ranks unless they have the same model, config and optimizer."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    tensors: dict[str, Any] = {name: (tuple(layout_of(p).shape), p.requires_grad) for p, name in names.items()}
    for layer in tables.layers(model).values():  # each rank's share of the rows may differ
        tensors[names[layer.weight]] = (layer.num_embeddings, layer.embedding_dim), layer.weight.requires_grad
    tensors |= {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in model.named_buffers()}
    advice = "Every rank runs the whole script, so sort any set or listing that decides the model."
    check_same("built another model", tensors, advice, ordered=True)
    check_same("has another config", dict(_flattened(config)), SAME_FILES)
    groups = {
        f"group {index}": group | {"params": [names.get(parameter) for parameter in group["params"]]}
        for index, group in enumerate(optimizer.param_groups if optimizer else [])
    }
    check_same("built another optimizer", {"class": optimizer and optimizer.name, **dict(_flattened(groups))}, advice)


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and key not in _MAY_DIFFER:
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _MAY_DIFFER and isinstance(value, int | float | str | list | tuple | None):
            yield f"{prefix}{key}", repr(value)


def check_same(complaint: str, own: dict[str, Any], advice: str, *, ordered: bool = False) -> None:
    """Raise on all ranks unless they have these values. `complaint` completes "Rank 1 ... than rank 0"."""
    first, *others = consistency.compare("the set-up of a Trainer or a run", own).differing or [own]
    for rank, other in enumerate(others, start=1):
        differing = [key for key in first | other if first.get(key) != other.get(key)]
        if not differing and ordered and list(first) != list(other):
            differing = ["the order of its parameters"]
        if differing:
            there, here = (str(values.get(differing[0], "absent"))[:80] for values in (first, other))
            shown = "" if there == here else f" ({differing[0]} is {here}, and {there} on rank 0)"
            raise ValueError(
                f"Rank {rank} {complaint} than rank 0: they differ in {messages.some(differing)}{shown}. {advice}"
            )
