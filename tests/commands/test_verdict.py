"""Which gaps the check takes for rounding."""

import math

import pytest
import torch

from fastnlp_ds.commands.check import verdict
from fastnlp_ds.commands.check.gaps import Gaps

GRADIENT = {"large": torch.ones(100), "small": torch.full((4,), 1e-3), "none": torch.full((4,), 1e-9)}


def report(*changes, precision="fp32", moved=0.1, results=None, outputs=None):
    """A step for each of `changes`, which multiply the ranks' gradients."""
    gaps = Gaps()
    gaps.note_precision(precision)
    before = {"large": torch.ones(100)}
    for factors in changes:
        gaps.add_gradients(
            None if factors is None else {k: v * factors.get(k, 1) for k, v in GRADIENT.items()}, GRADIENT
        )
        gaps.add_update(before, {"large": before["large"] + moved}, {"large": before["large"] + 0.1}, before, {"SGD"})
        gaps.end_step(1.0, 1.0)
    gaps.add_outputs(*outputs or ({}, {}))
    gaps.add_results(*results or ({}, {}), prefix="")
    return verdict.report(gaps, "a setup", [])


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ([{"none": -3}] * 2, {}),
        ([{"large": 1.02}] * 2, {"precision": "bf16-mixed"}),
        ([{"large": 1.002}, {}, {}], {}),
        ([None, {}], {"precision": "fp16"}),
        ([{}], {"results": ({"f": [math.nan, 0.500001], "text": "a"}, {"f": [math.nan, 0.5], "text": "a"})}),
    ],
)
def test_rounding_passes(changes, options):
    has_passed, text = report(*changes, **options)
    assert has_passed and "PASSED" in text


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ([{"small": 2}] * 2, {}, "TOO LARGE  small, at step 1"),
        ([{"large": 1.002}, {"large": 1.0002}], {}, "in: gradient"),
        ([{"large": 1.002}], {}, "in: gradient"),
        ([{"large": 1.1}, {}, {}], {}, "in: gradient"),
        ([{"large": math.nan}, {}], {}, "in: gradient"),
        ([{}], {"moved": 0.101}, "in: update"),
        ([{}], {"outputs": ({"texts": ["a", "b"]}, {"texts": ["a", "c"]})}, "in: predictions"),
        ([{}], {"outputs": ({"loss": 1.01}, {"loss": 1.0})}, "in: evaluation's outputs"),
        ([None, {}], {}, "gradient was not finite"),
        ([None], {"precision": "fp16"}, "no step had a finite gradient"),
        ([{}], {"precision": "bf16", "results": ({"rouge": 0.105}, {"rouge": 0.106})}, "in: rouge"),
        ([{}], {"results": ({"a": math.nan, "b": "x"}, {"a": 1, "b": "y", "c": 1})}, "in: a, b, c"),
    ],
)
def test_anything_else_fails(changes, options, words):
    has_passed, text = report(*changes, **options)
    assert not has_passed and words in text
