"""What stands in `optimizer.state` while each rank holds only a part of it: a mapping of whole tensors."""

import copy
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from fastnlp_ds import overrides
from fastnlp_ds.tensors import checksum, is_aliased, tensors_in

States = dict[nn.Parameter, dict[str, Any]]
_VIEW = "ds_state_view"
_IDLE_BYTES = 2**26  # of states that are kept only in case they are read again


def own_state(optimizer: Optimizer) -> Any:
    """This rank's part of an optimizer's state."""
    view = vars(optimizer).get(_VIEW)
    return view.own if view is not None and view.optimizer() is optimizer else optimizer.state


def views_of(optimizers: Iterable[Optimizer]) -> list["StateView"]:
    """The views of those that have one. A mapping that was put in a view's place counts as an edit of all of it."""
    views = [vars(optimizer).get(_VIEW) for optimizer in optimizers]
    return [view.in_place() for view in views if view is not None]


@contextmanager
def showing_own_state(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """A block in which `optimizer.state` is this rank's part, and may be changed. Edits must have been stored."""
    with ExitStack() as stack:
        for view in views_of(optimizers):
            stack.callback(view.expire)
            stack.enter_context(overrides.attribute(view.optimizer(), "state", view.own))
        yield


def mark_of(entries: dict[str, Any]) -> str:
    """Something that changes with any entry of a parameter's state, and is the same on ranks that have the same."""
    with torch._C.DisableTorchFunction():
        others = {key: None if tensors_in(value) else value for key, value in entries.items()}
        return repr([others, [(tensor.shape, checksum(tensor).tolist()) for tensor in tensors_in(entries)]])


@dataclass(eq=False)
class _Shown:
    """One parameter's state as the user's code has it. Its `mark` is that of the engine's, or None if it is new."""

    entries: dict[str, Any]
    mark: str | None
    is_stale: bool = False

    def is_edited(self) -> bool:
        return self.mark is None or mark_of(self.entries) != self.mark

    def is_kept(self) -> bool:
        """Whether the user's code holds the dict, one of its tensors or their memory."""
        entries = self.entries
        keys = [key for key in entries if torch.is_tensor(entries[key])]
        has_tensor = any(sys.getrefcount(entries[key]) > 2 or is_aliased(entries[key]) for key in keys)
        return has_tensor or sys.getrefcount(entries) > 3  # this object, the name above, and the argument

    def follow(self, entries: dict[str, Any]) -> None:
        """Take new values, in place where a step would."""
        for key in self.entries.keys() - entries.keys():
            del self.entries[key]
        for key, new in entries.items():
            old = self.entries.get(key)
            if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old.shape == new.shape:
                with torch._C.DisableTorchFunction():
                    old.data.copy_(new)
            else:
                self.entries[key] = new
        self.mark = mark_of(self.entries)
        self.is_stale = False


class Source(Protocol):
    """Where a view gets its states."""

    def is_spread(self, parameter: torch.Tensor) -> bool:
        """Whether the ranks hold a parameter's state in parts."""

    def reading(self) -> AbstractContextManager[None]:
        """A block in which this rank may fetch."""

    def fetch(self, optimizer: Optimizer, parameter: nn.Parameter | None) -> States:
        """The whole state of one such parameter, or for None of all. It leaves out empty ones."""


class StateView(MutableMapping[Any, Any]):
    """Fetches a parameter's state as it is read. That stays while it is edited or the user's code holds it.

    A key that is no such parameter has its entry in `own`.
    """

    def __init__(self, optimizer: Optimizer, source: Source) -> None:
        self.optimizer: Any = weakref.ref(optimizer)
        self.own = own_state(optimizer)
        self._source: Source | None = source
        self._shown: dict[nn.Parameter, _Shown] = {}
        self._unchecked_bytes = 0
        vars(optimizer).update({_VIEW: self, "state": self})

    @property
    def source(self) -> Source:
        """Raises once the optimizer has another state in this one's place."""
        if self._source is None:
            raise RuntimeError(
                "This is no longer `optimizer.state`, and the ranks do not hold its tensors any more. Read that "
                "attribute anew. To keep a state for later, take copy.deepcopy(optimizer.state_dict())."
            )
        return self._source

    def in_place(self) -> "StateView":
        """This view, or if it has been replaced, a new one that has the replacement's entries."""
        optimizer = self.optimizer()
        if optimizer.state is self or optimizer.state is self.own:
            return self
        given = dict(optimizer.state.items())
        view = StateView(optimizer, self.source)
        view.clear()
        view.update(given)
        self._source = None
        self.forget()
        return view

    def remove(self) -> None:
        """Give the optimizer its own dict back."""
        optimizer = self.optimizer()
        del vars(optimizer)[_VIEW]
        optimizer.state = self.own
        self._source = None

    def _holds(self, key: Any) -> bool:
        return isinstance(key, torch.Tensor) and self.source.is_spread(key)

    def _parameters(self) -> list[nn.Parameter]:
        groups = self.optimizer().param_groups
        return [parameter for group in groups for parameter in group["params"] if self._holds(parameter)]

    def _is_current(self, parameter: nn.Parameter) -> bool:
        shown = self._shown.get(parameter)
        return shown is not None and (not shown.is_stale or shown.is_edited())

    def _show(self, parameters: list[nn.Parameter]) -> States:
        with self.source.reading():
            missing = [parameter for parameter in parameters if not self._is_current(parameter)]
            fetched = self.source.fetch(self.optimizer(), missing[0] if len(missing) == 1 else None) if missing else {}
            for parameter in missing:
                entries = fetched.get(parameter, {})
                self._unchecked_bytes += sum(tensor.nbytes for tensor in tensors_in(entries))
                if parameter in self._shown:
                    self._shown[parameter].follow(entries)
                else:
                    self._shown[parameter] = _Shown(entries, mark_of(entries))
            return {parameter: self._shown[parameter].entries for parameter in parameters}

    def __getitem__(self, key: Any) -> Any:
        if not self._holds(key):
            return self.own[key]
        if self._unchecked_bytes > _IDLE_BYTES and key not in self._shown:
            self.drop_idle()
        return self._show([key])[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._holds(key):
            self._shown[key] = _Shown(value, None)
        else:
            self.own[key] = value

    def __delitem__(self, key: Any) -> None:
        if self._holds(key):
            self[key] = {}
        else:
            del self.own[key]

    def __contains__(self, key: Any) -> bool:
        return bool(self[key]) if self._holds(key) else key in self.own

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else dict[Any, Any]().pop(key, *default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __len__(self) -> int:
        return len(self.copy())

    def clear(self) -> None:
        for key in [*self._parameters(), *self.own]:
            del self[key]

    def copy(self) -> "defaultdict[Any, Any]":
        """An ordinary state with the same entries."""
        shown = {parameter: entries for parameter, entries in self._show(self._parameters()).items() if entries}
        return defaultdict(dict, shown | {key: value for key, value in self.own.items() if not self._holds(key)})

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.copy(), memo)

    # For the driver

    def edits(self) -> States:
        """The states that wait to be stored, in the order of the parameters. A deleted one is empty."""
        edited = {parameter for parameter, shown in self._shown.items() if shown.is_edited()}
        return {p: self._shown[p].entries for p in self._parameters() if p in edited} if edited else {}

    def expire(self) -> None:
        """Note that the engine's state has changed, and holds over any edit."""
        self._shown = {parameter: shown for parameter, shown in self._shown.items() if shown.is_kept()}
        for shown in self._shown.values():
            shown.mark = mark_of(shown.entries)
            shown.is_stale = True

    def forget(self) -> None:
        """Let go of all that was shown, with its edits."""
        self._shown = {}

    def drop_idle(self) -> None:
        """Free the states that are neither edited nor kept."""
        self._shown = {p: shown for p, shown in self._shown.items() if shown.is_kept() or shown.is_edited()}
        self._unchecked_bytes = 0

    def refresh(self) -> None:
        """Bring the states that the user's code has kept up to date."""
        if any(shown.is_stale for shown in self._shown.values()):
            self.drop_idle()
            for parameter in list(self._shown):
                self._show([parameter])
