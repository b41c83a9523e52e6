"""What our driver adds to fastNLP's Evaluator."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fastNLP import Evaluator
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Part, do_nothing
from fastnlp_ds.evaluation import metrics
from fastnlp_ds.evaluation.entry import Breaks, evaluating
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
        initialise()
        evaluator.driver.runtime.calls.register(evaluator)
    if evaluator.progress_bar == "raw" and evaluator.verbose <= 1:
        evaluator.progress_bar = None  # all that it would print is a row of stars
    evaluator.driver.follow_evaluator(evaluator)
    overrides.add_mixin(evaluator, EvaluatorMixin, in_front=False)
    evaluator._shares_batches = bool(evaluator._dist_sampler) and evaluator.driver.runtime.group.size > 1


def until_break(evaluator: Any, loader: Any) -> Any:
    """The loader for a pass of an Evaluator's, which a preemption may cut short."""
    return Breaks.of(evaluator.driver.runtime.job).until_break(loader)


class _StockEvaluator(Evaluator):  # type: ignore[misc]
    """Keeps fastNLP's own methods, whose names in Evaluator itself lead to the mixin."""

    run = Evaluator.run
    get_metric = Evaluator.get_metric


class EvaluatorMixin(_StockEvaluator):
    """Stands behind any subclass of the user's, which may choose the data, or the ranks, before it calls `run`."""

    @overrides.signature_of(Evaluator.run)
    def run(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self.driver.runtime
        run = functools.partial(super().run, *args, **kwargs)
        with evaluating(runtime, "evaluator.run()", self):
            if not (collectives.alone() and self._dist_sampler):
                return Breaks.of(runtime.job).run(run)
            # A rank that evaluates alone reads all the data, and not only its share.
            whole = {name: loaders.for_one_process(loader) for name, loader in self.dataloaders.items()}
            with overrides.attribute(self, "dataloaders", whole):
                return run()

    def start_progress_bar(self, total: int, dataloader_name: Any) -> None:
        super().start_progress_bar(total=0 if total == loaders.UNSIZED else total, dataloader_name=dataloader_name)

    def move_data_to_device(self, batch: Any) -> Any:
        if self._shares_batches:
            batch = self.driver.runtime.share_batch(batch, in_step=False)
        return super().move_data_to_device(batch)

    def get_metric(self) -> Any:
        """End the pass over a dataloader together with the ranks that have more batches, and combine the metrics."""
        driver = self.driver
        if driver.running_evaluation is not None:
            call = driver.bound_call(self._evaluate_step, self._evaluate_step_signature_fn)
            driver.running_evaluation.finish_pass(
                call, self.dataloaders.get(getattr(self, "cur_dataloader_name", None))
            )
        Breaks.of(driver.runtime.job).leave_if_cut()
        with metrics.combined(self.metrics_wrapper._metrics, driver.runtime.job, driver.runtime.group.size):
            return super().get_metric()


def _lead_to_mixin(name: str) -> None:
    """A subclass may call `Evaluator.run(self)` in place of `super().run()`."""

    @functools.wraps(getattr(_StockEvaluator, name))
    def method(evaluator: Any, *args: Any, **kwargs: Any) -> Any:
        owner = EvaluatorMixin if isinstance(evaluator, EvaluatorMixin) else _StockEvaluator
        return getattr(owner, name)(evaluator, *args, **kwargs)

    setattr(Evaluator, name, method)


_lead_to_mixin("run")
_lead_to_mixin("get_metric")
