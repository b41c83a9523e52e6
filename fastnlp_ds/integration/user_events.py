"""Running a Trainer's events, and any loop or step of the user's own, with whole weights and gradients."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastNLP import FitlogCallback, Trainer
from fastNLP.core.controllers.loops import TrainBatchLoop
from fastNLP.core.controllers.utils.utils import TrainerEventTrigger

from fastnlp_ds import overrides
from fastnlp_ds.authorship import is_users_callback
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING, aliases_of
from fastnlp_ds.training.runtime import Runtime

EVENTS = {name for name in vars(TrainerEventTrigger) if name.startswith("on_")}
_ALWAYS = ("on_train_end", "on_save_checkpoint", "on_load_checkpoint")  # the first refreshes what the user has kept
_STEPS = ("train_step", "backward", "step", "zero_grad")


def has_own(trainer_class: type, name: str) -> bool:
    """Whether a subclass of the Trainer overrides a method."""
    return getattr(trainer_class, name) is not getattr(Trainer, name)


class UserEvents:
    """Decides which of a Trainer's events and steps run as the user's code. The others cost nothing."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._access = runtime.access
        self._is_running = False
        self._num_callbacks = 0
        self._stock_steps = {name for name in _STEPS if not has_own(type(trainer), name)}
        self._own_events = [name for name in EVENTS if has_own(type(trainer), name)]
        if callable(trainer.output_mapping) and runtime.sharding.shards_weights:  # it may add a penalty
            self._stock_steps.discard("train_step")

    def call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an event, a step or a method of the loop."""
        access = self._access
        is_unwatched = name in EVENTS and name not in _ALWAYS and not access.is_watched(name)
        if (
            name in self._stock_steps
            or (self._is_running and is_unwatched)
            or collectives.alone()
            or self._runtime.trial
        ):
            return method(*args, **kwargs)
        with ExitStack() as stack:
            if not (self._is_running or access.in_user_code):
                stack.enter_context(access.meeting_afterwards())
            stack.enter_context(access.user_code(self._runtime))
            stack.callback(self._look_for_callbacks)
            return method(*args, **kwargs)

    def _look_for_callbacks(self) -> None:
        manager = self._trainer.callback_manager
        if len(manager.all_callbacks) != self._num_callbacks:
            self._num_callbacks = len(manager.all_callbacks)
            self._access.watch(name for name, own in manager.callback_fns.items() if any(map(is_users_callback, own)))
            if any(isinstance(each, FitlogCallback) and each.log_loss_every > 0 for each in manager.all_callbacks):
                self._access.watch(["on_before_backward"])  # where it must find the big batch's loss

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround a run. The ranks agree on the events that have code of the user's, and meet again at its end."""
        runtime = self._runtime
        access = self._access
        loop = self._trainer.train_batch_loop
        is_outermost = not access.in_user_code
        with ExitStack() as stack:
            stack.enter_context(access.paused("the start of a run", EVERYTHING))
            access.begin_run(is_outermost=is_outermost)
            self._num_callbacks = 0
            access.watch(self._own_events)
            self._look_for_callbacks()
            access.meet("the start of a run")
            apart = itertools.filterfalse(runtime.sharding.is_in_flat_buffer, runtime.model.parameters())
            access.follow_aliases(aliases_of(apart, runtime.device), runtime)
            stack.callback(access.share_memory_with_aliases, runtime)
            stack.enter_context(access.meeting_afterwards())
            stack.enter_context(overrides.attribute(self, "_is_running", True))
            for name, own in (("run", type(loop).run), ("batch_step_fn", getattr(loop, "batch_step_fn", None))):
                if own and own is not getattr(TrainBatchLoop, name):
                    as_users = functools.partial(self.call, name, getattr(loop, name))
                    stack.enter_context(overrides.own_attribute(loop, name, as_users))
            yield


class UserEventsMixin(Trainer):  # type: ignore[misc]
    """Hands each of a Trainer's events to its `UserEvents`."""

    _user_events: UserEvents


def _override(name: str) -> None:
    def method(trainer: UserEventsMixin, *args: Any, **kwargs: Any) -> Any:
        return trainer._user_events.call(name, getattr(super(UserEventsMixin, trainer), name), *args, **kwargs)

    setattr(UserEventsMixin, name, method)


for _name in EVENTS:
    _override(_name)
