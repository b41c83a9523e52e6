"""Which cases run where.

`make soak` runs the `soak` ones, `make test-all` all others, and `make test` those of them that are not `slow`.
"""

import operator
from collections import Counter
from itertools import combinations

import pytest


def repeat(*values):
    """A case for `make soak`."""
    return pytest.param(*values, marks=pytest.mark.soak)


def assign(items):
    """Mark the cases of one test.

    Those that its `core` marker leaves out are slow, and those that its `repeats` marker names are repeats. If it is a
    product of several lists of parameters, CI runs those that its `keep` marker names, and enough others to cover each
    value of two lists, or each pair of values of more. The rest are repeats too.
    """
    if repeats := items[0].get_closest_marker("repeats"):
        by_id = {item.callspec.id: item for item in items}
        for name in repeats.args:
            by_id[name].add_marker(pytest.mark.soak)
    if items[0].get_closest_marker("core"):
        core = _named_by("core", items)
        for item in items:
            if item not in core:
                item.add_marker(pytest.mark.slow)
    if len(axes := _axes(items[0])) < 2:
        return
    kept, given, slow = _named_by("keep", items), [], {}
    for item in items:
        case = tuple(tuple(id(item.callspec.params[name]) for name in axis) for axis in axes)  # some cannot be hashed
        if item.get_closest_marker("soak"):
            continue
        if item.get_closest_marker("slow") and item not in kept:
            slow[case] = item
        else:
            given.append(case)
    needed = cover(list(slow), strength=min(len(axes) - 1, 2), given=given)
    for case, item in slow.items():
        if case not in needed:
            item.add_marker(pytest.mark.soak)


def cover(cases, strength=2, given=()):
    """A few of the cases, which with the `given` ones have every combination of `strength` values that any case has."""

    def parts(case):
        return list(combinations(enumerate(case), strength))

    seen, chosen = Counter(part for case in given for part in parts(case)), []

    def worth(case):
        """Most new parts, and then the least used ones, so that no value is paired with all the others."""
        counts = [seen[part] for part in parts(case)]
        return counts.count(0), -sum(counts)

    while cases and worth(best := max(cases, key=worth))[0]:
        chosen.append(best)
        seen.update(parts(best))
    return chosen


def _named_by(name, items):
    """The cases whose parameters have the values that a marker lists."""
    if (marker := items[0].get_closest_marker(name)) is None:
        return []
    names, wanted = marker.args
    pick = operator.itemgetter(*_names(names))
    cases = [pick(item.callspec.params) for item in items]
    assert all(case in cases for case in wanted), f"{items[0].originalname} lacks a case that `{name}` names."
    return [item for item, case in zip(items, cases, strict=True) if case in wanted]


def _names(names):
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def _axes(item):
    """The names in each list of parameters. A fixture's parameters are a list too."""
    axes = [_names(marker.args[0]) for marker in item.iter_markers("parametrize")]
    listed = {name for axis in axes for name in axis}
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return axes + [[name] for name in params if name not in listed]
