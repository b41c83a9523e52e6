"""Deciding, call by call, whether a stack runs on its real tokens alone.

A call is unpadded if a trial has found a `Way` for calls of its form, nothing looks inside it, and that pays.
`trial.py` finds the ways, and `integration/run/unpadded_batches.py` says when, and does a step again if it must.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.randomness import generator_states
from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf.caches import check_caches
from fastnlp_ds.hf.stacks import Call, Stack, bias_maker, seq2seq_models, stacks_in
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import raw, saving_hooks, without_mode
from fastnlp_ds.training.attention.groups import Rows
from fastnlp_ds.training.padding import host_copies, watchers
from fastnlp_ds.training.padding.filling import Filling
from fastnlp_ds.training.padding.groups import run_in_groups
from fastnlp_ds.training.padding.host_copies import HostCopies
from fastnlp_ds.training.padding.packed import PackedPass
from fastnlp_ds.training.padding.prices import Prices
from fastnlp_ds.training.padding.tokens import Tokens

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

Form = tuple[str, str]
"""A stack's name, and what a call's arguments are like."""


class Way(enum.Enum):
    """How a stack leaves out its padding."""

    PACKED = "its layers run on the real tokens alone"
    GROUPS = "it runs on groups of rows of like length"


@dataclass(frozen=True)
class Plan:
    """How one call does."""

    way: Way
    tokens: Tokens
    groups: list[Rows]

    def run(self, stack: Stack, call: Call, filling: Filling) -> Any:
        """The call's outputs."""
        if self.way is Way.PACKED:
            return PackedPass(stack, call, self.tokens, self.groups, filling).run()
        return run_in_groups(stack, call, self.tokens, self.groups, filling)

    @property
    def num_places(self) -> int:
        """On how many the layers run."""
        stops = self.tokens.stops
        return self.tokens.count if self.way is Way.PACKED else sum(len(g) * int(stops[g].max()) for g in self.groups)


def form_of(stack: Stack, call: Call) -> Form:
    """That of a call."""
    given = {name: value for name, value in call.arguments.items() if value is not None}
    kinds = {name: value if isinstance(value, bool) else getattr(value, "ndim", "") for name, value in given.items()}
    return stack.name, repr(sorted(kinds.items()))


class Unpadding:
    """The stacks of one model, with what is known of them. It has none if it is switched off."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.stacks: list[Stack] = []
        self.copies = HostCopies()
        self.filling = Filling()
        self.ways: dict[Form, Way] = {}  # in training, and alike on all ranks
        self.ways_in_evaluation: dict[Form, Way | None] = {}
        self.refusals: dict[str, str] = {}  # why a stack stays padded in training, by its name
        self.stopped: str | None = None  # why all do, if a gradient has shown that
        self.is_resumed = False
        self.is_wanted = False  # whether a call that no trial has seen might have paid
        self._is_in_step = False
        self.counts = Counter[str]()  # of this rank's "places" in training, its "padding", and those "left out"
        self.latest: dict[str, str] = {}  # what became of each stack's, in the latest call that was large enough
        self._seq2seq: list[nn.Module] = []
        self._labels: tuple[Any, Any] = None, None  # of the encoder-decoder that is running
        self._prices: dict[Stack, Prices] = {}
        self._drawn: dict[Any, bool] = {}  # whether the call that began with these random states was unpadded
        self._plans: dict[Any, Plan | None] = {}  # of this batch's calls, for a backward pass that runs one again

    def configure(self, *, is_on: bool) -> None:
        """Find the stacks. Ranks that share a batch cut its rows in a way of their own."""
        model = self._runtime.model
        stacks = stacks_in(model) if is_on and self._runtime.split.size == 1 else []
        pooling = (SpreadLayer, nn.modules.batchnorm._BatchNorm)
        self.stacks = [each for each in stacks if not any(isinstance(m, pooling) for m in each.layers.modules())]
        self._seq2seq = seq2seq_models(model) if self.stacks else []
        self._prices = {}

    def prices(self, stack: Stack) -> Prices:
        """What its passes cost here."""
        if stack not in self._prices:
            precision = self._runtime.precision
            self._prices[stack] = Prices.of(stack, self._runtime.device, precision.autocast or precision.dtype)
        return self._prices[stack]

    def stop(self, why: str) -> None:
        """Keep all stacks padded in training from now on."""
        self.stopped = why
        for stack in self.stacks:
            self.refuse(stack.name, why)

    def describe(self) -> dict[str, Any]:
        """What a resumed run needs to unpad the same calls, and so to draw the same dropout."""
        return {"ways": [[*form, way.name] for form, way in self.ways.items()], "stopped": self.stopped}

    def restore(self, saved: dict[str, Any], *, is_wanted: bool) -> None:
        """Go on from what `describe` gave, as far as it suits the present stacks."""
        stacks = {stack.name: stack for stack in self.stacks if stack.name not in self.refusals}
        ways = {(name, kinds): Way[way] for name, kinds, way in saved["ways"] if name in stacks}
        self.ways = {form: way for form, way in ways.items() if way is Way.GROUPS or stacks[form[0]].can_pack}
        self.is_wanted = is_wanted
        self.is_resumed = True
        if saved["stopped"]:
            self.stop(saved["stopped"])

    def refuse(self, name: str, why: str) -> None:
        """Keep a stack padded in training from now on."""
        self.refusals.setdefault(name, why)
        self.ways = {form: way for form, way in self.ways.items() if form[0] != name}

    @contextmanager
    def intercepting(self, run: Callable[[Stack, Call], Any]) -> Iterator[None]:
        """A block in which `run` makes the stacks' calls."""
        with ExitStack() as undo:
            for stack in self.stacks:
                undo.enter_context(overrides.around_forward(stack.model, _intercept, run, stack))
            for model in self._seq2seq:
                undo.enter_context(overrides.around_forward(model, self._note_labels, model))
            yield

    def _note_labels(self, model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        labels = Call.of(model, forward, args, kwargs).arguments.get("labels")
        with overrides.attribute(self, "_labels", (labels, saving_hooks())):
            return forward(*args, **kwargs)

    def _labels_for(self, shape: Any) -> torch.Tensor | None:
        """A decoder that is run on some of the rows, or again by itself in backward, cannot go by the labels."""
        labels, checkpoint = self._labels
        is_apart = checkpoint != saving_hooks() and not self._runtime.trial
        return labels if getattr(labels, "shape", ()) == shape and not is_apart else None

    def tokens_of(self, stack: Stack, call: Call, *, may_wait: bool) -> Tokens | None:
        """A call's real tokens, if its masks show them. A decoder without a mask needs those up to the last label."""
        given = call.arguments
        shape = _shape_of(call)
        mask = given.get("attention_mask")
        labels = self._labels_for(shape) if mask is None and stack.is_decoder else None
        source = given.get("encoder_hidden_states")
        source_mask = None if source is None else given.get("encoder_attention_mask")
        source_shape = None if source is None else source.shape[:2]
        wanted = [(mask, shape), (labels, shape), (source_mask, source_shape)]
        tensors = [tensor for tensor, _ in wanted if tensor is not None]
        if not tensors or any(each is not None and getattr(each, "shape", ()) != size for each, size in wanted):
            return None
        with raw():
            if not may_wait and any(host_copies.find(tensor) is None for tensor in tensors):
                return None
            real = self._real(mask, shape) if labels is None else Tokens.of_labels(self.copies.read(labels))
            return Tokens(real, None if source is None else Tokens(self._real(source_mask, source_shape)))

    def _real(self, mask: torch.Tensor | None, shape: Any) -> np.ndarray[Any, Any]:
        return np.ones(shape, bool) if mask is None else (self.copies.read(mask) != 0).numpy()

    def may_pay(self, stack: Stack, call: Call) -> bool:
        """Whether a call is large enough for that."""
        shape = _shape_of(call)
        return shape is not None and self.prices(stack).may_pay(shape.numel())

    def plan(self, stack: Stack, way: Way, tokens: Tokens | None) -> Plan | None:
        """How to run these tokens, if that pays."""
        if tokens is None or tokens.has_empty_row:
            return None
        prices = self.prices(stack)
        if way is Way.PACKED:
            groups = prices.for_packing(tokens)
        else:  # each group is a call of every module
            is_collective = self._runtime.zero.lockstep is not None or bool(self._runtime.layers)
            # A reentrant checkpoint would give a weight several gradients in one backward pass.
            may_reenter = any(vars(module).get("gradient_checkpointing") for module in stack.model.modules())
            groups = prices.for_groups(tokens, at_most_one=is_collective or may_reenter)
        return Plan(way, tokens, groups) if groups else None

    def is_watched(self, stack: Stack, way: Way | None) -> bool:
        """Whether the user has changed a stack, or has a hook that could see the difference."""
        if not stack.is_intact or (way is Way.GROUPS and stack.users_modules()):
            return True
        unchanged = [each.embeddings() for each in self.stacks] if way is Way.PACKED else []
        return watchers.sees_states(self._runtime.model, stack.model, set[nn.Module]().union(*unchanged))

    # Training

    def in_batch(self) -> AbstractContextManager[None]:
        """A block for a micro-batch's passes, forward and backward."""
        self._plans = {}
        self._drawn = {}
        return self.intercepting(self._run_in_training)

    @contextmanager
    def in_train_step(self) -> Iterator[None]:
        """A block whose calls may be unpadded."""
        with overrides.attribute(self, "_is_in_step", True), self.copies if self.copies.has_waited else nullcontext():
            yield

    def _run_in_training(self, stack: Stack, call: Call) -> Any:
        if self._runtime.trial or self._runtime.budget.is_probing:
            return call()
        with without_mode(self.copies):
            return self._run_by_plan(stack, call)

    def _run_by_plan(self, stack: Stack, call: Call) -> Any:
        if torch._C._current_graph_task_id() >= 0:
            plan = self._plan_again(stack, call)
            return plan.run(stack, call, self.filling) if plan else call()
        check_caches(stack.model, (), call.arguments, "Pass use_cache=True to the pass that is to fill it.")
        plan = self._plan_in_step(stack, call) if self._is_in_step and torch.is_grad_enabled() else None
        draws = self._draws_now(stack)
        was_unpadded = self._drawn.get(draws)  # if the script has put the generators back, to repeat a call's dropout
        if was_unpadded and not plan:
            self.filling.flag()
        plan = None if was_unpadded is False else plan
        self.counts["left out"] += plan.tokens.real.size - plan.num_places if plan else 0
        if saving_hooks() and torch.is_grad_enabled() and (plan or self._plans):
            self._plans[self._key_of(stack, call)] = plan
        outputs = plan.run(stack, call, self.filling) if plan else call()
        if draws != self._draws_now(stack):
            self._drawn[draws] = plan is not None
        return outputs

    def _draws_now(self, stack: Stack) -> Any:
        if not (self.ways and stack.model.training):
            return None
        with raw():
            return stack.name, *(state.numpy().tobytes() for state in generator_states(self._runtime.device).values())

    def _plan_in_step(self, stack: Stack, call: Call) -> Plan | None:
        """A call that gets no gradient stays padded, since nothing would show a read of its padding."""
        form = form_of(stack, call)
        way = self.ways.get(form)
        may_pay = self.may_pay(stack, call)
        why = (self.refusals.get(stack.name) or stack.why_padded(call.arguments)) if may_pay else None
        may_pay = may_pay and not why
        if may_pay and not _gets_gradient(stack, call):
            why = "it is frozen"
        elif may_pay and way and self.is_watched(stack, way):
            why = "a hook or a change of the model could see the padding"
        may_pay = may_pay and not why
        tokens = self.tokens_of(stack, call, may_wait=may_pay and way is not None)
        if may_pay and way is None and (tokens is None or self.plan(stack, Way.PACKED, tokens)):
            self.is_wanted = True
            why = "no trial has run such a call"
        plan = self.plan(stack, way, tokens) if may_pay and way else None
        # Packed or not, the modules run in one order, except for the one that makes a bias.
        if way is Way.PACKED and self._runtime.zero.lockstep and bias_maker(stack.layers[0]):
            plan = None if collectives.maximum([plan is None]) == [1] else plan
        if tokens:
            size = tokens.real.size
            self.counts.update({"places": size, "padding": size - tokens.count})
        if plan or why:
            self.latest[stack.name] = f"left out: {plan.way.value}" if plan else f"kept, since {why}"
        return plan

    def _plan_again(self, stack: Stack, call: Call) -> Plan | None:
        """That of the call which a checkpoint repeats. A reentrant one has made it without gradients, and so padded."""
        return self._plans.get(self._key_of(stack, call)) if self._plans and saving_hooks() else None

    def _key_of(self, stack: Stack, call: Call) -> Any:
        tokens = self.tokens_of(stack, call, may_wait=True)
        return form_of(stack, call), tokens and tokens.key


def _intercept(run: Callable[[Stack, Call], Any], stack: Stack, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # the user has compiled the whole model, for padded rows
        return forward(*args, **kwargs)
    return run(stack, Call.of(stack.model, forward, args, kwargs))


def _shape_of(call: Call) -> torch.Size | None:
    """A call's rows and places."""
    ids = call.arguments.get("input_ids")
    embeddings = call.arguments.get("inputs_embeds")
    shape = getattr(ids, "shape", None) or getattr(embeddings, "shape", torch.Size())[:-1]
    return shape if len(shape) == 2 else None


def _gets_gradient(stack: Stack, call: Call) -> bool:
    given = any(getattr(value, "requires_grad", False) for value in call.arguments.values())
    parts = [child for name, child in stack.model.named_children() if name != "pooler"]
    return given or any(weight.requires_grad for part in parts for weight in part.parameters())
