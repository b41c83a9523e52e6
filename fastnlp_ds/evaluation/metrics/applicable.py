"""Giving each of an Evaluator's dataloaders the metrics that can read its outputs.

That is for a model whose outputs differ from loader to loader, as a language model scores labelled rows and continues
prompts. It says so with the attribute `outputs_vary = True`. fastNLP gives every metric every loader.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives


class Applicable:
    """Follows one run over several loaders. A metric that can read none gets the last, and raises there."""

    def __init__(self, wrapper: Any, num_loaders: int) -> None:
        """:param wrapper: fastNLP's holder of the metrics."""
        self._wrapper = wrapper
        self._num_left = num_loaders
        self._unused = set(wrapper._metric_names)
        self._left_out: set[str] | None = None  # of this loader, from its first batch on

    @staticmethod
    def is_for(model: Any, num_loaders: int) -> bool:
        """Whether a run needs one."""
        return num_loaders > 1 and any(getattr(module, "outputs_vary", False) for module in model.modules())

    @contextmanager
    def updating(self, batch: Any, outputs: Any) -> Iterator[None]:
        """A block in which only the metrics that find their arguments are there."""
        if self._left_out is None:
            fields = {name for each in (batch, outputs) if isinstance(each, Mapping) for name in each}
            unfed = {name for name, metric in self._named() if not _required_by(metric) <= fields}
            self._left_out = unfed - self._unused if self._num_left == 1 else unfed
        with self._without(self._left_out):
            yield

    @contextmanager
    def ending(self) -> Iterator[None]:
        """The same for the loader's results. Collective."""
        found = [each for each in collectives.gather(self._left_out) if each is not None]
        left_out = set.intersection(*found) if found else set()
        self._unused &= left_out
        self._num_left -= 1
        self._left_out = None
        with self._without(left_out):
            yield

    def _named(self) -> list[tuple[str, Any]]:
        return list(zip(self._wrapper._metric_names, self._wrapper._metrics, strict=True))

    @contextmanager
    def _without(self, left_out: set[str]) -> Iterator[None]:
        kept = {name: metric for name, metric in self._named() if name not in left_out}
        with (
            overrides.attribute(self._wrapper, "_metric_names", list(kept)),
            overrides.attribute(self._wrapper, "_metrics", list(kept.values())),
        ):
            yield


def _required_by(metric: Any) -> set[str]:
    update = getattr(getattr(metric, "update", None), "__wrapped__", None)
    parameters = inspect.signature(update).parameters.values() if update else []
    return {each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD}
