"""The groups in which packed rows are padded again: few, and of shapes that repeat."""

from itertools import pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastnlp_ds.training.attention.groups import MOST_GROUPS, AttentionPrices, rounded_shape

CARD = type("Device", (), {"type": "npu"})


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=200), st.sampled_from([16, 4096]))
def test_each_row_is_in_one_of_a_few_groups_of_like_length(lengths, width):
    lengths = np.array(lengths)
    groups = AttentionPrices.of(width, torch.device("cpu"), torch.float32, has_dropout=False).groups(lengths)
    assert len(groups) <= MOST_GROUPS
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all(lengths[short].max() < lengths[long].min() for short, long in pairwise(groups))


@given(st.integers(1, 5000), st.integers(1, 200_000))
def test_rounding_adds_little(num_rows, length):
    for device, share, least in ((torch.device("cpu"), 1 / 16, 0), (CARD, 1 / 4, 15)):
        rows, places = rounded_shape(num_rows, length, device)
        assert num_rows <= rows <= num_rows * (1 + share)
        assert length <= places <= length + max(min(length * share, 255), least)


def test_on_a_card_nine_calls_in_ten_have_a_shape_that_it_has_met():
    random, prices = np.random.default_rng(0), AttentionPrices.of(2048, CARD, torch.bfloat16, has_dropout=False)
    shapes = []
    for _ in range(400):
        lengths = random.integers(32, 1024, size=16)
        shapes += [(len(rows), int(lengths[rows].max())) for rows in prices.groups(lengths)]
    assert len({rounded_shape(*shape, CARD) for shape in shapes}) < len(shapes) / 10 < len(set(shapes)) / 5
