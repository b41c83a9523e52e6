"""Keeping the ranks' collectives paired when their batches take different paths through the model.

DeepSpeed pairs buffers by the order in which they turn up. If two ranks use different heads of the same size, it adds
one head's gradient to the other's, and says nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import collectives


def intercept(owner: Any, name: str, before: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, intercepted)


class FixedOrder:
    """Stage 2: every rank reduces every gradient, in one agreed order, with zeros for those that it did not get."""

    def __init__(self, zero: Any) -> None:
        self._groups = {parameter: index for index, group in enumerate(zero.bit16_groups) for parameter in group}
        self._parameters = list(self._groups)
        self._order: list[nn.Parameter] = []
        self._learnt = False
        self._next = 0
        self._arrived: dict[nn.Parameter, None] = {}
        self._sent: set[nn.Parameter] = set()
        self._reduce, zero.process_gradients = zero.process_gradients, self._on_gradient
        intercept(zero, "overlapping_partition_gradients_reduce_epilogue", self._finish)

    def postpone(self, parameters: set[nn.Parameter]) -> None:
        """Gradients wait in memory for those before them in the order, so those that may never come go last."""
        self._order.sort(key=parameters.__contains__)

    def _on_gradient(self, parameter: nn.Parameter, _group: int) -> None:
        if parameter in self._sent:
            raise RuntimeError(
                "A parameter got two gradients in one backward pass, which ZeRO stage 2 cannot reduce. Reentrant "
                "activation checkpointing of a shared parameter does that: pass use_reentrant=False."
            )
        if not self._order:
            will_run = torch._C._will_engine_execute_node
            edge = torch.autograd.graph.get_gradient_edge
            with torch.enable_grad():
                self._agree([p for p in reversed(self._parameters) if will_run(edge(p).node)])
        self._arrived[parameter] = None
        while self._next < len(self._order) and self._order[self._next] in self._arrived:
            self._send_next()

    def _send_next(self) -> None:
        parameter = self._order[self._next]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._next += 1
        self._sent.add(parameter)
        self._reduce(parameter, self._groups[parameter])

    def _finish(self) -> None:
        if not self._order:
            self._agree([])
        while self._next < len(self._order):
            self._send_next()
        if not self._learnt:
            self._agree(list(self._arrived))
        self._learnt, self._next = True, 0
        self._arrived.clear()
        self._sent.clear()

    def _agree(self, first: list[nn.Parameter]) -> None:
        numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        order = [numbers[parameter] for parameter in dict.fromkeys([*first, *reversed(self._parameters)])]
        self._order = [self._parameters[number] for number in collectives.share(order)]


class Lockstep:
    """Stage 3: ranks must run the same modules in the same order, and are told when they do not.

    While `strict`, ranks compare each move before they make it, which turns a hang into an error. Otherwise they
    compare a digest before each optimizer step, which keeps a wrong update from being applied.
    """

    _STRICT_STEPS = 2

    def __init__(self, zero: Any, hooks: Any, root: nn.Module, device: torch.device) -> None:
        self.strict = True
        self.digest = 0
        self._device = device
        self._num_steps = 0
        self._pass_digest = 0
        self._passes: set[int] = set()
        self._moves = ["the end of a pass"]
        self._codes: dict[tuple[str, Any], int] = {}
        for what, items in (("forward", root.named_modules()), ("backward", root.named_modules())):
            for name, item in items:
                self._add(what, item, name)
        for name, parameter in root.named_parameters():
            self._add("gradient", parameter, name)
        intercept(hooks, "pre_sub_module_forward_function", lambda module: self._note("forward", module))
        intercept(hooks, "pre_sub_module_backward_function", lambda module: self._note("backward", module))
        if zero is not hooks:
            intercept(zero, "reduce_ready_partitions_and_remove_grads", lambda p: self._note("gradient", p))
            intercept(zero, "overlapping_partition_gradients_reduce_epilogue", self.end_of_backward)

    def _add(self, what: str, item: Any, name: str) -> None:
        self._codes[what, item] = len(self._moves)
        self._moves.append(f"the {what} of {name.removeprefix('model.') or 'the model'!r}")

    def _note(self, what: str, item: Any) -> None:
        self._move(self._codes.get((what, item), 0))

    def end_of_forward(self) -> None:
        self._move(0)

    def end_of_backward(self) -> None:
        self._move(0)
        self._passes.add(self._pass_digest)
        self._pass_digest = 0

    def _move(self, code: int) -> None:
        self.digest = hash((self.digest, code)) % 2**61
        self._pass_digest = hash((self._pass_digest, code))
        if self.strict:
            highest, lowest = collectives.maximum([code, -code], self._device)
            if highest != -lowest:
                raise self.error(f"one reached {self._moves[-lowest]} while another reached {self._moves[highest]}")

    def stepped(self) -> None:
        """A model whose path has varied between batches stays under strict watch."""
        self._num_steps += 1
        self.strict = self._num_steps < self._STRICT_STEPS or len(self._passes) > 1
        if len(self._passes) > 1:
            self._passes = {0, 1}

    def evaluating(self) -> Callable[[], None]:
        """Be strict until the returned function is called. Evaluation's path says nothing about training's."""
        saved = self.strict, self.digest, self._pass_digest
        self.strict = True

        def done() -> None:
            self.strict, self.digest, self._pass_digest = saved

        return done

    @staticmethod
    def error(detail: str) -> RuntimeError:
        return RuntimeError(
            f"The ranks took different paths through the model: {detail}. ZeRO stage 3 gathers each module's weights "
            f"on all ranks at once, so it cannot follow a branch or a loop that depends on the data (generation needs "
            f"synced_gpus=True). Use strategy 'deepspeed_stage_2', or name the module that holds the branch in the "
            f"config: {{'zero_optimization': {{'leaf_module': {{'classes': ['MyBlock']}}}}}}."
        )
