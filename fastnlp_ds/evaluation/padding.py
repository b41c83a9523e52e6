"""Evaluating without the padding, where the outputs stay the same. `evaluate_step` is called once, as in one process.

The first batch with a form of call runs padded, while `open_values.py` follows what the step makes of the padded
places. If they do not matter, later batches leave them out. If they come to matter, that batch's call is made again.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from fastnlp_ds import overrides
from fastnlp_ds.evaluation.open_values import OpenValues, UnseenUses, later
from fastnlp_ds.hf.caches import is_cache
from fastnlp_ds.hf.stacks import Call, Stack
from fastnlp_ds.tensors import map_tensors, tensors_in, without_mode
from fastnlp_ds.training.padding.filling import FAR, Filling
from fastnlp_ds.training.padding.tokens import Gaps, Tokens
from fastnlp_ds.training.padding.unpadding import Form, Way, form_of
from fastnlp_ds.training.padding.ways import are_near, find_way, real_states
from fastnlp_ds.training.runtime import Runtime


class UnpaddedEvaluation:
    """Runs the batches of one evaluation. A rank needs no other for that, so all weights must be whole."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unpadding = runtime.unpadding
        self._ways = runtime.unpadding.ways_in_evaluation
        self._values: OpenValues | None = None  # while a batch runs
        self._followed: dict[Form, Way | None] = {}  # the forms of its calls that were tried or unpadded
        self._in_batch = ExitStack()

    @property
    def _is_coarse(self) -> bool:
        return self._runtime.precision.is_coarse(self._runtime.device)

    def forward(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Run `call(batch)`."""
        values = OpenValues()
        self._followed = {}
        with overrides.attribute(self, "_values", values), values, self._in_batch:
            outputs = call(batch)
        outputs = values.without_views(outputs)
        values.close()
        self._ways.update(dict.fromkeys(self._followed) if values.were_needed else self._followed)
        return outputs

    def run_stack(self, stack: Stack, call: Call) -> Any:
        """Make a stack's call."""
        values = self._values
        if values is None or self._runtime.budget.is_probing:
            return call()
        with without_mode(values), overrides.attribute(values, "is_in_operation", True):
            if any(map(values.find, tensors_in(call.arguments))):
                values.close()
            tokens = self._tokens_of(stack, call)
            if tokens is None:
                return call()
            form = form_of(stack, call)
            if (way := self._ways.get(form)) is None:
                return self._run_padded(stack, call, tokens, values)
            plan = None if self._unpadding.is_watched(stack, way) else self._unpadding.plan(stack, way, tokens)
            if plan is None:
                return call()
            filling = Filling()
            outputs = plan.run(stack, call, filling)
            if filling.take_flag():
                self._ways[form] = None
                return call()
            self._followed[form] = way
            again = functools.partial(self._run_again, call, tokens, map_tensors(outputs, torch.Tensor.detach))
            return _follow(values, outputs, tokens, later(again, self._runtime.device))

    def _tokens_of(self, stack: Stack, call: Call) -> Tokens | None:
        """A call's, if it is one that could be unpadded."""
        is_possible = not (stack.model.training or torch.is_grad_enabled() or stack.why_padded(call.arguments))
        if not (is_possible and self._ways.get(form_of(stack, call), True) and self._unpadding.may_pay(stack, call)):
            return None
        tokens = self._unpadding.tokens_of(stack, call, may_wait=True)
        return None if tokens is None or tokens.has_empty_row or tokens.real.all() else tokens

    def _run_padded(self, stack: Stack, call: Call, tokens: Tokens, values: OpenValues) -> Any:
        """Make a call of a new form, and try the ways on a few of its rows."""
        outputs = call()
        form = form_of(stack, call)
        if self._unpadding.is_watched(stack, None):
            return outputs
        if form not in self._followed:
            self._followed[form] = self._find_way(stack, call, tokens, outputs)
            self._in_batch.enter_context(UnseenUses(values))
        true = [tensor.detach() for tensor in tensors_in(outputs)]
        return _follow(values, outputs, tokens, lambda: true) if self._followed[form] else outputs

    def _find_way(self, stack: Stack, call: Call, tokens: Tokens, outputs: Any) -> Way | None:
        fields = outputs.values() if isinstance(outputs, dict) else outputs
        if stack.is_decoder or any(map(is_cache, fields)) or any(tensor.ndim > 3 for tensor in tensors_in(outputs)):
            return None  # generation will go on from its cache
        rows = sorted({int(tokens.stops.argmax()), int(tokens.real.sum(1).argmin()), 0})

        def few(value: Any) -> Any:
            return map_tensors(value, lambda own: own[rows] if own.shape[:1] == tokens.real.shape[:1] else own)

        small = Call(call.forward, few(call.arguments), call.num_positional)
        own = Tokens(tokens.real[rows], tokens.source and Tokens(tokens.source.real[rows]))
        return find_way(stack, small, own, few(outputs), is_coarse=self._is_coarse, with_rows=True)

    def _run_again(self, call: Call, tokens: Tokens, earlier: Any) -> list[torch.Tensor]:
        outputs = call()
        if not are_near(real_states(outputs, tokens), real_states(earlier, tokens), is_coarse=self._is_coarse):
            raise RuntimeError(
                "This batch is the first whose evaluate_step reads the states of padded places, and it has changed the "
                "model or those states since they were left out. Pass deepspeed_kwargs={'unpad': False}."
            )
        return tensors_in(outputs)


def _follow(values: OpenValues, outputs: Any, tokens: Tokens, true: Callable[[], list[torch.Tensor]]) -> Any:
    """A stack's outputs, as open values."""
    outputs = map_tensors(outputs, torch.Tensor.detach)  # so that each is its views' base
    tensors = tensors_in(outputs)
    gaps = Gaps.of(tokens.real, tensors[0].device)
    for number, tensor in enumerate(tensors):
        compute = functools.partial(lambda at: true()[at], number)
        if tensor.ndim == 3:
            values.add(tensor, Filling(FAR).padded(tensor.flatten(0, 1).index_select(0, gaps.kept), gaps), compute)
        elif not tokens.real[:, 0].all():  # which is what a pooler reads
            values.add(tensor, None, compute)
    return outputs
