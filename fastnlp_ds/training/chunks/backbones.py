"""Choosing, call by call, the modules that run in chunks: the outermost ones that treat each row by itself."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import is_users
from fastnlp_ds.hf import routers
from fastnlp_ds.nn import MoE
from fastnlp_ds.tensors import map_tensors, uncompiled
from fastnlp_ds.training.chunks import logits, probe
from fastnlp_ds.training.chunks.calls import Call, Chunked, ShapesDiffer
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.left_out import computed, is_in_function
from fastnlp_ds.training.chunks.meter import checkpointed_block
from fastnlp_ds.training.chunks.probe import Backbone
from fastnlp_ds.training.chunks.room import rounded_down
from fastnlp_ds.training.chunks.settings import has_hooks_within, switches_of
from fastnlp_ds.training.error_hints import is_out_of_memory
from fastnlp_ds.training.rows import packed, statistics
from fastnlp_ds.training.rows.budget import CHUNKS_SHARE, Allowance
from fastnlp_ds.training.rows.plans import form_of

Key = tuple[str, str]
"""A module's name, and the form of its arguments."""

_BYTES_FOR_A_LOGIT = 20  # itself, its widened copy, its logarithm, and two gradients
_USUAL = (probe.COMPUTES_LOSS, probe.GIVES_LOGITS)  # reasons that need no telling


@dataclass
class Known:
    """What the probes have shown for one kind of pass. A module is tried again at calls 2, 4, 8, and if it changes."""

    backbones: dict[Key, Backbone] = field(default_factory=dict)
    refusals: dict[Key, str] = field(default_factory=dict)
    unread: dict[Key, frozenset[int]] = field(default_factory=dict)
    puts_heads_off: bool = False  # once a trial of the step has shown that it can be
    edited_weights: set[torch.Tensor] = field(default_factory=set)  # by the step
    switches: dict[Key, str] = field(default_factory=dict)  # as they were at each one's latest probe
    num_calls: Counter[Key] = field(default_factory=Counter)


class Backbones:
    """Cuts the backbones of one pass.

    :param room: the bytes that its backbones may take.
    :param whole_share: of those, what the calls that are not cut may take together.
    """

    def __init__(self, allowance: Allowance, known: Known, room: float, whole_share: float) -> None:
        self.allowance = allowance
        self._known = known
        self._budget = allowance.budget
        self._room = room
        self._for_whole = room * whole_share
        self._kept = 0.0  # by the calls that were not cut
        self._is_inside = False
        self.most_needed = 0.0  # at once, by those and any other call if it were not
        self._tokens = 0  # in a chunk of the first backbone
        self.cut: dict[str, None] = {}
        self.refused: dict[str, str] = {}  # why, by the module's name

    @contextmanager
    def running(self, candidates: Mapping[str, nn.Module]) -> Iterator[None]:
        """A block in which these modules are cut, if they can be and must."""
        with ExitStack() as stack:
            for name, module in candidates.items():
                stack.enter_context(overrides.around_forward(module, self._run, name, module))
            yield

    def describe(self, why: str) -> str | None:
        """What has been cut so far, and what could not be."""
        parts = []
        if self.cut:
            size = f"{self._budget.most_rows} rows" if self._budget.most_rows else f"{self._tokens:,} tokens"
            parts.append(f"{size} at a time in {messages.some(map(_shown, self.cut), 3)}{why}")
        refused = [(name, own) for name, own in self.refused.items() if own not in _USUAL or not self.cut]
        if refused and (self.cut or not self._for_whole):
            parts.append(f"{_shown(refused[0][0])} runs whole, as {refused[0][1]}")
        return "; ".join(parts) or None

    def _run(self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or torch.compiler.is_compiling() or _is_in_checkpoint():
            return forward(*args, **kwargs)
        if type(module) is nn.Linear:
            return self._run_head(module, forward, *args, **kwargs)
        return packed.by_rows(functools.partial(self._run_rows, name, module), forward, args, kwargs)

    @uncompiled
    def _run_head(self, module: nn.Linear, forward: Callable[..., Any], input: torch.Tensor) -> Any:
        """Put a head off. Most of them feed a cross-entropy, which is then run with it, a chunk at a time."""
        hidden = computed(input)
        if not (self._known.puts_heads_off and torch.is_grad_enabled() and hidden.ndim > 1 and logits.is_head(module)):
            return forward(hidden)
        count = self.allowance.maximum([self._chunks_for_head(hidden, module.out_features)])[0]
        if count < 2:
            return forward(hidden)
        budget = self._budget
        num_steps = budget.runtime.engine.global_steps

        def run(states: torch.Tensor) -> Any:
            if budget.runtime.engine.global_steps != num_steps:
                raise RuntimeError(
                    "These logits were left out to save memory, and a step has changed the weights since. To keep "
                    "them, detach them in train_step or in on_before_backward."
                )
            with overrides.attribute(self, "_is_inside", True):
                return module(states)

        self.cut[budget.names[module]] = None
        return logits.Head(module, run, hidden, count, self._around_chunks).logits()

    def _around_chunks(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _chunks_for_head(self, hidden: torch.Tensor, width: int) -> int:
        if self._budget.most_rows:
            return math.ceil(len(hidden) / self._budget.most_rows)
        needed = _BYTES_FOR_A_LOGIT * width * hidden.shape[:-1].numel()
        self.most_needed = max(self.most_needed, self._kept + needed)
        return min(math.ceil(needed / max(CHUNKS_SHARE * (self._room - self._kept), 1)), hidden.shape[:-1].numel())

    @uncompiled
    def _run_rows(self, name: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = map_tensors((args, kwargs), computed)
        call = Call(name, module, forward, given, self._budget.runtime.device)
        if form_of(given) is None:
            why = "it takes more than tensors and numbers"
        else:
            key = _key_of(call)
            with overrides.attribute(self, "_is_inside", True):
                if (count := self._num_chunks(call, key)) == 0:
                    return call.run()
                if not isinstance(count, str) and (outputs := self._in_chunks(call, key, count)) is not None:
                    return outputs
            why = count if isinstance(count, str) else self._known.refusals[key]
        self.refused.setdefault(name, why)
        return call.run()  # in which the modules within it are tried

    def _num_chunks(self, call: Call, key: Key) -> int | str:
        """0 for a call that runs as it is, or why it cannot be cut. Collective among ranks that keep step."""
        most_rows = self._budget.most_rows
        why = self._why_not(call.module)
        if why and most_rows:
            return why
        if not most_rows and self._for_whole and self._fits(call, key, may_measure=not why):
            return 0
        found = why or self._backbone(call, key)
        if isinstance(found, str):
            return found
        num_rows = call.num_rows(found.plan.inputs) or 0
        wanted = math.ceil(num_rows / most_rows) if most_rows else self._chunks_for_room(call)
        count, is_empty = self.allowance.maximum([min(wanted, num_rows), not num_rows])
        # A single chunk keeps nothing until backward, which leaves the room to the other calls.
        is_needless = count == 1 and (most_rows or not torch.is_grad_enabled())
        return 0 if is_empty or is_needless else count

    def _why_not(self, module: nn.Module) -> str | None:
        edited = self._known.edited_weights
        is_edited = bool(edited) and torch.is_grad_enabled() and not edited.isdisjoint(module.parameters())
        hooks = (hook for weight in module.parameters() for hook in (weight._backward_hooks or {}).values())
        if not self._budget.runtime.sharding.is_whole and any(map(is_users, hooks)):  # which would get each chunk's
            return "a hook within it must see the whole batch"
        return "the step edits its weights" if is_edited else why_not(module)

    def _fits(self, call: Call, key: Key, *, may_measure: bool) -> bool:
        """Whether a call can run as it is, beside what the earlier ones have kept."""
        size = Size.of(call.given)
        left = self._for_whole - self._kept
        cost = self.allowance.costs.get(repr(key)) or self._budget.bound_for(call.module)
        fits = not self.allowance.maximum([cost.of(size) > left])[0]
        if not fits and may_measure:
            cost = self._cost(call, key) or cost
            fits = not self.allowance.maximum([cost.of(size) > left])[0]
        if fits or repr(key) in self.allowance.costs:
            self.most_needed = max(self.most_needed, self._kept + cost.of(size))
        if fits and torch.is_grad_enabled():
            self._kept += cost.of(size)
        return fits

    def _cost(self, call: Call, key: Key) -> Cost | None:
        costs = self.allowance.costs
        if self.allowance.maximum([repr(key) not in costs and key not in self._known.refusals])[0]:
            if cost := probe.cost_of(call, self.allowance):
                costs.setdefault(repr(key), cost)
            else:
                self._known.refusals[key] = probe.NOT_BY_ROWS
        return costs.get(repr(key))

    def _chunks_for_room(self, call: Call) -> int:
        # A script may repeat a call's dropout with gradients, so both must have the same chunks.
        with torch.set_grad_enabled(self.allowance.is_training and not torch.is_inference_mode_enabled()):
            cost = self._cost(call, _key_of(call)) or self._budget.bound_for(call.module)
        size = Size.of(call.given)
        for_token = max(cost.of(size) - cost.fixed, 1) / max(size.tokens, 1)
        tokens = rounded_down(CHUNKS_SHARE * (self._room - self._kept - cost.fixed) / for_token, bits=2)
        self._tokens = self._tokens or max(tokens, size.length)
        return math.ceil(size.tokens / tokens)

    def _backbone(self, call: Call, key: Key) -> Backbone | str:
        known = self._known
        known.num_calls[key] += 1
        found = known.backbones.get(key)
        is_misfit = found is not None and call.num_rows(found.plan.inputs) is None
        switches = switches_of(call.module)
        is_due = found is None or found.goes_by_data or known.num_calls[key].bit_count() == 1
        is_due |= switches != known.switches.get(key)
        known.switches[key] = switches
        any_due, any_refused = self.allowance.maximum([is_due, is_misfit or key in known.refusals])
        if any_refused:
            return known.refusals.get(key, probe.NOT_BY_ROWS)
        if any_due:
            result = probe.backbone_of(call, self.allowance)
            if isinstance(result, str):
                return self.refuse(key, result)
            known.backbones[key] = result
        return known.backbones[key]

    def refuse(self, key: Key, why: str) -> str:
        """Cut the modules within this one from now on."""
        self._known.backbones.pop(key, None)
        self._known.refusals[key] = why
        return why

    def _in_chunks(self, call: Call, key: Key, count: int) -> Any:
        """None if it turns out that the call cannot be cut after all, as when it trims its rows to the longest."""
        found = self._known.backbones[key]
        plan = replace(found.plan, unread=self._known.unread.get(key, frozenset()))
        outputs = None
        try:
            outputs = Chunked(call, plan, count, decides=found.decides).outputs()
        except (IndexError, RuntimeError, ValueError, AssertionError) as error:
            keeps_step = not (self._budget.runtime.runs_alone or isinstance(error, ShapesDiffer))
            if keeps_step or is_out_of_memory(error):
                raise
        if self.allowance.maximum([outputs is None])[0]:
            self.refuse(key, "the shapes of its outputs depend on the rows")
            return None
        self.cut[call.name] = None
        return outputs


def _key_of(call: Call) -> Key:
    return call.name, f"{form_of(call.given)} {torch.is_grad_enabled()} {call.module.training}"


def _is_in_checkpoint() -> bool:
    """Whether a checkpoint is running, such as a chunk's. Its replay would not be cut, so neither is it."""
    return is_in_function() or checkpointed_block() is not None


def _shown(name: str) -> str:
    return name or "the model's forward"


def why_not(module: nn.Module) -> str | None:
    """What within a module must see the whole batch."""
    for inner in module.modules():
        if isinstance(inner, MoE):
            return "it holds an MoE layer, which routes the whole batch"
        if routers.is_routed(inner) and routers.is_asked_for(inner) and torch.is_grad_enabled():
            return "it computes a router's loss, which takes the whole batch"
        if isinstance(inner, nn.modules.batchnorm._BatchNorm) and statistics.uses_batch(inner):
            return "it holds a batch norm"
        if getattr(inner, "scale_grad_by_freq", False):
            return "an embedding scales its gradient by the batch's counts"
    return "a hook within it must see the whole batch" if has_hooks_within(module) else None
