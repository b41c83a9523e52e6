"""Streams, events, and the transfers that are under way on them.

Kernels run at once. A non-blocking copy or a collective does not: its target holds NaN (or -1) for every reader that
has not waited for it, be that the host or another stream. Who has waited for what is kept in vector clocks.

`WAITS` lists the places at which the host has waited for the card.
"""

import contextlib
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import torch

WAITS = []
_OWN_FOLDERS = (os.path.dirname(__file__), os.path.dirname(torch.__file__) + os.sep)
_host = Counter()  # for each stream, how many of its transfers the host has waited for
_to_card, _to_host = [], []
_is_settled = True


@dataclass(eq=False)
class _Transfer:
    stream: "Stream"
    number: int
    targets: list  # on the host's side of the memory
    values: list  # what they hold for those who have waited
    finish: object = None  # blocks until the values are there
    shown: bool = field(default=False, init=False)

    def is_known_to(self, *clocks):
        return any(clock[self.stream] >= self.number for clock in clocks)

    def show(self):
        if finish := self.finish:
            self.finish = None
            finish()
        for target, values in zip(self.targets, self.values, strict=True):
            target.copy_(values)
        self.shown = True

    def hide(self):
        if self.shown:
            self.values = [target.clone() for target in self.targets]
        for target in self.targets:
            target.fill_(torch.nan if target.is_floating_point() else -1 if target.is_signed() else 1)
        self.shown = False


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = Counter()

    def _follow(self, clock):
        global _is_settled
        self.clock, _is_settled = self.clock | clock, False

    def wait_stream(self, other):
        self._follow(other.clock)

    def wait_event(self, event):
        self._follow(event.clock)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        wait_for(self.clock)

    def begin(self, targets, values, finish=None, *, to_host=False):
        """Start a transfer, after all that this stream has been given."""
        self._follow(Counter({self: self.clock[self] + 1}))
        transfer = _Transfer(self, self.clock[self], targets, values, finish)
        (_to_host if to_host else _to_card).append(transfer)
        with _plainly():
            transfer.hide()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._num_waits_before = Counter(), -1

    def record(self, stream=None):
        self._stream = stream or _current
        self.clock, self.seconds, self._num_waits_before = self._stream.clock, time.perf_counter(), len(WAITS)

    def wait(self, stream=None):
        (stream or _current).wait_event(self)

    def query(self):
        """The card is as slow as it may be: it has done only what the host has waited for."""
        return self.clock <= _host and self._num_waits_before < len(WAITS)

    def synchronize(self):
        if not self.query():
            wait_for(self.clock)

    def elapsed_time(self, later):
        return (later.seconds - self.seconds) * 1000


_default = _current = Stream()


def current_stream(device=None):
    return _current


def default_stream(device=None):
    return _default


@contextlib.contextmanager
def stream(chosen):
    global _current, _is_settled
    before, _current, _is_settled = _current, chosen or _current, False
    try:
        yield
    finally:
        _current, _is_settled = before, False


@contextlib.contextmanager
def _plainly():
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


def settle():
    """Make the card's memory what the current stream would see."""
    global _is_settled
    if _is_settled:
        return
    _is_settled = True
    with _plainly():
        for transfer in reversed(_to_card):
            if transfer.shown and not transfer.is_known_to(_host, _current.clock):
                transfer.hide()
        for transfer in _to_card:
            if not transfer.shown and transfer.is_known_to(_host, _current.clock):
                transfer.show()
    _to_card[:] = [transfer for transfer in _to_card if not transfer.is_known_to(_host)]


def as_the_stream_sees(source):
    """A copy of host memory, with what the card will have written there by the time that this stream reads it."""
    address = source.untyped_storage().data_ptr()
    earlier = [each for each in _to_host if each.targets[0].untyped_storage().data_ptr() == address]
    earlier = [each for each in earlier if each.is_known_to(_current.clock)]
    with _plainly():
        for transfer in earlier:
            transfer.show()
    copy = source.clone()
    with _plainly():
        for transfer in reversed(earlier):
            transfer.hide()
    return copy


def count_wait():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    WAITS.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def wait_for(clock):
    """Block the host until the card has got this far."""
    global _host, _is_settled
    count_wait()
    _host, _is_settled = _host | clock, False
    settle()
    with _plainly():
        for transfer in [transfer for transfer in _to_host if transfer.is_known_to(_host)]:
            _to_host.remove(transfer)
            transfer.show()


def synchronize(device=None):
    wait_for(Counter({transfer.stream: transfer.stream.clock[transfer.stream] for transfer in _to_card + _to_host}))
