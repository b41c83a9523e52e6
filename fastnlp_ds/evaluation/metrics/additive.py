"""Showing from a metric's source that its `update` only adds to its state, so that each rank can keep its own sums.

Trying a few batches could not show that, since a metric may act otherwise from its hundredth on. Whatever is not
understood here counts as not adding up, which is always safe.
"""

import ast
import builtins
import functools
import inspect
import numbers
import textwrap
import types
from typing import Any

import torch
from fastNLP import Accuracy, ClassifyFPreRecMetric, Metric, SpanFPreRecMetric
from fastNLP.core.metrics.element import Element

from fastnlp_ds.authorship import is_users, package_of

SUM = "sum"
SUM_IN_PLACE = "sum in place"  # of a tensor, which other attributes may be views of
_COUNTERS = ["_tp", "_fp", "_fn"]
_FASTNLP = {
    Accuracy.update: ["correct", "total"],
    ClassifyFPreRecMetric.update: _COUNTERS,
    SpanFPreRecMetric.update: _COUNTERS,
    Metric.tensor2numpy: [],
}
_ORDER_FREE = {"dim_zero_sum": SUM, "dim_zero_max": "max", "dim_zero_min": "min"}
_MATHEMATICS = ("torch", "numpy", "math", "collections", "itertools")
_BUILTINS = "abs all any bool dict enumerate float int isinstance len list map max min range round set sorted str sum"
_PURE = [getattr(builtins, name) for name in (*_BUILTINS.split(), "tuple", "zip", "filter", "reversed")]
_IMPURE_WORDS = ("distributed", "save", "tofile", "dump", "rand")
_OF_EVERY_METRIC = {*dir(Metric), *dir(torch.nn.Module), "compute"}
_OUTER_SCOPES = (ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom)


class _NotShown(Exception):
    """The code may do more than add."""


def additive_state(metric: Any) -> dict[str, str] | None:
    """The attributes that `update` changes, each with how ranks' values combine, or None if they may not combine."""
    reader = _Reader(metric)
    try:
        reader.read_function(metric.update)
        _require(not reader.settings & reader.state.keys())
        _require(all(getattr(type(metric), name) in reader.seen for name in feeding_methods(metric)))
    except _NotShown:
        return None
    return reader.state


def feeding_methods(metric: Any) -> list[str]:
    """The further methods of the user's that return nothing, by which a step may give a metric its data."""
    functions = {name: inspect.getattr_static(metric, name) for name in dir(type(metric)) if not name.startswith("_")}
    names = []
    for name, function in functions.items():
        if inspect.isfunction(function) and is_users(function) and name not in _OF_EVERY_METRIC:
            tree = _parsed(function.__code__)
            nodes = ast.walk(tree) if tree else ()
            if tree and not any(isinstance(node, ast.Return | ast.Yield) and node.value for node in nodes):
                names.append(name)
    return names


def _require(condition: Any) -> None:
    if not condition:
        raise _NotShown


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, numbers.Number | str | torch.dtype | torch.device | None)


@functools.cache
def _parsed(code: types.CodeType) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name else None


class _Reader:
    """Reads `update` and all that it calls. `state` is what they add to, and `settings` what they read."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self.seen: set[Any] = set()
        self.state: dict[str, str] = {}
        self.settings: set[str] = set()

    def read_function(self, function: Any, *, is_method: bool = True) -> None:
        while True:
            _require(getattr(function, "__self__", self._metric) is self._metric)
            function = getattr(function, "__func__", function)
            _require(isinstance(function, types.FunctionType))
            if not hasattr(function, "__wrapped__"):
                break
            _require(function.__globals__["__name__"].partition(".")[0] in ("fastNLP", "torchmetrics", "torch"))
            function = function.__wrapped__
        if function in _FASTNLP:
            self.state.update(dict.fromkeys(_FASTNLP[function], SUM))
        elif is_method and package_of(function) == "torchmetrics":
            self._read_torchmetrics()
        elif function not in self.seen:
            self.seen.add(function)
            self._read_source(function, is_method)

    def _read_torchmetrics(self) -> None:
        """Its own metrics state how they combine. Of those that keep lists, only the curves ignore the order."""
        metric = self._metric
        _require(not list(metric.children()) and metric._reductions)
        is_curve = any(kind.__name__.endswith("PrecisionRecallCurve") for kind in type(metric).__mro__)
        for name, reduction in metric._reductions.items():
            if isinstance(metric._defaults[name], list):
                _require(is_curve)
                self._note_state(name, "join")
            else:
                _require(getattr(reduction, "__name__", None) in _ORDER_FREE)
                self._note_state(name, _ORDER_FREE[reduction.__name__])

    def _note_state(self, name: str, how: str) -> None:
        _require(self.state.setdefault(name, how) == how)

    def _read_source(self, function: types.FunctionType, is_method: bool) -> None:
        tree = _parsed(function.__code__)
        if tree is None:
            raise _NotShown
        _require(_is_constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())))
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outer = vars(builtins) | function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        outer = {name: value for name, value in outer.items() if name not in own}
        this = function.__code__.co_varnames[0] if is_method else None
        for statement in tree.body:
            self._read(statement, this, outer)

    def _read(self, node: ast.AST, this: str | None, outer: dict[str, Any]) -> None:
        """`this` is the name of `self`, and `outer` has the values of the names that are not local."""
        rest: list[Any] = list(ast.iter_child_nodes(node))
        match node:
            case ast.AugAssign(ast.Attribute(ast.Name(owner), name), ast.Add() | ast.Sub(), amount) if owner == this:
                self._read_addition(name, is_in_place=True)
                rest = [amount]
            case ast.Assign(
                [ast.Attribute(ast.Name(owner), name)], ast.BinOp(ast.Attribute(ast.Name(a), b), ast.Add(), amount)
            ) if owner == a == this and name == b:
                self._read_addition(name, is_in_place=False)
                rest = [amount]
            case ast.Call(ast.Attribute(ast.Name(owner), name), arguments, keywords) if owner == this:
                method = getattr(self._metric, name, None)
                self.read_function(method, is_method=inspect.ismethod(method))
                rest = [*arguments, *keywords]
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super"), []), name), arguments, keywords) if this:
                self.read_function(getattr(super(outer["__class__"], self._metric), name, None))
                rest = [*arguments, *keywords]
            case ast.Call(ast.Attribute(ast.Name(base), name), [ast.Name(first), *arguments], keywords) if (
                first == this and isinstance(outer.get(base), type)
            ):
                self.read_function(getattr(outer[base], name, None))
                rest = [*arguments, *keywords]
            case ast.Call(ast.Name(name), arguments, keywords) if name in outer and not _is_pure(outer[name]):
                self.read_function(outer[name], is_method=False)
                rest = [*arguments, *keywords]
            case ast.Attribute(ast.Name(owner), name, ast.Load()) if owner == this:
                _require(_is_constant(inspect.getattr_static(self._metric, name, ...)))
                self.settings.add(name)
                rest = []
            case ast.Attribute(_, name):
                _require(not any(word in name for word in _IMPURE_WORDS))
            case ast.Name(name):
                _require(name != this and (name not in outer or _is_pure(outer[name])))
            case ast.Raise():
                rest = []
            case _:
                _require(not isinstance(node, _OUTER_SCOPES))
        for child in rest:
            self._read(child, this, outer)

    def _read_addition(self, name: str, *, is_in_place: bool) -> None:
        value = vars(self._metric).get(name)
        is_tensor = isinstance(value, torch.Tensor) and value.dtype != torch.bool
        _require(is_tensor or isinstance(value, Element | numbers.Real))
        self._note_state(name, SUM_IN_PLACE if is_tensor and is_in_place else SUM)


def _is_pure(value: Any) -> bool:
    """Whether a value from outside a function keeps no state, and has no effect."""
    if _is_constant(value) or any(value is each for each in _PURE):
        return True
    if isinstance(value, types.ModuleType):
        path = value.__name__
    elif isinstance(value, type) or inspect.isroutine(value):
        path = f"{getattr(value, '__module__', '')}.{value.__name__}"
    else:
        return False
    is_known = path.partition(".")[0] in _MATHEMATICS or path.endswith(".seq_len_to_mask")
    return is_known and not any(word in path for word in _IMPURE_WORDS)
