"""Telling from the source of a Trainer's callbacks and steps which fields of `train_step`'s outputs they may read."""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from fastnlp_ds.authorship import is_users, is_users_callback

_ANY = "*"
_PASSING_ON = ("backward", "on_before_backward", "extract_loss_from_outputs")
_GIVEN_OUTPUTS = {"on_before_backward", "backward"}  # as their last argument


def may_read(trainer: Any, batch_step: Any, field: str | None = None) -> bool:
    """Whether any may read this field, or by default any but the loss. Code that passes them on may read all."""
    hooks = trainer.callback_manager.callback_fns
    found = [(event, hook) for event, own in hooks.items() for hook in own if is_users_callback(hook)]
    for kind in {type(getattr(hook, "__self__", None)) for _, hook in found} | {trainer._class_before_mixin}:
        found += [each for base in kind.__mro__ if is_users(base) for each in vars(base).items()]
    found.append(("batch_step_fn", batch_step))
    read = set[str]().union(*(_fields_read(name, code) for name, code in _functions(found)))
    return bool(read - {"loss"}) if field is None else field in read or _ANY in read


def _functions(found: list[tuple[str, Any]]) -> Iterator[tuple[str, types.CodeType | None]]:
    for name, value in found:
        while isinstance(value, functools.partial):
            value = value.func
        function = inspect.unwrap(getattr(value, "__func__", value)) if callable(value) else None
        if isinstance(function, types.FunctionType):
            yield name, function.__code__
            named = [function.__globals__.get(each) for each in function.__code__.co_names]
            yield from (
                ("", each.__code__) for each in named if isinstance(each, types.FunctionType) and is_users(each)
            )
        elif function is not None and name in ("on_before_backward", "batch_step_fn"):
            yield name, None


@functools.lru_cache(maxsize=256)
def _fields_read(name: str, code: types.CodeType | None) -> frozenset[str]:
    if code is not None and name not in _GIVEN_OUTPUTS and "train_step" not in code.co_names:
        return frozenset([_ANY] if name == "batch_step_fn" else [])  # which must get them from a helper
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))  # type: ignore[arg-type]
    except (OSError, SyntaxError, TypeError):
        return frozenset([_ANY])
    assert code is not None
    if name in _GIVEN_OUTPUTS and (code.co_flags & inspect.CO_VARARGS or not code.co_argcount):
        return frozenset([_ANY])
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    names = {code.co_varnames[code.co_argcount - 1]} if name in _GIVEN_OUTPUTS else set()
    uses: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "train_step":
            targets = getattr(parents[node], "targets", [None])
            if len(targets) == 1 and isinstance(targets[0], ast.Name):
                names.add(targets[0].id)
            else:
                uses.append(node)
    uses += [n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in names and isinstance(n.ctx, ast.Load)]
    return frozenset(_field_of(use, parents) for use in uses)


def _field_of(use: ast.AST, parents: dict[ast.AST, ast.AST]) -> str:
    """The field that one use of the outputs reads."""
    around = parents[use]
    key: Any = None
    if isinstance(around, ast.Subscript):
        key = around.slice
    elif isinstance(around, ast.Attribute):
        call = parents[around]
        if not (isinstance(call, ast.Call) and call.func is around):
            return around.attr
        key = call.args[0] if around.attr == "get" and call.args else None
    elif isinstance(around, ast.Expr) or getattr(getattr(around, "func", None), "attr", None) in _PASSING_ON:
        return "loss"
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else _ANY
