"""Where in the script a call is made, to tell `if rank == 0: f()` and a later `f()` from `f()` in both branches."""

import ast
import functools
import linecache
import os
import sys
import traceback
from typing import NamedTuple

_LAST_LINE = sys.maxsize


class Frame(NamedTuple):
    """One function on the way to a call. `instead` has the lines that run only if `line` does not."""

    function: tuple[str, int]  # the name of its file, and its first line
    line: int
    instead: list[range]


Site = tuple[tuple[str, int, int], ...]
"""Each frame's file, first line and current line, from the outermost."""


def here() -> Site:
    """The way by which the caller was reached."""
    frames = traceback.walk_stack(sys._getframe(1))
    return tuple((frame.f_code.co_filename, frame.f_code.co_firstlineno, line) for frame, line in frames)[::-1]


def describe(site: Site) -> list[Frame]:
    """A site as another rank needs it for `are_in_sequence`."""
    return [Frame((os.path.basename(file), first), line, _lines_instead(file, line)) for file, first, line in site]


def are_in_sequence(one: list[Frame], other: list[Frame]) -> bool:
    """Whether the ways part in a function that may run both of their lines, so that these are two calls."""
    for a, b in zip(one, other, strict=False):
        if a.function != b.function:
            return False
        if a.line != b.line:
            return not (any(b.line in lines for lines in a.instead) or any(a.line in lines for lines in b.instead))
    return False


class _Branching(NamedTuple):
    names: set[str]  # in its condition
    branches: list[list[ast.stmt] | list[ast.expr]]


def _lines_instead(file: str, line: int) -> list[range]:
    """The other branches, those of any `if` on the same variable, and all that follows a branch which leaves."""
    if (branchings := _branchings(file)) is None:
        return [range(_LAST_LINE)]
    found = []
    for names, branches in branchings:
        for branch in (branch for branch in branches if line in _lines(branch)):
            related = [each for each in branchings if each.branches is branches or each.names & names]
            found += [_lines(other) for each in related for other in each.branches if line not in _lines(other)]
            if _leaves(branch[-1]):
                found.append(range(_lines(branch).stop, _LAST_LINE))
    return found


@functools.lru_cache(32)
def _branchings(file: str) -> list[_Branching] | None:
    """Each `if` and `match` in a file, if its source can be had."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it was edited during the run
        return None
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            found.append(_Branching(_names_in(node.test), [node.body, node.orelse]))
        elif isinstance(node, ast.IfExp):
            found.append(_Branching(_names_in(node.test), [[node.body], [node.orelse]]))
        elif isinstance(node, ast.Match):
            found.append(_Branching(_names_in(node.subject), [case.body for case in node.cases]))
    return found if tree.body else None


def _names_in(node: ast.AST) -> set[str]:
    """A dotted name counts as one, so that `args.rank` and `args.test` differ."""
    if isinstance(node, ast.Name | ast.Attribute):
        return {ast.unparse(node)}
    return set().union(*map(_names_in, ast.iter_child_nodes(node)))


def _lines(branch: list[ast.stmt] | list[ast.expr]) -> range:
    return range(branch[0].lineno, (branch[-1].end_lineno or 0) + 1) if branch else range(0)


def _leaves(statement: ast.AST) -> bool:
    if isinstance(statement, ast.With | ast.Try):
        return _leaves(statement.body[-1])
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).endswith("exit")
    return isinstance(statement, ast.Return | ast.Raise | ast.Continue | ast.Break)
