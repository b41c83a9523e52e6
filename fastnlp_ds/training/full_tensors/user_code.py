"""Switching between the user's code, which sees whole tensors, and the driver's, which sees shards."""

import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import _get_current_function_mode, _pop_mode, _push_mode
from torch.utils.hooks import RemovableHandle

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.calls import Calls
from fastnlp_ds.distributed.consistency import Whereabouts
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.meetings import FAILED, Meetings, is_drivers, mark_as_drivers
from fastnlp_ds.hf.models import transformers_models
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import is_aliased, map_tensors
from fastnlp_ds.training import unrounded
from fastnlp_ds.training.full_tensors.mode import WholeMode
from fastnlp_ds.training.full_tensors.sources import Key, Kind, Sources, key_of, runtime_of
from fastnlp_ds.training.full_tensors.whole_tensors import WholeTensors
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer import whole_states
from fastnlp_ds.zero.optimizer.block_state import split_state
from fastnlp_ds.zero.optimizer.state_view import States, StateView, views_of
from fastnlp_ds.zero.parameters import is_slice
from fastnlp_ds.zero.views.overlap import memory_of

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

EVERYTHING = (Kind.WEIGHT, Kind.GRADIENT)
_OUTSIDE_BACKWARD = Key(Kind.CALL, 2**40 - 1)  # no parameter has this number


def aliases_of(parameters: Iterable[nn.Parameter], device: torch.device) -> dict[nn.Parameter, torch.Tensor]:
    """The values of those parameters whose memory the user holds too, as through an earlier `state_dict()`."""
    with torch._C.DisableTorchFunction():
        own = (p for p in parameters if p.device == device and "ds_id" not in vars(p))
        return {p: p.detach().data for p in own if p.untyped_storage().nbytes() == p.nbytes > 0 and is_aliased(p)}


class Access:
    """A job's one record of whose code is running. All ranks enter `user_code` and collective pauses alike."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.sources = Sources()
        self._runtimes = weakref.WeakValueDictionary[int, "Runtime"]()
        self.meetings = Meetings(job, self._answer, lambda: self.meet("an exchange between the ranks"))
        self.wholes = WholeTensors(job, self.sources, self.meetings.ask)
        self.calls = Calls(job, self.meetings, self._hold_meeting)
        self.in_user_code = False
        self._num_blocks = 0
        self._wanted: set[str] = set()  # the Trainer's events for which this rank has code of the user's
        self._watched: set[str] = set()  # those for which any rank had, at the last meeting
        self._mode = WholeMode(self, self.wholes)
        self._is_pushed = False
        self._runtime = object()
        self._hooks: list[RemovableHandle] = []
        self._norm_of: list[int] | None = None
        self._calling: Key | None = None
        self._any_kept = False  # whether at the last meeting any rank's code still held a whole tensor

    @classmethod
    @functools.cache
    def of(cls, job: Job) -> "Access":
        """The job's, which is made with its first engine."""
        access = cls(job)
        job.set_access(access)
        return access

    @classmethod
    def current(cls) -> "Access | None":
        """That of the running job, if it has had an engine."""
        job = Job.current()
        return cls.of(job) if job and job.access else None

    @property
    def runtimes(self) -> list["Runtime"]:
        """Those that still hold a model, the oldest first."""
        return [runtime for runtime in list(self._runtimes.values()) if not runtime.released]

    def add(self, runtime: "Runtime") -> None:
        """Show the user's code a runtime's weights and gradients from now on."""
        self._runtimes[id(runtime)] = runtime
        self.sources.add(runtime)

    def has_16_bit_model(self) -> bool:
        """Whether any engine of the job has 16-bit weights."""
        return any(runtime.precision.dtype in unrounded.LOW for runtime in self.runtimes)

    @contextmanager
    def user_code(self, runtime: "Runtime") -> Iterator[None]:
        """A block in which parameters and their gradients read whole. Edits are stored at the next meeting.

        Of `runtime`, tensors that the user has kept from earlier blocks are brought up to date.
        """
        if self.in_user_code:
            yield
            return
        outer = self._runtime
        self._runtime = runtime
        self._num_blocks += 1
        try:
            self._enter()
            yield
        finally:
            self._leave()
            self._runtime = outer

    def _enter(self, *, refresh: bool = True) -> None:
        self.in_user_code = True
        self.meetings.set_due(True)
        if not self._is_pushed:
            _push_mode(self._mode)
        self._is_pushed = True
        self._hooks.append(register_module_forward_pre_hook(self._before_module))
        if refresh and not self._job.supervisor.broken:
            if self.wholes:
                with self.meetings.in_session():
                    self.wholes.refresh(self._runtime)
            for view in self._state_views():
                view.refresh()

    def _state_views(self) -> list[StateView]:
        return [view for runtime in self.runtimes for view in views_of(runtime.optimizer or ())]

    def _leave(self) -> None:
        self.in_user_code = False
        self._mode.module_depth = 0
        if _get_current_function_mode() is self._mode:  # under another mode, it stays and lets everything through
            _pop_mode()
            self._is_pushed = False
        while self._hooks:
            self._hooks.pop().remove()
        if self.wholes:
            with self.meetings.in_session():
                self.wholes.drop_idle()
        for view in self._state_views():
            view.drop_idle()

    @contextmanager
    def paused(self, topic: str | None, changes: Container[Kind] = ()) -> Iterator[None]:
        """A block of the driver's, which sees all edits so far and may change the tensors of some kinds.

        :param topic: completes "A rank is at ...". With None the ranks do not meet, so one may enter alone.
        """
        was_in_user_code = self.in_user_code
        has_failed = True
        if was_in_user_code:
            self._leave()
        try:
            if topic and not collectives.alone():
                if self._any_kept and Kind.GRADIENT not in changes:  # kept tensors may be edited anywhere
                    self.meetings.set_due(True)
                self.meet(topic)
            with self._showing_edits():
                yield
            has_failed = False
        except BaseException as error:
            mark_as_drivers(error)
            raise
        finally:
            self.wholes.expire(changes)
            if Kind.WEIGHT in changes:
                self.sources.note_weight_change()
            if was_in_user_code:
                self._enter(refresh=not has_failed)

    def call_paused(self, topic: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a collective function of an engine's, which the user's code may call too."""
        with self.paused(topic, EVERYTHING) if self.in_user_code else nullcontext():
            return function(*args, **kwargs)

    @contextmanager
    def _showing_edits(self) -> Iterator[None]:
        """Let a pass on this rank use edits on which the ranks have not met yet."""
        before: dict[nn.Parameter, torch.Tensor] = {}
        if self.wholes and self.meetings.due:
            with self.meetings.in_session():
                for key, values in self.wholes.edited().items():
                    holder, runtime = self.sources.find(key)
                    if key.kind is Kind.WEIGHT and values is not None:
                        for parameter, part in layout_of(holder).parts_of(values):
                            if parameter.shape == part.shape:
                                before[parameter] = runtime.state.point_weight_at(parameter, part)
        try:
            yield
        finally:
            for parameter, values in before.items():
                if runtime := runtime_of(parameter):
                    runtime.state.point_weight_at(parameter, values)

    def begin_run(self, *, is_outermost: bool) -> None:
        """Make a meeting due, and forget the events of earlier runs."""
        if is_outermost:
            self._wanted = set()
            self._watched = set()
        self.meetings.set_due(True)

    def watch(self, events: Iterable[str]) -> None:
        """Note that this rank has code of the user's for these events. The others hear of it at the next meeting."""
        self._wanted.update(events)

    def is_watched(self, event: str) -> bool:
        """Whether any rank is known to have code of the user's for a Trainer's event."""
        return event in self._watched or event in self._wanted

    @contextmanager
    def meeting_afterwards(self) -> Iterator[None]:
        """A block at whose end the edits are stored, or after an error the other ranks are served."""
        try:
            yield
        except BaseException as error:
            self.serve_after(error)
            raise
        self.meet("the end of a run or an event")

    def meet(self, topic: str) -> None:
        """If a meeting is due, serve the other ranks until all are here. Outside the user's code, store the edits."""
        if self.meetings.due and not self._job.supervisor.broken:
            self._hold_meeting(topic, None)

    def _hold_meeting(self, topic: str, place: Callable[[], Whereabouts] | None) -> list[Whereabouts]:
        def with_moment() -> Whereabouts:
            assert place is not None
            own = place()
            return own._replace(moment=(own.moment, self.in_user_code, self._num_blocks))

        with self.meetings.in_session():
            zeros = [runtime.zero for runtime in self.runtimes if runtime.step]
            has_edits = not self.in_user_code and (
                bool(self.wholes and self.wholes.edited()) or any(map(whole_states.has_edits, zeros))
            )
            flags = self.in_user_code, has_edits, not self._wanted <= self._watched, bool(self.wholes)
            found, places = self.meetings.attend(topic, *flags, place=place and with_moment)
            goes_on, any_edits, has_news, self._any_kept = found
            if has_news:
                self._watched = self._watched.union(*collectives.gather(self._wanted))
            self.meetings.set_due(goes_on)
            if any_edits and not goes_on:
                self.wholes.write_back()
                self.wholes.drop_idle()
                for zero in zeros:
                    whole_states.store_edits(zero)
        return places

    def serve_after(self, error: BaseException) -> None:
        """Serve the ranks that are still in the user's code. They may be about to raise the same error."""
        if not (is_drivers(error) or isinstance(error, KeyboardInterrupt)):
            with suppress(RuntimeError), overrides.attribute(self, "in_user_code", False):
                self.meet(FAILED)
        self.meetings.set_due(self.in_user_code)

    def keep_edits_of(self, source: int, parameters: Iterable[torch.Tensor]) -> None:
        """In the user's code, make one rank's edits of these weights those of all. Collective."""
        if not collectives.alone():
            self.meet("the end of a block that writes weights")
            numbers = {key_of(Kind.WEIGHT, memory_of(p)).number for p in parameters if runtime_of(p)}
            with self.meetings.in_session():
                self.wholes.take_edits_of(source, numbers)

    def follow_aliases(self, aliases: dict[nn.Parameter, torch.Tensor], runtime: "Runtime") -> None:
        """Have tensors from `aliases_of` follow their weights, which get other memory if they have none yet."""
        with self.meetings.in_session():
            for parameter, values in aliases.items():
                if parameter.data_ptr() == values.data_ptr():
                    runtime.state.point_weight_at(parameter, values.clone())
                if is_slice(parameter) or not layout_of(parameter).is_exchanged:
                    self.wholes.adopt(key_of(Kind.WEIGHT, parameter), values)

    def share_memory_with_aliases(self, runtime: "Runtime") -> None:
        """As a run ends, point whole weights at the tensors that the user has kept of them."""
        with self.meetings.in_session():
            for key, values in self.wholes.kept_weights(runtime).items():
                parameter, _ = self.sources.find(key)
                is_alike = (parameter.shape, parameter.dtype, parameter.device) == (
                    values.shape,
                    values.dtype,
                    values.device,
                )
                if is_alike and not (runtime.sharding.is_sharded(parameter) or layout_of(parameter).is_exchanged):
                    runtime.state.point_weight_at(parameter, values)
                    self.wholes.forget([key])

    def drop_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Note that `.grad` has become None, so that a tensor which the user has kept no longer follows it."""
        if self.wholes:
            self.wholes.forget(key_of(Kind.GRADIENT, parameter) for parameter in parameters if runtime_of(parameter))

    def gradient_norm(self, parameters: list[nn.Parameter]) -> float:
        """In the user's code, the norm of one engine's gradients. They stay sharded, and one rank may ask alone."""
        numbers = [key_of(Kind.NORM, parameter).number for parameter in parameters]
        with overrides.attribute(self, "_norm_of", numbers):
            norm: float = self.meetings.ask(Key(Kind.NORM, consistency.digest(numbers) % 2**40).request)
        return norm

    def optimizer_states(self, key: Key) -> States:
        """In the user's code, the whole states that a key stands for. One rank may ask alone."""
        states: States = self._ask_for(key)
        return states

    def _ask_for(self, key: Key) -> Any:
        """Make a request whose answer depends on which ranks have made it."""
        with overrides.attribute(self, "_calling", key):
            return self.meetings.ask(key.request)

    def _place_state(self, parameter: nn.Parameter, state: dict[str, Any]) -> dict[str, Any]:
        device = parameter.device if self.wholes.has_room() else CPU
        return state | {name: tensor.to(device) for name, tensor in split_state(state)[1].items()}

    def _answer(self, request: int) -> Any:
        key = Key.of_request(request)
        if key.kind in (Kind.STATE, Kind.STATES):
            states = self.sources.read_states(key)
            return {p: self._place_state(p, state) for p, state in states if self._calling == key}
        if key.kind is Kind.CALL:
            return not collectives.maximum([self._calling != key])[0]
        if key.kind is not Kind.NORM:
            return self.sources.read(key)
        lists = filter(None, collectives.gather(self._norm_of))
        numbers = next(each for each in lists if consistency.digest(each) % 2**40 == key.number)
        found = [self.sources.find(Key(key.kind, number)) for number in numbers]
        return found[0][1].step.gradients.norm([parameter for parameter, _ in found])

    def _all_train(self, first: nn.Parameter) -> bool:
        """Whether all ranks call the module that begins with this parameter for its gradients. ZeRO can then run it."""
        if not torch.is_grad_enabled() or collectives.alone():
            return False
        return bool(self._ask_for(key_of(Kind.CALL, first)))

    def all_go_backward(self) -> bool:
        """In the user's code, whether all ranks are at a backward pass that reaches no engine."""
        return not collectives.alone() and bool(self._ask_for(_OUTSIDE_BACKWARD))

    def _before_module(self, module: nn.Module, args: Any) -> Any:
        """Run a module that the user's code calls on the engine's own weights, unless that would take all ranks."""
        first = next(module.parameters(), None) if self.in_user_code and not self._mode.module_depth else None
        if first is None or (runtime := runtime_of(first)) is None:
            return None
        stack = ExitStack()
        sharding = runtime.sharding
        is_spread = bool(runtime.layers) and any(isinstance(m, SpreadLayer) and m._link for m in module.modules())
        has_stacked = bool(runtime.layers.stacked) and any(map(is_slice, module.parameters()))
        is_whole = sharding.is_whole and not runtime.split.plan and not has_stacked
        # Of a model in slices, an inner part would take or give a slice of the states.
        can_run = not runtime.split.plan or bool(transformers_models(module))
        is_collective = is_spread or (not is_whole and can_run and (module is runtime.engine or self._all_train(first)))
        is_shared = is_collective and bool(runtime.split.plan)
        if is_collective:
            self._job.supervisor.check()
        if is_collective or is_whole:
            stack.enter_context(self.paused("a call of the model" if is_collective else None))
            stack.enter_context(sharding.running("forward"))
            stack.enter_context(runtime.group.in_pass(args) if is_shared else nullcontext())
        else:
            stack.enter_context(overrides.attribute(self._mode, "module_depth", 1))

        handled = sys.exc_info()[1]

        def after(*given: Any) -> None:
            self._hooks.append(handle)  # torch is going through the hooks now
            with stack:
                if is_collective and (error := sys.exc_info()[1]) is not None and error is not handled:
                    self._job.supervisor.fail_exchange(error, "a call of the model")
                elif is_shared:  # only this hook sees the keywords
                    runtime.group.agree(given[2])

        handle = module.register_forward_hook(after, with_kwargs=True, always_call=True)
        return map_tensors(args, unrounded.as_unrounded) if runtime.precision.dtype in unrounded.LOW else None
