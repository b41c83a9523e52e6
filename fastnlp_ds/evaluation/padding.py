"""Evaluating without the padding, where the outputs stay the same.

`evaluate_step` is called once, as in one process. What it computes from an unpadded stack's states is computed for
two different stand-ins at the padded places, until the two agree, as after `states[:, 0]` or a mask. If a value that
differs leaves the step, the stack is run again padded, the value is computed from that, and such calls stay padded.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.hf.caches import is_cache
from fastnlp_ds.hf.stacks import Call, Stack
from fastnlp_ds.hf.trial import rounds_coarsely
from fastnlp_ds.tensors import is_raw, map_tensors, tensors_in, without_mode
from fastnlp_ds.training.draws import DRAWS
from fastnlp_ds.training.padding.filling import Filling, stand_in
from fastnlp_ds.training.padding.tokens import Tokens, upload
from fastnlp_ds.training.padding.unpadding import Form, Plan, form_of
from fastnlp_ds.training.padding.ways import find_way
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, NEEDS_SHAPE, name_of

_SIZE = 100.0  # of the stand-ins, so that one of the two wins any maximum
_MOST_OPERATIONS = 24  # on open values, in a batch. With more, padding costs less
_DROPOUT = torch.nn.functional.dropout


@dataclass(frozen=True)
class _Open:
    """A value that depends on padded places: for each of the two stand-ins, and how to compute the true one."""

    values: tuple[torch.Tensor, torch.Tensor] | None  # None if not even those are known
    compute: Callable[[], torch.Tensor]


class UnpaddedEvaluation(TorchFunctionMode):
    """Runs the batches of one evaluation. A rank needs no other for that, so all weights must be whole."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._unpadding = runtime.unpadding
        self._ways = runtime.unpadding.ways_in_evaluation
        self._open: dict[int, tuple[weakref.ref[torch.Tensor], _Open]] = {}  # by the id of the step's tensor
        self._settled_views = WeakIdKeyDictionary()  # of open tensors, which hold real tokens alone
        self._forms: set[Form] = set()  # of this batch's unpadded calls
        self._num_operations = 0
        self._is_in_step = False

    @staticmethod
    def is_possible(runtime: Runtime) -> bool:
        """TorchScript would use a value unseen."""
        has_scripts = any(isinstance(module, torch.jit.ScriptModule) for module in runtime.model.modules())
        return bool(runtime.unpadding.stacks) and not (runtime.layers or has_scripts)

    def forward(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Run `call(batch)`."""
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return call(batch)
        self._num_operations = 0
        self._forms = set()
        self._is_in_step = True
        try:
            with self:
                outputs = call(batch)
            # A view would keep its base alive.
            outputs = map_tensors(outputs, lambda tensor: tensor.clone() if tensor in self._settled_views else tensor)
            self._close()
        finally:
            self._is_in_step = False
            self._open = {}
        return outputs

    def run_stack(self, stack: Stack, call: Call) -> Any:
        """Make a stack's call. The first of each form is made padded, and tried on a few of its rows."""
        if not self._is_in_step or self._runtime.budget.is_probing:
            return call()
        with without_mode(self):
            if any(map(self._find, tensors_in(call.arguments))):
                self._close()
            form = form_of(stack, call)
            is_possible = not (stack.model.training or torch.is_grad_enabled() or stack.why_padded(call.arguments))
            if not (is_possible and self._ways.get(form, True) and self._unpadding.may_pay(stack, call)):
                return call()
            tokens = self._unpadding.tokens_of(stack, call, may_wait=True)
            if form not in self._ways:
                return self._try(stack, call, tokens)
            way = self._ways[form]
            plan = self._unpadding.plan(stack, way, tokens) if way and not self._unpadding.is_hooked(way) else None
            return self._run_unpadded(stack, call, plan) if plan else call()

    def _try(self, stack: Stack, call: Call, tokens: Tokens | None) -> Any:
        outputs = call()
        if tokens is None or tokens.has_empty_row or tokens.real.all() or self._unpadding.is_hooked(None):
            return outputs
        form = form_of(stack, call)
        values = outputs.values() if isinstance(outputs, dict) else outputs
        if stack.is_decoder or any(is_cache(value) for value in values) or any(t.ndim > 3 for t in tensors_in(outputs)):
            self._ways[form] = None  # generation will go on from its cache
            return outputs
        rows = sorted({int(tokens.stops.argmax()), int(tokens.real.sum(1).argmin()), 0})
        num_rows = len(tokens.real)

        def few(value: Any) -> Any:
            return map_tensors(value, lambda tensor: tensor[rows] if tensor.shape[:1] == (num_rows,) else tensor)

        small = Call(call.forward, few(call.arguments), call.num_positional)
        precision = self._runtime.precision
        is_coarse = rounds_coarsely([precision.dtype, precision.autocast], self._runtime.device)
        few_tokens = Tokens(tokens.real[rows], tokens.source and Tokens(tokens.source.real[rows]))
        self._ways[form] = find_way(stack, small, few_tokens, few(outputs), is_coarse=is_coarse, with_rows=True)
        return outputs

    def _run_unpadded(self, stack: Stack, call: Call, plan: Plan) -> Any:
        self._forms.add(form_of(stack, call))
        outputs = map_tensors(plan.run(stack, call, Filling()), torch.Tensor.detach)  # so that each is its views' base
        padded = _later(lambda: tensors_in(call()), self._runtime.device)
        real = plan.tokens.real
        for number, tensor in enumerate(tensors_in(outputs)):
            values = None
            if tensor.ndim == 3:
                (is_real,) = upload([real], tensor.device)
                fill = stand_in(tensor.shape[2], _SIZE, tensor.dtype, tensor.device)
                is_real = is_real.view(*real.shape, 1).bool()
                values = torch.where(is_real, tensor, fill), torch.where(is_real, tensor, -fill)
            elif real[:, 0].all():  # which is what a pooler reads
                continue
            self._note(tensor, _Open(values, functools.partial(_item, padded, number)))
        return outputs

    # What the step does with them

    def _note(self, tensor: torch.Tensor, value: _Open) -> None:
        self._open[id(tensor)] = weakref.ref(tensor), value

    def _find(self, tensor: torch.Tensor) -> _Open | None:
        reference, value = self._open.get(id(tensor), (lambda: None, None))
        if reference() is tensor:
            return value
        is_unseen_view = tensor._base is not None and tensor not in self._settled_views  # as a custom Function makes
        base = self._find(tensor._base) if is_unseen_view else None  # type: ignore[arg-type]
        return base and _Open(None, base.compute)

    def _close(self) -> None:
        """Give the true values to all open tensors that the step still holds."""
        held = [(tensor, value) for reference, value in self._open.values() if (tensor := reference()) is not None]
        self._open = {}
        if held:
            self._ways.update(dict.fromkeys(self._forms))
        for tensor, value in held:
            if 0 in tensor.stride():
                tensor.data = value.compute()
            else:
                tensor.copy_(value.compute())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._open or is_raw() or (name := name_of(func)) in NEEDS_NOTHING or name in NEEDS_SHAPE:
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        found = [self._find(tensor) for tensor in given]
        # A write could change what a true value would be computed from.
        is_write = bool(written_by(name, args, kwargs)) or kwargs.get("inplace")
        if not (any(found) or is_write):
            result = func(*args, **kwargs)
            if any(tensor in self._settled_views for tensor in given):
                self._settled_views.update({view: True for view in tensors_in(result) if view._is_view()})
            return result
        self._num_operations += 1
        is_random = name in DRAWS or ("dropout" in name and (func is not _DROPOUT or kwargs.get("training", True)))
        if func is _DROPOUT and not is_random:
            return args[0]
        is_known = all(value.values for value in found if value) and self._num_operations <= _MOST_OPERATIONS
        if is_known and not (is_write or is_random) and (results := self._for_both(func, args, kwargs, found)):
            return self._result(results, func, args, kwargs, found)
        self._close()
        return func(*args, **kwargs)

    def _for_both(self, func: Any, args: Any, kwargs: Any, found: list[_Open | None]) -> list[Any]:
        """The operation's results for the two stand-ins, if they are floating-point tensors of one shape."""
        results = []
        for side in (0, 1):
            values = [value.values[side] if value and value.values else None for value in found]
            result = _call_with(func, args, kwargs, values)
            if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
                return []
            results.append(result)
        return results if results[0].shape == results[1].shape else []

    def _result(self, results: list[torch.Tensor], func: Any, args: Any, kwargs: Any, found: list[_Open | None]) -> Any:
        one, another = results
        shown = func(*args, **kwargs) if one._is_view() else one.detach()  # a view shares its base's later edits
        if torch.equal(one, another):
            if shown._is_view():
                self._settled_views[shown] = True
            return shown
        own_args, own_kwargs = map_tensors(
            (args, kwargs), torch.Tensor.detach
        )  # the step's own objects must be free to go

        def compute() -> Any:
            return _call_with(func, own_args, own_kwargs, [value.compute() if value else None for value in found])

        self._note(shown, _Open((one, another), _later(compute, one.device)))
        return shown


def _call_with(func: Any, args: Any, kwargs: Any, values: list[torch.Tensor | None]) -> Any:
    """Call a function with these values in place of its tensors, where they are not None."""
    remaining = iter(values)
    args, kwargs = map_tensors((args, kwargs), lambda own: own if (value := next(remaining)) is None else value)
    return func(*args, **kwargs)


def _later(compute: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that computes a value once, under the autocast of this moment."""
    autocast = torch.autocast(
        device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    )
    return functools.cache(autocast(compute))


def _item(compute: Callable[[], list[torch.Tensor]], number: int) -> torch.Tensor:
    return compute()[number]
