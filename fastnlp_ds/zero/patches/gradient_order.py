"""Stage 2 pairs the ranks' gradients by the order in which they turn up.

If two ranks use different heads of the same size, it adds one head's gradient to the other's, and says nothing.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from deepspeed import get_accelerator
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import on_raw


class Gate(Protocol):
    """Has the ranks meet before they reduce, where backward holds other collectives. It then calls `send`."""

    def follow(self, order: "FixedOrder") -> None:
        """Take over the sending of an order's gradients."""

    def offer_gradients(self) -> None:
        """Announce a bucket of gradients."""

    def end(self) -> None:
        """Announce the end of a pass."""


class FixedOrder:
    """Reduces every gradient on every rank, in one agreed order, with zeros for those that a rank did not get."""

    def __init__(self, zero: Any, gate: Gate | None) -> None:
        self._groups = {parameter: index for index, group in enumerate(zero.bit16_groups) for parameter in group}
        self._parameters = list(self._groups)
        self._gate = gate
        self._bucket_numel = zero.reduce_bucket_size
        self._unoffered_numel = 0
        self._order = self._parameters[::-1] if gate else []
        self._learnt = False
        self.is_held: Callable[[], bool] = lambda: False  # whether backward has yet to make an exchange of its own
        self._next = 0
        self._arrived: dict[nn.Parameter, None] = {}
        self._sent: set[nn.Parameter] = set()
        self._has_streams = not get_accelerator().is_synchronized_device()
        self._streams: set[Any] = set()  # on which backward has run, as it follows the streams of forward
        if gate:
            gate.follow(self)
        self._reduce = zero.process_gradients
        zero.process_gradients = self._on_gradient
        overrides.call_before(zero, "overlapping_partition_gradients_reduce_epilogue", self._finish)

    def postpone(self, parameters: set[nn.Parameter]) -> None:
        """Move parameters that may get no gradient to the end. Others would wait in memory for them."""
        self._order.sort(key=parameters.__contains__)

    def _on_gradient(self, parameter: nn.Parameter, _group: int) -> None:
        if parameter in self._sent:
            raise RuntimeError(
                "A parameter got two gradients in one backward pass, which ZeRO stage 2 cannot reduce. Reentrant "
                "activation checkpointing of a shared parameter does that: pass use_reentrant=False. To train on "
                "without the Trainer, call trainer.driver.close() first."
            )
        if not self._order:
            will_run = torch._C._will_engine_execute_node
            edge = torch.autograd.graph.get_gradient_edge
            with torch.enable_grad():
                self._agree([p for p in reversed(self._parameters) if p.requires_grad and will_run(edge(p).node)])
        self._arrived[parameter] = None
        self._note_stream()
        if self._gate:
            self._unoffered_numel += parameter.numel()
            if self._unoffered_numel >= self._bucket_numel and not self.is_held():
                self._gate.offer_gradients()
        elif not self.is_held():
            while self._next < len(self._order) and self._order[self._next] in self._arrived:
                self._send_next()

    def num_ready(self) -> int:
        """How many of the next gradients in the order this rank has."""
        missing = (at for at in range(self._next, len(self._order)) if self._order[at] not in self._arrived)
        return next(missing, len(self._order)) - self._next

    def send(self, count: int) -> None:
        """Reduce the next `count` gradients. Collective."""
        self._unoffered_numel = 0
        self._note_stream()
        for _ in range(min(count, len(self._order) - self._next)):
            self._send_next()

    def _note_stream(self) -> None:
        if self._has_streams:
            self._streams.add(get_accelerator().current_stream())

    @on_raw  # a gate calls this from anywhere in backward
    def _send_next(self) -> None:
        parameter = self._order[self._next]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if len(self._streams) > 1:  # any of them may have made this gradient, or come to reduce its bucket
            for stream in self._streams:
                get_accelerator().current_stream().wait_stream(stream)
                parameter.grad.record_stream(stream)
        self._next += 1
        self._sent.add(parameter)
        self._reduce(parameter, self._groups[parameter])

    def _finish(self) -> None:
        if self._gate:
            self._gate.end()
        if not self._order:
            self._agree([])
        self.send(len(self._order))
        if not self._learnt:
            self._learnt = self._agree(list(self._arrived))
        self._next = 0
        self._arrived.clear()
        self._sent.clear()
        self._streams.clear()

    def _agree(self, first: list[nn.Parameter]) -> bool:
        """Begin the order with rank 0's `first`, and return whether it has any."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        first = [self._parameters[number] for number in collectives.share([numbers[p] for p in first])]
        self._order = list(dict.fromkeys([*first, *reversed(self._parameters)]))
        return bool(first)
