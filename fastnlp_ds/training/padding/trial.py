"""The trial of unpadding: whether the stacks can do without their padding, and the script without its states.

A few rows are run padded. If a stack's call is of a new form, they are run again, and the ways are tried on the spot.
Then they are run unpadded twice, with different stand-ins at the padded places. What differs has read those.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf.stacks import Call, Stack, has_cache
from fastnlp_ds.tensors import is_raw, tensors_in
from fastnlp_ds.training.padding.filling import FAR, Filling
from fastnlp_ds.training.padding.selections import exposed, is_selection
from fastnlp_ds.training.padding.tokens import Tokens
from fastnlp_ds.training.padding.unpadding import Form, Unpadding, Way, form_of
from fastnlp_ds.training.padding.ways import are_near, barest_plan, find_way
from fastnlp_ds.training.trial.state import differ
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.training.trial.zero_weights import NoZeroWeights
from fastnlp_ds.zero.parameters import name_of

_READS_PADDING = "the loss reads the states of padded places"


@dataclass
class Outcome:
    """What a run of `train_step` has returned and stored. It has no `fields` if it failed."""

    fields: dict[str, Any] | None
    state: list[Any] = field(default_factory=list)


RunStep = Callable[[Callable[[], AbstractContextManager[Any]]], Outcome]
"""Runs `train_step` on the trial's rows, within the block that its argument makes. Collective."""


class PaddingTrial:
    """One trial. `is_read` says whether code of the user's may read a field of `train_step`'s outputs."""

    def __init__(
        self, unpadding: Unpadding, run_step: RunStep, is_read: Callable[[str], bool], *, is_coarse: bool
    ) -> None:
        self._unpadding = unpadding
        self._run_step = run_step
        self._is_read = is_read
        self._is_coarse = is_coarse
        self._no_zero_weights = NoZeroWeights()
        self._ways: dict[Form, Way] = dict(unpadding.ways)
        self._forms: set[Form] = set()  # of the calls that could be unpadded
        self._refusals: dict[str, str] = dict(unpadding.refusals)

    def run(self, *, may_add: bool) -> bool:
        """Give the unpadding its ways and refusals, and return whether the step could be run. Collective."""
        padded = self._outcome(self._note_call)
        if padded.fields is None:
            return False
        self._forms = collectives.share(self._forms)
        if may_add and self._forms - self._ways.keys():
            self._outcome(self._try_ways)
        self._ways, self._refusals = collectives.share((self._ways, self._refusals))
        names = sorted({name for name, _ in self._forms & self._ways.keys()} - self._refusals.keys())
        if names and (why := self._why_not(names, padded)):
            alone = {name: self._why_not([name], padded) for name in names} if len(names) > 1 else {}
            self._refusals |= {name: own for name, own in alone.items() if own} or dict.fromkeys(names, why)
        self._unpadding.ways |= self._ways
        for name, why in self._refusals.items():
            self._unpadding.refuse(name, why)
        return True

    def _outcome(self, run: Callable[[Stack, Call], Any], selections: "_Selections | None" = None) -> Outcome:
        @contextmanager
        def within() -> Iterator[None]:
            with selections or nullcontext(), self._no_zero_weights:
                yield

        with self._unpadding.intercepting(run):
            return self._run_step(within)

    def _tokens_of(self, stack: Stack, call: Call) -> Tokens | None:
        """A call's, if it is one that could be unpadded."""
        if stack.name in self._refusals or stack.why_padded(call.arguments) or not torch.is_grad_enabled():
            return None
        tokens = self._unpadding.tokens_of(stack, call, may_wait=True)
        has_padding = tokens and not (tokens.real.all() and (tokens.source is None or tokens.source.real.all()))
        return tokens if tokens and has_padding and not tokens.has_empty_row else None

    def _note_call(self, stack: Stack, call: Call) -> Any:
        if has_cache(call.arguments):
            self._refusals.setdefault(stack.name, "the step uses its cache")
        if self._tokens_of(stack, call):
            self._forms.add(form_of(stack, call))
        return call()

    def _try_ways(self, stack: Stack, call: Call) -> Any:
        outputs = call()
        form = form_of(stack, call)
        if form not in self._ways and (tokens := self._tokens_of(stack, call)):
            way = find_way(stack, call, tokens, outputs, is_coarse=self._is_coarse)
            if way is None:
                self._refusals[stack.name] = "its real tokens' states depend on the padding"
            else:
                self._ways[form] = way
        return outputs

    def _why_not(self, names: list[str], padded: Outcome) -> str | None:
        """What changes when these stacks are unpadded."""
        selections = _Selections()
        one = self._unpadded(names, Filling(), selections)
        selections.is_second_run = True
        another = self._unpadded(names, Filling(FAR), selections)
        return collectives.share(self._difference(padded, one, another))

    def _unpadded(self, names: list[str], filling: Filling, selections: "_Selections") -> Outcome:
        def run(stack: Stack, call: Call) -> Any:
            way = self._ways.get(form_of(stack, call)) if stack.name in names else None
            tokens = self._tokens_of(stack, call) if way else None
            return barest_plan(way, tokens).run(stack, call, filling) if way and tokens else call()

        return self._outcome(run, selections)

    def _difference(self, padded: Outcome, one: Outcome, another: Outcome) -> str | None:
        if padded.fields is None or one.fields is None or another.fields is None:
            return "the step fails without the padding"
        runs = padded.fields, one.fields, another.fields
        changed = [name for name in padded.fields if self._differ(*(fields.get(name) for fields in runs))]
        if "loss" in changed or not self._is_near(one.fields.get("loss"), padded.fields.get("loss")):
            return _READS_PADDING
        for name in changed:
            value = padded.fields[name]
            is_shown = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
            if is_shown or self._is_read(name):
                return f"the output {name!r} depends on padded places, and may be read"
        is_stored = self._differ(padded.state, one.state, another.state)
        return "the step stores the states of padded places" if is_stored else None

    def _differ(self, padded: Any, one: Any, another: Any) -> bool:
        """In 16 bits, rounding may change a prediction or a small number."""
        found = tensors_in(one)
        wanted = tensors_in(padded)
        has_shapes = [tensor.shape for tensor in found] == [tensor.shape for tensor in wanted]
        return differ(one, another) or not (
            has_shapes and (self._is_coarse or are_near(found, wanted, is_coarse=False))
        )

    def _is_near(self, loss: Any, expected: Any) -> bool:
        if not (torch.is_tensor(loss) and torch.is_tensor(expected)):
            return True
        own, big = (float(each.detach().float().sum().nan_to_num()) for each in (loss, expected))
        tolerance = 0.1 if self._is_coarse else 1e-4
        return math.isclose(own, big, rel_tol=tolerance, abs_tol=tolerance)


class _Selections(TorchFunctionMode):
    """Notes the inputs of each maximum, threshold and the like in one run, and exposes it to them in the second."""

    def __init__(self) -> None:
        super().__init__()
        self.is_second_run = False
        self._inputs = deque[list[torch.Tensor]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs)) if is_selection(name := name_of(func)) and not is_raw() else []
        if any(isinstance(tensor, nn.Parameter) for tensor in given) or not any(map(torch.is_floating_point, given)):
            return func(*args, **kwargs)
        if not self.is_second_run:
            self._inputs.append([tensor.detach().clone() for tensor in given])
            return func(*args, **kwargs)
        result = exposed(func, args, kwargs, self._inputs.popleft())  # which fails if the runs have parted
        return args[0].copy_(result) if written_by(name, args, kwargs) or kwargs.get("inplace") else result
