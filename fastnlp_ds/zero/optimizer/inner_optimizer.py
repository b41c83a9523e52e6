"""The optimizer that DeepSpeed is given. It steps by running the user's optimizers on the parameters' parts of masters.

DeepSpeed replaces the parameters of the optimizer that it gets, and deletes its empty groups. The user's keep both. For
the length of their step, each parameter's `.data` and `.grad` are the fp32 values that this rank is to update.
"""

import copy
import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds.distributed import collectives
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.block_state import (
    DetachedState,
    FlatState,
    ReplicatedState,
    SavedState,
    Stepped,
    WholeState,
)
from fastnlp_ds.zero.optimizer.guards import hooks_only_read
from fastnlp_ds.zero.optimizer.owned_state import OwnedState, assign_owners
from fastnlp_ds.zero.optimizer.state_view import own_state
from fastnlp_ds.zero.optimizer.traits import Needs, settings, shared_state
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.sharding import MasterBlock, Sharding

KeptGradients = dict[nn.Parameter, torch.Tensor]
Steps = Mapping[Optimizer, Callable[[], Any]]
"""The optimizers that take a step, each with the call that does it."""

DIRECT_STEP = (
    "An optimizer's step was called directly, but DeepSpeed holds the gradients, so it would do nothing or let the "
    "ranks drift apart. Call `step()` on the Trainer's own optimizer, or step in a callback, or call "
    "trainer.driver.close() first to go on in plain PyTorch."
)


@dataclass(frozen=True, kw_only=True)
class Update:
    """What one optimizer step is to do."""

    steps: Steps
    active: Container[nn.Parameter]  # the parameters that have a gradient
    norm: float  # of the gradients, without the loss scale. If it is not finite, the step is skipped
    should_skip: Callable[[], bool]  # whether the batches weigh nothing
    advances_schedule: bool  # the config's, which goes by the first optimizer's steps
    kept: KeptGradients | None  # if given, it gets each piece's gradient


class Group(ChainMap[str, Any]):
    """A parameter group with a few keys of its own, whose settings are read from and written to one of the user's."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[key not in self.maps[0]][key] = value


def groups_for(user: Optimizers) -> list[Group]:
    """The groups that the engine needs: no frozen parameters, no empty group, and experts and slices apart."""
    dense = []
    sparse = []
    for group in user.param_groups:
        by_name: dict[str | None, list[nn.Parameter]] = {}
        for parameter in group["params"]:
            layout = layout_of(parameter)
            if parameter.requires_grad and layout.holder is parameter:
                by_name.setdefault(layout.group_name, []).append(parameter)
        if None in by_name:
            dense.append(Group({"params": by_name.pop(None)}, group))
        sparse += [Group({"params": members, "moe": True, "name": name}, group) for name, members in by_name.items()]
    return dense + sparse


class InnerOptimizer(Optimizer):
    """Stands between an engine and the user's optimizers. It does nothing until it is bound to a sharding."""

    def __init__(self, user: Optimizers, groups: list[Group], owners: Mapping[nn.Parameter, int]) -> None:
        super().__init__([{"params": []}], getattr(next(iter(user)), "defaults", {}))
        self.user = user
        self.param_groups = list[Any](groups)
        self.owners = dict(owners)
        self.states: dict[torch.Tensor, WholeState] = {}  # by master
        self.norm = 0.0  # of the gradients, during an update
        self.updating = False
        self.around_step: Callable[[Optimizer, Stepped], Any] = lambda *_: nullcontext()  # gives a context manager
        self._kept: KeptGradients | None = None

    @property
    def overflow(self) -> bool:
        """Whether the update's gradients are not finite. The engine or its wrapper reads this."""
        return not math.isfinite(self.norm)

    def bind(self, sharding: Sharding) -> None:
        """Take charge of the engine's blocks, and of any state that the user's optimizers hold for their masters."""
        self._sharding = sharding
        self._groups = [group.maps[1] for group in list[Any](self.param_groups)]
        optimizer_of = {id(group): optimizer for optimizer in self.user for group in optimizer.param_groups}
        users = {block: optimizer_of[id(self._groups[block.group])] for block in sharding.blocks}
        for optimizer, needs in self.user.needs.items():
            held = [p.parameter for block, user in users.items() if user is optimizer for p in block.pieces]
            if needs is Needs.WHOLE_TENSORS:
                assign_owners([parameter for parameter in held if parameter not in self.owners], self.owners)
        mixing = [optimizer for optimizer, needs in self.user.needs.items() if needs is Needs.ALL_PARAMETERS]
        is_plain = sharding.replicated and all(layout_of(parameter).is_common for parameter in sharding.parameters)
        self.replicated = [] if is_plain else mixing  # which are stepped outside the engine
        self.spread = [] if is_plain else [optimizer for optimizer in self.user if optimizer not in mixing]
        for block, user in users.items():
            state: WholeState
            if user in self.replicated:
                state = ReplicatedState(block, user, self.state)
            elif sharding.replicated or block.pieces[0].parameter not in self.owners:
                state = (WholeState if sharding.replicated else FlatState)(block, user, self.state)
            else:
                state = OwnedState(block, user, self.state, sharding, self.owners)
            self.states[block.master] = state
            self.state[block.master] = own_state(user).pop(block.master, {})
            state.take_from_master()

    @contextmanager
    def stepping(self, update: Update) -> Iterator[None]:
        """Allow the calls of `step` that make up one update."""
        self._update = update
        self._kept = update.kept
        self.norm = update.norm
        self._waiting: dict[WholeState, torch.Tensor | None] = {}
        self._before = self._plain_values()
        self._unstepped = set(self.user)
        self._shared = {optimizer: copy.deepcopy(shared_state(optimizer)) for optimizer in update.steps}
        self.updating = True
        try:
            yield
        finally:
            self.updating = False
            self.norm = 0.0
            self._waiting = {}
            self._kept = None
            del self._update

    def step(self, closure: Any = None) -> Any:
        """Take the gradients that DeepSpeed has put on masters. Step once all are there, or NVMe's as they come."""
        arrived = [self.states[m] for group in self.param_groups for m in group["params"] if m in self.states]
        if self._kept is not None:
            self._keep_gradients(arrived, self._kept)
        if not arrived or self.overflow:
            return
        if not self.updating:
            raise RuntimeError(DIRECT_STEP)
        if self._update.should_skip():
            return
        self._waiting |= {state: state.block.master.grad for state in arrived if state.user in self._update.steps}
        is_last = arrived[-1].block is self._sharding.blocks[-1]
        due = list(self._waiting) if is_last else [state for state in arrived if self._sharding.on_disk(state.block)]
        for optimizer in self._update.steps:
            states = [state for state in due if state.user is optimizer]
            if states or (is_last and optimizer in self._unstepped):
                self._step_one(optimizer, states)
        for state in set(due).difference(arrived):  # DeepSpeed has already copied their old values
            self._sharding.copy_to_model(state.block)

    def _keep_gradients(self, states: list[WholeState], kept: KeptGradients) -> None:
        for block in (state.block for state in states):
            if (gradient := block.master.grad) is not None:
                gradient = gradient.clone() if self._sharding.reuses_gradients else gradient
                kept |= {piece.parameter: piece.of(gradient) for piece in block.pieces}

    def _step_one(self, optimizer: Optimizer, states: list[WholeState]) -> None:
        num_kinds = [len(self.state[state.block.master]) for state in states]
        stepped: Stepped = {}
        for state in states:
            stepped |= state.begin_step(self._waiting.pop(state), self._update.active)
        needs = self.user.needs[optimizer]
        replicated = self._sharding.replicated
        if optimizer not in self._unstepped:  # one that counts its steps must count this one once
            self._set_plain_values(optimizer, self._before[optimizer], exactly=True)
            for key in shared_state(optimizer):
                del optimizer.state[key]
            optimizer.state.update(copy.deepcopy(self._shared[optimizer]))
        self._unstepped.discard(optimizer)
        vars(optimizer)["_opt_called"] = True  # what torch's schedulers look for
        limited = nullcontext() if replicated else _limited(optimizer, stepped)
        with showing(stepped), self.around_step(optimizer, stepped), limited:
            self._update.steps[optimizer]()
        for state, count in zip(states, num_kinds, strict=True):
            state.end_step(stepped)
            if self._sharding.on_disk(state.block):
                state.close()
            elif len(self.state[state.block.master]) != count:
                self._sharding.forget_state(state.block)
        # A rank that owns nothing of a group has not stepped it.
        if needs is not Needs.ELEMENTS and not replicated:
            now = zip(self._before[optimizer], self._plain_values()[optimizer], strict=True)
            for changes in collectives.gather([{k: v for k, v in new.items() if old.get(k) != v} for old, new in now]):
                self._set_plain_values(optimizer, changes)

    def _plain_values(self) -> dict[Optimizer, list[dict[str, Any]]]:
        """For each optimizer, the numbers that it may change as it steps: in each group, and in itself."""
        return {
            optimizer: [*({k: v for k, v in g.items() if type(v) in (int, float)} for g in optimizer.param_groups), own]
            for optimizer, own in zip(self.user, self.user.numbers(), strict=True)
        }

    def _set_plain_values(self, optimizer: Optimizer, values: list[dict[str, Any]], *, exactly: bool = False) -> None:
        places = [*optimizer.param_groups, vars(optimizer)]
        for place, now, wanted in zip(places, self._plain_values()[optimizer], values, strict=True):
            place.update(wanted)
            if exactly:
                for key in now.keys() - wanted.keys():
                    del place[key]

    @contextmanager
    def opened(self, block: MasterBlock, *, write: bool = False) -> Iterator[WholeState]:
        """Have the block's master in memory, and its parameters' state in the user's optimizer."""
        state = self.states[block.master]
        with self._sharding.opened(block, write=write):
            state.open()
            try:
                yield state
            finally:
                if self._sharding.on_disk(block):
                    state.close()

    def write_state(self, block: MasterBlock, saved: SavedState) -> None:
        """Replace the state of a block that is opened for writing."""
        on_device = any(self._groups[block.group].get(key) for key in ("fused", "capturable"))
        own = {parameter: saved[parameter] for parameter in self.states[block.master].parameters if parameter in saved}
        own = {
            p: (scalars, {k: layout_of(p).own_source(t) for k, t in tensors.items()})
            for p, (scalars, tensors) in own.items()
        }
        self.states[block.master].write(own, on_device=on_device, forget=lambda: self._sharding.forget_state(block))

    def state_dict(self) -> dict[str, Any]:
        """What DeepSpeed's own checkpoint holds."""
        if any(isinstance(state, DetachedState) for state in self.states.values()):
            raise RuntimeError(
                "DeepSpeed's own checkpoint would lack this optimizer's state. Use trainer.save_checkpoint."
            )
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what DeepSpeed's own checkpoint holds."""
        groups = self.param_groups
        by_master = self.state
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(settings(loaded))
        by_master.clear()
        by_master.update(self.state)
        self.param_groups = groups
        self.state = by_master
        for state in self.states.values():
            state.take_from_master()


@contextmanager
def showing(stepped: Stepped) -> Iterator[None]:
    """Give the parameters these values and gradients for a block. Values that are assigned anew are copied back."""
    before = [(parameter.data, parameter.grad) for parameter in stepped]
    for parameter, (values, gradient) in stepped.items():
        parameter.grad = None
        if values is not parameter:
            parameter.data = values
        parameter.grad = gradient
    try:
        yield
    finally:
        for (parameter, (values, _)), (data, gradient) in zip(stepped.items(), before, strict=True):
            parameter.grad = None
            if values is not parameter:
                if parameter.data_ptr() != values.data_ptr():
                    values.data.copy_(parameter.data)
                parameter.data = data
            parameter.grad = gradient


@contextmanager
def _limited(optimizer: Optimizer, parameters: Container[nn.Parameter]) -> Iterator[None]:
    """Leave an optimizer only these of its parameters for a block. Its groups keep their places, even if empty."""
    groups = optimizer.param_groups
    before = [{key: lists for key, lists in group.items() if key in ("params", "param_names")} for group in groups]
    for group, lists in zip(groups, before, strict=True):
        kept = [parameter in parameters for parameter in lists["params"]]
        for key, values in lists.items():
            group[key] = list(compress(values, kept))
    try:
        with hooks_only_read(optimizer):
            yield
    finally:
        for group, lists in zip(groups, before, strict=True):
            group.update(lists)
