"""Which callback of an event is running, so that a run which is stopped in one can resume with it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastnlp_ds.reporting.display import plain_results

EVENTS = ("on_train_batch_end", "on_train_epoch_end", "on_evaluate_end")
"""Those that a resumed run does not repeat."""


@dataclass(frozen=True, kw_only=True)
class RunningHook:
    """A callback's method that has not returned yet."""

    event: str
    number: int  # among the event's hooks
    arguments: tuple[Any, ...]  # after the Trainer
    callback: Any
    monitor_value: Any  # the callback's best so far, as the hook began

    def to_plain(self) -> dict[str, Any]:
        """As it is stored in a checkpoint."""
        return {"event": self.event, "number": self.number, "arguments": list(map(plain_results, self.arguments))}


class EventPlace:
    """Wraps a Trainer's hooks for these events. `on_event` is called before the first hook of each."""

    def __init__(self, trainer: Any, on_event: Callable[[], None]) -> None:
        self.running: RunningHook | None = None
        self.raised: RunningHook | None = None  # the last that ended with an exception
        self._trainer = trainer
        self._on_event = on_event

    def follow_hooks(self) -> None:
        """Wrap those that are not wrapped yet."""
        for event in EVENTS:
            hooks = self._trainer.callback_manager.callback_fns[event]
            for number, hook in enumerate(hooks):
                if getattr(hook, "func", None) != self._run:
                    hooks[number] = functools.wraps(hook)(functools.partial(self._run, event, number, hook))
                    hooks[number].__self__ = getattr(hook, "__self__", None)

    def forget_raised(self) -> None:
        """Let go of the hook that raised, as its run is over."""
        self.raised = None

    def _run(self, event: str, number: int, hook: Any, trainer: Any, *arguments: Any) -> None:
        if number == 0 and self.running is None:
            self._on_event()
        callback = getattr(hook, "__self__", None)
        outer = self.running
        best = getattr(callback, "monitor_value", None)
        own = RunningHook(event=event, number=number, arguments=arguments, callback=callback, monitor_value=best)
        self.running = outer or own
        try:
            hook(trainer, *arguments)
        except BaseException:
            self.raised = self.running
            raise
        finally:
            self.running = outer


def finish_event(trainer: Any, event: Callable[..., None], saved: dict[str, Any]) -> None:
    """Call the hooks that had not returned when a checkpoint was saved. `saved` is from `to_plain`."""
    hooks = trainer.callback_manager.callback_fns
    name = saved["event"]
    everything = hooks[name]
    hooks[name] = hooks[name][saved["number"] :]
    try:
        event(*saved["arguments"])
    finally:
        hooks[name] = everything
