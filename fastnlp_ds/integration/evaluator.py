"""What our driver adds to fastNLP's Evaluator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from fastNLP import Evaluator, logger
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding import loaders, position
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Part, do_nothing
from fastnlp_ds.evaluation.entry import Breaks, evaluating
from fastnlp_ds.evaluation.loop import check_streams
from fastnlp_ds.evaluation.metrics.applicable import Applicable
from fastnlp_ds.evaluation.metrics.collector import Collector, supported
from fastnlp_ds.evaluation.metrics.state import Attributes, apply_changes
from fastnlp_ds.training.runtime import Runtime


def construct(evaluator: Any, model: Any, initialise: Callable[[], None]) -> None:
    """Build an Evaluator, and give it the mixin. One for a model that is in an engine may be built on rank 0 alone."""
    holders = Runtime.holding(model) if isinstance(model, nn.Module) else []
    with ExitStack() as stack:
        if holders and not collectives.alone():
            runtime = holders[0]
            meeting = runtime.calls.entered("Evaluator()", runtime, lambda: Part(do_nothing, runtime))
            if stack.enter_context(meeting):
                stack.enter_context(collectives.as_if_alone("Evaluator()"))
                runtime.belong_to(evaluator)  # the Trainer may be gone, and one rank cannot build another engine
        logger.addFilter(_is_true_of_ours)
        stack.callback(logger.removeFilter, _is_true_of_ours)
        initialise()
        if not hasattr(evaluator.driver, "follow_evaluator"):
            return
        evaluator.driver.runtime.calls.register(evaluator)
    if evaluator.progress_bar == "raw" and evaluator.verbose <= 1:
        evaluator.progress_bar = None  # all that it would print is a row of stars
    evaluator.driver.follow_evaluator(evaluator)
    overrides.add_mixin(evaluator, EvaluatorMixin, in_front=False)
    evaluator._shares_batches = bool(evaluator._dist_sampler) and evaluator.driver.runtime.group.size > 1
    evaluator._shares = []


def _is_true_of_ours(record: Any) -> bool:
    """fastNLP warns that a metric which does not aggregate will see one rank's share."""
    return "`aggregate_when_get_metric` is False" not in str(record.msg)


class _Pass:
    """A dataloader as an Evaluator's loop gets it. It tells the collector of each batch, and ends at a preemption."""

    def __init__(self, loader: Any, collector: Collector | None, breaks: Breaks) -> None:
        self._loader = loader
        self._collector = collector
        self._breaks = breaks

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._breaks.until_break(iter(self._loader)):
            if self._collector:
                self._collector.begin_batch(position.bare(self._loader), batch)
            yield batch
            if self._collector:
                self._collector.end_batch()


class _StockEvaluator(Evaluator):  # type: ignore[misc]
    """Keeps fastNLP's own methods, whose names in Evaluator itself lead to the mixin."""

    run = Evaluator.run
    get_metric = Evaluator.get_metric


class EvaluatorMixin(_StockEvaluator):
    """Stands behind any subclass of the user's, which may choose the data, or the ranks, before it calls `run`."""

    _shares: list[
        tuple[Any, Any]
    ]  # the loaders that the script has put into `dataloaders`, each with this rank's share
    _collector: Collector | None = None
    _attributes: list[Attributes] | None = None  # of rank 0's metrics, from a run's first pass on
    _is_in_pass = False
    _applicable: Applicable | None = None  # in a run whose loaders may each need other metrics

    @overrides.signature_of(Evaluator.run)
    def run(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self.driver.runtime
        loop = self.evaluate_batch_loop
        with evaluating(runtime, "evaluator.run()", self), ExitStack() as stack:
            stack.enter_context(overrides.attribute(self, "dataloaders", self.__own_loaders()))
            stack.enter_context(overrides.own_attribute(loop, "run", functools.partial(self.__run_pass, loop.run)))
            stack.enter_context(overrides.own_attribute(self, "_attributes", None))
            results = Breaks.of(runtime.job).run(functools.partial(self.__run_loaders, *args, **kwargs))
            self.__copy_attributes()
            return results

    def __run_loaders(self, *args: Any, **kwargs: Any) -> Any:
        count = len(self.dataloaders)
        varies = Applicable.is_for(self.driver.runtime.model, count)
        with overrides.own_attribute(self, "_applicable", Applicable(self.metrics_wrapper, count) if varies else None):
            return super().run(*args, **kwargs)

    def __own_loaders(self) -> dict[Any, Any]:
        """This rank's share of each loader, also of one that the script has set. A rank that is alone reads all."""
        given: dict[Any, Any] = self.dataloaders
        if not self._dist_sampler:
            return given
        if collectives.alone():
            return {name: loaders.for_one_process(loader) for name, loader in given.items()}
        known = {id(loader): share for loader, share in self._shares}
        self._shares = []
        own = dict(given)
        for name, loader in given.items():
            if not loaders.is_share(loader, loaders.EVALUATION):
                if id(loader) not in known:
                    with self.driver.runtime.access.paused("the sharing out of a dataloader"):
                        known[id(loader)] = self.driver.set_dist_repro_dataloader(loader, self._dist_sampler)
                own[name] = known[id(loader)]
                self._shares.append((loader, own[name]))
        return own

    def __run_pass(self, run: Callable[[Any, Any], Any], evaluator: Any, loader: Any) -> Any:
        runtime = self.driver.runtime
        if self._attributes is not None:
            self.__copy_attributes()
        elif runtime.mesh.size > 1 and not collectives.alone():
            watched = [] if runtime.mesh.rank else supported(self.metrics_wrapper._metrics)
            self._attributes = list(map(Attributes, watched))
        collector = self.__new_collector() if runtime.mesh.size > 1 else None
        with ExitStack() as stack:
            stack.enter_context(overrides.own_attribute(self, "_collector", collector))
            stack.enter_context(overrides.own_attribute(self, "_is_in_pass", True))
            if collector:
                stack.enter_context(collector.recording())
            return run(evaluator, _Pass(loader, collector, Breaks.of(runtime.job)))

    def __copy_attributes(self) -> None:
        """Leave in each rank's metrics what the run has left in rank 0's."""
        changes = collectives.share([each.take_changes() for each in self._attributes or ()])
        if self.driver.runtime.mesh.rank:
            for metric, own in zip(supported(self.metrics_wrapper._metrics), changes, strict=False):
                apply_changes(metric, own)

    def __new_collector(self) -> Collector:
        metrics = self.metrics_wrapper._metrics
        return Collector(metrics, self.driver.runtime, are_shares=bool(self._dist_sampler), wait=self.__wait)

    def __wait(self) -> None:
        driver = self.driver
        if driver.running_evaluation is not None:
            call = driver.bound_call(self._evaluate_step, self._evaluate_step_signature_fn)
            driver.running_evaluation.wait_for_others(call)

    def reset(self) -> None:
        super().reset()
        if not self._is_in_pass:
            self._collector = None

    def update(self, batch: Any, outputs: Any) -> None:
        """Outside `run`, a loop of the script's may call this. Its updates then wait for `get_metric`."""
        if self._is_in_pass or self.driver.runtime.mesh.size == 1:
            with self._applicable.updating(batch, outputs) if self._applicable else nullcontext():
                return super().update(batch, outputs)  # type: ignore[no-any-return]
        self._collector = self._collector or self.__new_collector()
        self._collector.begin_batch(None, batch)
        with self._collector.recording():
            super().update(batch, outputs)

    def start_progress_bar(self, total: int, dataloader_name: Any) -> None:
        super().start_progress_bar(total=0 if total == loaders.UNSIZED else total, dataloader_name=dataloader_name)

    def move_data_to_device(self, batch: Any) -> Any:
        if self._shares_batches:
            batch = self.driver.runtime.share_batch(batch, in_step=False)
        return super().move_data_to_device(batch)

    def get_metric(self) -> Any:
        """End the pass over a dataloader together with the ranks that have more batches, and combine the metrics."""
        runtime = self.driver.runtime
        breaks = Breaks.of(runtime.job)
        only_applicable = self._applicable.ending() if self._applicable else nullcontext()
        if runtime.mesh.size == 1:
            breaks.leave_if_cut()
            with only_applicable:
                return super().get_metric()
        collector = self._collector = self._collector or self.__new_collector()
        collector.finish(is_cut=breaks.was_cut)
        if self._is_in_pass:
            check_streams(self.dataloaders.get(self.cur_dataloader_name))
        breaks.leave_if_cut()
        with only_applicable:
            return collector.results(super().get_metric)


def _lead_to_mixin(name: str) -> None:
    """A subclass may call `Evaluator.run(self)` in place of `super().run()`."""

    @functools.wraps(getattr(_StockEvaluator, name))
    def method(evaluator: Any, *args: Any, **kwargs: Any) -> Any:
        owner = EvaluatorMixin if isinstance(evaluator, EvaluatorMixin) else _StockEvaluator
        return getattr(owner, name)(evaluator, *args, **kwargs)

    setattr(Evaluator, name, method)


_lead_to_mixin("run")
_lead_to_mixin("get_metric")
