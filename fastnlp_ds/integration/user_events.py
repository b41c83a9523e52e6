"""Running a Trainer's events, and any loop or step of the user's own, with whole weights and gradients."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastNLP import Trainer
from fastNLP.core.controllers.loops import TrainBatchLoop
from fastNLP.core.controllers.utils.utils import TrainerEventTrigger

from fastnlp_ds import overrides
from fastnlp_ds.callbacks.hooks import is_users
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.access.user_code import EVERYTHING, aliases_of
from fastnlp_ds.training.runtime import Runtime

_EVENTS = [name for name in vars(TrainerEventTrigger) if name.startswith("on_")]
_ALWAYS = ("on_train_end", "on_save_checkpoint", "on_load_checkpoint")  # the first refreshes what the user has kept
_STEPS = ("train_step", "backward", "step", "zero_grad")


class UserEvents:
    """Wraps a Trainer's methods. An event for which no rank has code of the user's costs nothing."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer, self._runtime, self._access = trainer, runtime, runtime.access
        self._is_running, self._num_seen = False, 0
        for name in _EVENTS:
            setattr(trainer, name, functools.partial(self._event, name, getattr(trainer, name)))
        own = {name for name in _STEPS if getattr(type(trainer), name) is not getattr(Trainer, name)}
        if callable(trainer.output_mapping) and runtime.zero.layout.shards_weights:  # it may add a penalty
            own.add("train_step")
        for name in own:
            setattr(trainer, name, self._as_users(getattr(trainer, name)))
        trainer.run = functools.wraps(trainer.run)(functools.partial(self._run, trainer.run))

    def _as_users(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._event, None, function)

    def _event(self, name: str | None, event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        access = self._access
        is_watched = name is None or name in access.watched or name in access.wanted or name in _ALWAYS
        if (self._is_running and not is_watched) or collectives.alone():
            return event(*args, **kwargs)
        with ExitStack() as stack:
            if not (self._is_running or access.in_user_code):
                stack.enter_context(self._meeting_afterwards())
            stack.enter_context(access.user_code(self._runtime))
            stack.callback(self._look_for_callbacks)
            return event(*args, **kwargs)

    def _look_for_callbacks(self) -> None:
        manager = self._trainer.callback_manager
        if len(manager.all_callbacks) != self._num_seen:
            self._num_seen = len(manager.all_callbacks)
            self._access.wanted.update(name for name, own in manager.callback_fns.items() if any(map(is_users, own)))

    @contextmanager
    def _meeting_afterwards(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._access.serve_after(error)
            raise
        self._access.meet("the end of a run or an event")

    def _run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        access, loop, is_outermost = self._access, self._trainer.train_batch_loop, not self._access.in_user_code
        runtime = self._runtime
        with ExitStack() as stack:
            stack.enter_context(access.paused("the start of a run", EVERYTHING))
            if is_outermost:
                access.wanted, access.watched = set(), set()
            self._num_seen, access.meetings.due = 0, True
            self._look_for_callbacks()
            access.meet("the start of a run")
            apart = itertools.filterfalse(runtime.zero.layout.is_in_flat_buffer, runtime.model.parameters())
            access.follow_aliases(aliases_of(apart, runtime.job.device), runtime)
            stack.callback(access.share_memory_with_aliases, runtime)
            stack.enter_context(self._meeting_afterwards())
            stack.enter_context(overrides.attribute(self, "_is_running", True))
            for name, own in (("run", type(loop).run), ("batch_step_fn", getattr(loop, "batch_step_fn", None))):
                if own and own is not getattr(TrainBatchLoop, name):
                    stack.enter_context(overrides.own_attribute(loop, name, self._as_users(getattr(loop, name))))
            return run(*args, **kwargs)
