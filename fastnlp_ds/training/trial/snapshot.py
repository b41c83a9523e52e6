"""Noting the state that a step may change, to put it back: attributes, containers, tensors and variables."""

import contextlib
import copy
import functools
import itertools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastNLP import Filter, Metric
from fastNLP.core.metrics.element import Element
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fastnlp_ds.authorship import is_users
from fastnlp_ds.hf.trial import LAZY_HOOKS
from fastnlp_ds.training.full_tensors.sources import runtime_of

NOT_STATE = {*vars(nn.Module()), "forward", "_call_impl", "_link", LAZY_HOOKS} - {"training", "_buffers"}
_PLAIN = (bool, int, float, str, type(None))
_ITERATORS: Any = (types.GeneratorType, type(iter([])), type(iter(range(0))), map, zip, _BaseDataLoaderIter)
_OPEN = (types.SimpleNamespace, functools.partial, types.MethodType, Filter, Metric, Element)  # like the user's own
_DEEPEST = 5
_MOST_ITEMS = 1000  # a longer container is not looked into
_MOST_SMALL = 2**16
_NUM_SMALL = 16
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


@dataclass(frozen=True)
class Change:
    """A value that has been stored since a snapshot, and the root that holds it in the attribute `name`."""

    root: Any
    name: Any
    value: Any
    in_place: bool = False


class Snapshot:
    """The state of some objects, and of the user's objects that they hold. A module's children are roots of their own.

    Of a list of more than `most_items`, only additions are undone, and nothing of another container that long.
    An `owner` is a root with the name of the attribute through which it holds something.
    A tensor's values are only copied by `before_write`, which whoever watches the step calls.
    """

    def __init__(self, roots: Iterable[Any], most_items: int = _MOST_ITEMS) -> None:
        self._most_items = most_items
        self._arrays: list[tuple[Any, Callable[[], Any], Any]] = []  # owner, what reads it, and what that gave
        self._roots = list(roots)
        self._seen: set[int] = set()
        self._tables: list[tuple[Any, Any, dict[Any, Any], bool]] = []  # owner, table, its items, whether those are all
        self._lists: list[tuple[Any, Any, list[Any] | int]] = []  # owner, list, its items or only their number
        self._undo: list[Callable[[], Any]] = []
        self._tensors: list[tuple[Any, torch.Tensor]] = []
        self._written: dict[int, tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor, int]] = {}
        for root in self._roots:
            self._note_object((root, None), root, 0)

    def _note_object(self, owner: Any, value: Any, depth: int) -> None:
        if isinstance(value, functools.partial):
            self._note_all(owner, [value.func, *value.args, *value.keywords.values()], depth)
        elif isinstance(value, types.MethodType):
            self._note_all(owner, [value.__func__, value.__self__], depth)
        elif isinstance(value, types.FunctionType):
            self._note_function(owner, value, depth)
        elif hasattr(value, "__dict__"):
            self._note_table(owner, vars(value), depth)
            for kind in _users_classes(value.__class__):
                self._note_class(owner, kind, depth)

    def _note_function(self, owner: Any, function: types.FunctionType, depth: int) -> None:
        if names := _globals_of(function):
            self._note_table(owner, function.__globals__, depth, names & function.__globals__.keys())
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
                self._note(owner, cell.cell_contents, depth + 1)

    def _note_class(self, owner: Any, kind: type, depth: int) -> None:
        if id(kind) not in self._seen:
            self._seen.add(id(kind))
            data = _variables_of(kind)
            functions = _functions_with_state(kind)
            self._undo.append(functools.partial(_remove_others, kind, set(data)))
            self._undo += [functools.partial(_set_if_changed, kind, name, value) for name, value in data.items()]
            self._note_all(owner, [*data.values(), *functions], depth)

    def _note_table(self, owner: Any, table: Any, depth: int, keys: Iterable[Any] | None = None) -> None:
        if keys is None and len(table) > self._most_items:
            return
        items = {key: table[key] for key in (table if keys is None else keys) if key not in NOT_STATE}
        self._tables.append((owner, table, items, keys is None))
        for key, value in items.items() if len(items) <= _MOST_ITEMS else ():
            if type(value).__module__ == "itertools" or isinstance(value, _ITERATORS):
                items[key] = table[key] = itertools.tee(value, 1)[0]  # which can be copied, to go back to this item
                self._undo.append(functools.partial(_set_copy, table, key, copy.copy(table[key])))
            elif type(value) not in _PLAIN:
                self._note((owner[0], owner[1] or key), value, depth + 1)

    def _note_all(self, owner: Any, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) not in _PLAIN:
                self._note(owner, value, depth + 1)

    def _note(self, owner: Any, value: Any, depth: int) -> None:
        if depth > _DEEPEST or id(value) in self._seen or isinstance(value, nn.Parameter | type):
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._note_buffers(owner, value)
        elif isinstance(value, torch.Tensor):
            self._tensors.append((owner, value))
        elif isinstance(value, dict):
            self._note_table(owner, value, depth)
        elif isinstance(value, list | deque):
            is_short = len(value) <= self._most_items
            self._lists.append((owner, value, list(value) if is_short or isinstance(value, deque) else len(value)))
            self._note_all(owner, value if len(value) <= _MOST_ITEMS else (), depth)
        elif isinstance(value, set) and len(value) <= self._most_items:
            self._undo += [value.clear, functools.partial(value.update, copy.copy(value))]
        elif isinstance(value, np.ndarray) and value.size <= self._most_items and value.flags.writeable:
            self._arrays.append((owner, value.copy, before := value.copy()))
            self._undo.append(functools.partial(np.copyto, value, before))
        elif type(value) in _GENERATORS:
            get_state, set_state = _GENERATORS[type(value)]
            read = functools.partial(_as_array, get_state, value)
            self._arrays.append((owner, read, read()))
            self._undo.append(functools.partial(set_state, value, get_state(value)))
        elif isinstance(value, _OPEN) or is_users(value):
            self._note_object(owner, value, depth)

    def _note_buffers(self, owner: Any, root: nn.Module) -> None:
        """Of a module outside the model, such as a projection head. The model's own modules are roots."""
        first = next(root.parameters(), None)
        if first is None or runtime_of(first) is None:
            for module in root.modules():
                if isinstance(module._buffers, dict) and module._buffers:
                    self._note(owner, module._buffers, 0)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Copy the state that shares this tensor's memory, as it is about to be changed."""
        with torch._C.DisableTorchFunction():
            address = _address(tensor)
            for owner, own in self._tensors:
                if id(own) not in self._written and (own is tensor or (address and _address(own) == address)):
                    self._written[id(own)] = owner, own, own.data, own.data.clone(), own._version

    def keep(self, tensor: torch.Tensor) -> None:
        """Copy a tensor that is about to be changed, even if no root holds it."""
        if id(tensor) not in self._written and tensor.layout is torch.strided and not tensor.is_inference():
            self._written[id(tensor)] = (None, None), tensor, tensor.data, tensor.data.clone(), tensor._version

    def keep_small(self) -> None:
        """Copy the first few small tensors, such as running sums, for a step that nothing watches."""
        small = (tensor for _, tensor in self._tensors if tensor.numel() <= _MOST_SMALL and not tensor.requires_grad)
        for tensor in itertools.islice(small, _NUM_SMALL):
            self.keep(tensor)

    def changes(self) -> list[Change]:
        """All that has been stored since, in a fixed order."""
        with torch._C.DisableTorchFunction():
            found = [
                Change(owner[0], owner[1], tensor.detach().clone(), True)
                for owner, tensor, *_ in self._written.values()
            ]
        found += [
            Change(owner[0], owner[1], now, True)
            for owner, read, old in self._arrays
            if (now := read()).tobytes() != old.tobytes()
        ]
        for owner, table, items, is_complete in self._tables:
            keys = [key for key in table if key not in NOT_STATE] if is_complete else sorted(items)
            found += [
                Change(owner[0], owner[1] or key, table[key])
                for key in keys
                if table.get(key, items) is not items.get(key, items)
            ]
        for owner, values, before in self._lists:
            if isinstance(before, int):
                found += [Change(owner[0], owner[1], value) for value in values[before:]]
            else:
                known = set(map(id, before))
                found += [Change(owner[0], owner[1], value) for value in values if id(value) not in known]
        return found

    def restore(self) -> None:
        """Put everything back."""
        for _, table, items, is_complete in self._tables:
            for key in [key for key in table if is_complete and key not in items and key not in NOT_STATE]:
                del table[key]
            for key, value in items.items():
                if table.get(key, items) is not value:
                    table[key] = value
        for _, values, before in self._lists:
            if isinstance(before, int):
                del values[before:]
            else:
                values.clear()
                values.extend(before)
        for undo in self._undo:
            undo()
        with torch._C.DisableTorchFunction():
            for _, tensor, memory, values, _ in self._written.values():
                tensor.data = values if 0 in memory.stride() else memory.copy_(values)

    @contextlib.contextmanager
    def undoing(self) -> Iterator["Snapshot"]:
        """Put everything back when a block ends, so that even a graph that has saved a tensor finds it unchanged."""
        try:
            yield self
        finally:
            self.restore()
            for _, tensor, _, _, version in self._written.values():
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    @contextlib.contextmanager
    def going_back(self, *, is_watched: bool = True) -> Iterator[None]:
        """Have this snapshot's state for a block, and then the present one again. Unwatched, all tensors are copied."""
        present = Snapshot(self._roots)
        for _, tensor, *_ in self._written.values():
            present.keep(tensor)
        for _, tensor in () if is_watched else present._tensors:
            present.keep(tensor)
        with present.undoing():
            self.restore()
            yield


def _set_copy(table: Any, key: Any, value: Any) -> None:
    table[key] = copy.copy(value)


def _as_array(get_state: Callable[[Any], Any], generator: Any) -> Any:
    state = get_state(generator)
    return np.frombuffer(state.numpy() if torch.is_tensor(state) else pickle.dumps(state), np.uint8)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _set_if_changed(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


@functools.lru_cache(maxsize=256)
def _users_classes(kind: type) -> list[type]:
    return list(filter(is_users, kind.__mro__))


def _variables_of(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if name[:2] != "__" and not hasattr(value, "__get__")}


def _remove_others(kind: type, known: set[str]) -> None:
    """`type(self).count += 1` gives a subclass a variable of its own."""
    for name in _variables_of(kind).keys() - known:
        delattr(kind, name)


@functools.lru_cache(maxsize=256)
def _functions_with_state(kind: type) -> list[Any]:
    """Those of a class that use global or enclosed variables."""
    own = {name: value for name, value in vars(kind).items() if name == "__call__" or not name.startswith("__")}
    functions = [value for value in own.values() if isinstance(value, types.FunctionType)]
    return [f for f in functions if _globals_of(f) or set(f.__code__.co_freevars) - {"__class__"}]


def _globals_of(function: types.FunctionType) -> set[str]:
    """The global variables and functions that a function of the user's names."""
    known = function.__globals__
    names = _names_in(function.__code__) & known.keys() if is_users(function) else ()
    return {name for name in names if not isinstance(known[name], types.ModuleType | type)}


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(code.co_names).union(*inner)
