"""Checking that all ranks were set up alike. Otherwise they would hang or drift apart."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from fastNLP import CheckpointCallback, LoadBestModelCallback
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.presets import Config
from fastnlp_ds.distributed import consistency
from fastnlp_ds.parallel import tables
from fastnlp_ds.zero.attributes import whole_shape_of
from fastnlp_ds.zero.user_optimizer import Optimizers

_MAY_DIFFER = ("nvme_path", "tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler")
_SAVERS = (CheckpointCallback, LoadBestModelCallback)
_SAME_FILES = "Start every rank with the same script, arguments and files."


def check_set_up(model: nn.Module, optimizer: Optimizers | None, config: Config) -> None:
    """Raise on all ranks unless they have the same model, config and optimizer."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    tensors: dict[str, Any] = {name: (tuple(whole_shape_of(p)), p.requires_grad) for p, name in names.items()}
    for layer in tables.layers(model).values():  # each rank's share of the rows may differ
        tensors[names[layer.weight]] = (layer.num_embeddings, layer.embedding_dim), layer.weight.requires_grad
    tensors |= {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in model.named_buffers()}
    advice = "Every rank runs the whole script, so sort any set or listing that decides the model."
    _check("built another model", tensors, advice, ordered=True)
    _check("has another config", dict(_flattened(config)), _SAME_FILES)
    groups = {
        f"group {index}": group | {"params": [names.get(parameter) for parameter in group["params"]]}
        for index, group in enumerate(optimizer.param_groups if optimizer else [])
    }
    _check("built another optimizer", {"class": optimizer and optimizer.name, **dict(_flattened(groups))}, advice)


def follow(trainer: Any) -> None:
    """Compare a new Trainer's length now, and whether it resumes whenever it runs."""
    every = trainer.evaluate_every if isinstance(trainer.evaluate_every, int) else "a function"
    stated = {"n_epochs": trainer.n_epochs, "n_batches": trainer.n_batches, "evaluate_every": every}
    _check("built another Trainer", stated | {"having an evaluator": trainer.evaluator is not None}, _SAME_FILES)
    savers = [type(each).__name__ for each in trainer.callback_manager.all_callbacks if isinstance(each, _SAVERS)]
    advice = "Give those to every rank, outside any `if rank == 0`. They see to it that each file is written once."
    _check("built another Trainer", {"the callbacks that save": savers}, advice)
    run = trainer.run

    @functools.wraps(run)
    def checked_run(*args: Any, **kwargs: Any) -> Any:
        resumes = inspect.signature(run).bind(*args, **kwargs).arguments.get("resume_from") is not None
        advice = "Keep the checkpoints in a folder that all hosts share."
        _check("starts another run", {"having a checkpoint to resume from": resumes}, advice)
        return run(*args, **kwargs)

    trainer.run = checked_run


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and key not in _MAY_DIFFER:
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _MAY_DIFFER and isinstance(value, int | float | str | list | tuple | None):
            yield f"{prefix}{key}", repr(value)


def _check(complaint: str, own: dict[str, Any], advice: str, *, ordered: bool = False) -> None:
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
