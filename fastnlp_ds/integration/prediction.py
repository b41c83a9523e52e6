"""A model's outputs for every sample of a dataloader, on every rank and in one process's order."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from fastNLP import Evaluator
from fastNLP.core.dataloaders import OverfitDataLoader

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding import loaders, orders, reading
from fastnlp_ds.data.sharding.samplers import DealtBatches
from fastnlp_ds.data.streams import streams
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.evaluation.entry import Breaks, evaluating
from fastnlp_ds.tensors import moved, tensors_in


def predict(driver: Any, dataloader: Any, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Run an Evaluator with these settings over the loader, and return a dict for each sample. Collective."""
    if not isinstance(dataloader, torch.utils.data.DataLoader | OverfitDataLoader):
        raise TypeError(f"predict takes one DataLoader, not a {type(dataloader).__name__}.")

    def run() -> list[dict[str, Any]]:
        with driver.runtime.access.paused("a prediction"):
            return _predict(driver, dataloader, settings)

    with evaluating(driver.runtime, "driver.predict()", driver):
        return Breaks.of(driver.runtime.job).run(run)


def _predict(driver: Any, dataloader: Any, settings: dict[str, Any]) -> list[dict[str, Any]]:
    model = driver.unwrap_model()
    own = list[dict[str, Any]]()

    def collect(evaluator: Any, batch: Any) -> None:
        own.append(moved(_fields(evaluator.evaluate_step(batch)), CPU))

    quiet = {"progress_bar": None, "verbose": 0, "use_dist_sampler": not collectives.alone()}
    evaluator = Evaluator(model, dataloader, driver=driver, evaluate_batch_step_fn=collect, **quiet, **settings)
    loader = evaluator.dataloaders[None]
    if orders.has_order(dataloader):
        loader = evaluator.dataloaders[None] = loaders.in_own_order(dataloader, loader, collectives.share)
    if isinstance(loader, streams.SplitStream):
        loader.reader.waiting = type(loader.reader.waiting)()  # of any length
    with overrides.evaluation_mode(model):
        evaluator.run()
    numbered = collectives.together(lambda: list(zip(_places(loader, len(own)), own, strict=True)))
    found = collectives.gather(numbered if driver.runtime.group.leads or collectives.alone() else [])
    batches = sorted((batch for each in found for batch in each), key=lambda batch: batch[0][0])
    return [sample for (_, size), outputs in batches for sample in _samples(outputs, size)]


def _places(loader: Any, count: int) -> list[tuple[int, int | None]]:
    """For each of this rank's batches, a number to sort it by, and its samples if the loader has batched them."""
    if isinstance(loader, streams.SplitStream):
        places = [(each.number, each.size if each.batched else None) for each in loader.reader.waiting]
    elif isinstance(loader, OverfitDataLoader):
        places = [(each.number, None) for each in reading.fetched_of(loader)]
    else:
        dealer = orders.order_of(loader)
        assert isinstance(dealer, DealtBatches)
        sizes = [len(each) if loader.batch_sampler or isinstance(each, list) else None for each in dealer]
        places = [(dealer.rank + at * dealer.world_size, size) for at, size in enumerate(sizes)]
    if len(places) != count:
        raise RuntimeError(
            f"The dataloader gave {count} batches where its sampler has {len(places)}, so samples are missing. A "
            f"StopIteration that is raised in __getitem__ or the collate function does that."
        )
    return places


def _fields(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) and dataclasses.is_dataclass(outputs):
        outputs = {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    if not isinstance(outputs, Mapping):
        raise TypeError(f"For predict, evaluate_step must return a dict, not a {type(outputs).__name__}.")
    return {key: value for key, value in outputs.items() if not hasattr(value, "get_seq_length")}  # Transformers' cache


def _samples(outputs: dict[str, Any], size: int | None) -> list[dict[str, Any]]:
    if size is None:  # the dataset holds ready batches
        lengths = [len(t) for t in tensors_in(outputs) if t.dim()] + [
            len(v) for v in outputs.values() if type(v) is list
        ]
        size = next(iter(lengths), 1)
    return _split(outputs, size, "")


def _split(value: Any, size: int, path: str) -> list[Any]:
    """The value for each sample. One for the whole batch, such as a mean loss, is repeated."""
    if isinstance(value, Mapping):
        columns = {key: _split(item, size, f"{path}[{key!r}]") for key, item in value.items()}
        return [{key: column[at] for key, column in columns.items()} for at in range(size)]
    if value is None or isinstance(value, numbers.Number | str) or getattr(value, "ndim", None) == 0:
        return [value] * size
    if isinstance(value, tuple) and value and all(getattr(item, "shape", ())[:1] == (size,) for item in value):
        return list(zip(*(_split(item, size, path) for item in value), strict=True))  # such as each layer's states
    if isinstance(value, torch.Tensor | np.ndarray | list | tuple) and len(value) == size:
        return [item.clone() for item in value] if isinstance(value, torch.Tensor) else list(value)
    if size == 1:
        return [value]
    found = f"{len(value)} entries" if hasattr(value, "__len__") else f"a {type(value).__name__}"
    raise ValueError(
        f"The output {path} is {found} for a batch of {size} samples, so predict cannot tell which is whose. Have "
        f"evaluate_step return tensors with the samples along their first dimension, or lists with one entry for each."
    )
