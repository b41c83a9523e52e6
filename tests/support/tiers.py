"""Which cases run where.

`make test` runs those without a marker, `make test-all` adds the `slow` ones, and `make soak` runs the `soak` ones.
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

    Those that its `core` marker leaves out are slow. If it is a product of several lists of parameters, only so many
    stay slow that the cases cover each value of two lists, or each pair of values of more. The rest are repeats.
    """
    if core := items[0].get_closest_marker("core"):
        names, wanted = core.args
        pick = operator.itemgetter(*[names] if isinstance(names, str) else names)
        cases = [pick(item.callspec.params) for item in items]
        assert all(case in cases for case in wanted), f"{items[0].originalname} lacks a case that `core` names."
        for item, case in zip(items, cases, strict=True):
            if case not in wanted:
                item.add_marker(pytest.mark.slow)
    if len(axes := _axes(items[0])) < 2:
        return
    quick, slow = [], {}
    for item in items:
        case = tuple(tuple(id(item.callspec.params[name]) for name in axis) for axis in axes)  # some cannot be hashed
        if item.get_closest_marker("soak"):
            continue
        if item.get_closest_marker("slow"):
            slow[case] = item
        else:
            quick.append(case)
    needed = cover(list(slow), strength=min(len(axes) - 1, 2), given=quick)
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


def _axes(item):
    """The names in each list of parameters. A fixture's parameters are a list too."""
    given = [marker.args[0] for marker in item.iter_markers("parametrize")]
    axes = [[names] if isinstance(names, str) else list(names) for names in given]
    listed = {name for axis in axes for name in axis}
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return axes + [[name] for name in params if name not in listed]
