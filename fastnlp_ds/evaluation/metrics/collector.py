"""Bringing all ranks' part of one pass to the metrics on rank 0.

A metric that adds up is updated where the batch is, and only its sums travel. For any other, each rank records the
calls of `update`, and rank 0 makes them in one process's order. The ranks hand those over every few batches.
"""

import functools
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastNLP import Metric
from fastNLP.core.metrics.utils import _is_torchmetrics_metric
from torch.nn.modules.module import register_module_forward_pre_hook

from fastnlp_ds import overrides
from fastnlp_ds.data.streams import streams
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.one_rank import world_of_one
from fastnlp_ds.evaluation.metrics import copies
from fastnlp_ds.evaluation.metrics.additive import additive_state, feeding_methods
from fastnlp_ds.evaluation.metrics.model_attributes import ModelAttributes
from fastnlp_ds.evaluation.metrics.state import Attributes, Sums, packed
from fastnlp_ds.training.runtime import Runtime

_BYTES_OF_A_ROUND = 64 * 2**20  # that rank 0 gets from all ranks together, unless one batch of each is more
_MOST_BATCHES_IN_A_ROUND = 32
_BOOKKEEPING = {  # fastNLP's, and torchmetrics'
    *("_updated", "_cannot_change_element", "_call_gather_object", "_check_get_metric", "aggregate_when_get_metric"),
    *("_update_count", "_computed", "_forward_cache", "_enable_grad", "_to_sync", "training"),
}
_METRIC_CODE = "A metric's code"
Place = tuple[float, int]  # of a batch in one process's order


def supported(metrics: list[Any]) -> list[Any]:
    """fastNLP's and torchmetrics' among an Evaluator's metrics, each once."""
    return list(
        {id(each): each for each in metrics if isinstance(each, Metric) or _is_torchmetrics_metric(each)}.values()
    )


def _updating_methods(metric: Any) -> list[str]:
    return ["update", *([] if isinstance(metric, Metric) else ["forward"]), *feeding_methods(metric)]


class Collector:
    """Collects for the metrics from one of their resets to the next.

    :param are_shares: whether the driver has split the data. Otherwise ranks that have the same data count once.
    :param wait: returns when all ranks have called it, and meanwhile takes part in their forward passes.
    """

    def __init__(self, metrics: list[Any], runtime: Runtime, *, are_shares: bool, wait: Callable[[], None]) -> None:
        self._metrics = supported(metrics)
        self._runtime = runtime
        self._rank = runtime.mesh.rank
        self._is_alone = collectives.alone()
        self._wait = wait
        self._sums = {}
        for number, metric in enumerate(self._metrics):
            if (state := additive_state(metric)) is not None:
                self._sums[number] = Sums(metric, state)
        self._ordered = {number: each for number, each in enumerate(self._metrics) if number not in self._sums}
        self._methods: dict[tuple[int, str], Any] = {
            (number, name): getattr(metric, name)
            for number, metric in self._ordered.items()
            for name in _updating_methods(metric)
        }
        self._attributes = ModelAttributes(runtime.model, self._ordered.values())
        is_watched = self._rank > 0 and not self._is_alone
        self._unfed = {n: Attributes(each, with_elements=True) for n, each in enumerate(self._metrics) if is_watched}
        self._counted = list(range(0, runtime.mesh.size, runtime.group.size))  # the ranks whose batches count
        self._may_be_copies = not are_shares and len(self._counted) > 1 and bool(self._metrics)
        self._description: dict[str, list[Any]] = {}

        self._place: Place = 0, self._rank
        self._calls: list[tuple[Place, int, str, bytes]] = []  # this rank's since the last round
        self._num_batches = 0  # since the last round
        self._round_length = 1
        self._waiting: list[tuple[Place, int, str, bytes]] = []  # on rank 0, for an earlier batch to arrive
        self._is_updating = False
        self._failure: Exception | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A block in which the metrics that do not add up have their updates recorded."""
        with ExitStack() as stack:
            for number, name in self._methods:
                method = functools.partial(self._record, number, name)
                update = self._methods[number, "update"]
                vars(method)["__wrapped__"] = update.__wrapped__  # from which fastNLP learns the fields
                stack.enter_context(overrides.own_attribute(self._ordered[number], name, method))
            yield

    def _record(self, number: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_alone or self._is_updating:
            with world_of_one(_METRIC_CODE):
                return self._methods[number, name](*args, **kwargs)
        if self._rank in self._counted:
            what = f"The inputs of {type(self._metrics[number]).__name__}"
            with self._noting_failure():
                call = packed((args, kwargs, self._attributes.changed()), what)
                self._calls.append((self._place, number, name, call))
        return None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Keep an error for the next round, where all ranks raise it."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def begin_batch(self, loader: Any, batch: Any) -> None:
        """Note that the next updates are of this batch."""
        if self._may_be_copies and not self._description and not self._is_alone:
            self._description = copies.describe(loader, batch)
        is_dealt = streams.ways_of(loader) > 1  # by each worker, and so not always in turns
        self._place = loader.reader.waiting[-1].number if is_dealt else self._place[0] + 1, self._rank

    def end_batch(self) -> None:
        """Hand over the recorded calls if a round is due. All ranks must go on to `finish`."""
        self._num_batches += 1
        if self._ordered and not self._is_alone and self._num_batches >= self._round_length:
            self._round(is_busy=True, is_cut=False)

    def finish(self, *, is_cut: bool) -> None:
        """Take part in rounds until all ranks are here. `is_cut` says that this one has left batches out."""
        with self._noting_failure():
            self._refuse_other_changes()
        while self._round(is_busy=False, is_cut=is_cut):
            pass

    def _refuse_other_changes(self) -> None:
        """Raise if a metric has got data on this rank in a way that does not reach rank 0."""
        for number, attributes in self._unfed.items():
            metric = self._metrics[number]
            sums = self._sums.get(number)
            for name in attributes.take_changes().keys() - _BOOKKEEPING:
                if not (sums and sums.may_change(name)):
                    raise RuntimeError(
                        f"The evaluation changes {type(metric).__name__}.{name} outside its update(), so that would "
                        f"hold one rank's share. Hand the metric its data through update()."
                    )

    def _round(self, *, is_busy: bool, is_cut: bool) -> bool:
        """Returns whether any rank has more batches."""
        self._wait()
        if self._is_alone:
            return False
        size = sum(len(call[-1]) for call in self._calls) // max(self._num_batches, 1)
        differing, (any_busy, any_cut, any_failed, size) = consistency.compare(
            "the metrics of an evaluation", list(self._ordered), is_busy, is_cut, self._failure is not None, size
        )
        if differing:
            raise ValueError("The ranks have different metrics. Give the same ones to every rank.")
        if any_failed:
            collectives.together(self._raise_failure)
        if self._may_be_copies:
            descriptions = collectives.gather(self._description)
            self._counted = [self._counted[at] for at in copies.originals([descriptions[r] for r in self._counted])]
            self._may_be_copies = False
        own = self._calls, self._place if is_busy else (math.inf, 0)
        self._calls = []
        self._num_batches = 0
        self._round_length = min(_BYTES_OF_A_ROUND // max(size * len(self._counted), 1), _MOST_BATCHES_IN_A_ROUND)
        if self._ordered and not any_cut and (found := collectives.gather_on_rank_zero(own)):
            self._update([found[rank] for rank in self._counted])
        return bool(any_busy)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _update(self, found: list[tuple[list[Any], Place]]) -> None:
        """Make the calls that no batch which is yet to come can precede."""
        complete = min(place for _, place in found)
        calls = sorted([*self._waiting, *(call for calls, _ in found for call in calls)], key=lambda call: call[0])
        self._waiting = [call for call in calls if call[0] > complete]
        with self._noting_failure(), self._as_one_process():
            for _, number, name, arguments in calls[: len(calls) - len(self._waiting)]:
                args, kwargs, left = pickle.loads(arguments)
                with self._attributes.showing(left):
                    self._methods[number, name](*args, **kwargs)

    def results(self, compute: Callable[[], Any]) -> Any:
        """What `compute` returns on rank 0, whose metrics first take in the others' sums. It follows `finish`."""
        if self._is_alone:
            return self._computed(compute)
        is_sent = self._rank and self._rank in self._counted
        gains = {number: sums.take_gains() for number, sums in self._sums.items()} if is_sent else {}
        found = collectives.gather_on_rank_zero(packed(gains, "A metric's sums"))

        def on_rank_zero() -> bytes:
            self._raise_failure()
            for each in map(pickle.loads, found):
                for number in filter(each.get, each):
                    self._sums[number].add(each[number])
            return packed(self._computed(compute), "The metrics' results")

        return pickle.loads(collectives.share(collectives.on_rank_zero(on_rank_zero)) or b"")

    def _computed(self, compute: Callable[[], Any]) -> Any:
        with self._as_one_process(), unaggregated(self._metrics):
            return compute()

    @contextmanager
    def _as_one_process(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(world_of_one(_METRIC_CODE))
            stack.enter_context(overrides.attribute(self, "_is_updating", True))
            if self._runtime.sliced_by or not self._runtime.sharding.is_whole:
                stack.enter_context(register_module_forward_pre_hook(self._refuse_model))
            yield

    def _refuse_model(self, module: Any, _: Any) -> None:
        if self._runtime in Runtime.holding(module):
            raise RuntimeError(
                "A metric calls the model, whose weights are split over the ranks, and metrics run on rank 0 alone. "
                "Make that call in evaluate_step, and return what the metric needs."
            )


@contextmanager
def unaggregated(metrics: list[Any]) -> Iterator[None]:
    """A block in which fastNLP's metrics take their state for that of all the data, and do not warn that it is not."""
    with ExitStack() as stack:
        for metric in metrics:
            if isinstance(metric, Metric):
                stack.enter_context(overrides.attribute(metric, "aggregate_when_get_metric", False))
        yield
